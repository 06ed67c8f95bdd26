"""The view adaptation blocks."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ..ops import compute_statistics
from ..utils.errors import InputError


def _compute_rms(maps: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(maps.detach().float(), dim=(1, 2, 3), keepdim=True)
    return (norm / maps[0].numel() ** 0.5).clamp(min=1e-6)


class _Statistics(nn.Module):
    """The mean and the standard deviation of each channel of one map."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer('mean', torch.zeros(channels))
        self.register_buffer('std', torch.ones(channels))


@MODELS.register_module()
class ViewAdaptationNeck(BaseModule):
    """One convolution and ReLU per view, over the backbone maps that the view taps.

    Args:
        in_channels: The channels of each backbone map.
        out_channels: The channels of each view, or one number for all.
        views: The maps that each view taps. It has the size of the last one in its list.
            The default is a view for each map.
        kernel_size: 3 in the paper.
        normalize: Scale each map to the root mean square of the backbone's last.
        identity_init: Start each view as its own slice of the backbone's last map, so that
            their concatenation is what a pretrained fc6 expects.
        dropout: The fraction of input channels that a view drops in a training step.
        standardize: Give each input channel zero mean and unit variance over the training images,
            once :meth:`fit_statistics` has seen them. It needs ``kernel_size=1``.
        activation: Apply the ReLU.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int | Sequence[int],
        views: Sequence[Sequence[int]] | None = None,
        kernel_size: int = 3,
        normalize: bool = True,
        identity_init: bool = False,
        dropout: float = 0.0,
        standardize: bool = False,
        activation: bool = True,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        levels = range(len(in_channels))
        if any(not -len(levels) <= i < len(levels) for taps in views or () for i in taps):
            raise InputError(f"The neck's views are {views}, but it gets {len(levels)} maps.")
        self.views = [[levels[i] for i in taps] for taps in views or [[i] for i in levels]]
        if isinstance(out_channels, int):
            out_channels = [out_channels] * len(self.views)
        self.out_channels, self.normalize, self.dropout = list(out_channels), normalize, dropout
        self.blocks: Any = nn.ModuleList(
            nn.Conv2d(sum(in_channels[i] for i in taps), width, kernel_size, 1, kernel_size // 2)
            for taps, width in zip(self.views, self.out_channels, strict=True)
        )
        self.activation = activation
        if standardize and (kernel_size > 1 or normalize):
            raise InputError("The neck's standardize needs kernel_size=1 and normalize=False.")
        self.statistics: Any = nn.ModuleList(_Statistics(x) for x in in_channels if standardize)
        if identity_init:
            if sum(out_channels) != in_channels[-1] or any(v[-1] != levels[-1] for v in self.views):
                raise InputError(
                    "With identity_init, each view's taps must end in the last map, and "
                    f'out_channels must add up to its {in_channels[-1]} channels.'
                )
            self._init_as_slices(in_channels[-1])

    @torch.no_grad()
    def _init_as_slices(self, channels: int) -> None:
        for block, stop in zip(self.blocks, accumulate(self.out_channels)):
            block.weight.zero_()
            block.bias.zero_()
            centre = block.kernel_size[0] // 2
            identity = torch.eye(channels)[stop - block.out_channels : stop]
            block.weight[:, -channels:, centre, centre] = identity

    @property
    def needs_statistics(self) -> bool:
        """Whether it standardises, and has been neither fitted nor loaded from a checkpoint."""
        return bool(self.statistics) and not any(x.mean.any() for x in self.statistics)

    def fit_statistics(self, tokens: Sequence[Tensor]) -> None:
        """Standardise by these ``(n, C_i)`` samples of each map."""
        for statistics, samples in zip(self.statistics, tokens):
            statistics.mean[:], statistics.std[:] = compute_statistics(samples)

    def forward(
        self, inputs: Sequence[Tensor], views: Sequence[int] | None = None
    ) -> tuple[Tensor, ...]:
        """``(N, C_i, H_i, W_i)`` maps to a ``(N, C_v, H_v, W_v)`` map for each of ``views``."""
        return tuple(self.adapt(inputs, view) for view in views or range(len(self.views)))

    def adapt(self, inputs: Sequence[Tensor], view: int) -> Tensor:
        """One view's map."""
        taps = [inputs[i] for i in self.views[view]]
        size = taps[-1].shape[2], taps[-1].shape[3]
        taps = [x if x.shape[2:] == size else F.adaptive_avg_pool2d(x, size) for x in taps]
        if self.normalize:
            rms = _compute_rms(inputs[-1])
            taps = [x if x is inputs[-1] else x * (rms / _compute_rms(x)).to(x.dtype) for x in taps]
        if self.training and self.dropout:
            taps = [F.dropout2d(x, self.dropout) for x in taps]
        # Convolving tap by tap saves a copy of the maps.
        weight, bias = self._fold_statistics(view)
        weights = weight.split([x.shape[1] for x in taps], 1)
        output = _convolve(taps[0], weights[0], bias)
        for tap, tap_weight in zip(taps[1:], weights[1:]):
            output = output + _convolve(tap, tap_weight)
        return output.relu() if self.activation else output

    def _fold_statistics(self, view: int) -> tuple[Tensor, Tensor]:
        """A view's weight and bias with any standardisation in them, which saves a pass."""
        block = self.blocks[view]
        if not self.statistics:
            return block.weight, block.bias
        taps = [self.statistics[level] for level in self.views[view]]
        weight = block.weight / torch.cat([x.std for x in taps])[:, None, None]
        return weight, block.bias - (weight.flatten(1) * torch.cat([x.mean for x in taps])).sum(1)


def _convolve(maps: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.shape[2] > 1:
        return F.conv2d(maps, weight, bias, padding=weight.shape[2] // 2)
    return F.linear(maps.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
