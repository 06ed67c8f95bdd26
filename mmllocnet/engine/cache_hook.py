"""Filling the caches before the work that needs them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dataset import Compose
from mmengine.dist import barrier
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.model import BaseTTAModel
from mmengine.runner import BaseLoop, Runner

from ..datasets import GenerateProposals, PackTagInputs
from ..datasets.feature_cache import LoadCachedFeatures, is_random
from ..datasets.wrappers import unwrap_datasets
from ..utils.cache import compute_hash, get_cache_root
from ..utils.errors import InputError
from ..utils.parallel import get_rank_shard, show_progress, thread_map
from .acceleration_hook import get_detector
from .scorer import map_dataset, sort_by_shape

# Features stay on a GPU while this fraction of its memory is free.
MIN_FREE_GPU_FRACTION = 0.5


@HOOKS.register_module()
class CacheHook(Hook):
    """Computes missing proposals and, for a frozen backbone, features, on all cores.

    Args:
        features: Cache the backbone's maps, and load them in the data pipeline in place of the
            images. The pipelines must have no randomness.
    """

    def __init__(self, features: bool = False) -> None:
        self.features = features

    def before_run(self, runner: Runner) -> None:
        # Here, so that a refusal comes before an earlier run's results are removed.
        if self.features and isinstance(runner._train_loop, BaseLoop):
            _check_cacheable(runner, _list_training_datasets(runner))

    def before_train(self, runner: Runner) -> None:
        is_in_process = runner.train_dataloader.num_workers == 0
        datasets = _list_training_datasets(runner)
        # Mining needs the same proposals as training.
        datasets = datasets if self.features else unwrap_datasets(runner.train_loop.scorer.dataset)
        self._fill(runner, datasets, self.features, is_in_process)

    def before_test(self, runner: Runner) -> None:
        features = self.features and not isinstance(runner.model, BaseTTAModel)
        datasets = unwrap_datasets(runner.test_dataloader.dataset)
        if features:
            _check_cacheable(runner, datasets)
        self._fill(runner, datasets, features, False)

    def _fill(self, runner: Runner, datasets: list[Any], features: bool, resident: bool) -> None:
        if features:
            model = get_detector(runner)
            model_hash = compute_model_hash(model, runner.cfg.get('model', {}))
            for dataset in datasets:
                indices = get_rank_shard(range(len(dataset)))
                fill_feature_cache(model, model_hash, dataset, indices, resident)
        else:
            for dataset in datasets:
                if any(isinstance(x, GenerateProposals) for x in dataset.pipeline.transforms):
                    indices = get_rank_shard(range(len(dataset)))
                    items = thread_map(dataset.__getitem__, indices)
                    for _ in show_progress(items, 'Proposals', len(indices)):
                        pass
        barrier()


def _list_training_datasets(runner: Runner) -> list[Any]:
    """Those of the dataloader and, if mining has its own pipeline, those of mining."""
    wrappers = runner.train_dataloader.dataset, runner.train_loop.scorer.dataset
    return list(dict.fromkeys(leaf for wrapper in wrappers for leaf in unwrap_datasets(wrapper)))


def _check_cacheable(runner: Runner, datasets: list[Any]) -> None:
    extractor = getattr(get_detector(runner), 'feature_extractor', None)
    if extractor is None or not extractor.is_frozen:
        remedy = 'Freeze the whole backbone of an MLLocNet'
    elif not all(isinstance(x.pipeline.transforms[-1], PackTagInputs) for x in datasets):
        remedy = 'End the pipeline with PackTagInputs'
    elif any(map(is_random, datasets)):
        remedy = 'The pipeline is random: remove those steps (model.flip_prob flips cached maps)'
    else:
        return
    raise InputError(
        f'Features cannot be cached. {remedy}, or set default_hooks.cache.features=False.'
    )


def compute_model_hash(model: Any, config: dict[str, Any]) -> str:
    """A hash of all that the model's features depend on."""
    extractor = model.feature_extractor
    return compute_hash(
        [config.get(key) for key in ('backbone', 'data_preprocessor')],
        extractor.proposal_generator,
        extractor.storage_dtype,
        extractor.runtime,
        *model.backbone.parameters(),
        *model.backbone.buffers(),
    )


def _insert_feature_loader(dataset: Any, model_hash: str) -> LoadCachedFeatures:
    *steps, pack = dataset.pipeline.transforms
    if isinstance(steps[0], LoadCachedFeatures):
        steps = steps[0].transforms.transforms
    loader = LoadCachedFeatures(steps, model_hash)
    dataset.pipeline = Compose([loader, pack])
    return loader


def fill_feature_cache(
    model: Any, model_hash: str, dataset: Any, indices: Sequence[int], resident: bool = False
) -> None:
    """Cache these images' features, and make the dataset's pipeline load them."""
    loader, device = _insert_feature_loader(dataset, model_hash), model.data_preprocessor.device
    model.eval()

    def fill(indices: Sequence[int], batch: dict[str, Any]) -> Iterator[tuple[int, bool]]:
        """Each image's size in bytes, and whether it is now cached."""
        images = model.feature_extractor(batch['inputs'], batch['data_samples']).images
        keep_resident = resident and _has_free_gpu_memory(device)
        for index, sample, image in zip(indices, batch['data_samples'], images):
            entry = dataset.get_data_info(index), sample.ori_shape, image
            is_stored = 'features' in sample or loader.store(*entry)
            if keep_resident:
                loader.keep_resident(*entry, device)
            yield sum(tokens.nbytes for tokens in image.tokens), is_stored or keep_resident

    indices = sort_by_shape(dataset, indices, device)
    results = map_dataset(fill, dataset, indices, model.data_preprocessor)
    for position, (size, is_cached) in enumerate(show_progress(results, 'Features', len(indices))):
        if position == 0:
            print_log(
                f'The cache of these {len(indices)} images takes about '
                f'{size * len(indices) / 1e9:.2f} GB in {get_cache_root()}',
                'current',
            )
        if not is_cached:
            break


def _has_free_gpu_memory(device: torch.device) -> bool:
    if device.type != 'cuda':
        return False
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    return free_bytes > MIN_FREE_GPU_FRACTION * total_bytes
