"""One decoder for each image format, selected by the file's signature and never by its suffix."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import BinaryIO

import cv2
from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.WebPImagePlugin import WebPImageFile
from pillow_heif import HeifImageFile
from tifffile import TiffFileError

from ..errors import InputError
from ..files import PathLike
from .avif import AvifDecoder
from .base import ImageDecoder, PillowDecoder, Samples
from .gif import GifDecoder
from .jpeg import JpegDecoder
from .png import PngDecoder
from .tiff import TiffDecoder

__all__ = ['ImageDecoder', 'Samples', 'open_image']

# Pillow's plugin classes are used directly: `Image.open` would need the HEIF plugin registered,
# and its size warning filtered, for the whole process.
_DECODERS: dict[bytes, Callable[[BinaryIO], ImageDecoder]] = {
    rb'\xff\xd8\xff': JpegDecoder,
    rb'\x89PNG': PngDecoder,
    rb'II[*+]\x00|MM\x00[*+]': TiffDecoder,
    rb'RIFF....WEBP': partial(PillowDecoder, plugin=WebPImageFile),
    rb'....ftyp(....)*?avi[fs]': AvifDecoder,
    rb'....ftyp(he[iv][cxms]|m[is]f1)': partial(PillowDecoder, plugin=HeifImageFile),
    rb'GIF8': GifDecoder,
    rb'BM': partial(PillowDecoder, plugin=BmpImageFile),
}
# What the codec libraries raise on corrupt data.
_DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, RuntimeError, EOFError, LookupError, TypeError),
    *(ArithmeticError, MemoryError, struct.error, cv2.error),
    *(Image.DecompressionBombError, TiffFileError),
)


@contextmanager
def open_image(path: PathLike) -> Iterator[ImageDecoder]:
    """Yield the decoder for an image file, of which only the headers have been parsed.

    Raises:
        InputError: The file is missing or unsupported, or decoding fails inside the block.
    """
    try:
        with open(path, 'rb') as file, closing(_create_decoder(file)) as decoder:
            yield decoder
    except FileNotFoundError:
        raise InputError(f'{os.fspath(path)}: no such file') from None
    except InputError as error:
        raise InputError(f'{os.fspath(path)}: {error}') from None
    except _DECODING_ERRORS as error:
        raise InputError(f'{os.fspath(path)}: cannot be read: {str(error).strip()}') from None


def _create_decoder(file: BinaryIO) -> ImageDecoder:
    prefix = file.read(48)
    file.seek(0)
    for signature, create_decoder in _DECODERS.items():
        if re.match(signature, prefix, re.DOTALL):
            return create_decoder(file)
    raise InputError('not a JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF image')
