"""AVIF, for which Pillow has a lower size limit than for other formats."""

from typing import BinaryIO

from PIL.AvifImagePlugin import AvifImageFile

from ..errors import InputError
from .base import PillowDecoder, Samples

# Above half of its default MAX_IMAGE_PIXELS, Pillow fails with an error that names no cause.
MAX_AVIF_PIXELS = 44_000_000


class AvifDecoder(PillowDecoder):
    """Decodes the first frame of an AVIF file."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, AvifImageFile)

    def decode(self, reduction: int) -> Samples:
        if self.image.width * self.image.height > MAX_AVIF_PIXELS:
            raise InputError(
                f'larger than the limit of {MAX_AVIF_PIXELS // 10**6} megapixels for AVIF. '
                'Convert it to JPEG or PNG.'
            )
        return super().decode(reduction)
