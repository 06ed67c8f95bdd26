"""GIF, whose XMP extension Pillow does not expose."""

import re
from typing import BinaryIO

from PIL.GifImagePlugin import GifImageFile

from .base import PillowDecoder

# The packet is stored verbatim, between an application identifier and a fixed trailer.
_XMP_EXTENSION = re.compile(rb'\x21\xff\x0bXMP DataXMP([^\x01]*)\x01\xff\xfe')


class GifDecoder(PillowDecoder):
    """Decodes the first frame of a GIF file."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, GifImageFile)
        file.seek(0)
        self.xmp = match[1] if (match := _XMP_EXTENSION.search(file.read())) else b''
