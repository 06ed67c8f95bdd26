"""From a dataloader's batch to the backbone's input."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseDataPreprocessor, stack_batch
from torch import Tensor

from ..ops import upload


@MODELS.register_module()
class MLLocNetDataPreprocessor(BaseDataPreprocessor):
    """Pads uint8 BGR images into one tensor, uploads it once, and normalises it.

    Unlike ``DetDataPreprocessor``, it leaves the data samples on the host: the detector uploads
    each of their fields once for the batch.

    Args:
        mean: Of each channel, after any swap. The default is ImageNet's.
        std: Likewise.
        bgr_to_rgb: Whether the backbone expects RGB.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Sequence[float] = (123.675, 116.28, 103.53),
        std: Sequence[float] = (58.395, 57.12, 57.375),
        bgr_to_rgb: bool = True,
    ) -> None:
        super().__init__()
        self.bgr_to_rgb = bgr_to_rgb
        self.register_buffer('mean', torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.register_buffer('std', torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """``inputs`` become ``(N, 3, H, W)`` floats, which are empty if all are cached."""
        inputs = upload(stack_batch(list(data['inputs'])), self.mean.device)
        inputs = inputs.flip(1) if self.bgr_to_rgb else inputs
        return dict(inputs=(inputs - self.mean) / self.std, data_samples=data.get('data_samples'))
