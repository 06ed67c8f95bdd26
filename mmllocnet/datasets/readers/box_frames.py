"""Mapping ground-truth boxes from the frame that a label file declares to the upright image."""

import math
from collections.abc import Sequence

from ...utils.decoders import open_image
from ...utils.errors import InputError, raise_together
from ...utils.images import read_image_shape
from ...utils.parallel import show_progress
from .catalog import NORMALIZED_SHAPE, Record

# How far a resized image's side may be from the exact ratio, or a box outside its frame.
_TOLERANCE_PIXELS = 1.5


def align_boxes(records: Sequence[Record], allow_transform: bool = True) -> list[Record]:
    """Return ``records`` with their boxes in the upright images' pixels. It reads only headers.

    Args:
        allow_transform: Rescale and rotate boxes. If False, a differing size is refused.

    Raises:
        InputError: A declared size is not the image's, nor a resized or unrotated copy's.
    """
    aligned_records, problems = [], []
    for record in show_progress(records, 'Checking image sizes'):
        try:
            aligned_records.append(_align_record(record, allow_transform))
        except InputError as error:
            problems.append(f'{record.path}: {error}')
    raise_together('Boxes that do not fit their images', problems)
    return aligned_records


def _align_record(record: Record, allow_transform: bool) -> Record:
    if not record.instances or record.declared_shape is None:
        return record
    try:
        shape = read_image_shape(record.path)
    except InputError:
        # check_images reports all missing and broken images together.
        return record
    if record.declared_shape == shape:
        return record
    height, width = record.declared_shape
    mismatch = f'the labels declare {width:g}x{height:g}, but the image is {shape[1]}x{shape[0]}'
    if not allow_transform:
        raise InputError(f'{mismatch}. Correct the label file, which the evaluator reads too.')
    boxes = [instance.box for instance in record.instances]
    if record.declared_shape == NORMALIZED_SHAPE or _have_same_ratio((height, width), shape):
        orientation = 1
    else:
        with open_image(record.path) as decoder:
            orientation = decoder.orientation
        if orientation < 5 or not _have_same_ratio((width, height), shape):
            raise InputError(f'{mismatch}. Use the image that was labelled, or correct the size.')
    # Some tools declare one frame and draw in another, which shows where a box exceeds the first.
    if record.declared_shape != NORMALIZED_SHAPE and any(
        max(x2 - width, y2 - height) > _TOLERANCE_PIXELS for _, _, x2, y2 in boxes
    ):
        raise InputError(f'{mismatch}, and a box exceeds the declared size. Correct the size.')
    instances = tuple(
        instance._replace(box=_transform_box(box, (height, width), shape, orientation))
        for instance, box in zip(record.instances, boxes)
    )
    return record._replace(instances=instances, declared_shape=shape)


def _have_same_ratio(first_shape: Sequence[float], second_shape: Sequence[float]) -> bool:
    small, large = sorted((first_shape, second_shape), key=math.prod)
    scale = max(small) / max(large)
    return all(abs(a - b * scale) <= _TOLERANCE_PIXELS for a, b in zip(small, large))


def _transform_box(
    box: Sequence[float], source_shape: Sequence[float], shape: Sequence[int], orientation: int
) -> tuple[float, ...]:
    """Map ``box`` from a stored frame of ``source_shape`` to an upright one of ``shape``.

    ``orientation`` is 1, or one of the EXIF orientations 5 to 8, which transpose the image.
    """
    x1, y1, x2, y2 = box
    height, width = source_shape
    if orientation >= 5:
        x1, y1, x2, y2, height, width = y1, x1, y2, x2, width, height
    if orientation in (6, 7):
        x1, x2 = width - x2, width - x1
    if orientation in (7, 8):
        y1, y2 = height - y2, height - y1
    x_scale, y_scale = shape[1] / width, shape[0] / height
    return x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale
