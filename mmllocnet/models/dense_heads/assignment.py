"""Which points learn which box."""

from typing import NamedTuple

import torch
from torch import Tensor

# Of the bell, as a fraction of the box's side.
_SIGMA = 0.25


class PointAssignment(NamedTuple):
    """The targets of P points in each of N images with G boxes.

    Attributes:
        box_indices: ``(N, P)``: the box whose bell is highest at the point, so a small one wins.
        weights: ``(N, P)``: that bell's value, and 0 outside all boxes. A bell sums to 1.
        is_inside: ``(N, P, C)``: whether the point lies in a box of the class.
        masses: ``(N, G)``: each bell's sum before normalisation, about 0.36 of its points.
    """

    box_indices: Tensor
    weights: Tensor
    is_inside: Tensor
    masses: Tensor


def _compute_bell(coordinates: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """``(N, G, L)`` values at ``(L,)`` coordinates, 0 outside the ``(N, G)`` intervals."""
    # An interval shorter than the spacing of the points still gets the nearest one.
    sides = (high - low).clamp(min=1.01)
    offsets = (coordinates - (low + high)[..., None] / 2) / sides[..., None]
    return (offsets.square() / (-2 * _SIGMA**2)).exp() * (offsets.abs() < 0.5)


@torch.no_grad()
def assign_points(
    boxes: Tensor, labels: Tensor, grid_shape: tuple[int, int], num_classes: int
) -> PointAssignment:
    """Give every point inside a box to it, weighted by a bell around its centre.

    Args:
        boxes: ``(N, G, 4)``, in units of the points' spacing. Padding lies outside the grid.
        labels: ``(N, G)``.
        grid_shape: ``(h, w)``. Point ``y * w + x`` is at ``(x + 0.5, y + 0.5)``.
        num_classes: C.
    """
    ys, xs = (torch.arange(size, device=boxes.device) + 0.5 for size in grid_shape)
    x1, y1, x2, y2 = boxes.unbind(2)
    rows, columns = _compute_bell(ys, y1, y2), _compute_bell(xs, x1, x2)
    masses = rows.sum(2) * columns.sum(2)
    rows = rows / masses.clamp(min=1e-6)[..., None]
    bells = (rows[..., None] * columns[:, :, None]).flatten(2)
    weights, box_indices = bells.max(1)
    sums = bells.new_zeros(len(bells), num_classes, bells.shape[2])
    sums.scatter_add_(1, labels[..., None].expand_as(bells), bells)
    return PointAssignment(box_indices, weights, sums.transpose(1, 2) > 0, masses)
