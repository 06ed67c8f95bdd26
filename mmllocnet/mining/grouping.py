"""Telling the instances of one class apart, with no instance labels.

A self-supervised transformer's tokens carry, in a few directions, which object they belong
to. Separate components of one class's heatmap are mostly separate objects, so those
directions are the ones that vary between such components and not within them. Along them,
touching objects come apart and the pieces of an occluded one come together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import torch
from mmdet.registry import TASK_UTILS
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch import Tensor

from .token_models import add_ridge

# (n, 2) rows and columns of tokens.
Cells = np.ndarray


@TASK_UTILS.register_module()
@dataclass
class InstanceGrouper:
    """Splits and joins a heatmap's components in a learned embedding of the tokens.

    Distances are in standard deviations within a component.

    Args:
        layer: The backbone's map to embed.
        dims: The size of the embedding.
        split_gap: A component splits only into halves whose means are this far apart,
        split_contrast: and this many times their own spread.
        join_gap: Groups whose means are closer become one.
        max_join_distance: Only groups this near can join, as a fraction of the larger one's side,
            and only if it has ``MIN_JOINED`` tokens. None joins any.
        min_pairs: With fewer pairs of components to learn from, they are left as they are.
    """

    layer: int = -2
    dims: int = 4
    split_gap: float = 2.0
    split_contrast: float = 3.5
    join_gap: float = 1.6
    min_pairs: int = 30
    max_join_distance: float | None = None

    # The fewest tokens in a component to learn from, and in a half to split off.
    MIN_COMPONENT = 8
    MIN_HALF = 6
    # Smaller objects differ too little in the embedding to be told from each other's pieces.
    MIN_JOINED = 20
    # Large components count as this many tokens.
    MAX_WEIGHT = 32
    # Position drifts smoothly across one object, and would split every long one.
    DRIFT_PENALTY = 3.0

    def __post_init__(self) -> None:
        self._within = self._between = torch.tensor(0.0)
        self._tokens, self._pairs = 0, 0
        self.axes: Tensor | None = None

    def collect(self, feats: Sequence[Tensor], parts: Sequence[Cells]) -> None:
        """Learn from the components of one class in one image."""
        means = []
        for cells in (cells for cells in parts if len(cells) >= self.MIN_COMPONENT):
            tokens = feats[self.layer].permute(1, 2, 0)[cells[:, 0], cells[:, 1]].float()
            means.append(tokens.mean(0))
            tokens = tokens - means[-1]
            offsets = tokens.new_tensor(cells - cells.mean(0))
            drift = torch.nn.functional.normalize(offsets, dim=0).T @ tokens
            spread = torch.cat([tokens, self.DRIFT_PENALTY**0.5 * drift])
            weight = min(len(cells), self.MAX_WEIGHT)
            self._within = self._within + spread.T @ (spread * (weight / len(cells)))
            self._tokens += weight
        if len(means) > 1:
            centred = torch.stack(means) - torch.stack(means).mean(0)
            self._between = self._between + centred.T @ centred
            self._pairs += len(means) - 1

    def fit(self) -> None:
        """Find the embedding, by linear discriminant analysis."""
        if self._pairs >= self.min_pairs:
            within = add_ridge(self._within / self._tokens, 0.01)
            _, axes = scipy.linalg.eigh(self._between.double().cpu(), within.double().cpu())
            self.axes = within.new_tensor(axes[:, -self.dims :])

    def __call__(self, feats: Sequence[Tensor], parts: list[Cells], scale: int = 1) -> list[Cells]:
        """Regroup one class's components, on a grid ``scale`` times finer than the tokens'."""
        if self.axes is None:
            return parts
        maps = (feats[self.layer].permute(1, 2, 0).float() @ self.axes).permute(2, 0, 1)[None]
        maps = torch.nn.functional.interpolate(maps, scale_factor=scale, mode='bilinear')
        embedding = maps[0].permute(1, 2, 0).cpu().numpy()
        pieces = [piece for cells in parts for piece in self._split(cells, embedding, scale)]
        if self.max_join_distance is None:
            return [_remove_small_components(x) for x in self._join(pieces, embedding, scale)]
        return self._join(list(map(_remove_small_components, pieces)), embedding, scale)

    def _split(self, cells: Cells, embedding: np.ndarray, scale: int) -> list[Cells]:
        points = embedding[cells[:, 0], cells[:, 1]]
        side = _split_two_means(points, self.MIN_HALF * scale**2)
        if side is None:
            return [cells]
        axis = points[side].mean(0) - points[~side].mean(0)
        gap = np.linalg.norm(axis)
        if gap < 0.7 * self.split_gap:
            return [cells]
        along = points @ axis / gap
        spread = np.sqrt(along[side].var() * side.mean() + along[~side].var() * (~side).mean())
        pieces = [x for half in (side, ~side) for x in self._split(cells[half], embedding, scale)]
        # Halves of a crowd are not tight themselves, but they split again.
        is_clear = gap > max(self.split_gap, self.split_contrast * spread)
        return pieces if is_clear or len(pieces) > 2 else [cells]

    def _join(self, pieces: list[Cells], embedding: np.ndarray, scale: int) -> list[Cells]:
        pieces = [cells for cells in pieces if len(cells) >= 3] or pieces
        rows = [_describe_piece(cells, embedding) for cells in pieces]
        while len(pieces) > 1:
            means, lows, highs, sizes = map(np.array, zip(*rows))
            gaps = cdist(means, means)
            gaps[np.tril_indices(len(gaps))] = np.inf
            if self.max_join_distance is not None:
                distances = np.maximum(lows[:, None] - highs, lows - highs[:, None]).max(2) - 1
                larger = np.maximum.outer(sizes, sizes)
                gaps[distances > self.max_join_distance * np.sqrt(larger)] = np.inf
                gaps[larger < self.MIN_JOINED * scale**2] = np.inf
            if gaps.min() > self.join_gap:
                break
            first, second = np.unravel_index(gaps.argmin(), gaps.shape)
            pieces[first] = np.concatenate([pieces[first], pieces.pop(second)])
            rows[first] = _describe_piece(pieces[first], embedding)
            del rows[second]
        return pieces


def _describe_piece(cells: Cells, embedding: np.ndarray) -> tuple[Any, ...]:
    """Its mean embedding, its first and its last row and column, and its size."""
    return embedding[cells[:, 0], cells[:, 1]].mean(0), cells.min(0), cells.max(0), len(cells)


def _split_two_means(points: np.ndarray, min_size: int) -> np.ndarray | None:
    """A mask that parts ``(n, d)`` points in two, or None if either part is too small."""
    if len(points) < 2 * min_size:
        return None
    points = points - points.mean(0)
    along = points @ np.linalg.eigh(points.T @ points)[1][:, -1]
    # Start from the best cut along the main axis.
    ordered, below = np.sort(along), np.arange(1, len(points))
    side = along > ordered[np.argmax(ordered.cumsum()[:-1] ** 2 / (below * below[::-1]))]
    for _ in range(3):
        if min(side.sum(), (~side).sum()) < min_size:
            return None
        one, other = points[side].mean(0), points[~side].mean(0)
        side = (points - (one + other) / 2) @ (one - other) > 0
    return side if min(side.sum(), (~side).sum()) >= min_size else None


def _remove_small_components(cells: Cells) -> Cells:
    """Drop the components under a quarter of the largest, which would stretch the box."""
    rows, columns = (cells - cells.min(0)).T
    mask = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    mask[rows, columns] = True
    labels = ndimage.label(mask, np.ones((3, 3)))[0][rows, columns]
    sizes = np.bincount(labels)
    return cells[sizes[labels] >= sizes.max() / 4]
