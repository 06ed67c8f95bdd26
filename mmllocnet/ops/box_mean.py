"""The exact mean of a feature map over boxes with fractional edges.

A box's sum is four bilinear look-ups in the map's integral image, whatever its size.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.jit import compile_kernel
from .batching import upload

_MIN_AREA = 1e-2


def box_mean(feats: Tensor, rois: Tensor) -> Tensor:
    """Average maps over boxes. What lies outside a map counts as zero.

    Args:
        feats: ``(N, C, H, W)``, fastest with the channels last in memory.
        rois: ``(R, 5)``: the image index, then the box in cells of the map.

    Returns:
        ``(R, C)`` float32.
    """
    if feats.is_cpu:
        return _CompiledBoxMean.apply(feats.float(), rois)
    return gather_box_mean(feats.float(), rois)


def gather_box_mean(feats: Tensor, rois: Tensor) -> Tensor:
    """:func:`box_mean` in tensor operators, for a GPU."""
    _, channels, height, width = feats.shape
    integral = F.pad(feats.permute(0, 2, 3, 1).cumsum(1).cumsum(2), (0, 0, 1, 0, 1, 0))
    signs = upload([-1.0, -1.0, 1.0, 1.0], rois.device)

    def interpolate(edges: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """``(R, 2)`` edges to the ``(R, 4)`` indices and signed weights of their neighbours."""
        edges = edges.clamp(0, size)
        cells = edges.long().clamp(0, size - 1)
        fractions = edges - cells
        weights = torch.stack([1 - fractions, fractions], 2).flatten(1) * signs
        return torch.stack([cells, cells + 1], 2).flatten(1), weights

    columns, column_weights = interpolate(rois[:, 1::2], width)
    rows, row_weights = interpolate(rois[:, 2::2], height)
    rows = rows + rois[:, :1].long() * (height + 1)
    row_weights = row_weights / (rois[:, 3:] - rois[:, 1:3]).prod(1, True).clamp(min=_MIN_AREA)
    return F.embedding_bag(
        (rows[:, :, None] * (width + 1) + columns[:, None]).flatten(1),
        integral.reshape(-1, channels),
        per_sample_weights=(row_weights[:, :, None] * column_weights[:, None]).flatten(1),
        mode='sum',
    )


class _CompiledBoxMean(torch.autograd.Function):
    """One image at a time, so that its integral image stays in the core's cache."""

    @staticmethod
    def forward(ctx: Any, feats: Tensor, rois: Tensor) -> Tensor:
        maps = feats.permute(0, 2, 3, 1).contiguous()
        ctx.rois, ctx.shape = rois.contiguous().numpy(), maps.shape
        means = torch.empty(len(rois), feats.shape[1])
        _pool(maps.numpy(), ctx.rois, means.numpy())
        return means

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        grad_maps = torch.empty(ctx.shape)
        _unpool(grad_maps.numpy(), ctx.rois, grads[0].contiguous().numpy())
        return grad_maps.permute(0, 3, 1, 2), None


@compile_kernel(fastmath=True, inline='always')
def _locate_corner(
    roi: np.ndarray, corner: int, height: int, width: int
) -> tuple[int, int, np.float32, np.float32, np.float32, np.float32]:
    """The row and column of a corner's cell, and the signed weights of the cell's vertices."""
    x = min(max(roi[1 + 2 * (corner % 2)], 0), width)
    y = min(max(roi[2 + 2 * (corner // 2)], 0), height)
    # The outer bounds keep a NaN inside the array.
    j, i = max(min(int(x), width - 1), 0), max(min(int(y), height - 1), 0)
    scale = (1 if corner % 3 == 0 else -1) / max((roi[3] - roi[1]) * (roi[4] - roi[2]), _MIN_AREA)
    top, bottom, left, right = scale * (i + 1 - y), scale * (y - i), j + 1 - x, x - j
    f32 = np.float32
    return i, j, f32(top * left), f32(top * right), f32(bottom * left), f32(bottom * right)


@compile_kernel(fastmath=True)
def _pool(maps: np.ndarray, rois: np.ndarray, means: np.ndarray) -> None:
    """Fill ``(R, C)`` means from ``(N, H, W, C)`` maps."""
    count, height, width, channels = maps.shape
    integral = np.zeros((height + 1, width + 1, channels), np.float32)
    row_sum = np.empty(channels, np.float32)
    for image in range(count):
        for y in range(height):
            row_sum[:] = 0
            for x in range(width):
                for k in range(channels):
                    row_sum[k] += maps[image, y, x, k]
                for k in range(channels):
                    integral[y + 1, x + 1, k] = integral[y, x + 1, k] + row_sum[k]
        for r in range(len(rois)):
            if rois[r, 0] == image:
                means[r] = 0
                for corner in range(4):
                    i, j, a, b, c, d = _locate_corner(rois[r], corner, height, width)
                    top, bottom = integral[i, j : j + 2], integral[i + 1, j : j + 2]
                    for k in range(channels):
                        means[r, k] += (
                            a * top[0, k] + b * top[1, k] + c * bottom[0, k] + d * bottom[1, k]
                        )


@compile_kernel(fastmath=True, inline='always')
def _add_scaled(target: np.ndarray, source: np.ndarray, weight: np.float32) -> None:
    for k in range(len(target)):
        target[k] += weight * source[k]


@compile_kernel(fastmath=True)
def _unpool(grad_maps: np.ndarray, rois: np.ndarray, grad_means: np.ndarray) -> None:
    """The transpose of :func:`_pool`: fill ``grad_maps`` from ``grad_means``."""
    count, height, width, channels = grad_maps.shape
    integral = np.empty((height + 1, width + 1, channels), np.float32)
    row_sum, one = np.empty(channels, np.float32), np.float32(1)
    for image in range(count):
        integral[:] = 0
        for r in range(len(rois)):
            if rois[r, 0] == image:
                for corner in range(4):
                    i, j, a, b, c, d = _locate_corner(rois[r], corner, height, width)
                    _add_scaled(integral[i, j], grad_means[r], a)
                    _add_scaled(integral[i, j + 1], grad_means[r], b)
                    _add_scaled(integral[i + 1, j], grad_means[r], c)
                    _add_scaled(integral[i + 1, j + 1], grad_means[r], d)
        for y in range(height, 0, -1):
            row_sum[:] = 0
            for x in range(width, 0, -1):
                _add_scaled(row_sum, integral[y, x], one)
                _add_scaled(integral[y - 1, x], integral[y, x], one)
                for k in range(channels):
                    grad_maps[image, y - 1, x - 1, k] = row_sum[k]
