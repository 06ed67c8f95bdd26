"""Reaching through MMEngine's dataset wrappers, without reading any file again."""

import copy
from collections.abc import Sequence
from typing import Any

from mmengine.dataset import Compose, ConcatDataset

from ..utils.configs import find_leaf_datasets
from .pipeline import build_pipeline


def unwrap_datasets(dataset: Any) -> list[Any]:
    """The datasets inside any concatenating, repeating or balancing wrappers, in order."""
    if isinstance(dataset, ConcatDataset):
        return [leaf for part in dataset.datasets for leaf in unwrap_datasets(part)]
    return unwrap_datasets(dataset.dataset) if hasattr(dataset, 'dataset') else [dataset]


def copy_with_pipeline(dataset: Any, pipeline: Sequence[Any]) -> Any:
    """A dataset that shares the records of an unwrapped one, and has another pipeline."""
    dataset = copy.copy(dataset)
    dataset.pipeline = Compose(build_pipeline(pipeline))
    return dataset


def rebuild_pipelines(dataset: Any, dataset_cfg: dict[str, Any]) -> None:
    """Give a built dataset the pipelines that its edited config has."""
    for leaf, leaf_cfg in zip(unwrap_datasets(dataset), find_leaf_datasets(dataset_cfg)):
        leaf.pipeline = Compose(build_pipeline(leaf_cfg['pipeline']))
