"""A head from outside the package that reads feature maps: class activation mapping."""

import torch
from mmdet.registry import MODELS
from torch import nn


@MODELS.register_module()
class CAMHead(nn.Module):
    """For an encoder with no FC layers, whose features are the views' mean over a region."""

    needs_feature_maps = True

    def __init__(self, in_channels, num_classes):
        super().__init__()
        self.linear = nn.Linear(in_channels, num_classes)

    def loss(self, features, regions, tags, feats, masks):
        maps = torch.cat(feats, 1)
        means = (maps * masks[0]).sum((2, 3)) / masks[0].sum((2, 3))
        loss = nn.functional.binary_cross_entropy_with_logits(self.linear(means), tags)
        return dict(loss_tags=loss)

    def predict(self, features, regions, feats, masks):
        return self.linear(features).sigmoid()
