"""Backbone features of one image and of a batch, with their coordinate frames.

There are three frames: the *original* image's pixels, the *input*'s pixels after the data
pipeline, and the *cells* of a feature map.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batching import compute_grid_mask, pad_maps, upload
from .boxes import make_resize_homography, project_boxes


def sample_tokens(feature_map: Tensor, count: int) -> Tensor:
    """``(n, C)`` tokens of a ``(C, h, w)`` map: ``count`` of them, spread evenly over it."""
    tokens = feature_map.flatten(1).T
    # Multiples of the golden ratio fall into step with no width.
    fractions = np.arange(min(count, len(tokens))) * 0.6180339887 % 1
    return tokens[upload((fractions * len(tokens)).astype(int), tokens.device)]


def compute_statistics(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation, which is never 0, of ``(n, C)`` tokens' channels."""
    std, mean = torch.std_mean(tokens.float(), 0, correction=0)
    return mean, std.clamp(min=0.05 * std.mean() + 1e-6)


@dataclass
class ImageFeatures:
    """The backbone's output for one input.

    Attributes:
        tokens: Each map as ``(h_i * w_i, C_i)``.
        grid_shapes: Each map's ``(h_i, w_i)``.
        homography: ``(3, 3)``, from original pixels to input pixels.
        input_shape: The input's ``(height, width)``.
        proposals: ``(R, 4)`` in original pixels, if there are any.
        proposal_scores: ``(R,)`` objectness scores, if the proposals' source gives them.
    """

    tokens: list[Tensor]
    grid_shapes: list[tuple[int, int]]
    homography: np.ndarray
    input_shape: tuple[int, int]
    proposals: Tensor | None = None
    proposal_scores: Tensor | None = None

    @property
    def cell_homography(self) -> np.ndarray:
        """``(3, 3)``, from original pixels to the cells of the last map."""
        return make_resize_homography(self.input_shape, self.grid_shapes[-1]) @ self.homography

    def get_maps(self) -> list[Tensor]:
        """Each map as ``(C_i, h_i, w_i)``."""
        return [x.T.unflatten(1, shape) for x, shape in zip(self.tokens, self.grid_shapes)]

    def crop(self, max_cells: int, anchors: Tensor, rng: Any = np.random) -> 'ImageFeatures':
        """A random window of about ``max_cells`` cells, or all if that would save little.

        Args:
            max_cells: Of the last map. Maps of different shapes are not cropped.
            anchors: ``(K, 4)`` boxes in original pixels. The window holds the centre of one.
            rng: NumPy's random generator.
        """
        shape = np.array(self.grid_shapes[-1])
        if shape.prod() <= 1.25 * max_cells or len(set(self.grid_shapes)) > 1:
            return self
        size = np.minimum(shape, max(math.isqrt(max_cells), max_cells // shape.min()))
        strides = np.divide(self.input_shape, shape)
        centre = rng.uniform(0, shape)
        if len(anchors):
            box = project_boxes(anchors[rng.choice(len(anchors))], self.homography).numpy()
            centre = (box[:2] + box[2:])[::-1] / 2 / strides + rng.uniform(-size / 3, size / 3)
        y, x = np.clip(centre - size / 2, 0, shape - size).astype(int)
        height, width = size.tolist()
        windows = (
            t.unflatten(0, shape.tolist())[y : y + height, x : x + width] for t in self.tokens
        )
        shift = np.array([[1, 0, -x * strides[1]], [0, 1, -y * strides[0]], [0, 0, 1]])
        return replace(
            self,
            tokens=[window.flatten(0, 1) for window in windows],
            grid_shapes=[(height, width)] * len(self.tokens),
            homography=shift @ self.homography,
            input_shape=(round(height * strides[0]), round(width * strides[1])),
        )

    def pin_memory(self) -> 'ImageFeatures':
        """Called by a dataloader with ``pin_memory=True``."""
        self.tokens = [x.pin_memory() if x.is_cpu else x for x in self.tokens]
        return self


class BatchFeatures(Sequence[Tensor]):
    """A batch's ``(N, C_i, H_i, W_i)`` maps on one device, zero below and right of each image.

    A map is padded and uploaded on first use, since a view reads only some of them.
    """

    def __init__(
        self, images: Sequence[ImageFeatures], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.images, self.device, self.dtype = images, device, dtype
        self._maps: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self.images[0].tokens)

    def __getitem__(self, level: Any) -> Any:
        level = range(len(self))[level]
        if isinstance(level, range):
            return [self[index] for index in level]
        if level not in self._maps:
            tokens = [image.tokens[level] for image in self.images]
            if len({x.device for x in tokens}) > 1:
                tokens = [upload(x, self.device) for x in tokens]
            maps = pad_maps(tokens, [image.grid_shapes[level] for image in self.images])
            self._maps[level] = upload(maps, self.device).to(self.dtype)
        return self._maps[level]

    @cached_property
    def is_padded(self) -> bool:
        """Whether the images' maps differ in shape."""
        return len({tuple(image.grid_shapes) for image in self.images}) > 1

    @property
    def homographies(self) -> np.ndarray:
        """``(N, 3, 3)``, from original pixels to input pixels."""
        return np.stack([image.homography for image in self.images])

    @property
    def input_shapes(self) -> np.ndarray:
        """``(N, 2)`` heights and widths."""
        return np.array([image.input_shape for image in self.images])

    def unbind(self) -> list['BatchFeatures']:
        """A batch for each image."""
        return [BatchFeatures([image], self.device, self.dtype) for image in self.images]


@dataclass
class ViewFeatures:
    """One view of a batch.

    Attributes:
        maps: ``(N, C, H, W)``, zero below and right of each image.
        grid_shapes: Each image's ``(h, w)`` within them.
    """

    maps: Tensor
    grid_shapes: list[tuple[int, int]]

    def zero_padding(self) -> 'ViewFeatures':
        """The same, with zeros where a bias has filled the padding."""
        mask = upload(compute_grid_mask(self.grid_shapes)[:, None], self.maps.device)
        return ViewFeatures(self.maps * mask, self.grid_shapes)
