"""Editing nested configs."""

import copy
from collections.abc import Iterator
from typing import Any


def iter_nested_dicts(config: Any) -> Iterator[dict[str, Any]]:
    """Every dict in a structure of dicts, lists and tuples, outermost first."""
    if isinstance(config, dict):
        yield config
        config = list(config.values())
    if isinstance(config, list | tuple):
        for item in config:
            yield from iter_nested_dicts(item)


def find_leaf_datasets(config: Any) -> list[dict[str, Any]]:
    """The configs of the datasets in a dataloader's, looking through any wrappers."""
    return [part for part in iter_nested_dicts(config) if 'pipeline' in part]


def with_ground_truth(dataset_cfg: dict[str, Any], pipeline: Any = ()) -> dict[str, Any]:
    """The config of the same images in test mode."""
    dataset_cfg = copy.deepcopy(dataset_cfg)
    for part in find_leaf_datasets(dataset_cfg):
        part.update(test_mode=True, pipeline=pipeline)
    return dataset_cfg
