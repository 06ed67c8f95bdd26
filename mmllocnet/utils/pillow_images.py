"""Pillow images from the caller, as the arrays that the image loader takes."""

import numpy as np
from PIL import Image, ImageOps

from .decoders.base import convert_pillow_image
from .errors import InputError
from .images import MAX_PIXELS


def convert_pillow_to_array(image: Image.Image) -> np.ndarray:
    """Return a copy with the EXIF orientation applied: uint8 BGR or BGRA, or uint16 grey.

    Raises:
        InputError: ``image`` is empty, over ``MAX_PIXELS``, has 32-bit samples, or fails to load.
    """
    name = getattr(image, 'filename', None) or 'Pillow image'
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise InputError(
            f'{name}: must have 1 to {MAX_PIXELS:,} pixels, not {image.width}x{image.height}'
        )
    if image.mode in ('I', 'F'):
        raise InputError(f'{name}: mode {image.mode} has no defined range. Convert it to 8 bits.')
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith('I;16'):
            return np.asarray(image).astype(np.uint16)
        return convert_pillow_image(image, reduction=1)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f'{name}: cannot be read: {error}') from None
