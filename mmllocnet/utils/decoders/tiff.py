"""TIFF, through tifffile."""

import re
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from ..errors import InputError
from .base import ImageDecoder, Samples, convert_pillow_image

_Tag = ExifTags.Base
_COLOR_CHANNEL_COUNTS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_MAX_INSPECTED_PAGES = 64


class TiffDecoder(ImageDecoder):
    """Decodes a TIFF file that holds one grey, palette, RGB, YCbCr or CMYK image."""

    def __init__(self, file: BinaryIO) -> None:
        self._tiff = TiffFile(file)
        self._page = page = _select_page(self._tiff)
        _check_page(page)
        self.stored_shape = page.imagelength, page.imagewidth
        self.orientation = int(page.tags.valueof(_Tag.Orientation, 1))
        self.xmp = self._read_tag_bytes(_Tag.XMLPacket) or b''
        self.iptc = self._read_tag_bytes(_Tag.IPTCNAA) or b''
        self.xp_keywords = self._read_tag_bytes(_Tag.XPKeywords)
        self.declares_range = _get_white_level(page) is not None

    def _read_tag_bytes(self, code: int) -> bytes | None:
        """Return a tag's raw value, whichever TIFF type its writer declared."""
        if (tag := self._page.tags.get(code)) is None:
            return None
        self._tiff.filehandle.seek(tag.valueoffset)
        return self._tiff.filehandle.read(min(tag.valuebytecount, self._tiff.filehandle.size))

    def decode(self, reduction: int) -> Samples:
        page = self._page
        # The axes are (separate samples, depth, height, width, contiguous samples).
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        if page.photometric == PHOTOMETRIC.PALETTE:
            # Some writers store 8-bit entries in the 16-bit colour map.
            colormap = np.asarray(page.colormap)
            colors = colormap[::-1].T >> (8 if colormap.max() > 255 else 0)
            indices = values[::reduction, ::reduction, 0].astype(np.intp)
            return Samples(colors.astype(np.uint8)[indices])
        white_level = _get_white_level(page)
        values = values.view(np.uint8) if values.dtype == bool else values
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            white_level = white_level or 2**16 - 1
            values[..., 0] = white_level - np.minimum(values[..., 0], white_level)
        elif page.photometric == PHOTOMETRIC.SEPARATED:
            inks = values[..., :4] >> (page.bitspersample - 8)
            image = Image.frombytes('CMYK', inks.shape[1::-1], inks.astype(np.uint8).tobytes())
            return Samples(convert_pillow_image(image, reduction))
        elif page.photometric == PHOTOMETRIC.YCBCR and page.compression not in _JPEG_COMPRESSIONS:
            return Samples(cv2.cvtColor(values[..., [0, 2, 1]], cv2.COLOR_YCrCb2BGR))
        elif values.shape[2] >= 3:
            values[..., [0, 2]] = values[..., [2, 0]]
        if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            # Compositing premultiplied colour on white adds the transparency to it.
            colors, transparency = values[..., :-1], np.iinfo(values.dtype).max - values[..., -1:]
            values = np.minimum(colors, values[..., -1:]) + transparency
        return Samples(values, white_level)

    def close(self) -> None:
        self._tiff.close()


def _select_page(tiff: TiffFile) -> TiffPage:
    """Return the only page that is not a mask, a thumbnail or a level of a pyramid."""
    pages = [page.aspage() for page in tiff.pages[:_MAX_INSPECTED_PAGES]]
    if not pages:
        raise ValueError('the TIFF file is truncated or corrupt')
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
    largest = max(pages, key=lambda page: page.imagewidth)
    # Not every writer flags reduced images, but each is at most half as wide as the original.
    if sum(page.imagewidth > largest.imagewidth // 2 + 1 for page in pages) > 1:
        raise InputError(
            f'a multi-page TIFF with {len(tiff.pages)} pages. Save each page as a separate file.'
        )
    return largest


def _check_page(page: TiffPage) -> None:
    """Raise InputError unless the page holds one image of unsigned integers, and perhaps alpha."""
    if page.imagedepth > 1:
        raise InputError(f'a volumetric TIFF with {page.imagedepth} slices. Save each separately.')
    if page.photometric not in _COLOR_CHANNEL_COUNTS:
        name = getattr(page.photometric, 'name', page.photometric)
        raise InputError(f'a TIFF with PhotometricInterpretation {name}. Convert it to RGB.')
    extra_count = page.samplesperpixel - _COLOR_CHANNEL_COUNTS[page.photometric]
    # OpenCV writes RGBA with no ExtraSamples tag; GDAL marks other bands as unspecified.
    if extra_count not in (0, 1) or EXTRASAMPLE.UNSPECIFIED in page.extrasamples:
        raise InputError(
            f'a multi-band TIFF with {page.samplesperpixel} bands. '
            'Save one band as a grey image, or three as an RGB image.'
        )
    if page.dtype not in (bool, np.uint8, np.uint16):
        raise InputError(
            f'a TIFF with {page.dtype} samples. Convert it to unsigned 8-bit or 16-bit samples.'
        )


def _get_white_level(page: TiffPage) -> int | None:
    """Return the value of white, or None if a 16-bit page does not declare its sample range."""
    if page.bitspersample != 16:
        return 2**page.bitspersample - 1
    maxima = [page.tags.valueof(code, 0) for code in (_Tag.MaxSampleValue, _Tag.SMaxSampleValue)]
    if match := re.search(r'SignificantBits="(\d\d?)"', page.description):
        maxima.append(2 ** int(match[1]) - 1)
    for maximum in (int(np.max(value)) for value in maxima):
        # Any other maximum is a statistic of this one image, or the format's default.
        if maximum in (2**bit_count - 1 for bit_count in range(8, 16)):
            return maximum
    return 2**16 - 1 if _Tag.InterColorProfile in page.tags else None
