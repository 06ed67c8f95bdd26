"""A pipeline step that replaces an image by its cached backbone features."""

import pickle
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.dataset import Compose

from ..ops import ImageFeatures
from ..utils.cache import DiskCache, compute_file_hash
from .transforms import Results, TagTransform

_EMPTY_IMAGE = np.zeros((0, 0, 3), np.uint8)
_PROPOSAL_FIELDS = ('proposals', 'proposal_scores')


class LoadCachedFeatures(TagTransform):
    """Adds ``features`` on a hit, without opening the image, and runs ``transforms`` on a miss.

    Args:
        transforms: The steps from loading to before packing. They must have no randomness.
        model_hash: Identifies all else that the features depend on.
    """

    def __init__(self, transforms: Sequence[Any], model_hash: str) -> None:
        self.transforms = Compose(list(transforms))
        steps = [(getattr(x, 'config', x), getattr(x, 'generator', None)) for x in transforms]
        self.cache = DiskCache('features', model_hash, steps)
        self._resident: dict[str, tuple[tuple[int, int], ImageFeatures]] = {}

    def transform(self, results: Results) -> Results:
        entry = self._load(_make_key(results))
        if entry is None:
            return self.transforms(results)
        shape, features = entry
        return dict(
            results,
            img=_EMPTY_IMAGE,
            features=features,
            ori_shape=shape,
            img_shape=features.input_shape,
            homography_matrix=features.homography,
            scale_factor=tuple(np.abs(features.homography.diagonal()[:2]).tolist()),
        )

    def store(self, info: Results, shape: tuple[int, int], features: ImageFeatures) -> bool:
        """Store the features of a data info's image of ``(height, width)``, if there is room."""
        tensors = {str(level): tokens for level, tokens in enumerate(features.tokens)}
        tensors['shapes'] = torch.tensor([shape, features.input_shape, *features.grid_shapes])
        tensors['homography'] = torch.tensor(features.homography)
        if 'proposals' not in info:
            tensors.update(_get_proposal_fields(features))
        return self.cache.store(_make_key(info), tensors)

    def keep_resident(
        self, info: Results, shape: tuple[int, int], features: ImageFeatures, device: torch.device
    ) -> None:
        """Serve these features from the memory of ``device`` from now on."""
        # Copies, so that no entry keeps its whole batch or its file alive.
        tokens = [x.to(device, copy=True) for x in features.tokens]
        fields: dict[str, Any] = {k: x.clone() for k, x in _get_proposal_fields(features).items()}
        features = replace(features, tokens=tokens, **fields)
        self._resident[_make_key(info)] = shape, features

    def _load(self, key: str) -> tuple[tuple[int, int], ImageFeatures] | None:
        if key in self._resident:
            return self._resident[key]
        if (tensors := self.cache.load(key)) is None:
            return None
        shape, input_shape, *grid_shapes = map(tuple, tensors['shapes'].tolist())
        tokens = [tensors[str(level)] for level in range(len(grid_shapes))]
        homography = tensors['homography'].numpy().copy()
        proposal_fields = map(tensors.get, _PROPOSAL_FIELDS)
        return shape, ImageFeatures(tokens, grid_shapes, homography, input_shape, *proposal_fields)


def _get_proposal_fields(features: ImageFeatures) -> dict[str, torch.Tensor]:
    fields = {name: getattr(features, name) for name in _PROPOSAL_FIELDS}
    return {name: value for name, value in fields.items() if value is not None}


def _make_key(info: Results) -> str:
    # An image whose dataset brings its proposals is stored without any.
    return compute_file_hash(info['img_path']) + '-bare' * ('proposals' in info)


def is_random(dataset: Any) -> bool:
    """Whether a dataset's pipeline draws a random number, or gives two inputs for one image."""

    def get_generator_states() -> bytes:
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
        )

    states, inputs = get_generator_states(), dataset[0]['inputs']
    return states != get_generator_states() or not torch.equal(inputs, dataset[0]['inputs'])
