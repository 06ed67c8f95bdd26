"""The two streams of WSDDN (Bilen and Vedaldi, 2016) and the image-level loss."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ...ops import RaggedLayout

# Not smaller: 1 - EPSILON must differ from 1 in float32.
EPSILON = 1e-6


def two_stream_scores(class_logits: Tensor, region_logits: Tensor) -> Tensor:
    """``x_cr``: a softmax over classes times a softmax over one image's regions.

    Args:
        class_logits: ``(..., R, C)``, or ``(..., R, C + 1)`` with the background last.
        region_logits: ``(..., R, C)``.
    """
    return class_logits.softmax(-1)[..., : region_logits.shape[-1]] * region_logits.softmax(-2)


def image_log_loss(image_scores: Tensor, tags: Tensor) -> Tensor:
    """The binary log loss of ``(N, C)`` scores and 0/1 tags: a sum over classes, per image."""
    likelihood = torch.where(tags > 0, image_scores, 1 - image_scores)
    return -(likelihood.clamp(min=0) + EPSILON).log().sum(1).mean()


@MODELS.register_module()
class WSDDNHead(BaseModule):
    """Scores regions so that their sum is the probability of each tag.

    Args:
        in_channels: The width of a region's features.
        num_classes: C.
        background: Give the softmax over classes a background column. A single class always
            has one, since its softmax would be constant.
    """

    def __init__(
        self, in_channels: int, num_classes: int, background: bool = False, init_cfg: Any = None
    ) -> None:
        super().__init__(init_cfg)
        self.fc8c = nn.Linear(in_channels, num_classes + (background or num_classes == 1))
        self.fc8r = nn.Linear(in_channels, num_classes)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """``(R, D)`` features to the float32 logits of :func:`two_stream_scores`."""
        return self.fc8c(features).float(), self.fc8r(features).float()

    def predict(self, features: Tensor, regions: Sequence[Tensor]) -> Tensor:
        """``(R, D)`` features of all images' regions, in order, to ``(R, C)`` scores."""
        layout, (class_logits, region_logits) = RaggedLayout.from_tensors(regions), self(features)
        # Finite, so that an image with no regions gives no NaN.
        region_logits = layout.pad(region_logits, torch.finfo(torch.float32).min)
        return layout.unpad(two_stream_scores(layout.pad(class_logits), region_logits))

    def loss(self, features: Tensor, regions: Sequence[Tensor], tags: Tensor) -> dict[str, Tensor]:
        """The image-level loss, given ``(N, C)`` 0/1 tags."""
        return self.loss_by_scores(self.predict(features, regions), regions, tags)

    def loss_by_scores(
        self, scores: Tensor, regions: Sequence[Tensor], tags: Tensor
    ) -> dict[str, Tensor]:
        """The same, from the result of :meth:`predict`."""
        image_scores = RaggedLayout.from_tensors(regions).pad(scores).sum(1)
        return dict(loss_tags=image_log_loss(image_scores, tags))
