"""RoI pooling: ``(N, C, H, W)`` maps and ``(R, 5)`` RoIs to ``(R, bins, C)``.

An RoI is an image index and a box in cells of the map. RoIs are ordered by image.
"""

from typing import Any

import torch
import torchvision
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor

from ...ops import apply_deltas, box_mean
from ...ops.roi_pool import compute_bins, max_pool_rois


@MODELS.register_module()
class RoIMaxPooler(BaseModule):
    """Fast R-CNN's pooling: the maximum in each of ``size x size`` bins.

    Args:
        size: The number of bins along each side.
        drop_block: In training, about this fraction of a region's bins is zeroed, in 3x3 blocks.
    """

    def __init__(self, size: int = 7, drop_block: float = 0.0, init_cfg: Any = None) -> None:
        super().__init__(init_cfg)
        self.size, self.num_bins, self.drop_block = size, size * size, drop_block

    @property
    def is_plain_maximum(self) -> bool:
        """Whether the output is the maxima in :meth:`compute_bins`, with no DropBlock."""
        return not (self.training and self.drop_block)

    def compute_bins(self, feats: Tensor, rois: Tensor) -> Tensor:
        """``(R, bins, 4)`` ranges of cells, for ``max_pool_bins``."""
        return compute_bins(self._round_to_cells(rois), self.size, *feats.shape[2:])

    def _round_to_cells(self, rois: Tensor) -> Tensor:
        """RoIs whose boxes are the indices of their first and last cells."""
        last = torch.maximum(rois[:, 3:] - 1, rois[:, 1:3])
        return (torch.cat([rois[:, :3], last], 1) + 0.5).floor()

    def forward(self, feats: Tensor, rois: Tensor) -> Tensor:
        pooled = max_pool_rois(feats, self._round_to_cells(rois), self.size)
        if not self.is_plain_maximum:
            ones = rois.new_ones(len(rois), 1, self.size, self.size)
            mask = torchvision.ops.drop_block2d(ones, self.drop_block, 3)
            pooled = pooled * mask.view(-1, self.num_bins, 1).to(pooled.dtype)
        return pooled


@MODELS.register_module()
class BoxMeanPooler(BaseModule):
    """The means over a grid of bins in a box and, optionally, over a strip outside each edge.

    The strips distinguish a whole object from a part, which continues beyond its box.

    Args:
        grid: The number of bins along each side.
        context_ratio: The strips' width, as a fraction of the box's side. 0 leaves them out.
    """

    deltas: Tensor

    def __init__(self, grid: int = 1, context_ratio: float = 0.0, init_cfg: Any = None) -> None:
        super().__init__(init_cfg)
        spans = [(i / grid, (i + 1) / grid) for i in range(grid)]
        bins = [(x1, y1, x2, y2) for y1, y2 in spans for x1, x2 in spans]
        if context_ratio:
            for low, high in ((-context_ratio, 0), (1, 1 + context_ratio)):
                bins += [(low, 0, high, 1), (0, low, 1, high)]
        self.num_bins = len(bins)
        deltas = torch.tensor(bins) - torch.tensor([0, 0, 1, 1])
        self.register_buffer('deltas', deltas, persistent=False)

    def forward(self, feats: Tensor, rois: Tensor) -> Tensor:
        boxes = apply_deltas(rois[:, None, 1:], self.deltas)
        bin_rois = torch.cat([rois[:, None, :1].expand(-1, self.num_bins, 1), boxes], 2)
        return box_mean(feats, bin_rois.flatten(0, 1)).unflatten(0, boxes.shape[:2])
