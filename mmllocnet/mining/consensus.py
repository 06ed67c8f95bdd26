"""Re-localisation between rounds: each view is supervised by the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..ops import DetectionPostprocessor, Instances, ScoredRegions, iou
from ..utils.errors import InputError


@TASK_UTILS.register_module()
@dataclass
class Consensus:
    """The next round's instances of each view, from the mean output of its teachers.

    Args:
        average: ``'scores'`` averages each region's scores and then localises. ``'boxes'``
            averages each teacher's top box.
        teachers: ``'others'`` is co-training; ``'self'`` is self-training.
        score_ratio: With ``'scores'``, boxes that score over this fraction of a tag's top box
            are instances too. 1 keeps one per tag.
        containment_penalty: Replaces the postprocessor's. With 1, no instance lies in another: a
            part would be learned as an object, and find more parts in the next round.
    """

    average: Literal['scores', 'boxes'] = 'scores'
    teachers: Literal['others', 'self'] = 'others'
    score_ratio: float = 1.0
    containment_penalty: float | None = None

    def __post_init__(self) -> None:
        if self.average not in ('scores', 'boxes') or self.teachers not in ('others', 'self'):
            raise InputError(
                f"{self}: average is 'scores' or 'boxes', teachers 'others' or 'self'."
            )

    def __call__(
        self, scored: ScoredRegions, tags: Sequence[int], postprocessor: DetectionPostprocessor
    ) -> list[Instances]:
        if self.containment_penalty is not None:
            postprocessor = replace(postprocessor, containment_penalty=self.containment_penalty)
        views = range(len(scored.scores))
        pseudo_instances = []
        for view in views:
            others = [other for other in views if other != view]
            teachers = others if others and self.teachers == 'others' else [view]
            if self.average == 'scores':
                pseudo_instances.append(
                    postprocessor.localize(*scored.average_views(teachers), tags, self.score_ratio)
                )
            else:
                top_boxes = [
                    postprocessor.localize(*scored.average_views([teacher]), tags)
                    for teacher in teachers
                ]
                boxes, labels, scores = map(torch.stack, zip(*top_boxes))
                pseudo_instances.append(Instances(boxes.mean(0), labels[0], scores.mean(0)))
        return pseudo_instances


def compute_view_agreement(scored: ScoredRegions, tags: Sequence[int]) -> Tensor:
    """``(T,)``: for each tag, the mean IoU between the top boxes of two different views."""
    views = len(scored.scores)
    index = torch.tensor(tags, dtype=torch.long)
    boxes = scored.boxes.expand(*scored.scores.shape, 4)
    regions = scored.scores[:, :, index].argmax(1)
    top_boxes = boxes[torch.arange(views)[:, None], regions, index].transpose(0, 1)
    first, second = torch.triu_indices(views, views, int(views > 1))
    return iou(top_boxes, top_boxes)[:, first, second].mean(1)
