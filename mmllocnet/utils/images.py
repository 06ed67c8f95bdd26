"""The image loader: any supported file or array to upright 8-bit BGR."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from .decoders import Samples, open_image
from .errors import InputError
from .files import PathLike
from .parallel import show_progress, thread_map
from .walk import walk_files

IMAGE_SUFFIXES = {
    *('.jpg', '.jpeg', '.jpe', '.jfif', '.mpo', '.png', '.webp', '.tif', '.tiff', '.bmp', '.gif'),
    *('.heic', '.heif', '.hif', '.avif'),
}
MAX_PIXELS = 150_000_000
# Enough for a pipeline that does not state its needs. JPEGs decode much faster when reduced.
WORKING_PIXELS = 2_000_000
# The numbers of significant bits that cameras store in 16-bit samples.
BIT_DEPTHS = (8, 10, 12, 14, 16)

# Larger images are decoded one at a time, so that peak memory does not grow with the core count.
_MAX_CONCURRENT_PIXELS = 25_000_000
_large_image_lock = threading.Lock()


class UprightImage(NamedTuple):
    """An image with its EXIF orientation applied.

    Attributes:
        pixels: ``(h, w, 3)`` uint8 BGR, perhaps smaller than the original.
        shape: ``(height, width)`` of the upright original, the frame of all boxes.
        bit_depth: The depth at which 16-bit samples of undeclared range were read, or None.
    """

    pixels: np.ndarray
    shape: tuple[int, int]
    bit_depth: int | None = None


def read_image(
    path: PathLike, enough_pixels: int = WORKING_PIXELS, bit_depth: int | None = None
) -> UprightImage:
    """Read an image upright, composited on white, in 8-bit colour.

    It is downscaled by the largest power of two that leaves ``enough_pixels``. A JPEG is decoded
    directly at that size.

    16-bit samples of undeclared range are scaled linearly, with ``2**bit_depth - 1`` as white. If
    ``bit_depth`` is None or too small, the least of ``BIT_DEPTHS`` that fits this image is used.

    Raises:
        InputError: The file is missing, corrupt, unsupported, or over ``MAX_PIXELS``.
    """
    with open_image(path) as decoder:
        _check_shape(decoder.stored_shape)
        reduction = _compute_reduction(decoder.stored_shape, enough_pixels)
        is_large = math.prod(decoder.stored_shape) > _MAX_CONCURRENT_PIXELS
        with _large_image_lock if is_large else nullcontext():
            pixels, bit_depth = _convert_samples(
                decoder.decode(reduction), enough_pixels, bit_depth
            )
            # The full-size buffer must be released before the lock is.
            decoder.close()
        return UprightImage(
            _apply_orientation(pixels, decoder.orientation), decoder.shape, bit_depth
        )


def read_image_shape(path: PathLike) -> tuple[int, int]:
    """Return the upright ``(height, width)`` from an image's headers, without decoding it.

    Raises:
        InputError: The file is missing or unsupported, or its headers are corrupt.
    """
    with open_image(path) as decoder:
        return decoder.shape


def verify_image(path: PathLike) -> UprightImage:
    """Decode an image at the least cost, for its ``shape`` and its own ``bit_depth``.

    Raises:
        InputError: :func:`read_image` would raise it.
    """
    return read_image(path, enough_pixels=64 * 64)


def find_bit_depth(paths: Sequence[PathLike]) -> int | None:
    """Return the least bit depth that fits all images of undeclared range, or None if none is.

    No other image is decoded. Unreadable files are skipped, for the job to report.
    """

    def read_bit_depth(path: PathLike) -> int | None:
        with suppress(InputError):
            with open_image(path) as decoder:
                if decoder.declares_range:
                    return None
            return verify_image(path).bit_depth
        return None

    bit_depths = thread_map(read_bit_depth, paths)
    return merge_bit_depths(*show_progress(bit_depths, 'Finding the bit depth', len(paths)))


def merge_bit_depths(*bit_depths: int | None) -> int | None:
    """Return the largest of ``bit_depths``, or None if all are None."""
    return max(filter(None, bit_depths), default=None)


def validate_bit_depth(bit_depth: Any) -> int | None:
    """Return a ``bit_depth`` from a config or a file, if it is None or one of ``BIT_DEPTHS``."""
    if bit_depth not in (None, *BIT_DEPTHS):
        raise InputError(f'bit_depth must be one of {BIT_DEPTHS}, not {bit_depth!r}.')
    return bit_depth


def convert_array(
    array: np.ndarray, enough_pixels: int = WORKING_PIXELS, bit_depth: int | None = None
) -> UprightImage:
    """Convert a grey ``(H, W)``, BGR ``(H, W, 3)`` or BGRA ``(H, W, 4)`` array from OpenCV."""
    channel_count = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channel_count not in (1, 3, 4) or not array.size:
        raise InputError(f'An image array must have shape (H, W) or (H, W, 3), not {array.shape}.')
    if array.dtype not in (np.uint8, np.uint16):
        raise InputError(f'An image array must be uint8 or uint16, not {array.dtype}.')
    shape = array.shape[0], array.shape[1]
    _check_shape(shape)
    samples = Samples(np.atleast_3d(array), 255 if array.dtype == np.uint8 else None)
    pixels, bit_depth = _convert_samples(samples, enough_pixels, bit_depth)
    return UprightImage(pixels, shape, bit_depth)


def find_images(directory: Path) -> Iterator[Path]:
    """Yield the image files among :func:`walk_files`, selected by suffix."""
    return (path for path in walk_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES)


def _check_shape(shape: tuple[int, int]) -> None:
    if math.prod(shape) > MAX_PIXELS:
        raise InputError(
            f'larger than the limit of {MAX_PIXELS // 10**6} megapixels: {shape[1]}x{shape[0]}'
        )


def _compute_reduction(shape: tuple[int, int], enough_pixels: int) -> int:
    max_reduction = min(math.sqrt(math.prod(shape) / enough_pixels), *shape)
    return 2 ** int(math.log2(max(max_reduction, 1)))


def _convert_samples(
    samples: Samples, enough_pixels: int, min_bit_depth: int | None
) -> tuple[np.ndarray, int | None]:
    """Return ``(h, w, 3)`` uint8 BGR, downscaled and composited on white, and the bit depth."""
    values, white_level = samples
    color_count = 3 if values.shape[2] >= 3 else 1
    opaque_level, bit_depth = white_level or 2**16 - 1, None
    if white_level is None:
        bit_depth = _select_bit_depth(values[..., :color_count], min_bit_depth)
        white_level = 2 ** (bit_depth or 16) - 1
    if white_level < 255:
        # Averaging 1-bit to 4-bit samples first would round away the intermediate shades.
        values, opaque_level = cv2.LUT(values, _build_lookup_table(white_level)[:256]), 255
    height, width = values.shape[:2]
    if (reduction := _compute_reduction((height, width), enough_pixels)) > 1:
        size = (width // reduction, height // reduction)
        values = cv2.resize(values, size, interpolation=cv2.INTER_AREA)
    values = np.atleast_3d(values)
    color, alpha = np.split(values, [color_count], axis=2)
    if color.dtype != np.uint8:
        color = _build_lookup_table(white_level)[color]
    if alpha.size:
        opacity = np.minimum(alpha / np.float32(opaque_level), 1)
        color = (color * opacity + 255 * (1 - opacity)).round().astype(np.uint8)
    return np.ascontiguousarray(color if color_count == 3 else color.repeat(3, axis=2)), bit_depth


def _select_bit_depth(color: np.ndarray, min_bit_depth: int | None) -> int | None:
    """Return the least bit depth that fits uint16 ``color``, or None if it is 8-bit data."""
    if _is_widened_from_8_bits(color):
        return None
    bit_count = max(int(color.max()).bit_length(), min_bit_depth or 0)
    return next(bit_depth for bit_depth in BIT_DEPTHS if bit_depth >= bit_count)


def _is_widened_from_8_bits(color: np.ndarray) -> bool:
    """Whether uint16 ``color`` is 8-bit samples times 256 or 257, as no sensor's output is."""

    def is_multiple(factor: int) -> bool:
        # A few rows rule out most images.
        return not any((rows % factor).any() for rows in (color[::64], color))

    # A uniform frame can be a multiple of 256 by coincidence.
    return is_multiple(257) or (is_multiple(256) and color.min() < color.max())


@cache
def _build_lookup_table(white_level: int) -> np.ndarray:
    """Return the ``(65536,)`` uint8 table that scales ``white_level`` linearly to 255."""
    return (255 * np.minimum(np.arange(2**16) / white_level, 1)).round().astype(np.uint8)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = cv2.transpose(pixels)
    # cv2.flip's codes: 1 is horizontal, 0 is vertical, and -1 is both.
    flip_code = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if flip_code is None else cv2.flip(pixels, flip_code)


def resize_pixels(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize an ``(H, W, 3)`` array."""
    # Bilinear sampling aliases when it shrinks by much, and area sampling is slow.
    shrinks = pixels.shape[1] > 1.5 * width
    return cv2.resize(
        pixels, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    )
