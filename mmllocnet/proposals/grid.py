"""Proposals that depend on the size of the feature map alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..ops import make_image_box, rescale_boxes


@TASK_UTILS.register_module()
@dataclass
class SlidingWindows:
    """Square windows that tile the last map, and the whole image.

    Args:
        sides: The windows' sides, in cells. They overlap by half, except those of 2 cells or less.
    """

    sides: Sequence[int] = (2, 4, 8, 16)

    def __call__(self, feats: Sequence[Tensor]) -> Tensor:
        """``(C, H, W)`` maps to ``(R, 4)`` boxes, as fractions of the input's sides."""
        shape, proposals = feats[-1].shape[1:], [make_image_box((1, 1))]
        for side in (side for side in self.sides if side <= min(shape)):
            step = side if side <= 2 else side // 2
            ys, xs = (torch.arange(0, x - side + step, step).clamp(max=x - side) for x in shape)
            corners = torch.cartesian_prod(xs, ys).float()
            proposals.append(rescale_boxes(torch.cat([corners, corners + side], 1), shape, (1, 1)))
        return torch.cat(proposals)
