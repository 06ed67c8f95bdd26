"""Proposals from the features themselves: the boxes of greedily merged neighbouring cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..ops import make_image_box, rescale_boxes
from ..utils.jit import compile_kernel


@TASK_UTILS.register_module()
@dataclass
class MergeTree:
    """Merge adjacent cells by average link and by Ward's rule, and keep every node's box.

    Args:
        layers: Which of the backbone's maps to grow trees on.
        min_side: Narrower boxes are dropped, in cells.
    """

    layers: Sequence[int] = (-1,)
    min_side: int = 2

    def __call__(self, feats: Sequence[Tensor]) -> Tensor:
        """``(C, H, W)`` maps to ``(R, 4)`` boxes, as fractions of the input's sides."""
        proposals = [make_image_box((1, 1))]
        for layer in self.layers:
            height, width = feats[layer].shape[1:]
            cells = feats[layer].detach().flatten(1).T.float()
            cells = F.normalize(cells - cells.mean(0), dim=1).cpu().contiguous()
            for ward in (False, True):
                boxes = torch.from_numpy(_merge_cells(cells.numpy().copy(), width, ward))
                boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= self.min_side).all(1)]
                proposals.append(rescale_boxes(boxes, (height, width), (1, 1)))
        return torch.from_numpy(np.unique(torch.cat(proposals).numpy(), axis=0))


@compile_kernel(fastmath=True)
def _compute_cost(means: np.ndarray, sizes: np.ndarray, a: int, b: int, ward: bool) -> float:
    first, second, total = means[a], means[b], np.float32(0)
    if ward:
        for k in range(len(first)):
            total += (first[k] - second[k]) ** 2
        return total * sizes[a] * sizes[b] / (sizes[a] + sizes[b])
    for k in range(len(first)):
        total += first[k] * second[k]
    # The cells have unit length, so this is the mean cosine distance over all pairs.
    return float(1 - total)


@compile_kernel(fastmath=True)
def _merge_cells(means: np.ndarray, width: int, ward: bool) -> np.ndarray:
    """The ``(N - 1, 4)`` boxes of the merges of ``(N, C)`` cells, which it overwrites."""
    count = len(means)
    sizes = np.ones(count, np.float32)
    boxes = np.empty((count, 4), np.float32)
    starts, ends = np.empty(2 * count, np.int32), np.empty(2 * count, np.int32)
    costs = np.empty(2 * count, np.float32)
    edges = 0
    for cell in range(count):
        y, x = divmod(cell, width)
        boxes[cell] = (x, y, x + 1, y + 1)
        for other in (cell + 1 if x + 1 < width else count, cell + width):
            if other < count:
                starts[edges], ends[edges] = cell, other
                costs[edges] = _compute_cost(means, sizes, cell, other, ward)
                edges += 1

    merged = np.empty((count - 1, 4), np.float32)
    seen = np.full(count, -1)
    for step in range(count - 1):
        best, lowest = 0, costs[0]
        for edge in range(edges):
            if costs[edge] < lowest:
                best, lowest = edge, costs[edge]
        a, b = starts[best], ends[best]
        fraction, kept, gone = sizes[b] / (sizes[a] + sizes[b]), means[a], means[b]
        for k in range(len(kept)):
            kept[k] += fraction * (gone[k] - kept[k])
        sizes[a] += sizes[b]
        for k in range(2):
            boxes[a, k] = min(boxes[a, k], boxes[b, k])
            boxes[a, k + 2] = max(boxes[a, k + 2], boxes[b, k + 2])
        merged[step] = boxes[a]

        # Node a takes over b's edges, one for each neighbour.
        seen[a] = seen[b] = step
        for edge in range(edges - 1, -1, -1):
            start, end = starts[edge], ends[edge]
            from_pair = (start == a) | (start == b)
            if from_pair | (end == a) | (end == b):
                other = end if from_pair else start
                if seen[other] == step:
                    edges -= 1
                    starts[edge], ends[edge], costs[edge] = starts[edges], ends[edges], costs[edges]
                else:
                    seen[other], starts[edge], ends[edge] = step, a, other
                    costs[edge] = _compute_cost(means, sizes, a, other, ward)
    return merged
