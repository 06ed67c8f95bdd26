"""Building pipelines in which boxes cannot lose their alignment with the image."""

import copy
from collections.abc import Sequence
from typing import Any

from mmcv import transforms as generic
from mmdet.datasets import transforms as stock
from mmdet.registry import TRANSFORMS
from mmengine.registry import DefaultScope

from ..utils.configs import iter_nested_dicts
from ..utils.errors import InputError
from ..utils.images import merge_bit_depths, validate_bit_depth
from .transforms import LoadUprightImage, ResizeToPatches

_LOAD_TYPES = ('LoadImageFromFile', 'mmdet.LoadImageFromFile', 'LoadUprightImage')
# They record a homography, or move no pixel.
_SAFE = (
    stock.LoadAnnotations,
    stock.Resize,
    stock.RandomFlip,
    stock.RandomCrop,
    stock.GeomTransform,
    stock.Pad,
    stock.ColorTransform,
    stock.PhotoMetricDistortion,
    stock.YOLOXHSVRandomAug,
    stock.CutOut,
    stock.RandomErasing,
    generic.RandomGrayscale,
)


def build_pipeline(steps: Sequence[Any]) -> list[Any]:
    """Build the steps, and refuse any that might move pixels without recording how.

    ``LoadImageFromFile`` becomes ``LoadUprightImage``. Configs keep the stock name because mmdet's
    inferencer looks for it.
    """
    steps = copy.deepcopy(list(steps))
    for step in _find_load_steps(steps):
        bit_depth = step.get('bit_depth')
        step.clear()
        step.update(type='LoadUprightImage', bit_depth=bit_depth)
    # Wrappers build their parts in the default scope, and mmcv's own record nothing.
    with DefaultScope.overwrite_default_scope('mmdet'):
        built = [TRANSFORMS.build(step) if isinstance(step, dict) else step for step in steps]
    _check_geometry(built)
    for step, config in zip(built, steps):
        if isinstance(config, dict):
            # For the feature cache's key: a step's repr need not show all of its settings.
            step.config = config
    for step, next_step in zip(built, built[1:]):
        if isinstance(step, LoadUprightImage) and isinstance(next_step, ResizeToPatches):
            step.enough_pixels = next_step.num_pixels
        elif isinstance(step, LoadUprightImage) and isinstance(next_step, generic.TestTimeAug):
            resizes = [x.transforms[0] for x in next_step.subroutines]
            pixel_counts = [x.num_pixels for x in resizes if isinstance(x, ResizeToPatches)]
            step.enough_pixels = max([step.enough_pixels, *pixel_counts])
    return built


def get_bit_depth(config: Any) -> int | None:
    """Return the largest ``bit_depth`` of the load steps in ``config``, or None."""
    steps = _find_load_steps(config)
    return merge_bit_depths(*(validate_bit_depth(step.get('bit_depth')) for step in steps))


def set_bit_depth(config: Any, bit_depth: int | None) -> None:
    """Give every load step in ``config`` this ``bit_depth``, unless it is None."""
    if bit_depth is not None:
        for step in _find_load_steps(config):
            step['bit_depth'] = bit_depth


def _find_load_steps(config: Any) -> list[dict[str, Any]]:
    return [step for step in iter_nested_dicts(config) if step.get('type') in _LOAD_TYPES]


def _check_geometry(step: Any) -> None:
    if isinstance(step, list | tuple):
        parts = list(step)
    else:
        parts = [
            vars(step)[key] for key in ('subroutines', 'transforms', 'resize') if key in vars(step)
        ][:1]
        if not (parts or isinstance(step, _SAFE) or getattr(step, 'records_homography', False)):
            raise InputError(
                f'{type(step).__name__} cannot be in the pipeline: it records no homography, so '
                'proposals would not follow the image. If it does, or moves no pixel, give '
                'its class `records_homography = True`.'
            )
    for part in parts:
        _check_geometry(part)
