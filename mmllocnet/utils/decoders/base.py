"""The decoder interface, and its implementation for the formats that Pillow decodes."""

import struct
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

_STRIP_PIXELS = 4_000_000


class Samples(NamedTuple):
    """Decoded samples in their stored orientation.

    Attributes:
        values: ``(h, w, C)`` uint8 or uint16: grey, grey and alpha, BGR or BGRA.
        white_level: The value of white. None for 16-bit samples whose range is not declared.
    """

    values: np.ndarray
    white_level: int | None = 255


class ImageDecoder(ABC):
    """An open image file.

    Attributes:
        stored_shape: ``(height, width)`` before ``orientation`` is applied.
        orientation: The EXIF orientation, from 1 to 8.
        xmp: The XMP packet, or empty.
        iptc: The IPTC IIM records, or empty.
        xp_keywords: The EXIF tag ``XPKeywords``, or None.
        declares_range: False if the headers give 16-bit samples and no value of white.
    """

    stored_shape: tuple[int, int]
    orientation: int
    xmp: bytes
    iptc: bytes
    xp_keywords: bytes | None
    declares_range = True

    @property
    def shape(self) -> tuple[int, int]:
        """The upright ``(height, width)``."""
        height, width = self.stored_shape
        return (width, height) if self.orientation in (5, 6, 7, 8) else (height, width)

    @abstractmethod
    def decode(self, reduction: int) -> Samples:
        """Decode the image, downscaled by at most ``reduction``, a power of two."""

    @abstractmethod
    def close(self) -> None:
        """Release the decoder's buffers."""


class PillowDecoder(ImageDecoder):
    """Decodes the first frame of ``file`` with the Pillow ``plugin`` class."""

    def __init__(self, file: BinaryIO, plugin: type[ImageFile.ImageFile]) -> None:
        self.file, self.image = file, plugin(file)
        self.stored_shape = self.image.height, self.image.width
        self._read_metadata()

    def _read_metadata(self) -> None:
        self.orientation, self.xp_keywords = 1, None
        # Viewers show an image with corrupt EXIF data, unrotated.
        with suppress(SyntaxError, ValueError, TypeError, struct.error):
            # PNG's override of this method would decode the pixels.
            exif = Image.Image.getexif(self.image)
            self.orientation = exif.get(ExifTags.Base.Orientation, 1)
            self.xp_keywords = _to_bytes(exif.get(ExifTags.Base.XPKeywords))
        self.xmp = _to_bytes(self.image.info.get('xmp')) or b''
        self.iptc = b''

    def decode(self, reduction: int) -> Samples:
        return Samples(convert_pillow_image(self.image, reduction))

    def close(self) -> None:
        self.image.close()


def convert_pillow_image(image: Image.Image, reduction: int) -> np.ndarray:
    """Return ``image`` as ``(h, w, 3)`` BGR or ``(h, w, 4)`` BGRA, downscaled by ``reduction``."""
    image.load()
    mode, code = (
        ('RGBA', cv2.COLOR_RGBA2BGRA) if image.has_transparency_data else ('RGB', cv2.COLOR_RGB2BGR)
    )
    if image.mode == mode and reduction == 1:
        return cv2.cvtColor(np.asarray(image), code)
    # Converting in strips keeps only one full-size copy of the image in memory.
    row_count = max(_STRIP_PIXELS // image.width // reduction, 1) * reduction
    strips = [
        image.crop((0, top, image.width, min(top + row_count, image.height)))
        .convert(mode)
        .reduce(reduction)
        for top in range(0, image.height, row_count)
    ]
    return cv2.cvtColor(np.concatenate([np.asarray(strip) for strip in strips]), code)


def _to_bytes(value: object) -> bytes | None:
    """Return a metadata value as bytes, whichever of the usual types its writer declared."""
    if isinstance(value, str):
        return value.encode()
    return bytes(value) if isinstance(value, bytes | tuple) else None
