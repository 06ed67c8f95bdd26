"""The ``Runner`` of training and evaluation."""

import copy
from typing import Any

from mmengine.runner import Runner
from torch.utils.data import DataLoader


class _SharedDatasetConfig(dict[str, Any]):
    """A dataloader's config whose deep copy, which the Runner makes, has the same dataset."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), {**memo, id(self['dataset']): self['dataset']})


class PrebuiltDatasetRunner(Runner):
    """Uses datasets that are already built, while ``cfg`` keeps their dicts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._prebuilt_datasets: list[tuple[dict[str, Any], Any]] = []
        super().__init__(*args, **kwargs)

    def add_dataset(self, dataset_cfg: dict[str, Any], dataset: Any) -> None:
        """Use ``dataset`` in each dataloader that is configured with ``dataset_cfg``."""
        self._prebuilt_datasets.append((dataset_cfg, dataset))

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader:
        if isinstance(dataloader, dict):
            dataset = dataloader['dataset']
            dataset = next((x for cfg, x in self._prebuilt_datasets if cfg == dataset), dataset)
            if not isinstance(dataset, dict):
                dataloader = _SharedDatasetConfig(dataloader, dataset=dataset)
        return Runner.build_dataloader(dataloader, *args, **kwargs)

    def dump_config(self) -> None:
        """Write nothing: MMEngine would replace any file of the config's name in the work dir."""
