"""From scored regions to detections."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.ops import batched_nms, nms

from .boxes import compute_containment, iou, vote_boxes
from .structures import Instances


@dataclass(frozen=True)
class DetectionPostprocessor:
    """Per-class NMS of one image's ``(R, C, 4)`` boxes and ``(R, C)`` scores.

    Args:
        nms_iou: A box that overlaps a better one of its class by more is dropped.
        max_per_img: The maximum number of detections.
        nms_pre: The maximum number of (region, class) pairs that enter NMS.
        vote_iou: If given, a kept box moves to the mean of those that overlap it this much.
        containment_penalty: The fraction of its score that a box loses when it lies in a better
            one of its class, or contains one: parts and groups survive NMS otherwise.
    """

    nms_iou: float = 0.3
    max_per_img: int = 100
    nms_pre: int = 4000
    vote_iou: float | None = None
    containment_penalty: float = 0.0

    def detect(self, boxes: Tensor, scores: Tensor) -> Instances:
        """The detections of all classes, best first."""
        top_scores, indices = scores.flatten().topk(min(self.nms_pre, scores.numel()))
        regions, labels = indices // scores.shape[1], indices % scores.shape[1]
        candidates = Instances(boxes[regions, labels], labels, top_scores)
        kept = batched_nms(candidates.boxes, top_scores, labels, self.nms_iou)
        return self._refine(candidates, kept)

    def localize(
        self, boxes: Tensor, scores: Tensor, tags: Sequence[int], score_ratio: float = 1.0
    ) -> Instances:
        """Each tag's top box, and those that score over ``score_ratio`` times as much."""
        parts = []
        for tag in tags:
            top_scores, regions = scores[:, tag].topk(min(self.nms_pre, len(scores)))
            candidates = Instances.from_label(tag, boxes[regions, tag], top_scores)
            min_score = score_ratio * float(top_scores[0])
            # Refining only lowers scores, so the boxes below min_score need no NMS.
            count = max(int((top_scores > min_score).sum()), 1)
            kept = nms(candidates.boxes[:count], top_scores[:count], self.nms_iou)
            instances = self._refine(candidates, kept)
            parts.append(instances.select(slice(max(int((instances.scores > min_score).sum()), 1))))
        return Instances.concat(parts)

    def select_top_boxes(self, boxes: Tensor, scores: Tensor) -> Instances:
        """Each class's top box, however low it scores."""
        top_scores, regions = scores.max(0)
        labels = torch.arange(len(top_scores), device=scores.device)
        top_boxes = boxes[regions, labels]
        if self.vote_iou is not None:
            weights = scores.T[:, None] ** 2
            top_boxes = vote_boxes(
                top_boxes[:, None], boxes.transpose(0, 1), weights, self.vote_iou
            )
        return Instances(top_boxes.view(-1, 4), labels, top_scores)

    def _refine(self, candidates: Instances, kept: Tensor) -> Instances:
        """Apply box voting and the containment penalty to the candidates that NMS has kept."""
        boxes, labels, scores = candidates.select(kept[: self.max_per_img])
        if self.vote_iou is not None:
            weights = (labels[:, None] == candidates.labels) * candidates.scores**2
            boxes = vote_boxes(boxes, candidates.boxes, weights, self.vote_iou)
        if not self.containment_penalty or len(boxes) < 2:
            return Instances(boxes, labels, scores)
        containment = compute_containment(boxes, boxes) * (labels[:, None] == labels)
        scores = scores * (1 - self.containment_penalty * containment.triu(1).amax(0) ** 2)
        return Instances(boxes, labels, scores).select(scores.argsort(descending=True, stable=True))


def score_by_overlap(regions: Tensor, detections: Instances, num_classes: int) -> Tensor:
    """``(R, C)`` scores of ``(R, 4)`` regions: the best product of a detection's score and IoU.

    It puts detectors that have no regions in common on common regions.
    """
    products = iou(regions, detections.boxes) * detections.scores
    scores = regions.new_zeros(len(regions), num_classes)
    return scores.scatter_reduce(1, detections.labels.expand_as(products), products, 'amax')
