"""Choosing the input resolution from the size of the objects that the miner finds."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config
from mmengine.dataset import ConcatDataset
from mmengine.logging import print_log
from mmengine.runner import set_random_seed

from ..datasets.wrappers import copy_with_pipeline, unwrap_datasets
from ..engine.acceleration_hook import accelerate_detector
from ..engine.cache_hook import compute_model_hash, fill_feature_cache
from ..engine.scorer import DatasetScorer
from ..ops import area
from ..utils.configs import find_leaf_datasets, iter_nested_dicts
from ..utils.images import read_image_shape

# With fewer of the original's pixels along a patch, more patches show nothing new.
MIN_PATCH_PIXELS = 9
_MIN_IMAGES, _MIN_IMAGES_PER_CLASS = 64, 8
# The miner's smallest boxes are about a cell, so a smaller estimate is only an upper bound.
_MIN_RELIABLE_CELLS = 2.5
_MAX_STEP = 4


def find_resize_steps(config: Any) -> list[dict[str, Any]]:
    """The distinct ``ResizeToPatches`` dicts in ``config``."""
    steps = (x for x in iter_nested_dicts(config) if x.get('type') == 'ResizeToPatches')
    return list({id(step): step for step in steps}.values())


def apply_resolution_factor(cfg: Config | dict[str, Any], factor: int) -> None:
    """Give every ``num_patches`` this ``factor`` in place of any other, and record the choice."""
    for step in find_resize_steps(list(cfg.values())):
        step['num_patches'] = step['num_patches'] * factor // cfg.get('resolution_factor', 1)
    cfg.update(auto_resolution=None, resolution_factor=factor)


def select_resolution_factor(cfg: Config, dataset: Any, device: torch.device) -> int:
    """The multiple of the configured patches at which objects have ``object_cells`` to a side.

    It is limited by ``max_patches`` and by the images' own pixels. Both settings are in
    ``cfg.auto_resolution``.
    """
    steps = find_resize_steps(cfg.train_dataloader)
    miner = cfg.train_cfg.get('miner') or {}
    if not steps or not hasattr(
        TASK_UTILS.get(miner.get('type', 'HeatmapMiner')), 'find_instances'
    ):
        return 1
    indices = np.unique(np.linspace(0, len(dataset) - 1, 200, dtype=int)).tolist()
    shapes = [read_image_shape(dataset.get_data_info(index)['img_path']) for index in indices]
    native_patches = np.median(np.prod(shapes, 1)) / MIN_PATCH_PIXELS**2
    max_factor = int(min(native_patches, cfg.auto_resolution.max_patches) / steps[0]['num_patches'])
    if max_factor < 2:
        return 1

    model = MODELS.build(cfg.model).to(device).eval()
    model.init_weights()
    accelerate_detector(model)
    factor = 1
    while factor < max_factor:
        cells = _estimate_object_cells(cfg, model, dataset, factor)
        print_log(
            f'At {factor * steps[0]["num_patches"]} patches, objects are about {cells:.1f} '
            'patches wide',
            'current',
        )
        step = int(np.clip(round((cfg.auto_resolution.object_cells / cells) ** 2), 1, _MAX_STEP))
        factor = min(factor * step, max_factor)
        if step == 1 or cells >= _MIN_RELIABLE_CELLS:
            break
    return factor


def _estimate_object_cells(cfg: Config, model: Any, dataset: Any, factor: int) -> float:
    """The median over classes and images of the side of a tag's mined instances, in cells."""
    leaves = []
    for leaf, leaf_cfg in zip(unwrap_datasets(dataset), find_leaf_datasets(cfg.train_dataloader)):
        pipeline = copy.deepcopy(leaf_cfg['pipeline'])
        for step in find_resize_steps(pipeline):
            step['num_patches'] *= factor
        leaves.append(copy_with_pipeline(leaf, pipeline))
    scorer = DatasetScorer(model, leaves[0] if len(leaves) == 1 else ConcatDataset(leaves))
    images = scorer.sample(max(_MIN_IMAGES // model.num_classes, _MIN_IMAGES_PER_CLASS))
    if (cfg.default_hooks.get('cache') or {}).get('features'):
        model_hash, start = compute_model_hash(model, cfg.model), 0
        for leaf in leaves:
            indices = [i - start for i in images.indices if 0 <= i - start < len(leaf)]
            fill_feature_cache(model, model_hash, leaf, indices)
            start += len(leaf)

    set_random_seed(0)
    miner = TASK_UTILS.build({**cfg.train_cfg.miner, 'grouper': None})
    # Phase one has not been trained yet.
    miner.cue_weights = {**miner.cue_weights, 'phase_one': 0}
    miner.fit(images)
    sides = defaultdict(list)
    for boxes, labels, _ in images.map_images(miner.find_instances):
        for label in labels.unique().tolist():
            sides[label].append(float(area(boxes[labels == label]).median().sqrt()))
    return float(np.median([np.median(values) for values in sides.values()]))
