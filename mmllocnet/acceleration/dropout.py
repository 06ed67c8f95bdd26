"""Dropout with a cheaper random mask on a CPU."""

import torch
from torch import Tensor, nn


class FastDropout(nn.Dropout):
    """``nn.Dropout`` that takes four mask values from each 64-bit random number."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu and 0 < self.p < 1):
            return super().forward(x)
        words = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        samples = words.view(torch.int16)[: x.numel()].view(x.shape)
        return x * (samples >= int((self.p - 0.5) * 2**16)).to(x.dtype).div_(1 - self.p)
