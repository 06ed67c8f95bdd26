"""Per-image tensors of different lengths, processed with a fixed number of operators."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy an array, a tensor or a list to ``device`` without waiting for the device."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == 'cuda')


class RaggedLayout:
    """The layout of R concatenated rows, of which image ``n`` has ``counts[n]``.

    All indices are computed on the host, so no method reads from the device.
    """

    def __init__(self, counts: Sequence[int], device: torch.device) -> None:
        self.counts, self.device = list(counts), device
        # At least one column, so that a reduction over padded rows is defined.
        self.max_count = max(*self.counts, 1)
        self._mask = np.arange(self.max_count) < np.array(self.counts)[:, None]

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> 'RaggedLayout':
        """The layout of ``torch.cat(tensors)``."""
        return cls([len(tensor) for tensor in tensors], tensors[0].device)

    @cached_property
    def mask(self) -> Tensor:
        """``(N, max_count)``: False where :meth:`pad` pads."""
        return upload(self._mask, self.device)

    @cached_property
    def image_indices(self) -> Tensor:
        """``(R,)``: the image of each row."""
        return upload(self._mask.nonzero()[0], self.device)

    @cached_property
    def _padded_indices(self) -> Tensor:
        return upload(np.flatnonzero(self._mask), self.device)

    def pad(self, rows: Tensor, value: float = 0) -> Tensor:
        """``(R, ...)`` to ``(N, max_count, ...)``."""
        padded = rows.new_full((self._mask.size, *rows.shape[1:]), value)
        return padded.index_copy(0, self._padded_indices, rows).unflatten(0, self._mask.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        """The inverse of :meth:`pad`."""
        return padded.flatten(0, 1).index_select(0, self._padded_indices)

    def broadcast(self, values: np.ndarray) -> Tensor:
        """Each image's ``(N, ...)`` values to ``(R, ...)`` float32."""
        return upload(values.astype(np.float32), self.device).index_select(0, self.image_indices)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        """``(R, ...)`` to each image's rows."""
        return rows.split(self.counts)


def convert_to_rois(boxes: Sequence[Tensor]) -> Tensor:
    """Each image's ``(R_n, 4)`` boxes to ``(R, 5)`` rows of image index and box."""
    image_indices = RaggedLayout.from_tensors(boxes).image_indices
    return torch.cat([image_indices[:, None].float(), torch.cat(list(boxes))], 1)


def pad_maps(tokens: Sequence[Tensor], grid_shapes: Sequence[tuple[int, int]]) -> Tensor:
    """Each image's ``(h_n * w_n, C)`` map to ``(N, C, H, W)``, zero below and to the right.

    The channels are last in memory.
    """
    height, width = np.max(grid_shapes, 0).tolist()
    if len(set(grid_shapes)) == 1:
        rows = torch.cat(list(tokens)) if len(tokens) > 1 else tokens[0]
    else:
        mask = compute_grid_mask(grid_shapes).ravel()
        rows = torch.cat([tokens[0].new_zeros(1, tokens[0].shape[1]), *tokens])
        rows = rows.index_select(0, upload(mask.cumsum() * mask, rows.device))
    return rows.unflatten(0, (-1, height, width)).permute(0, 3, 1, 2)


def compute_grid_mask(grid_shapes: Sequence[tuple[int, int]]) -> np.ndarray:
    """``(N, H, W)``: False where :func:`pad_maps` pads."""
    heights, widths = np.transpose(grid_shapes)[:, :, None, None]
    return (np.arange(heights.max())[:, None] < heights) & (np.arange(widths.max()) < widths)


def flip_maps(maps: Tensor, grid_shapes: Sequence[tuple[int, int]], flags: np.ndarray) -> Tensor:
    """Flip the padded ``(N, C, H, W)`` maps whose ``(N,)`` flag is set. Padding stays in place."""
    count, channels, height, width = maps.shape
    columns, widths = np.arange(width), np.array(grid_shapes)[:, 1:]
    columns = np.where(flags[:, None] & (columns < widths), widths - 1 - columns, columns)
    indices = np.arange(count * height).reshape(count, height, 1) * width + columns[:, None]
    rows = maps.permute(0, 2, 3, 1).reshape(-1, channels)
    rows = rows.index_select(0, upload(indices.ravel(), maps.device))
    return rows.view(count, height, width, channels).permute(0, 3, 1, 2)
