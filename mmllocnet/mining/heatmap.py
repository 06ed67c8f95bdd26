"""The paper's initial instances: the largest component of a heatmap of soft votes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from scipy import ndimage
from torch import Tensor

from ..ops import Instances, ScoredRegions, rescale_boxes

MAX_GRID_SIDE = 256


def object_heatmap(
    boxes: Tensor, scores: Tensor, shape: tuple[int, int], grid_shape: Sequence[int] | None = None
) -> Tensor:
    """``H(p) = sum_r x_r D_r(p) / Z`` for one class, with peak 1.

    Args:
        boxes: ``(R, 4)`` in original pixels, on the CPU.
        scores: ``(R,)``.
        shape: The original ``(height, width)``.
        grid_shape: ``(h, w)``. The default is ``shape`` with no side over ``MAX_GRID_SIDE``.

    Returns:
        ``(h, w)``, spanning the image.
    """
    height, width = grid_shape or (min(side, MAX_GRID_SIDE) for side in shape)
    x1, y1, x2, y2 = rescale_boxes(boxes, shape, (height, width)).round()[:, :, None].unbind(1)

    def compute_coverage(low: Tensor, high: Tensor, size: int) -> Tensor:
        low, cells = low.clamp(max=size - 1), torch.arange(size)
        return ((cells >= low) & (cells < torch.maximum(high, low + 1))).float()

    # Scores of WSDDN can be so small that sums of them lose their precision.
    votes = scores / scores.max().clamp(min=1e-30) + 1e-12
    rows, columns = compute_coverage(y1, y2, height), compute_coverage(x1, x2, width)
    heatmap = (rows * votes[:, None]).T @ columns
    return heatmap / heatmap.max()


def find_components(heatmap: Tensor, threshold: float) -> list[np.ndarray]:
    """The ``(n, 2)`` (row, column) cells of each component over ``threshold`` x the peak."""
    values = heatmap.numpy()
    labels, _ = ndimage.label(values >= threshold * values.max())
    return [np.stack(cells, 1) for cells in ndimage.value_indices(labels, ignore_value=0).values()]


def compute_tight_box(cells: np.ndarray) -> Tensor:
    """The ``(4,)`` box around ``(n, 2)`` (row, column) cells, in cells."""
    return torch.tensor([*cells.min(0)[::-1], *(cells.max(0)[::-1] + 1)], dtype=torch.float32)


@TASK_UTILS.register_module()
@dataclass
class HeatmapMiner:
    """One instance per tag: the tight box of the thresholded heatmap's largest component.

    Its score is phase one's image score.

    Args:
        threshold: The paper's T, as a fraction of the peak.
        voters: How many of the top regions vote.
    """

    threshold: float = 0.5
    voters: int = 200

    def __call__(self, scored: ScoredRegions, tags: Sequence[int]) -> Instances:
        boxes, scores = scored.average_views()
        instances = []
        for tag in tags:
            top_scores, regions = scores[:, tag].topk(min(self.voters, len(scores)))
            heatmap = object_heatmap(boxes[regions, tag], top_scores, scored.shape)
            box = compute_tight_box(max(find_components(heatmap, self.threshold), key=len))
            box = rescale_boxes(box[None], heatmap.shape, scored.shape)
            instances.append(
                Instances.from_label(tag, box, scores[:, tag].sum().clamp(max=1)[None])
            )
        return Instances.concat(instances)
