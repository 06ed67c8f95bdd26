"""RoI max pooling and fc6 as a sum over bins, in which equal bins are computed once.

Proposals cluster around objects, so at stride 16 about four in ten of their bins are duplicates.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.roi_pool import max_pool_bins
from .linear import ROW_MULTIPLE
from .precision import is_cpu_bf16_autocast
from .weight_cache import discard_converted_weights, get_converted_weights

# The number of bin positions whose products are held at a time.
_GROUP_SIZE = {torch.float32: 4, torch.bfloat16: 7}
# Summing the products costs about as much as multiplying this many more channels in each bin,
# so with 512 channels, an eighth of the bins must be duplicates.
_OVERHEAD_CHANNELS = 64


def pool_and_project(feats: Tensor, bins: Tensor, linear: nn.Linear) -> Tensor:
    """``linear(max_pool_bins(feats, bins).flatten(1))``, for ``(R, B, 4)`` bins on the CPU."""
    is_bf16, channel_count = is_cpu_bf16_autocast(feats), feats.shape[1]
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    unique_bins, inverse = _find_unique_bins(bins, ROW_MULTIPLE if is_bf16 else 1)
    duplicate_count = inverse.numel() - sum(map(len, unique_bins))
    needs_weight_grad = torch.is_grad_enabled() and linear.weight.requires_grad
    # Without a weight gradient, the plain bfloat16 product has the advantage of a packed weight.
    overhead = _OVERHEAD_CHANNELS * (2 if is_bf16 and not needs_weight_grad else 1)
    if duplicate_count * channel_count <= inverse.numel() * overhead:
        return linear(max_pool_bins(feats, bins).flatten(1))

    weight: Tensor = linear.weight
    if needs_weight_grad:
        discard_converted_weights(linear)
    elif is_bf16:
        weight = get_converted_weights(linear, _convert_weight_to_bf16)
    pooled = max_pool_bins(feats.to(dtype), torch.cat(unique_bins))
    counts = [len(x) for x in unique_bins]
    return _BinwiseLinear.apply(pooled, weight, linear.bias, inverse, counts)


def _convert_weight_to_bf16(linear: nn.Linear) -> Tensor:
    return linear.weight.detach().bfloat16()


def _find_unique_bins(bins: Tensor, multiple: int) -> tuple[list[Tensor], Tensor]:
    """Each position's unique bins, padded to ``multiple``, and ``(R, B)`` indices into them."""
    edges = bins.numpy().T
    keys = np.ravel_multi_index(tuple(edges), edges.max((1, 2), initial=0) + 1)
    unique_bins, inverse = [], np.empty(bins.shape[:2], np.int64)
    for position, position_keys in enumerate(keys):
        _, indices, inverse[:, position] = np.unique(position_keys, True, True)
        unique_bins.append(bins[np.pad(indices, (0, -len(indices) % multiple)), position])
    return unique_bins, torch.from_numpy(inverse)


class _BinwiseLinear(torch.autograd.Function):
    """``F.linear`` of regions that are given as the features of their unique bins.

    ``pooled`` is ``(sum(counts), C)``, with ``counts[b]`` rows for bin position b, of which
    region r has row ``inverse[r, b]``. Each block of ``weight`` is cast to the dtype of ``pooled``.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pooled: Tensor,
        weight: Tensor,
        bias: Tensor,
        inverse: Tensor,
        counts: Sequence[int],
    ) -> Tensor:
        ctx.save_for_backward(pooled, weight, inverse)
        ctx.counts = counts
        operands = list(zip(pooled.split(counts), weight.chunk(len(counts), 1)))
        output = bias.repeat(len(inverse), 1)
        group_size = _GROUP_SIZE[pooled.dtype]
        products = pooled.new_empty(group_size * max(counts), len(weight))
        for start in range(0, len(counts), group_size):
            group = slice(start, start + group_size)
            offsets = np.cumsum([0, *counts[group]])[:-1]
            for (x, block), offset in zip(operands[group], offsets):
                torch.mm(x, block.to(x.dtype).T, out=products[offset : offset + len(x)])
            rows = inverse[:, group] + torch.from_numpy(offsets)
            output += F.embedding_bag(rows, products, mode='sum')
        return output.to(pooled.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        pooled, weight, inverse = ctx.saved_tensors
        grad_pooled = torch.empty_like(pooled) if ctx.needs_input_grad[0] else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad, channel_count, offset = grad.contiguous(), pooled.shape[1], 0
        for position, count in enumerate(ctx.counts):
            rows = slice(offset, offset := offset + count)
            columns = slice(position * channel_count, (position + 1) * channel_count)
            sorted_rows, order = inverse[:, position].sort(stable=True)
            starts = torch.searchsorted(sorted_rows, torch.arange(count))
            grad_products = F.embedding_bag(order, grad, starts, mode='sum')
            if grad_weight is not None and grad.dtype == weight.dtype:
                torch.mm(grad_products.T, pooled[rows], out=grad_weight[:, columns])
            elif grad_weight is not None:
                grad_weight[:, columns] = grad_products.T @ pooled[rows]
            if grad_pooled is not None:
                torch.mm(grad_products, weight[:, columns].to(grad.dtype), out=grad_pooled[rows])
        return grad_pooled, grad_weight, grad.sum(0), None, None
