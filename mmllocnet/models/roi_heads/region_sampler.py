"""Sampling the regions of a phase-two mini-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ...ops import RaggedLayout, apply_deltas, clip_boxes, iou, upload


@TASK_UTILS.register_module()
@dataclass
class RegionSampler:
    """Draws proposals in proportion to their IoU, and adds jittered copies of the instances.

    Args:
        num_proposals: How many proposals to draw from an image, without replacement while it
            has any left.
        num_jittered_boxes: How many copies to add, for instances that no proposal fits. An image
            with no instances gets further proposals instead.
        min_weight: Added to each IoU: the weight of a proposal far from every instance.
        jitter: The standard deviation of a copy's edges, as a fraction of its side.
    """

    num_proposals: int = 96
    num_jittered_boxes: int = 32
    min_weight: float = 0.05
    jitter: float = 0.12

    def __call__(
        self,
        proposals: Sequence[Tensor],
        gt_boxes: Sequence[Tensor],
        input_shapes: Sequence[tuple[int, int]],
    ) -> Tensor:
        """Each image's ``(R_n, 4)`` proposals and ``(G_n, 4)`` instances to ``(N, S, 4)`` regions.

        All are in input pixels, and S is ``num_proposals + num_jittered_boxes``.
        """
        layout, gt_layout = map(RaggedLayout.from_tensors, (proposals, gt_boxes))
        boxes = layout.pad(torch.cat(list(proposals)))
        targets = gt_layout.pad(torch.cat(list(gt_boxes)))

        # Sorting weight / Exp(1) is sampling without replacement.
        weights = iou(boxes, targets).amax(2) + self.min_weight
        keys = weights / torch.empty_like(weights).exponential_().clamp(min=1e-20)
        order = keys.where(layout.mask, -1).argsort(1, descending=True)
        sampled = boxes.take_along_dim(order[:, :, None], 1)
        sampled = _repeat_rows(sampled, layout, self.num_proposals + self.num_jittered_boxes)

        copies = _repeat_rows(targets, gt_layout, self.num_jittered_boxes)
        copies = apply_deltas(copies, (self.jitter * torch.randn_like(copies)).clamp(-0.4, 0.4))
        copies = clip_boxes(copies, upload(np.array(input_shapes)[:, None], copies.device))
        copies = copies.where(gt_layout.mask[:, :1, None], sampled[:, self.num_proposals :])
        return torch.cat([sampled[:, : self.num_proposals], copies], 1)


def _repeat_rows(padded: Tensor, layout: RaggedLayout, count: int) -> Tensor:
    """``(N, count, 4)``: each image's valid rows of ``(N, max_count, 4)``, cycled."""
    indices = np.arange(count) % np.maximum(layout.counts, 1)[:, None]
    return padded.take_along_dim(upload(indices[:, :, None], layout.device), 1)
