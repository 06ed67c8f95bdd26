"""The one owner of each view's pseudo labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor

from ..mining import compute_view_agreement, object_heatmap
from ..ops import Instances, ScoredRegions
from .scorer import DatasetScorer

HEATMAP_SHAPE = 32, 32


class Localizations(NamedTuple):
    """What one stage finds in each training image, in the dataset's order.

    Attributes:
        stage: Its display name, such as ``'round 2'``.
        instances: In original pixels.
        shapes: The images' ``(height, width)``.
        agreement: The mean IoU between two views' top boxes, where there are views.
        heatmaps: After the last stage, ``(T, 32, 32)`` uint8 votes of the regions for each tag.
    """

    stage: str
    instances: Sequence[Instances]
    shapes: Sequence[tuple[int, int]]
    agreement: float | None = None
    heatmaps: Sequence[Tensor] = ()


def get_stage_name(stage: int) -> str:
    """The display name of stage 0, 1, ..."""
    return f'round {stage}' if stage else 'phase one'


class PseudoLabeler:
    """Mines the first round's pseudo labels, and derives each later round's from the views.

    Args:
        scorer: The model and the training images.
        miner: Maps an image's scored regions and tags to its initial instances.
        consensus: Maps them, with a postprocessor, to each view's next instances.
        weighted_loss: Keep each instance's score, which weights its loss. Otherwise it is 1.
        images_per_class: How many images a miner that has a ``fit`` method is fitted on.

    Attributes:
        round: The round that the pseudo labels are for; 0 before there are any.
        prompted_classes: Those whose names the miner has used as text prompts.
    """

    def __init__(
        self,
        scorer: DatasetScorer,
        miner: Any,
        consensus: Any,
        weighted_loss: bool = True,
        images_per_class: int = 100,
    ) -> None:
        self.scorer, self.miner, self.consensus = scorer, miner, consensus
        self.weighted_loss, self.images_per_class = weighted_loss, images_per_class
        self.round = 0
        self.prompted_classes: list[str] = []
        self._indices = {info['img_path']: index for index, info in enumerate(scorer.infos)}
        # For each image, each view's instances.
        self._instances: Sequence[Sequence[Instances]] = []

    def get_labels(self, img_path: str, view: int) -> InstanceData:
        """A view's pseudo labels for an image, in original pixels."""
        instances = self._instances[self._indices[img_path]][view]
        if not self.weighted_loss:
            instances = instances._replace(scores=torch.ones_like(instances.scores))
        return instances.to_instance_data()

    def advance(self) -> list[Localizations]:
        """Label the next round with the model as it is, and return what that pass has found."""
        self.round += 1
        return self._mine() if self.round == 1 else [self._relabel()]

    def localize(self) -> Localizations:
        """The final boxes, with heatmaps. The pseudo labels stay as they are."""

        def process(scored: ScoredRegions, tags: Sequence[int]) -> tuple[Any, ...]:
            boxes, scores = scored.average_views()
            heatmaps = torch.zeros(len(tags), *HEATMAP_SHAPE, dtype=torch.uint8)
            for heatmap, tag in zip(heatmaps, tags):
                values = object_heatmap(boxes[:, tag], scores[:, tag], scored.shape, HEATMAP_SHAPE)
                heatmap.copy_(255 * values)
            return self._summarize(scored, tags, self.round), heatmaps

        summaries, heatmaps = zip(*self.scorer.map(process, 'Localising', rescore=True))
        return self._collect(summaries, self.round)._replace(heatmaps=heatmaps)

    def _mine(self) -> list[Localizations]:
        if hasattr(self.miner, 'fit'):
            self.miner.fit(self.scorer.sample(self.images_per_class))
        if hasattr(self.miner, 'prompted_classes'):
            self.prompted_classes = self.miner.prompted_classes
            print_log(f'Class names used as prompts: {self.prompted_classes}', 'current')

        def process(scored: ScoredRegions, tags: Sequence[int]) -> tuple[Any, ...]:
            return self._summarize(scored, tags, stage=0), self.miner(scored, tags)

        summaries, instances = zip(*self.scorer.map(process, 'Mining'))
        self._instances = [[x] * self.scorer.model.num_views for x in instances]
        phase_one = self._collect(summaries, 0)
        return [phase_one, Localizations('mining', instances, phase_one.shapes)]

    def _relabel(self) -> Localizations:
        stage, postprocessor = self.round - 1, self.scorer.model.postprocessor

        def process(scored: ScoredRegions, tags: Sequence[int]) -> tuple[Any, ...]:
            return self._summarize(scored, tags, stage), self.consensus(scored, tags, postprocessor)

        summaries, self._instances = zip(*self.scorer.map(process, 'Localising'))
        return self._collect(summaries, stage)

    def _summarize(self, scored: ScoredRegions, tags: Sequence[int], stage: int) -> tuple[Any, ...]:
        """One image's instances, its shape, and each tag's view agreement."""
        ratio = self.consensus.score_ratio if stage else 1.0
        instances = self.scorer.model.postprocessor.localize(*scored.average_views(), tags, ratio)
        overlaps = compute_view_agreement(scored, tags).tolist() if len(scored.scores) > 1 else []
        return instances, scored.shape, overlaps

    def _collect(self, summaries: Sequence[tuple[Any, ...]], stage: int) -> Localizations:
        instances, shapes, overlaps = zip(*summaries)
        count = sum(map(len, overlaps))
        agreement = sum(map(sum, overlaps)) / count if count else None
        return Localizations(get_stage_name(stage), instances, shapes, agreement)

    def state_dict(self) -> dict[str, Any]:
        """A few tensors in the dataset's order, so that the data may move between runs."""
        counts = torch.tensor([[len(view.boxes) for view in image] for image in self._instances])
        instances = Instances.concat([view for image in self._instances for view in image])
        return dict(
            round=self.round,
            counts=counts,
            prompted_classes=self.prompted_classes,
            **instances._asdict(),
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of :meth:`state_dict`."""
        self.round, self._instances = state['round'], []
        self.prompted_classes = state.get('prompted_classes', [])
        if self.round:
            counts, views = state['counts'].flatten().tolist(), state['counts'].shape[1]
            # Copies, since the checkpoint is memory-mapped and will be deleted.
            fields = (state[name].cpu().clone().split(counts) for name in Instances._fields)
            flat = list(map(Instances._make, zip(*fields)))
            self._instances = [flat[i : i + views] for i in range(0, len(flat), views)]
