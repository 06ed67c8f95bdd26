"""Inference: every branch's scores for common regions, averaged over augmented copies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops import (
    BatchFeatures,
    Instances,
    RaggedLayout,
    ScoredRegions,
    area,
    clip_boxes,
    make_image_box,
    project_boxes,
    score_by_overlap,
    upload,
)
from ..utils.errors import InputError
from .head_inputs import get_proposals, make_empty_samples, project_to_input


class AugmentedBatch(NamedTuple):
    """One augmented copy of a batch: its backbone features and its ``(N, C, H, W)`` views."""

    features: BatchFeatures
    views: Sequence[Tensor]


class Branch(NamedTuple):
    """A head, and the views that it reads."""

    head: Any
    views: slice


class RegionScorer:
    """Scores one batch.

    Args:
        copies: The augmented copies of the batch. The first supplies the proposals.
        shapes: The original images' ``(height, width)``.
    """

    def __init__(self, copies: Sequence[AugmentedBatch], shapes: Sequence[tuple[int, int]]) -> None:
        self.copies, self.shapes, self.features = copies, shapes, copies[0].features

    def score_proposals(
        self, branches: Sequence[Branch], rescore_topk: int = 0, area_exponent: float = 0.0
    ) -> list[ScoredRegions]:
        """Score the proposals with heads that have ``score_regions``.

        Args:
            branches: V of them.
            rescore_topk: If not 0, score only this many, where the first branch has moved them.
            area_exponent: Multiply each score by this power of its box's fraction of the image.
        """
        proposals = get_proposals(self.features)
        layout = RaggedLayout([len(boxes) for boxes in proposals], self.features.device)
        regions = upload(torch.cat(proposals), layout.device)
        if rescore_topk:
            boxes, scores = self._score(branches[:1], regions, layout, area_exponent)
            regions, layout = _select_top_regions(boxes[0], scores[0], layout, rescore_topk)
        outputs = self._score(branches, regions, layout, area_exponent)
        return self._pack(*(x.cpu().split(layout.counts, 1) for x in outputs))

    def score_points(self, branches: Sequence[Branch]) -> list[ScoredRegions]:
        """Score the points of heads that have ``score_points``. Each copy adds its own points."""
        all_boxes, all_scores = [], []
        copies = [self._score_points(branches, copy) for copy in self.copies]
        for shape, *outputs in zip(self.shapes, *copies):
            boxes, scores = (torch.cat(field, 1).cpu() for field in zip(*outputs))
            all_boxes.append(clip_boxes(boxes, shape)[:, :, None])
            all_scores.append(scores)
        return self._pack(all_boxes, all_scores)

    def score_detections(self, branches: Sequence[Branch], num_classes: int) -> list[ScoredRegions]:
        """Score the union of the detections of heads that have only mmdet's ``predict``."""
        outputs = [self._predict(branch, copy) for branch in branches for copy in self.copies]
        all_boxes, all_scores = [], []
        for shape, *detections in zip(self.shapes, *outputs):
            # With the image's own box, there is a region even if nothing was detected.
            regions = torch.cat([make_image_box(shape), *(x.boxes for x in detections)])
            scores = torch.stack([score_by_overlap(regions, x, num_classes) for x in detections])
            all_scores.append(scores.unflatten(0, (len(branches), -1)).mean(1))
            all_boxes.append(clip_boxes(regions, shape)[:, None].expand(len(branches), -1, 1, 4))
        return self._pack(all_boxes, all_scores)

    def _score(
        self, branches: Sequence[Branch], regions: Tensor, layout: RaggedLayout, exponent: float
    ) -> tuple[Tensor, Tensor]:
        """``(V, R, K, 4)`` boxes and ``(V, R, C)`` scores of regions, in original pixels."""
        outputs = []
        for features, views in self.copies:
            homographies, samples = features.homographies, make_empty_samples(features)
            inputs = layout.split(
                project_to_input(regions, layout, homographies, features.input_shapes)
            )
            results = [head.score_regions(views[read], inputs, samples) for head, read in branches]
            boxes, scores = map(torch.stack, zip(*results))
            inverses = layout.broadcast(np.linalg.inv(homographies))
            outputs.append((project_boxes(boxes, inverses[:, None]), scores))
        boxes, scores = (torch.stack(field).mean(0) for field in zip(*outputs))
        shapes = layout.broadcast(np.array(self.shapes))[:, None]
        boxes = clip_boxes(boxes, shapes)
        return boxes, scores * (area(boxes) / shapes.prod(2)) ** exponent

    def _score_points(
        self, branches: Sequence[Branch], copy: AugmentedBatch
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each image's ``(V, P, 4)`` boxes in original pixels, and ``(V, P, C)`` scores."""
        samples = make_empty_samples(copy.features)
        outputs = [
            head.score_points([maps.float() for maps in copy.views[read]], samples)
            for head, read in branches
        ]
        for inverse, *views in zip(np.linalg.inv(copy.features.homographies), *outputs):
            if len({len(boxes) for boxes, _ in views}) > 1:
                raise InputError('With a dense head, all of model.neck.views need one stride.')
            boxes, scores = map(torch.stack, zip(*views))
            yield project_boxes(boxes, inverse), scores

    def _predict(self, branch: Branch, copy: AugmentedBatch) -> list[Instances]:
        """Each image's detections, in original pixels and on the CPU."""
        feats = tuple(maps.float() for maps in copy.views[branch.views])
        results = branch.head.predict(feats, make_empty_samples(copy.features))
        return [
            Instances(
                project_boxes(x.bboxes.float(), inverse).cpu(),
                x.labels.cpu(),
                x.scores.float().cpu(),
            )
            for x, inverse in zip(results, np.linalg.inv(copy.features.homographies))
        ]

    def _pack(self, boxes: Sequence[Tensor], scores: Sequence[Tensor]) -> list[ScoredRegions]:
        return [
            ScoredRegions(outputs[0], outputs[1], shape, image.get_maps(), image.cell_homography)
            for image, shape, *outputs in zip(self.features.images, self.shapes, boxes, scores)
        ]


def _select_top_regions(
    boxes: Tensor, scores: Tensor, layout: RaggedLayout, count: int
) -> tuple[Tensor, RaggedLayout]:
    """Each image's ``count`` best of ``(R, K, 4)`` boxes, each for its best class."""
    top_scores, labels = scores.max(1)
    boxes = boxes.expand(*scores.shape, 4).take_along_dim(labels[:, None, None], 1)[:, 0]
    selected = RaggedLayout(np.minimum(layout.counts, count).tolist(), layout.device)
    columns = selected.unpad(layout.pad(top_scores, -1).topk(selected.max_count).indices)
    return layout.pad(boxes)[selected.image_indices, columns], selected
