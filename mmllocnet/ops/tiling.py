"""Grids of patches, and overlapping tiles on which a transformer's time grows linearly."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor


def compute_grid_shape(shape: Sequence[int], num_patches: int) -> tuple[int, int]:
    """The rows and columns of about ``num_patches`` square patches of a ``(height, width)``."""
    short = max(round(math.sqrt(num_patches * min(shape) / max(shape))), 2)
    long = round(num_patches / short)
    return (short, long) if shape[0] <= shape[1] else (long, short)


def plan_tiles(grid_shape: Sequence[int], max_cells: int, overlap: int) -> list[list[slice]]:
    """The row slices and the column slices of few equal tiles of at most ``max_cells`` cells."""
    counts = [1, 1]
    while True:
        sides = [math.ceil((x + (n - 1) * overlap) / n) for x, n in zip(grid_shape, counts)]
        if math.prod(sides) <= max(max_cells, (2 * overlap + 1) ** 2):
            break
        counts[sides[1] >= sides[0]] += 1
    return [
        [slice(start, start + side) for start in np.linspace(0, size - side, count, dtype=int)]
        for size, side, count in zip(grid_shape, sides, counts)
    ]


def _compute_ramp(window: slice, overlap: int, device: torch.device) -> Tensor:
    """Weights that rise from both ends of a tile, where its cells lack context."""
    distances = torch.arange(1, window.stop - window.start + 1, device=device)
    return torch.minimum(distances, distances.flip(0)).clamp(max=overlap + 1).float()


def map_tiles(
    network: Callable[[Tensor], Sequence[Tensor]],
    images: Tensor,
    stride: int,
    max_cells: int,
    overlap: int = 4,
) -> Sequence[Tensor]:
    """The maps of ``network``, computed tile by tile and blended.

    Args:
        network: From ``(N, 3, H, W)`` images to ``(N, C_i, H / stride, W / stride)`` maps.
        images: ``(N, 3, H, W)``.
        stride: The pixels to a cell.
        max_cells: The size of the largest tile. A smaller image is one tile.
        overlap: The cells that neighbouring tiles share.
    """
    grid_shape = images.shape[2] // stride, images.shape[3] // stride
    tiles = list(product(*plan_tiles(grid_shape, max_cells, overlap)))
    if len(tiles) == 1:
        return network(images)
    sums: list[Tensor] = []
    weight_sums = torch.zeros(grid_shape, device=images.device)
    for rows, columns in tiles:
        ys, xs = (slice(stride * x.start, stride * x.stop) for x in (rows, columns))
        feats = network(images[..., ys, xs])
        weights = torch.outer(*(_compute_ramp(x, overlap, images.device) for x in (rows, columns)))
        sums = sums or [weights.new_zeros(*x.shape[:2], *grid_shape) for x in feats]
        for total, maps in zip(sums, feats):
            total[..., rows, columns] += maps * weights
        weight_sums[rows, columns] += weights
    return [total / weight_sums for total in sums]
