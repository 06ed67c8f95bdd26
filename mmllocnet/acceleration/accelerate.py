"""Selects the optimisations for a model's device, and applies and removes them.

A module is optimised by changing its class to a subclass without state of its own, so its
``state_dict`` is unchanged and a deep copy is optimised too.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .dropout import FastDropout
from .int8_linear import has_fast_int8
from .linear import Bf16Linear
from .precision import AutocastForward, get_cpu_isa, has_native_bf16, select_dtype
from .shared_bins import pool_and_project
from .vit import (
    CachedPositionTransformer,
    HeadwiseAttention,
    Int8Block,
    has_frozen_positions,
    is_plain_attention,
    is_quantizable_block,
)
from .weight_cache import discard_converted_weights
from .winograd import WinogradConv2d, supports_winograd

_OPTIMIZED_CLASSES = (
    Bf16Linear,
    CachedPositionTransformer,
    FastDropout,
    HeadwiseAttention,
    Int8Block,
    WinogradConv2d,
)


@dataclass(frozen=True)
class Acceleration:
    """The result of :func:`accelerate_model`.

    Attributes:
        dtype: The dtype of the compute modules' matrix products. float16 needs loss scaling.
        description: All that changes the features, such as ``'cpu, float32, int8 backbone'``.
    """

    model: nn.Module = field(repr=False)
    dtype: torch.dtype
    description: str

    def remove(self) -> None:
        """Restore the plain modules."""
        _remove_optimizations(self.model)


def accelerate_model(model: nn.Module, precision: str = 'auto', int8: bool = False) -> Acceleration:
    """Optimise ``model`` in place for the device that it is on, replacing any earlier call.

    Args:
        model: Its ``get_compute_modules()`` returns the modules whose ``forward`` runs under
            autocast. Without that method, the model's own ``forward`` does.
        precision: ``'fp32'``, ``'bf16'``, or ``'auto'``: bfloat16 where it is native, float16 on
            other CUDA devices, and otherwise float32. An enclosing autocast takes precedence.
        int8: Quantise the frozen blocks of timm's vision transformers, where that is faster.
    """
    device = next(model.parameters(), torch.empty(0)).device
    dtype = select_dtype(precision, device)
    _remove_optimizations(model)
    if dtype != torch.float32:
        for module in getattr(model, 'get_compute_modules', lambda: [model])():
            module.forward = AutocastForward(module, device.type, dtype)
    if device.type == 'cpu' or dtype != torch.float32:
        _set_convolution_format(model, torch.channels_last)
    if device.type == 'cpu':
        use_bf16 = dtype == torch.bfloat16 and has_native_bf16(device)
        use_int8 = int8 and has_fast_int8()
        for module in model.modules():
            module.__class__ = _select_cpu_class(module, use_bf16, use_int8)
            if hasattr(module, 'pool_and_project'):
                module.pool_and_project = pool_and_project  # type: ignore[assignment]

    description = f'{device.type}, {str(dtype).removeprefix("torch.")}'
    if any(isinstance(module, Int8Block) for module in model.modules()):
        description += ', int8 backbone'
    return Acceleration(model, dtype, description)


def _select_cpu_class(module: nn.Module, use_bf16: bool, use_int8: bool) -> Any:
    if type(module) is nn.Dropout:
        return FastDropout
    if has_frozen_positions(module):
        return CachedPositionTransformer
    if supports_winograd(module) and get_cpu_isa() in ('AVX2', 'AVX512'):
        return WinogradConv2d
    if use_bf16 and type(module) is nn.Linear:
        return Bf16Linear
    if use_bf16 and is_plain_attention(module):
        return HeadwiseAttention
    if use_int8 and is_quantizable_block(module):
        return Int8Block
    return type(module)


def _set_convolution_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=memory_format)  # type: ignore[call-overload]


def _remove_optimizations(model: nn.Module) -> None:
    _set_convolution_format(model, torch.contiguous_format)
    for module in model.modules():
        discard_converted_weights(module)
        if isinstance(vars(module).get('forward'), AutocastForward):
            del module.forward
        if vars(module).get('pool_and_project') is pool_and_project:
            del module.pool_and_project
        if type(module) in _OPTIMIZED_CLASSES:
            module.__class__ = type(module).__bases__[0]
