"""PNG: metadata without decoding, and 16-bit samples, which Pillow would truncate to 8 bits."""

import struct
from typing import BinaryIO

import cv2
import numpy as np
from PIL.PngImagePlugin import PngImageFile, PngStream

from .base import PillowDecoder, Samples

_SIGNATURE_SIZE = 8
_BIT_DEPTH_OFFSET = 24
_METADATA_CHUNKS = (b'eXIf', b'iTXt', b'tEXt', b'zTXt')
# A colour space implies the full sample range, and the PNG specification requires it with sBIT.
_FULL_RANGE_CHUNKS = {b'iCCP', b'sRGB', b'gAMA', b'cICP', b'sBIT'}


class PngDecoder(PillowDecoder):
    """Decodes a PNG file."""

    def __init__(self, file: BinaryIO) -> None:
        self._chunk_types: set[bytes] = set()
        super().__init__(file, PngImageFile)
        file.seek(_BIT_DEPTH_OFFSET)
        self._is_16_bit = file.read(1)[0] > 8
        self.declares_range = not self._is_16_bit or bool(self._chunk_types & _FULL_RANGE_CHUNKS)

    def _read_metadata(self) -> None:
        # Metadata may follow the pixel data, where Pillow finds it only by decoding.
        stream = PngStream(self.file)
        self.file.seek(_SIGNATURE_SIZE)
        while len(header := self.file.read(8)) == 8 and b'IEND' not in self._chunk_types:
            (length, chunk_type), offset = struct.unpack('>I4s', header), self.file.tell()
            self._chunk_types.add(chunk_type)
            if chunk_type in _METADATA_CHUNKS:
                stream.call(chunk_type, offset, length)
            self.file.seek(offset + length + 4)
        self.image.info.update(stream.im_info)
        super()._read_metadata()
        self.xmp = self.xmp or self._read_raw_profile('xmp')
        self.iptc = self._read_raw_profile('iptc')

    def _read_raw_profile(self, name: str) -> bytes:
        """Return ImageMagick's and Exiv2's text chunk: three header lines, then hexadecimal."""
        lines = self.image.info.get(f'Raw profile type {name}', '').split('\n')
        return bytes.fromhex(''.join(lines[3:]))

    def decode(self, reduction: int) -> Samples:
        if not self._is_16_bit:
            return super().decode(reduction)
        self.file.seek(0)
        values = cv2.imdecode(np.frombuffer(self.file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None:
            raise ValueError('the PNG data is truncated or corrupt')
        return Samples(np.atleast_3d(values), 2**16 - 1 if self.declares_range else None)
