"""Which data types the hardware multiplies natively, and autocast for one module."""

import os
from typing import Any

import torch
from torch import nn

from ..utils.errors import InputError


def get_cpu_isa() -> str:
    """torch's name for the usable instruction set, such as ``'AVX2'`` or ``'AVX512'``.

    ``ATEN_CPU_CAPABILITY`` and ``ONEDNN_MAX_CPU_ISA`` both lower it.
    """
    isa, limit = torch.backends.cpu.get_cpu_capability(), _get_onednn_isa_limit()
    if limit in ('SSE41', 'AVX'):
        return 'DEFAULT'
    return 'AVX2' if isa == 'AVX512' and limit.startswith('AVX2') else isa


def _get_onednn_isa_limit() -> str:
    return os.environ.get('ONEDNN_MAX_CPU_ISA', '').upper()


def has_native_bf16(device: torch.device) -> bool:
    """Whether ``device`` has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= 8
    # torch 2.1 has no get_capabilities.
    capabilities: dict[str, bool] = getattr(torch.cpu, 'get_capabilities', dict)()
    return (
        device.type == 'cpu'
        and get_cpu_isa() == 'AVX512'
        and _get_onednn_isa_limit() not in ('AVX512_CORE', 'AVX512_CORE_VNNI')
        and bool(capabilities.get('avx512_bf16') or capabilities.get('amx_bf16'))
    )


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The compute dtype that ``'auto'``, ``'bf16'`` or ``'fp32'`` selects on ``device``."""
    if precision not in ('auto', 'bf16', 'fp32'):
        raise InputError(f"precision must be 'auto', 'bf16' or 'fp32', not {precision!r}")
    if precision == 'fp32':
        return torch.float32
    if precision == 'bf16' or has_native_bf16(device):
        return torch.bfloat16
    return torch.float16 if device.type == 'cuda' else torch.float32


def get_autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype of this thread's autocast on ``device_type``, or None if it is disabled."""
    if hasattr(torch, 'get_autocast_dtype'):
        is_enabled = torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if is_enabled else None
    # Before torch 2.4, each device type has its own functions.
    if device_type == 'cpu':
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def is_cpu_bf16_autocast(x: torch.Tensor) -> bool:
    """Whether autocast multiplies ``x`` in bfloat16 on the CPU."""
    return x.is_cpu and get_autocast_dtype('cpu') == torch.bfloat16


class AutocastForward:
    """A replacement for ``module.forward`` that runs it under autocast, unless one is enabled.

    A pair of forward hooks would leave autocast enabled after a ``KeyboardInterrupt``, and a
    closure would keep calling the original module after ``copy.deepcopy``.
    """

    def __init__(self, module: nn.Module, device_type: str, dtype: torch.dtype) -> None:
        self.module, self.device_type, self.dtype = module, device_type, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, get_autocast_dtype(self.device_type) or self.dtype):
            return type(self.module).forward(self.module, *args, **kwargs)
