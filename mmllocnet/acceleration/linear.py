"""Linear layers on a CPU with native bfloat16."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import is_cpu_bf16_autocast
from .weight_cache import discard_converted_weights, get_converted_weights

# oneDNN compiles and keeps a bfloat16 kernel of 0.7 MB for each shape, so row counts are rounded
# up to a multiple of this.
ROW_MULTIPLE = 32
# The number of weights that are converted to bfloat16 at a time.
_BLOCK_SIZE = 2**23


class Bf16Linear(nn.Linear):
    """``nn.Linear`` that keeps its bfloat16 weight while the weight gets no gradient.

    Autocast converts the weight in each call, which for fc6 costs as much as 300 regions do.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None or not is_cpu_bf16_autocast(x) or not x.numel():
            return super().forward(x)
        if x.dim() == 2 and (padding := -len(x) % ROW_MULTIPLE):
            return self.forward(torch.cat([x, x.new_zeros(padding, x.shape[1])]))[: len(x)]
        if torch.is_grad_enabled() and (self.weight.requires_grad or self.bias.requires_grad):
            discard_converted_weights(self)
            return _BlockwiseLinear.apply(x.bfloat16(), self.weight, self.bias)
        if x.requires_grad:
            return F.linear(x, *get_converted_weights(self, _convert_to_bf16))
        weight, bias = get_converted_weights(self, _pack_as_bf16)
        return torch.ops.mkldnn._linear_pointwise(x.bfloat16(), weight, bias, 'none', [], '')

    def train(self, mode: bool = True) -> 'Bf16Linear':
        # EMAHook swaps weights through `.data` around validation.
        discard_converted_weights(self)
        return super().train(mode)


def _convert_to_bf16(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    return layer.weight.detach().bfloat16(), layer.bias.detach().bfloat16()


def _pack_as_bf16(layer: nn.Linear) -> tuple[Tensor, Tensor]:
    weight, bias = _convert_to_bf16(layer)
    return torch.ops.mkldnn._reorder_linear_weight(weight, None), bias


class _BlockwiseLinear(torch.autograd.Function):
    """``F.linear`` of bfloat16 inputs and a float32 weight, one block of the weight at a time.

    bfloat16 copies of fc6 and of its gradient would allocate 400 MB in every step.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        row_count = _get_block_length(weight.shape[1])
        blocks = zip(weight.split(row_count), bias.split(row_count))
        return torch.cat([F.linear(x, w.bfloat16(), b.bfloat16()) for w, b in blocks], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        grad_weight, column_count = torch.empty_like(weight), _get_block_length(weight.shape[0])
        # A product is a quarter faster from this copy than from a transposed view.
        transposed_grad = grad.flatten(0, -2).T.contiguous()
        for start in range(0, weight.shape[1], column_count):
            block = ..., slice(start, start + column_count)
            grad_weight[block] = transposed_grad @ x[block].flatten(0, -2)
            if grad_x is not None:
                grad_x[block] = grad @ weight[block].bfloat16()
        return grad_x, grad_weight, transposed_grad.sum(1)


def _get_block_length(vector_length: int) -> int:
    """How many rows or columns of ``vector_length`` weights make a block: a multiple of 64."""
    return 64 * math.ceil(_BLOCK_SIZE / vector_length / 64)
