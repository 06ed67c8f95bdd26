"""How OICR, PCL and MIST select a refiner's pseudo ground truth from the previous stage.

A selector maps one class's ``(R, 4)`` boxes and ``(R,)`` scores to the indices of the selected
regions and their weights. Ties are broken as in the authors' code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ..ops import Instances, iou
from ..utils.jit import compile_kernel

Selector = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def select_instances(
    selector: Selector, boxes: Tensor, scores: Tensor, labels: Sequence[int]
) -> Instances:
    """Select pseudo ground truth for each of an image's ``labels`` in turn.

    A region is selected for one label at most. Later labels are ranked without it, unless the
    selector's ``ranks_all_regions`` is true.

    Args:
        selector: Called once for each label, while any region is left.
        boxes: ``(R, 4)``, on the CPU.
        scores: ``(R, C)``, on the CPU.
        labels: The image's tags.
    """
    parts = [Instances.from_label(0, boxes[:0], scores[:0, 0])]
    is_available = torch.ones(len(boxes), dtype=torch.bool)
    for label in labels:
        if not is_available.any():
            break
        pool = (is_available | getattr(selector, 'ranks_all_regions', False)).nonzero()[:, 0]
        pool_indices, weights = selector(boxes[pool], scores[pool, label])
        indices = pool[pool_indices]
        instances = Instances.from_label(label, boxes[indices], weights)
        parts.append(instances.select(is_available[indices]))
        is_available[indices] = False
    return Instances.concat(parts)


@TASK_UTILS.register_module()
@dataclass
class TopSelector:
    """OICR (Tang et al., 2017): the first of the highest-scoring regions."""

    def __call__(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        indices = scores.argmax(0, keepdim=True)
        return indices, scores[indices]


def find_top_cluster(scores: Tensor) -> Tensor:
    """The ascending indices of the highest of three k-means clusters of ``(R,)`` CPU scores.

    The clustering is the global optimum, so it depends on no initialisation.
    """
    values, counts = np.unique(scores.double().numpy(), return_counts=True)
    # Centred, so that the sums do not cancel when the scores are nearly equal.
    sums = np.append(0, np.cumsum((values - values.mean()) * counts))
    start = _find_top_cluster_start(sums, np.append(0, np.cumsum(counts)))
    # NaN scores stay candidates, so that they reach the loss, which the loop checks.
    return (~(scores < values[start])).nonzero()[:, 0]


@compile_kernel()
def _find_top_cluster_start(sums: np.ndarray, counts: np.ndarray) -> int:
    """The index of the top cluster's lowest value, from prefix sums over sorted distinct values.

    Clusters of scalars are intervals, and their variance is least where the total of
    ``sum ** 2 / count`` is greatest. With fewer than three values, the top cluster is the last.
    """
    end = len(sums) - 1
    best_total, best_start = -1.0, end - 1
    for top in range(2, end):
        top_term = (sums[end] - sums[top]) ** 2 / (counts[end] - counts[top])
        for middle in range(1, top):
            total = top_term + sums[middle] ** 2 / counts[middle]
            total += (sums[top] - sums[middle]) ** 2 / (counts[top] - counts[middle])
            if total > best_total:
                best_total, best_start = total, top
    return best_start


@TASK_UTILS.register_module()
@dataclass
class ClusterSelector:
    """PCL (Tang et al., 2018): the highest-degree vertices in a graph of high-scoring regions.

    Each centre leaves the graph with its neighbours, and its weight is their highest score.
    Ties in degree go to the last region, and ties in weight to the last centre.

    Args:
        link_iou: Regions with a higher IoU are neighbours.
        max_centres: The number of highest-weight centres to keep.
        stop_count: The search ends once a centre leaves this many vertices or fewer.
    """

    link_iou: float = 0.4
    max_centres: int = 5
    stop_count: int = 5

    def __call__(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        # In descending order, so that argmax finds the last of equal degrees.
        vertices = find_top_cluster(scores).flip(0)
        adjacency = (iou(boxes[vertices], boxes[vertices]) > self.link_iou).fill_diagonal_(True)
        centres: list[Tensor] = []
        weights: list[Tensor] = []
        while not centres or len(vertices) > self.stop_count:
            centre = adjacency.sum(1).argmax()
            is_neighbour = adjacency[centre]
            centres.insert(0, vertices[centre])
            weights.insert(0, scores[vertices[is_neighbour]].max())
            vertices, adjacency = (
                vertices[~is_neighbour],
                adjacency[~is_neighbour][:, ~is_neighbour],
            )
        order, top_weights = _select_top_scores(torch.stack(weights), self.max_centres)
        return torch.stack(centres)[order], top_weights


@TASK_UTILS.register_module()
@dataclass
class DiverseSelector:
    """MIST (Ren et al., 2020): top regions that overlap no higher-ranked one, selected or not.

    Each tag ranks all regions. One that several tags select belongs to the first.

    Args:
        top_ratio: The fraction of the regions that are candidates.
        max_iou: The IoU from which a candidate is dropped.
    """

    ranks_all_regions: ClassVar[bool] = True

    top_ratio: float = 0.15
    max_iou: float = 0.2

    def __call__(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        indices, weights = _select_top_scores(scores, max(int(self.top_ratio * len(scores)), 1))
        is_kept = iou(boxes[indices], boxes[indices]).triu(1).amax(0) < self.max_iou
        return indices[is_kept], weights[is_kept]


def _select_top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The indices and values of the ``count`` highest scores. Equal scores keep their order."""
    values, indices = scores.sort(descending=True, stable=True)
    return indices[:count], values[:count]
