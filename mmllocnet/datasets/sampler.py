"""The order of the training images."""

import math
from collections.abc import Iterator, Sized
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from mmdet.registry import DATA_SAMPLERS
from mmengine.dataset import DefaultSampler
from torch.utils.data import BatchSampler

from ..utils.images import read_image_shape

_ASPECT_GROUPS: WeakKeyDictionary[Any, np.ndarray] = WeakKeyDictionary()


def get_aspect_groups(dataset: Any) -> np.ndarray:
    """An integer for each image that rises with its aspect ratio, in steps of about 9%."""
    if dataset not in _ASPECT_GROUPS:
        paths = (dataset.get_data_info(index)['img_path'] for index in range(len(dataset)))
        heights, widths = np.transpose(list(map(read_image_shape, paths)))
        _ASPECT_GROUPS[dataset] = np.round(8 * np.log2(widths / heights)).astype(int)
    return _ASPECT_GROUPS[dataset]


@DATA_SAMPLERS.register_module()
class RepeatingSampler(DefaultSampler):
    """Shuffles, and repeats the dataset until an epoch has ``min_samples``."""

    def __init__(self, dataset: Sized, min_samples: int = 0, seed: int | None = None) -> None:
        super().__init__(dataset, shuffle=True, seed=seed)
        self.num_samples = math.ceil(max(len(dataset), min_samples) / self.world_size)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed((self.seed * 1009 + self.epoch) % 2**63)
        total = self.num_samples * self.world_size
        passes = range(math.ceil(total / len(self.dataset)))
        order = torch.cat([torch.randperm(len(self.dataset), generator=generator) for _ in passes])
        return iter(order[self.rank : total : self.world_size].tolist())


@DATA_SAMPLERS.register_module()
class SimilarShapeBatchSampler(BatchSampler):
    """Regroups each window of ``MAX_WINDOW`` batches by aspect ratio, so that little is padded."""

    MAX_WINDOW = 32

    sampler: Any

    def __init__(self, sampler: DefaultSampler, batch_size: int) -> None:
        super().__init__(sampler, batch_size, drop_last=False)

    def __iter__(self) -> Iterator[list[int]]:
        groups, size = get_aspect_groups(self.sampler.dataset), self.batch_size
        # A window longer than the dataset would put the repeats of an image in one batch.
        window_size = size * int(np.clip(len(groups) // size, 1, self.MAX_WINDOW))
        rng = np.random.default_rng([self.sampler.seed, self.sampler.epoch])
        order = np.array(list(self.sampler))
        for window in np.split(order, range(window_size, len(order), window_size)):
            window = window[np.argsort(groups[window], kind='stable')]
            for start in rng.permutation(range(0, len(window), size)):
                yield window[start : start + size].tolist()
