"""A head from outside the package: an image scores as its best region does."""

import torch
from mmdet.registry import MODELS
from torch import nn


@MODELS.register_module()
class MaxHead(nn.Module):
    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.linear = nn.Linear(in_channels, num_classes)

    def loss(self, features, regions, tags):
        per_image = self.linear(features).float().split([len(boxes) for boxes in regions])
        best = torch.stack([logits.amax(0) for logits in per_image])
        return dict(loss_tags=nn.functional.binary_cross_entropy_with_logits(best, tags))

    def predict(self, features, regions):
        return self.linear(features).float().sigmoid()
