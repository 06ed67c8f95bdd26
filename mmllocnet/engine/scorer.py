"""Passes of a model over the training images, between stages and at the end."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from torch import Tensor

from ..datasets import get_data_infos
from ..datasets.sampler import get_aspect_groups
from ..ops import ImageMaps, ScoredRegions
from ..utils.batches import map_batches
from ..utils.parallel import gather_shards, get_rank_shard, show_progress
from .contract import CoTrainModel

T = TypeVar('T')
U = TypeVar('U')
ImageFunction = Callable[[ScoredRegions, Sequence[int]], T]
_FITTING_TITLE = 'Fitting the miner'


def map_dataset(
    function: Callable[[Sequence[int], dict[str, Any]], Iterable[T]],
    dataset: Any,
    indices: Sequence[int],
    preprocessor: Any,
) -> Iterator[T]:
    """Chain ``function(batch_indices, preprocessed_batch)`` over batches of a dataset, in order."""

    def process(items: list[tuple[int, Any]]) -> Iterable[T]:
        batch_indices, data = zip(*items)
        return function(batch_indices, preprocessor(pseudo_collate(data), False))

    return map_batches(lambda i: (i, dataset[i]), process, indices, preprocessor.device)


def sort_by_shape(dataset: Any, indices: Sequence[int], device: torch.device) -> Sequence[int]:
    """The indices in the order that pads the batches of :func:`map_dataset` least."""
    # On a CPU, a batch has one image.
    return indices if device.type == 'cpu' else sorted(indices, key=get_aspect_groups(dataset).item)


class DatasetScorer:
    """Scores the regions of a dataset's images with a model."""

    def __init__(self, model: CoTrainModel, dataset: Any) -> None:
        self.model, self.dataset = model, dataset
        self.infos = get_data_infos(dataset)

    @property
    def device(self) -> torch.device:
        """The model's."""
        return self.model.data_preprocessor.device

    def map(self, function: ImageFunction[T], title: str, rescore: bool = False) -> list[T]:
        """``function`` of every image's scored regions and tags. The ranks divide the work."""
        indices = sort_by_shape(self.dataset, range(len(self.infos)), self.device)
        score = partial(self.score, rescore=rescore)
        results = gather_shards(self.iterate(score, function, get_rank_shard(indices), title))
        return [results[position] for position in np.argsort(indices)]

    def score(
        self, inputs: Tensor, samples: list[DetDataSample], rescore: bool
    ) -> list[ScoredRegions]:
        """The model's output for one batch, with each image's path."""
        outputs = self.model.score_regions(inputs, samples, rescore=rescore)
        return [x._replace(img_path=sample.img_path) for x, sample in zip(outputs, samples)]

    def iterate(
        self,
        run_model: Callable[[Tensor, list[DetDataSample]], Iterable[U]],
        function: Callable[[U, Sequence[int]], T],
        indices: Sequence[int],
        title: str,
    ) -> Iterable[T]:
        """``function`` of some images' outputs and tags, in order and on this rank alone."""

        def process(batch_indices: Sequence[int], batch: dict[str, Any]) -> Iterable[T]:
            outputs = run_model(batch['inputs'], batch['data_samples'])
            return map(function, outputs, (self.infos[index]['tags'] for index in batch_indices))

        self.model.eval()
        results = map_dataset(process, self.dataset, indices, self.model.data_preprocessor)
        return show_progress(results, title, len(indices))

    def sample(self, images_per_class: int) -> 'ScoredSample':
        """As :meth:`ScoredSample.sample`, of all images."""
        # The same order in every run, so that what was cached for a sample is used again.
        order = np.random.default_rng(0).permutation(len(self.infos)).tolist()
        return ScoredSample(self, order).sample(images_per_class)


class ScoredSample:
    """The images on which a miner is fitted: an :class:`ImageSample`."""

    def __init__(self, scorer: DatasetScorer, indices: Sequence[int]) -> None:
        self.scorer, self.indices = scorer, indices
        self.classes = scorer.dataset.metainfo['classes']

    def __len__(self) -> int:
        return len(self.indices)

    def sample(self, images_per_class: int) -> 'ScoredSample':
        """Random images that give each class, and "no tag", that many if there are enough."""
        counts, indices = Counter[int](), []
        for index in self.indices:
            tags = self.scorer.infos[index]['tags'] or [-1]
            if any(counts[tag] < images_per_class for tag in tags):
                indices.append(index)
                counts.update(tags)
        return ScoredSample(self.scorer, indices)

    def map(self, function: ImageFunction[T]) -> Iterable[T]:
        """``function`` of each image's scored regions and tags, in order."""
        return self._iterate(partial(self.scorer.score, rescore=False), function, _FITTING_TITLE)

    def map_images(
        self, function: Callable[[ImageMaps, Sequence[int]], T], title: str = _FITTING_TITLE
    ) -> Iterable[T]:
        """Likewise without the scores, for a model with a ``feature_extractor``."""
        model: Any = self.scorer.model

        def extract(inputs: Tensor, samples: list[DetDataSample]) -> list[ImageMaps]:
            return [
                ImageMaps(sample.ori_shape, x.get_maps(), x.cell_homography, sample.img_path)
                for x, sample in zip(model.feature_extractor(inputs, samples).images, samples)
            ]

        return self._iterate(extract, function, title)

    def map_features(self, function: Callable[[Sequence[Tensor], Sequence[int]], T]) -> Iterable[T]:
        """Likewise of the backbone's maps alone."""
        return self.map_images(lambda image, tags: function(image.feats, tags))

    def _iterate(self, run_model: Any, function: Callable[..., T], title: str) -> Iterable[T]:
        indices = sort_by_shape(self.scorer.dataset, self.indices, self.scorer.device)
        return self.scorer.iterate(run_model, function, indices, title)
