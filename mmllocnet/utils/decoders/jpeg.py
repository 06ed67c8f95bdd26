"""JPEG and MPO: decoding at a reduced size, and files that lack their last bytes."""

import io
import math
import re
from typing import BinaryIO

import numpy as np
from PIL.JpegImagePlugin import JpegImageFile

from .base import PillowDecoder, Samples, convert_pillow_image

_END_OF_IMAGE = b'\xff\xd9'
_IPTC_RESOURCE_ID = 0x0404
_BLOCK_SIZE = 8
# Arbitrary entropy-coded data, repeated after every restart marker that the decoder may expect.
_FILLER = b''.join(
    bytes(range(254, 0, -3)) * 8 + bytes([0xFF, marker]) for marker in [*range(0xD0, 0xD8)] * 2
)
# The component count, the spectral range and the successive approximation bits of a scan.
_SCAN_HEADER = re.compile(rb'\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])(?=(.{5,11}))', re.DOTALL)
# A truncated file may lack this many 8x8 blocks, or this fraction of them, in its last MCU row.
_MAX_MISSING_BLOCKS = 8
_MAX_MISSING_FRACTION = 0.05


class JpegDecoder(PillowDecoder):
    """Decodes a JPEG file, or the primary image of an MPO file."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, JpegImageFile)
        self.iptc = self.image.info.get('photoshop', {}).get(_IPTC_RESOURCE_ID, b'')
        self._header_size = file.tell()

    def decode(self, reduction: int) -> Samples:
        self.file.seek(0)
        data = self.file.read()
        if data.find(_END_OF_IMAGE, self._header_size) < 0:
            data, is_progressive = data.rstrip(b'\xff'), 'progressive' in self.image.info
            if not self._has_all_scans(data) or _lacks_visible_blocks(data, is_progressive):
                raise ValueError('the JPEG file is truncated, and part of the image is missing')
            data += _END_OF_IMAGE
        dct_reduction = min(reduction, _BLOCK_SIZE)
        image = _open_reduced(data, 'RGB', dct_reduction)
        return Samples(convert_pillow_image(image, reduction // dct_reduction))

    def _has_all_scans(self, data: bytes) -> bool:
        """Whether every DCT coefficient has a scan that carries its least significant bit."""
        coefficient_count = 0
        # Earlier scan headers belong to embedded thumbnails.
        first_scan_offset = data.rfind(b'\xff\xda', 0, self._header_size)
        for match in _SCAN_HEADER.finditer(data, first_scan_offset):
            component_count = match[1][0]
            first, last, approximation = match[2][2 * component_count :].ljust(3, b'\xff')[:3]
            if approximation & 0x0F == 0:
                coefficient_count += component_count * (last - first + 1)
        return coefficient_count >= 64 * len(self.image.getbands())


def _open_reduced(data: bytes, mode: str, reduction: int) -> JpegImageFile:
    image = JpegImageFile(io.BytesIO(data))
    image.draft(mode, (max(image.width // reduction, 1), max(image.height // reduction, 1)))
    return image


def _lacks_visible_blocks(data: bytes, is_progressive: bool) -> bool:
    """Whether truncated ``data`` ends before the last few 8x8 blocks of the image.

    The data ends at the first block whose decoded value depends on what is appended to it.
    """
    # A progressive file ends with AC coefficients, which the smallest scale does not show.
    reduction = 1 if is_progressive else _BLOCK_SIZE
    terminated, filled = (
        np.asarray(_open_reduced(data + tail + _END_OF_IMAGE, 'L', reduction).convert('L'))
        for tail in (b'', _FILLER)
    )
    differs = terminated != filled
    if not differs.any():
        return False
    stride = _BLOCK_SIZE // reduction
    row_count, column_count = (
        math.ceil((len(mask) - mask.argmax()) / stride) for mask in (differs.any(1), differs.any(0))
    )
    tolerance = max(_MAX_MISSING_BLOCKS, _MAX_MISSING_FRACTION * differs.size / stride**2)
    # An MCU is at most two blocks high.
    return row_count > 2 or row_count * column_count > tolerance
