"""The metrics on arrays. Each gives ``(C,)`` values in [0, 1], NaN for an absent class."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..ops import iou


class GroundTruth(NamedTuple):
    """One image's ground-truth ``(N, 4)`` boxes, ``(N,)`` labels and ``(N,)`` difficult flags."""

    boxes: np.ndarray
    labels: np.ndarray
    difficult: np.ndarray

    @classmethod
    def of(cls, instances: Sequence[dict[str, Any]]) -> 'GroundTruth':
        """From the ``instances`` of a data info."""
        boxes = np.array([item['bbox'] for item in instances], np.float32).reshape(-1, 4)
        labels = np.array([item['bbox_label'] for item in instances], np.int64)
        return cls(boxes, labels, np.array([item['ignore_flag'] for item in instances], bool))


# One image's (N, 4) boxes, (N,) labels and (N,) scores, as arrays or CPU tensors.
Predictions = tuple[Any, Any, Any]


class _Matches(NamedTuple):
    """All images' predictions, each with the object of its class that it overlaps most.

    A group is one class in one image, as ``image_index * num_classes + label``. ``gt_indices``
    index ``gt``, and are -1 where a prediction overlaps no object.
    """

    groups: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    ious: np.ndarray
    gt_indices: np.ndarray
    gt: GroundTruth
    gt_groups: np.ndarray


def _match_predictions(
    predictions: Sequence[Predictions], ground_truths: Sequence[GroundTruth], num_classes: int
) -> _Matches:
    boxes, labels, scores = (
        np.concatenate([np.asarray(x) for x in field]) for field in zip(*predictions)
    )
    gt = GroundTruth(*map(np.concatenate, zip(*ground_truths)))
    offsets = np.arange(len(predictions)) * num_classes
    groups = np.repeat(offsets, [len(x[1]) for x in predictions]) + labels
    gt_groups = np.repeat(offsets, [len(x.labels) for x in ground_truths]) + gt.labels
    ious, gt_indices = _find_best_overlaps(boxes, groups, gt.boxes, gt_groups)
    return _Matches(groups, labels, scores, ious, gt_indices, gt, gt_groups)


def _find_best_overlaps(
    boxes: np.ndarray, groups: np.ndarray, gt_boxes: np.ndarray, gt_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's highest IoU with a ground-truth box of its group, and that box's index."""
    best_ious, best_indices = np.zeros(len(boxes), np.float32), np.full(len(boxes), -1)
    gt_order = np.argsort(gt_groups, kind='stable')
    sorted_groups = np.append(gt_groups[gt_order], -1)
    rows = np.flatnonzero(np.isin(groups, gt_groups))
    positions = np.searchsorted(sorted_groups[:-1], groups[rows])
    # Pass k takes each group's k-th object, so crowded images need no more memory.
    while len(rows):
        gt_indices = gt_order[positions]
        pairs = (torch.from_numpy(x[:, None]).float() for x in (boxes[rows], gt_boxes[gt_indices]))
        ious = iou(*pairs).numpy().ravel()
        is_better = ious > best_ious[rows]
        best_ious[rows[is_better]] = ious[is_better]
        best_indices[rows[is_better]] = gt_indices[is_better]
        has_next = sorted_groups[positions + 1] == groups[rows]
        rows, positions = rows[has_next], positions[has_next] + 1
    return best_ious, best_indices


def corloc(
    predictions: Sequence[Predictions],
    ground_truths: Sequence[GroundTruth],
    num_classes: int,
    iou_thr: float = 0.5,
    skip_difficult: bool = False,
) -> np.ndarray:
    """The fraction of a class's images whose top box has IoU over ``iou_thr`` with an object.

    With ``skip_difficult``, images in which all objects of the class are difficult are left out.
    """
    matches = _match_predictions(predictions, ground_truths, num_classes)
    order = np.argsort(-matches.scores, kind='stable')
    groups, top_indices = np.unique(matches.groups[order], return_index=True)
    correct_groups = groups[matches.ious[order[top_indices]] > iou_thr]
    gt_groups = matches.gt_groups
    gt_groups = np.unique(gt_groups[~matches.gt.difficult] if skip_difficult else gt_groups)
    with np.errstate(invalid='ignore'):
        labels = gt_groups % num_classes
        correct_counts = np.bincount(labels, np.isin(gt_groups, correct_groups), num_classes)
        return correct_counts / np.bincount(labels, minlength=num_classes)


def average_precision(
    predictions: Sequence[Predictions],
    ground_truths: Sequence[GroundTruth],
    num_classes: int,
    iou_thr: float = 0.5,
    eleven_points: bool = True,
) -> np.ndarray:
    """VOC's AP: at eleven recalls as in 2007, or the area under the curve as from 2010."""
    matches = _match_predictions(predictions, ground_truths, num_classes)
    gt, result = matches.gt, np.full(num_classes, np.nan)
    gt_counts = np.bincount(gt.labels[~gt.difficult], minlength=num_classes)
    gt_indices = np.where(matches.ious >= iou_thr, matches.gt_indices, -1)
    # A match with a difficult object is neither a true nor a false positive.
    is_counted = ~np.append(gt.difficult, False)[gt_indices]
    for label in np.flatnonzero(gt_counts):
        rows = np.flatnonzero((matches.labels == label) & is_counted)
        ranked = gt_indices[rows[np.argsort(-matches.scores[rows], kind='stable')]]
        matched, first_indices = np.unique(ranked, return_index=True)
        ranks = np.sort(first_indices[matched >= 0]) + 1
        true_positives = np.arange(1, len(ranks) + 1)
        best_precision = np.maximum.accumulate((true_positives / ranks)[::-1])[::-1]
        if eleven_points:
            indices = np.searchsorted(true_positives / gt_counts[label], np.arange(11) * 0.1)
            result[label] = np.append(best_precision, 0)[indices].mean()
        else:
            result[label] = best_precision.sum() / gt_counts[label]
    return result
