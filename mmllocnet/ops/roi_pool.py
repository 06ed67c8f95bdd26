"""RoI max pooling with the results of ``torchvision.ops.roi_pool``, vectorised on the CPU.

Each value is packed with its position into one integer that orders as the value does, so
that a plain integer maximum over a row of channels finds both.
"""

from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

from ..utils.jit import compile_kernel
from ..utils.threads import run_in_threads

# For each float type: an integer of its width, and one of twice that.
_INTEGERS = {torch.bfloat16: (torch.int16, torch.int32), torch.float32: (torch.int32, torch.int64)}


def max_pool_rois(feats: Tensor, rois: Tensor, size: int) -> Tensor:
    """The maximum of each of ``size x size`` bins of each RoI.

    Args:
        feats: ``(N, C, H, W)``, fastest with the channels last in memory.
        rois: ``(R, 5)``: an image index, and a box in cells of the map. Boxes are rounded, and
            include their last cell.

    Returns:
        ``(R, size * size, C)`` in the dtype of ``feats``.
    """
    if feats.is_cpu:
        return max_pool_bins(feats, compute_bins(rois, size, *feats.shape[2:]))
    pooled = torchvision.ops.roi_pool(feats.float(), rois, (size, size))
    return pooled.flatten(2).transpose(1, 2).to(feats.dtype)


def compute_bins(rois: Tensor, size: int, height: int, width: int) -> Tensor:
    """The cells of :func:`max_pool_rois`' bins, clipped to a map of ``height x width``.

    Returns:
        ``(R, size * size, 4)`` integers ``x1, y1, x2, y2``, exclusive of ``x2`` and ``y2``. Rows
        count through the whole batch, so image i starts at ``y = i * height``.
    """
    x1, x2 = _compute_bin_edges(rois[:, 1], rois[:, 3], size, width)[:, :, None]
    y_edges = _compute_bin_edges(rois[:, 2], rois[:, 4], size, height) + rois[:, :1].int() * height
    y1, y2 = y_edges[..., None]
    return torch.stack(torch.broadcast_tensors(x1, y1, x2, y2), 3).flatten(1, 2)


def _compute_bin_edges(low: Tensor, high: Tensor, size: int, limit: int) -> Tensor:
    """``(2, R, size)``: each bin's first cell and the one after its last, along one axis."""
    low, high = ((edge.abs() + 0.5).floor().copysign(edge)[:, None] for edge in (low, high))
    offsets = torch.arange(size + 1) * ((high - low + 1).clamp(min=1) / size)
    edges = torch.stack([offsets[:, :-1].floor() + low, offsets[:, 1:].ceil() + low])
    return edges.int().clamp(0, limit)


def max_pool_bins(feats: Tensor, bins: Tensor) -> Tensor:
    """The ``(..., C)`` maxima of ``(N, C, H, W)`` CPU maps in ``(..., 4)`` bins.

    ``bins`` are as :func:`compute_bins` returns them. An empty bin gives 0.
    """
    cells = feats.permute(0, 2, 3, 1).flatten(0, 1)
    if cells.dtype != torch.bfloat16 or cells[..., 0].numel() >= 2**15:
        cells = cells.float()
    pooled = _MaxPoolBins.apply(cells, bins.reshape(-1, 4).contiguous())
    return pooled.view(*bins.shape[:-1], feats.shape[1]).to(feats.dtype)


class _MaxPoolBins(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cells: Tensor, bins: Tensor) -> Tensor:
        height, width, channel_count = ctx.shape = cells.shape
        narrow, wide = _INTEGERS[cells.dtype]
        bit_count, magnitude_mask = torch.iinfo(narrow).bits, torch.iinfo(narrow).max
        bits = cells.contiguous().view(narrow)
        # Flipping a negative float's magnitude bits makes it order as an integer. Positions
        # count down, so that the first of equal values wins.
        keys = (bits ^ ((bits >> bit_count - 1) & magnitude_mask)).to(wide) << bit_count
        keys |= torch.arange(height * width, 0, -1, dtype=wide).view(height, width, 1)

        values = torch.empty(len(bins), channel_count, dtype=narrow)
        index_dtype = torch.int16 if height * width < 2**15 else torch.int32
        argmax_indices = torch.empty_like(values, dtype=index_dtype)
        arrays = (x.numpy() for x in (keys, bins, values, argmax_indices))
        run_in_threads(_pool_bins, len(bins), *arrays)
        ctx.save_for_backward(argmax_indices)
        return values.view(cells.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        height, width, channel_count = ctx.shape
        bits = grad.contiguous().view(_INTEGERS[grad.dtype][0])
        # Index 0 collects the gradients of empty bins.
        sums = torch.zeros(height * width + 1, channel_count)
        arrays = (x.numpy() for x in (bits, *ctx.saved_tensors, sums))
        run_in_threads(_scatter_gradients, channel_count, *arrays)
        return sums[1:].flip(0).view(ctx.shape).to(grad.dtype), None


@compile_kernel()
def _pool_bins(
    start: int,
    stop: int,
    keys: np.ndarray,
    bins: np.ndarray,
    values: np.ndarray,
    argmax_indices: np.ndarray,
) -> None:
    channel_count, bit_count = keys.shape[2], 8 * values.itemsize
    magnitude_mask = (1 << bit_count - 1) - 1
    largest = np.empty(channel_count, keys.dtype)
    for index in range(start, stop):
        x1, y1, x2, y2 = bins[index]
        largest[:] = np.iinfo(keys.dtype).min if y1 < y2 and x1 < x2 else 0
        for y in range(y1, y2):
            for x in range(x1, x2):
                key = keys[y, x]
                for k in range(channel_count):
                    largest[k] = max(largest[k], key[k])
        value, argmax = values[index], argmax_indices[index]
        for k in range(channel_count):
            high = largest[k] >> bit_count
            value[k] = high ^ ((high >> bit_count - 1) & magnitude_mask)
        for k in range(channel_count):
            argmax[k] = largest[k]


@compile_kernel()
def _scatter_gradients(
    start: int, stop: int, bits: np.ndarray, argmax_indices: np.ndarray, sums: np.ndarray
) -> None:
    """Add gradients, given as the bits of floats, to ``sums`` in channels ``start`` to ``stop``."""
    shift = 32 - 8 * bits.itemsize
    widened = np.empty(stop - start, np.int32)
    grads = widened.view(np.float32)
    for index in range(len(bits)):
        row, argmax = bits[index, start:stop], argmax_indices[index, start:stop]
        for k in range(len(row)):
            widened[k] = row[k] << shift
        for k in range(len(row)):
            sums[np.uint32(argmax[k]), np.uint32(start + k)] += grads[k]
