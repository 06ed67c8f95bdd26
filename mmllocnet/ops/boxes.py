"""Box geometry.

Boxes are float32 ``x1, y1, x2, y2`` on the pixels' edges: a whole ``H x W`` image is
``0, 0, W, H``. Plain IoU on these equals VOC's, with its +1 widths on pixel indices.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .batching import upload

_EPSILON = 1e-9


def make_image_box(shape: Sequence[int]) -> Tensor:
    """The ``(1, 4)`` box around an image of ``(height, width)``."""
    return torch.tensor([[0.0, 0.0, shape[1], shape[0]]])


def area(boxes: Tensor) -> Tensor:
    """``(..., 4)`` boxes to ``(...)`` areas."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.clamp(min=0) * height.clamp(min=0)


def iou(a: Tensor, b: Tensor) -> Tensor:
    """``(..., N, M)`` intersections over unions of ``(..., N, 4)`` and ``(..., M, 4)`` boxes."""
    intersection = _compute_intersection(a, b)
    union = area(a).unsqueeze(-1) + area(b).unsqueeze(-2) - intersection
    return intersection / union.clamp(min=_EPSILON)


def compute_giou(a: Tensor, b: Tensor) -> Tensor:
    """``(...)`` generalised IoUs, in [-1, 1], of corresponding ``(..., 4)`` boxes."""
    low, high = torch.minimum(a, b), torch.maximum(a, b)
    width, height = (low[..., 2:] - high[..., :2]).clamp(min=0).unbind(-1)
    union = (area(a) + area(b) - width * height).clamp(min=_EPSILON)
    hull = area(torch.cat([low[..., :2], high[..., 2:]], -1)).clamp(min=_EPSILON)
    return width * height / union - 1 + union / hull


def compute_containment(a: Tensor, b: Tensor) -> Tensor:
    """``(N, M)``: the fraction of the smaller box of each pair that lies in the other."""
    smaller_area = torch.minimum(area(a)[:, None], area(b))
    return _compute_intersection(a, b) / smaller_area.clamp(min=_EPSILON)


def clip_boxes(boxes: Tensor, shapes: Tensor | Sequence[int]) -> Tensor:
    """Clip ``(..., 4)`` boxes to a ``(height, width)``, or to ``(..., 2)`` of them."""
    return torch.minimum(boxes.clamp(min=0), upload(shapes, boxes.device).flip(-1).tile(2))


def rescale_boxes(boxes: Tensor, source_shape: Sequence[int], shape: Sequence[int]) -> Tensor:
    """``(..., 4)`` boxes after a resize from one ``(height, width)`` to another."""
    scale = np.tile(np.divide(shape, source_shape)[::-1], 2).astype(np.float32)
    return boxes * upload(scale, boxes.device)


def make_resize_homography(source_shape: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """The ``(3, 3)`` matrix of a resize from one ``(height, width)`` to another."""
    return np.diag([*np.divide(shape, source_shape)[::-1], 1])


def project_boxes(boxes: Tensor, homographies: Tensor | np.ndarray) -> Tensor:
    """The upright boxes around ``(..., 4)`` boxes after ``(3, 3)`` or ``(..., 3, 3)`` matrices."""
    matrix = upload(homographies, boxes.device).float().unsqueeze(-3)
    x1, y1, x2, y2 = boxes[..., None].unbind(-2)
    x, y = torch.stack([x1, x2, x2, x1], -2), torch.stack([y1, y1, y2, y2], -2)
    # Not a matrix product, which autocast would round to half precision.
    corners = x * matrix[..., 0] + y * matrix[..., 1] + matrix[..., 2]
    corners = corners[..., :2] / corners[..., 2:]
    return torch.cat([corners.amin(-2), corners.amax(-2)], -1)


def _compute_sides(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).tile(2)


def compute_deltas(boxes: Tensor, targets: Tensor) -> Tensor:
    """How far each edge must move to reach its target, in units of the box's own side."""
    return (targets - boxes) / _compute_sides(boxes).clamp(min=_EPSILON)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """The inverse of :func:`compute_deltas`. Edges that would cross coincide instead."""
    moved = boxes + deltas * _compute_sides(boxes)
    return torch.cat([moved[..., :2], torch.maximum(moved[..., 2:], moved[..., :2])], -1)


def vote_boxes(kept_boxes: Tensor, boxes: Tensor, weights: Tensor, iou_thr: float) -> Tensor:
    """Move each kept box to the weighted mean of the boxes that overlap it.

    Args:
        kept_boxes: ``(..., N, 4)``.
        boxes: ``(..., M, 4)`` voters.
        weights: ``(..., N, M)``, each voter's weight for each kept box.
        iou_thr: The IoU from which a box votes.
    """
    votes = (iou(kept_boxes, boxes) >= iou_thr) * weights
    total = votes.sum(-1, keepdim=True)
    with torch.autocast(boxes.device.type, enabled=False):
        means = votes @ boxes / total
    # Rounding must not move a box past its voters, and so out of the image.
    means = torch.minimum(means, boxes.amax(-2, keepdim=True))
    return torch.where(total > _EPSILON, means, kept_boxes)
