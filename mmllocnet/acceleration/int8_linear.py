"""A frozen linear layer in int8, with one dynamic scale per row of its input.

It needs no calibration data, and a row's result does not depend on the other rows. Two
transforms that cancel in the product keep outlier channels from using up the integer range:
each input channel is scaled by the square root of its weights' magnitude, and groups of 16
channels are mixed by a Hadamard matrix.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.jit import compile_kernel
from .precision import get_cpu_isa

HADAMARD_SIZE = 16
_ZERO_POINT = 128
_MAX_INPUT = 127
# Without VNNI, the sum of two uint8 x int8 products saturates at 2**15, so weights have 7 bits.
_MAX_WEIGHT = 63
_NO_NORM = -1.0
# (Phi(x) - 0.5) / x as a polynomial in x**2, highest power first. Phi is within 2e-4 on [-4, 4].
_NORMAL_CDF_SERIES = (
    2.68651554e-08,
    -1.82460979e-06,
    5.28473173e-05,
    -8.66117225e-04,
    9.05309909e-03,
    -6.52691264e-02,
    3.98459167e-01,
)


def has_fast_int8() -> bool:
    """Whether this CPU and this build of torch multiply int8 faster than float32."""
    operator = getattr(torch.ops.onednn, 'qlinear_pointwise', None)
    return (
        get_cpu_isa() in ('AVX2', 'AVX512')
        and torch.backends.mkldnn.is_available()
        and operator is not None
        and 'output_dtype' in str(operator.default._schema)
    )


class Int8Linear:
    """``activation(output_scale * linear(norm(x)))``.

    Args:
        linear: The layer to quantise, on the CPU. ``HADAMARD_SIZE`` divides ``in_features``.
        norm: A preceding layer, whose weight and bias are folded into ``linear``'s.
        output_scale: ``(out_features,)`` factors, as LayerScale's.
        activation: A following layer. GELU is fused.
    """

    @torch.no_grad()
    def __init__(
        self,
        linear: nn.Linear,
        norm: nn.LayerNorm | None = None,
        output_scale: Tensor | float = 1,
        activation: nn.Module | None = None,
    ) -> None:
        weight = linear.weight.detach()
        bias = torch.zeros(len(weight)) if linear.bias is None else linear.bias.detach()
        weight_gains = torch.ones(linear.in_features)
        self.norm_eps = _NO_NORM if norm is None else float(norm.eps)
        if norm is not None:
            bias, weight_gains = bias + (weight * norm.bias).sum(1), norm.weight
        magnitudes = (weight.square().sum(0).sqrt() * weight_gains.abs()).clamp(min=1e-12)
        self.input_gains = magnitudes.sqrt()
        unsigned, scales = _quantize(weight, _NO_NORM, weight_gains / self.input_gains, _MAX_WEIGHT)
        signed = unsigned.sub_(_ZERO_POINT).view(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(signed, None)
        self.weight_scales = scales * output_scale / HADAMARD_SIZE
        self.weight_zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.zero_point_correction = (
            -_ZERO_POINT * signed.sum(1, dtype=torch.int32) * self.weight_scales
        )
        self.bias = bias * output_scale
        self.has_gelu = type(activation) is nn.GELU and activation.approximate == 'none'
        self.activation = None if self.has_gelu else activation

    def __call__(self, x: Tensor) -> Tensor:
        """float32 ``(N, in_features)`` to float32 ``(N, out_features)``."""
        quantized, row_scales = _quantize(x, self.norm_eps, self.input_gains, _MAX_INPUT)
        weight = self.packed_weight, self.weight_scales, self.weight_zero_points
        output = torch.ops.onednn.qlinear_pointwise(
            quantized, 1.0, 0, *weight, self.zero_point_correction, 1.0, 0, x.dtype, 'none', [], ''
        )
        _rescale_rows(output.numpy(), row_scales.numpy(), self.bias.numpy(), self.has_gelu)
        return output if self.activation is None else self.activation(output)


def _quantize(x: Tensor, norm_eps: float, gains: Tensor, max_level: int) -> tuple[Tensor, Tensor]:
    """The Hadamard transform of ``x * gains`` as uint8 around ``_ZERO_POINT``, and row scales.

    Unless ``norm_eps`` is ``_NO_NORM``, each row of ``x`` is standardised first, as by LayerNorm.
    """
    quantized, scales = torch.empty(x.shape, dtype=torch.uint8), torch.empty(len(x))
    rows = x.contiguous().numpy()
    _quantize_rows(rows, norm_eps, gains.numpy(), max_level, quantized.numpy(), scales.numpy())
    return quantized, scales


@compile_kernel(fastmath=True, error_model='numpy')
def _quantize_rows(
    rows: np.ndarray,
    norm_eps: float,
    gains: np.ndarray,
    max_level: int,
    quantized: np.ndarray,
    scales: np.ndarray,
) -> None:
    width = rows.shape[1]
    row, mixed = np.empty(width, np.float32), np.empty(width, np.float32)
    row_bits, peak_bits = row.view(np.int32), np.empty(1, np.int32)
    peak = peak_bits.view(np.float32)
    for i in range(len(rows)):
        mean, variance = np.float32(0), np.float32(1)
        if norm_eps != _NO_NORM:
            mean, variance = _compute_moments(rows[i])
            variance += np.float32(norm_eps)
        for k in range(width):
            row[k] = (rows[i, k] - mean) * gains[k]
        _apply_hadamard4(row, mixed, 0, width // 4)
        for start in range(0, width, width // 4):
            _apply_hadamard4(mixed, row, start, width // 16)
        # Magnitudes order as their bits do, and an integer maximum vectorises.
        largest = np.int32(1 << 23)
        for k in range(width):
            largest = max(largest, np.int32(row_bits[k] & 0x7FFFFFFF))
        peak_bits[0] = largest
        scales[i] = peak[0] / (max_level * np.sqrt(variance))
        factor = np.float32(max_level / max(peak[0], 1e-30))
        for k in range(width):
            quantized[i, k] = np.int32(row[k] * factor + np.float32(_ZERO_POINT + 0.5))


@compile_kernel(fastmath=True, inline='always')
def _compute_moments(row: np.ndarray) -> tuple[np.float32, np.float32]:
    total = squares = np.float32(0)
    for k in range(len(row)):
        total += row[k]
    mean = total / np.float32(len(row))
    for k in range(len(row)):
        squares += (row[k] - mean) * (row[k] - mean)
    return mean, squares / np.float32(len(row))


@compile_kernel(fastmath=True, inline='always')
def _apply_hadamard4(source: np.ndarray, target: np.ndarray, start: int, length: int) -> None:
    """Mix four consecutive segments of ``length`` values by an unnormalised Hadamard matrix."""
    # Unsigned indices skip the check for negative ones, which prevents vectorisation.
    step = np.uint64(length)
    for i in range(np.uint64(start), np.uint64(start + length)):
        j, k, m = i + step, i + step + step, i + step + step + step
        a, b = source[i] + source[j], source[i] - source[j]
        c, d = source[k] + source[m], source[k] - source[m]
        target[i], target[j], target[k], target[m] = a + c, b + d, a - c, b - d


@compile_kernel(fastmath=True)
def _rescale_rows(rows: np.ndarray, scales: np.ndarray, bias: np.ndarray, has_gelu: bool) -> None:
    for i in range(len(rows)):
        scale = scales[i]
        for k in range(len(bias)):
            x = rows[i, k] * scale + bias[k]
            rows[i, k] = _compute_gelu(x) if has_gelu else x


@compile_kernel(fastmath=True)
def _compute_gelu(x: np.float32) -> np.float32:
    clipped, series = min(max(x, np.float32(-4)), np.float32(4)), np.float32(0)
    for coefficient in _NORMAL_CDF_SERIES:
        series = series * (clipped * clipped) + np.float32(coefficient)
    return x * min(max(np.float32(0.5) + clipped * series, np.float32(0)), np.float32(1))
