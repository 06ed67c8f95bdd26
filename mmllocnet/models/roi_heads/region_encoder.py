"""From views and RoIs to one vector per RoI."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ...utils.errors import InputError


@MODELS.register_module()
class RegionEncoder(BaseModule):
    """Pools each view, concatenates ``alpha_i * phi_i``, and applies fully connected layers.

    Args:
        in_channels: The channels of each view that it reads.
        featmap_strides: The input pixels to a cell of each view.
        roi_extractor: Config of the RoI pooling.
        fc_channels: The width of each layer.
        dropout: After each layer.
        pretrained: Start from the backbone's own layers, as VGG's fc6 and fc7.
        frozen_fcs: How many of the layers, from the first, are frozen.
        proposal_score_gain: Multiply a region's pooled features by ``1 + gain * score``, where
            the score is its proposal's. WSDDN uses 10 with Edge Boxes. For phase one only.

    Attributes:
        pool_and_project: Set by acceleration. Given a map, its RoIs' max-pooling bins and the
            first layer, it returns that layer's output.
    """

    pool_and_project: Callable[[Tensor, Tensor, nn.Linear], Tensor] | None = None

    def __init__(
        self,
        in_channels: Sequence[int],
        featmap_strides: Sequence[int],
        roi_extractor: dict[str, Any],
        fc_channels: Sequence[int],
        dropout: float = 0.0,
        pretrained: bool = False,
        frozen_fcs: int = 0,
        proposal_score_gain: float = 0.0,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        self.featmap_strides, self.roi_extractor = featmap_strides, MODELS.build(roi_extractor)
        # Logarithms, so that the weights stay positive. A lone view needs none.
        self.log_alpha = nn.Parameter(torch.zeros(len(in_channels)), len(in_channels) > 1)
        widths = [self.roi_extractor.num_bins * sum(in_channels), *fc_channels]
        self.fcs: Any = nn.ModuleList(nn.Linear(a, b) for a, b in zip(widths, widths[1:]))
        self.fcs[:frozen_fcs].requires_grad_(False)
        self.dropout = nn.Dropout(dropout)
        self.out_channels, self.pretrained = widths[-1], pretrained
        self.proposal_score_gain = proposal_score_gain

    @torch.no_grad()
    def load_fcs(self, fcs: Sequence[tuple[Tensor, Tensor]], channels: slice) -> None:
        """Start from pretrained ``(outputs, bins, channels)`` weights and biases.

        The first layer keeps only ``channels``, scaled up as dropout would scale them.
        """
        if not fcs:
            raise InputError('The backbone has no FC layers: set pretrained=False in the encoder.')
        (first, first_bias), *rest = fcs
        part = first[:, :, channels]
        fcs = [(part * (first.numel() / part.numel()), first_bias), *rest]
        for layer, (weight, bias) in zip(self.fcs, fcs):
            layer.load_state_dict(dict(weight=weight.flatten(1), bias=bias))

    def pool(self, views: Sequence[Tensor], rois: Tensor) -> Tensor:
        """``phi(x, R)``.

        Args:
            views: ``(N, C_v, H_v, W_v)`` maps.
            rois: ``(R, 5)``: the image index, then the box in input pixels. Ordered by image.

        Returns:
            ``(R, bins * sum(C_v))``.
        """
        pooled = [self.roi_extractor(*inputs) for inputs in self._weight_views(views, rois)]
        return (torch.cat(pooled, 2) if len(pooled) > 1 else pooled[0]).flatten(1)

    def _weight_views(self, views: Sequence[Tensor], rois: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each ``alpha_i * view`` with the RoIs in its cells. Views of one stride are joined."""
        if len(views) > 1:
            # Pooling commutes with a positive factor, and the maps are the smaller tensors.
            views = [alpha * view for alpha, view in zip(self.log_alpha.exp(), views)]
            if len(set(self.featmap_strides)) == 1:
                views = [torch.cat([x.permute(0, 2, 3, 1) for x in views], 3).permute(0, 3, 1, 2)]
        return [
            (view, torch.cat([rois[:, :1], rois[:, 1:] / stride], 1))
            for view, stride in zip(views, self.featmap_strides)
        ]

    def forward(
        self, views: Sequence[Tensor], rois: Tensor, proposal_scores: Tensor | None = None
    ) -> Tensor:
        """Views and RoIs, as for :meth:`pool`, and any ``(R,)`` scores to ``(R, out_channels)``."""
        if not self.fcs:
            return self._scale_by_scores(self.pool(views, rois), 0, proposal_scores)
        # The first layer is affine, so its output can be scaled, and RoIs can still share bins.
        x = self._apply_first_layer(views, rois)
        x = self.dropout(self._scale_by_scores(x, self.fcs[0].bias, proposal_scores).relu())
        for layer in self.fcs[1:]:
            x = self.dropout(layer(x).relu())
        return x

    def _scale_by_scores(self, x: Tensor, bias: Tensor | float, scores: Tensor | None) -> Tensor:
        """Multiply the rows of ``x - bias`` by ``1 + proposal_score_gain * scores``."""
        if not self.proposal_score_gain:
            return x
        if scores is None:
            raise InputError(
                f'proposal_score_gain={self.proposal_score_gain} needs a score for each proposal, '
                'in phase one. Use EdgeBoxes or a proposal_file with scores, or set '
                'model.encoder.proposal_score_gain=0.'
            )
        return (x + self.proposal_score_gain * scores[:, None] * (x - bias)).to(x.dtype)

    def _apply_first_layer(self, views: Sequence[Tensor], rois: Tensor) -> Tensor:
        is_plain_maximum = getattr(self.roi_extractor, 'is_plain_maximum', False)
        has_one_stride = len(set(self.featmap_strides)) == 1
        if self.pool_and_project and is_plain_maximum and has_one_stride and rois.is_cpu:
            ((feats, rois),) = self._weight_views(views, rois)
            bins = self.roi_extractor.compute_bins(feats, rois)
            return self.pool_and_project(feats, bins, self.fcs[0])
        return self.fcs[0](self.pool(views, rois))
