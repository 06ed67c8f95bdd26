"""Self-attention in 16-bit integers, which AVX2 multiplies at twice the rate of float32.

torch has no int16 product, so the innermost loop is generated as LLVM IR. Both products work on
pairs of int16 values, each pair viewed as one int32. The right operand is stored in panels of
``_TILE_COLUMNS`` columns, as ``(panels, pairs, _TILE_COLUMNS)``.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ..utils.jit import compile_kernel
from ..utils.threads import run_in_threads
from .precision import get_cpu_isa

# A tile's sums fill 8 of the 16 vector registers. With 12, LLVM spills some.
_TILE_ROWS, _TILE_COLUMNS, _LANE_COUNT = 4, 16, 8
_INT16_MAX = 2**15 - 1


def has_fast_int16(head_width: int) -> bool:
    """Whether :func:`compute_int16_attention` applies. With AVX-512, float32 is as fast."""
    config: Any = numba.config
    compiles_for_host = config.CPU_NAME is None and bool(config.ENABLE_AVX)
    return get_cpu_isa() == 'AVX2' and compiles_for_host and head_width % _TILE_COLUMNS == 0


def compute_int16_attention(heads: Tensor) -> Tensor:
    """float32 ``(N, 3, heads, D)`` queries, keys and values to ``(N, heads * D)``."""
    output = torch.empty_like(heads[:, 0], memory_format=torch.contiguous_format)
    run_in_threads(_attend, heads.shape[2], heads.contiguous().numpy(), output.numpy())
    return output.flatten(1)


def _define_tile_product(
    typing_context: Any, left: Any, right: Any, panel: Any, output: Any
) -> Any:
    """Write ``left @ right[panel]`` to that panel's columns of ``output``.

    All are C-contiguous int32 arrays, and ``left`` and ``output`` have ``_TILE_ROWS`` rows.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        int32, index = ir.IntType(32), context.get_value_type(numba.intp)
        vector, pairs = ir.VectorType(int32, _LANE_COUNT), ir.VectorType(ir.IntType(16), 16)
        multiply_pairs = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [pairs, pairs]), 'llvm.x86.avx2.pmadd.wd'
        )

        def get_pointer(argument_index: int, pointee: Any, *indices: Any) -> Any:
            array_type = signature.args[argument_index]
            array = context.make_array(array_type)(context, builder, arguments[argument_index])
            pointer = cgutils.get_item_pointer(context, builder, array_type, array, indices)
            return builder.bitcast(pointer, pointee.as_pointer())

        panel, columns = arguments[2], range(0, _TILE_COLUMNS, _LANE_COUNT)
        sums = {
            (row, column): cgutils.alloca_once_value(builder, vector(None))
            for row in range(_TILE_ROWS)
            for column in columns
        }
        shape = context.make_array(signature.args[1])(context, builder, arguments[1]).shape
        with cgutils.for_range(builder, builder.extract_value(shape, 1)) as loop:
            rights = [
                builder.load(get_pointer(1, pairs, panel, loop.index, index(column)), align=4)
                for column in columns
            ]
            for row in range(_TILE_ROWS):
                pair = builder.load(get_pointer(0, int32, index(row), loop.index))
                first_lane = builder.insert_element(vector(None), pair, int32(0))
                lanes = builder.shuffle_vector(first_lane, first_lane, vector(None))
                for column, operand in zip(columns, rights):
                    product = builder.call(multiply_pairs, [builder.bitcast(lanes, pairs), operand])
                    total = sums[row, column]
                    builder.store(builder.add(builder.load(total), product), total)
        for (row, column), total in sums.items():
            offset = builder.add(builder.mul(panel, index(_TILE_COLUMNS)), index(column))
            builder.store(builder.load(total), get_pointer(3, vector, index(row), offset), align=4)

    return numba.void(left, right, numba.intp, output), generate


_multiply_tile: Any = intrinsic(_define_tile_product)


@compile_kernel(fastmath=True, error_model='numpy')
def _attend(start: int, stop: int, heads: np.ndarray, output: np.ndarray) -> None:
    """Fill ``(N, heads, D)`` ``output`` for heads ``start`` to ``stop``."""
    token_count, width = heads.shape[0], heads.shape[3]
    padded_count = -(-token_count // _TILE_COLUMNS) * _TILE_COLUMNS
    # The largest level at which the difference of two scores fits in int32.
    max_level = int((2**30 / width) ** 0.5) - 1
    queries = np.zeros((padded_count + _TILE_ROWS, width), np.int16)
    keys, values = np.zeros_like(queries), np.zeros_like(queries)
    key_panels = np.empty((padded_count // _TILE_COLUMNS, width // 2, _TILE_COLUMNS), np.int32)
    value_panels = np.empty((width // _TILE_COLUMNS, padded_count // 2, _TILE_COLUMNS), np.int32)
    scores = np.empty((_TILE_ROWS, padded_count), np.int32)
    weights = np.zeros((_TILE_ROWS, padded_count), np.int16)
    sums, buffer = np.empty((_TILE_ROWS, width), np.int32), np.empty(token_count, np.float32)
    query_pairs, weight_pairs = queries.view(np.int32), weights.view(np.int32)
    for head in range(start, stop):
        score_scale = _quantize_head(heads, 0, head, max_level, queries) / width**0.5
        score_scale *= _quantize_head(heads, 1, head, max_level, keys)
        output_scale = np.float32(_quantize_head(heads, 2, head, _INT16_MAX, values) / _INT16_MAX)
        _pack_panels(keys.view(np.int32), values, key_panels, value_panels)
        for first in range(0, token_count, _TILE_ROWS):
            query_tile = query_pairs[first : first + _TILE_ROWS]
            for panel in range(len(key_panels)):
                _multiply_tile(query_tile, key_panels, panel, scores)
            for row in range(_TILE_ROWS):
                _compute_softmax(scores[row], score_scale, buffer, weights[row])
            for panel in range(len(value_panels)):
                _multiply_tile(weight_pairs, value_panels, panel, sums)
            for row in range(min(_TILE_ROWS, token_count - first)):
                target = output[first + row, head]
                for k in range(width):
                    target[k] = np.float32(sums[row, k]) * output_scale


@compile_kernel(fastmath=True, error_model='numpy')
def _quantize_head(
    heads: np.ndarray, part: int, head: int, max_level: int, quantized: np.ndarray
) -> float:
    """Round ``heads[:, part, head]`` to at most ``max_level``, and return the scale."""
    peak_bits = np.int32(1 << 23)
    for i in range(len(heads)):
        row = heads[i, part, head]
        for k in range(len(row)):
            peak_bits = max(peak_bits, np.int32(np.float32(row[k]).view(np.int32) & 0x7FFFFFFF))
    peak = float(np.int32(peak_bits).view(np.float32))
    factor = np.float32(max_level / max(peak, 1e-30))
    for i in range(len(heads)):
        row = heads[i, part, head]
        for k in range(len(row)):
            quantized[i, k] = np.int32(np.rint(row[k] * factor))
    return peak / max_level


@compile_kernel()
def _pack_panels(
    key_pairs: np.ndarray, values: np.ndarray, key_panels: np.ndarray, value_panels: np.ndarray
) -> None:
    """Store ``keys.T`` and ``values`` as right operands."""
    for panel in range(len(key_panels)):
        for pair in range(key_panels.shape[1]):
            for k in range(_TILE_COLUMNS):
                key_panels[panel, pair, k] = key_pairs[np.uint64(panel * _TILE_COLUMNS + k), pair]
    for panel in range(len(value_panels)):
        for pair in range(value_panels.shape[1]):
            for k in range(_TILE_COLUMNS):
                column = np.uint64(panel * _TILE_COLUMNS + k)
                low, high = values[2 * pair, column], values[2 * pair + 1, column]
                value_panels[panel, pair, k] = high << 16 | low & 0xFFFF


@compile_kernel(fastmath=True, error_model='numpy')
def _compute_softmax(
    scores: np.ndarray, scale: float, buffer: np.ndarray, weights: np.ndarray
) -> None:
    """``softmax(scale * scores)`` of ``len(buffer)`` scores, as integers that sum to 2**15 - 1."""
    largest = scores[0]
    for k in range(len(buffer)):
        largest = max(largest, scores[k])
    # Base-2 exponents with 23 fractional bits, so that the integer part is float32's exponent.
    factor, total = np.float32(max(scale * 2**23 / np.log(2), 1e-20)), np.float32(0)
    lowest = np.int32(-min(30 * 2**23 / float(factor), 2**31 - 1))
    for k in range(len(buffer)):
        exponent = np.int32(np.float32(max(np.int32(scores[k] - largest), lowest)) * factor)
        x = np.float32(np.int32(exponent & 0x7FFFFF))
        # 2**(x / 2**23), within 1e-4.
        power = np.float32(0.0780245 * 2.0**-69) * x + np.float32(0.2260672 * 2.0**-46)
        power = (power * x + np.float32(0.6958335 * 2.0**-23)) * x + np.float32(0.9999252)
        bits = np.float32(power).view(np.int32) + (exponent & ~0x7FFFFF)
        buffer[k] = np.int32(bits).view(np.float32)
        total += buffer[k]
    factor = np.float32(_INT16_MAX) / total
    for k in range(len(buffer)):
        weights[k] = np.int32(buffer[k] * factor + np.float32(0.5))
