"""The small U-Net that lets each cell see the whole of a large object."""

import torch.nn.functional as F
from torch import Tensor, nn


def _space_to_depth(maps: Tensor) -> Tensor:
    """``(N, H, W, C)`` to ``(N, ceil(H / 2), ceil(W / 2), 4 * C)``."""
    maps = F.pad(maps, (0, 0, 0, maps.shape[2] % 2, 0, maps.shape[1] % 2))
    return maps.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3).flatten(3)


def depth_to_space(maps: Tensor, factor: int) -> Tensor:
    """``(N, H, W, factor ** 2 * C)`` to ``(N, factor * H, factor * W, C)``."""
    return maps.unflatten(3, (factor, factor, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


class _Block(nn.Module):
    """A residual depthwise convolution and MLP. Dilated or larger kernels are slow on a CPU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.ReLU(inplace=True),
            nn.Linear(2 * channels, channels),
        )

    def forward(self, maps: Tensor, mask: Tensor) -> Tensor:
        maps = maps * mask
        return maps + self.mlp(self.conv(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class UNet(nn.Module):
    """Two blocks at each of ``depth`` resolutions, with the coarser resolutions between them."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__()
        self.first, self.last = _Block(channels), _Block(channels)
        self.inner = UNet(channels, depth - 1) if depth > 1 else None
        if self.inner is not None:
            self.down = nn.Linear(4 * channels, channels)
            self.up = nn.Linear(channels, 4 * channels)

    def forward(self, maps: Tensor, mask: Tensor) -> Tensor:
        """``(N, H, W, C)`` maps. Cells where the ``(N, H, W, 1)`` mask is 0 affect no others."""
        maps = self.first(maps, mask)
        if self.inner is not None:
            coarse = self.inner(self.down(_space_to_depth(maps * mask)), mask[:, ::2, ::2])
            maps = maps + depth_to_space(self.up(coarse), 2)[:, : maps.shape[1], : maps.shape[2]]
        return self.last(maps, mask)
