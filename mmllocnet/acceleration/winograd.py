"""float32 3x3 convolutions on a CPU by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

It needs a quarter of the multiplications: a 4x4 output tile is ``A^T [(G g G^T) * (B^T d B)] A``
for a kernel g and a 6x6 input tile d. Results differ from torch's by about 3e-6, relatively.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from .precision import get_autocast_dtype

# fmt: off
_B_T = np.array([
    [4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1],
])
_G = np.array([
    [1 / 4, 0, 0], [-1 / 6, -1 / 6, -1 / 6], [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6], [1 / 24, -1 / 12, 1 / 6], [0, 0, 1],
])
_A_T = np.array([
    [1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1],
])
# fmt: on
# Both sides of each transform as one matrix, for flattened tiles. They are no tensors, because
# torch fixes its allocator's settings at the first allocation.
_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(matrix, matrix).astype(np.float32) for matrix in (_B_T, _G, _A_T)
)
# The number of tiles that are transformed at a time.
_BAND_TILE_COUNT = 256
# With fewer pixels or channels, the transforms cost more than they save.
_MIN_PIXEL_COUNT, _MIN_CHANNEL_COUNT, _MIN_GRADIENT_CHANNEL_COUNT = 1200, 128, 64


def supports_winograd(module: Any) -> bool:
    """Whether ``module`` is a dense 3x3 convolution that keeps the size of its input."""
    return (
        type(module) is nn.Conv2d
        and (module.kernel_size, module.stride, module.groups) == ((3, 3), (1, 1), 1)
        and module.padding == module.dilation == module.dilation[::-1]
        and module.padding_mode == 'zeros'
    )


class WinogradConv2d(nn.Conv2d):
    """A convolution for which :func:`supports_winograd` holds."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.dim() != 4 or x.dtype != torch.float32 or get_autocast_dtype('cpu'):
            return super().forward(x)
        return _Winograd.apply(x, self.weight, self.bias, self.dilation[0])


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        return _convolve(x, weight, bias, dilation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _convolve(grad, weight.flip(2, 3).transpose(0, 1), None, ctx.dilation)
        if ctx.needs_input_grad[1]:
            grad_weight = _compute_weight_gradient(x, grad, ctx.dilation)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum((0, 2, 3))
        return grad_x, grad_weight, grad_bias, None


def _is_large(x: Tensor, channel_count: int, min_channel_count: int) -> bool:
    """Whether Winograd's algorithm is faster, for ``x`` and ``channel_count`` output channels."""
    has_channels = min(x.shape[1], channel_count) >= min_channel_count
    return has_channels and x.shape[2:].numel() >= _MIN_PIXEL_COUNT


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> Tensor:
    """``F.conv2d`` with ``padding=dilation``."""
    if not _is_large(x, len(weight), _MIN_CHANNEL_COUNT):
        return F.conv2d(x, weight, bias, 1, dilation, dilation)
    kernels = _transform(_KERNEL_TRANSFORM, weight.permute(2, 3, 0, 1).flatten(0, 1)).mT
    output = torch.empty(len(x), len(weight), *x.shape[2:], memory_format=torch.channels_last)
    for (grid, rows), (output_grid, _) in zip(*(_iterate_bands(t, dilation) for t in (x, output))):
        products = _transform(_INPUT_TRANSFORM, _gather_tiles(grid, rows, margin=1)) @ kernels
        if bias is not None:
            # The output transform adds element (1, 1) of a tile to each of its 16 pixels.
            products[7] += bias
        tiles = _transform(_OUTPUT_TRANSFORM, products).view(4, 4, len(rows) // 4, -1, len(weight))
        band = output_grid[rows.start : rows.stop]
        pixels = tiles.permute(2, 0, 3, 1, 4).reshape(len(rows), -1, len(weight))
        band.copy_(pixels[: len(band), : band.shape[1]])
    return output


def _compute_weight_gradient(x: Tensor, grad: Tensor, dilation: int) -> Tensor:
    if not _is_large(x, grad.shape[1], _MIN_GRADIENT_CHANNEL_COUNT):
        # On AVX2, oneDNN takes twice as long for channels-last maps.
        shape = grad.shape[1], x.shape[1], 3, 3
        return conv2d_weight(x.contiguous(), shape, grad.contiguous(), 1, dilation, dilation)
    sums = x.new_zeros(36, grad.shape[1], x.shape[1])
    for (grid, rows), (grad_grid, _) in zip(*(_iterate_bands(t, dilation) for t in (x, grad))):
        grad_products = _transform(_OUTPUT_TRANSFORM.T, _gather_tiles(grad_grid, rows, margin=0))
        tiles = _transform(_INPUT_TRANSFORM, _gather_tiles(grid, rows, margin=1))
        sums.baddbmm_(grad_products.mT, tiles)
    return _transform(_KERNEL_TRANSFORM.T, sums).unflatten(0, (3, 3)).permute(2, 3, 0, 1)


def _iterate_bands(x: Tensor, dilation: int) -> Iterator[tuple[Tensor, range]]:
    """``(H, W, C)`` views of ``x`` that convolve without dilation, each with ranges of 4n rows."""
    for image, top, left in product(x.permute(0, 2, 3, 1), range(dilation), range(dilation)):
        grid = image[top::dilation, left::dilation]
        if grid.numel():
            row_count, column_count = (-(-side // 4) for side in grid.shape[:2])
            band_count = min(-(-row_count * column_count // _BAND_TILE_COUNT), row_count)
            bounds = [4 * (row_count * index // band_count) for index in range(band_count + 1)]
            yield from ((grid, range(start, stop)) for start, stop in pairwise(bounds))


def _gather_tiles(grid: Tensor, rows: range, margin: int) -> Tensor:
    """``(pixels, tiles, C)``: the zero-padded 4x4 tiles in ``rows``, enlarged by ``margin``."""
    top, bottom, size = rows.start - margin, rows.stop + margin, 4 + 2 * margin
    padding = margin, margin + -grid.shape[1] % 4, max(-top, 0), max(bottom - len(grid), 0)
    band = F.pad(grid[max(top, 0) : bottom], (0, 0, *padding))
    tiles = band.unfold(0, size, 4).unfold(1, size, 4).permute(3, 4, 0, 1, 2)
    return tiles.reshape(size * size, -1, grid.shape[2])


def _transform(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Multiply the first dimension of ``x`` by ``matrix``."""
    return (torch.from_numpy(matrix) @ x.flatten(1)).unflatten(1, x.shape[1:])
