"""Phase one: an RoI stage that learns from tags."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops import upload
from .base import BaseRegionHead


@MODELS.register_module()
class MILRoIHead(BaseRegionHead):
    """Region dropout, fusion of all maps, and a MIL head such as :class:`WSDDNHead`.

    It has the interface of an mmdet two-stage detector's ``roi_head``. A head whose
    ``needs_feature_maps`` is true also gets the keyword arguments ``feats``, the
    ``(N, C_v, H_v, W_v)`` maps, and ``masks``, ``(N, 1, H_v, W_v)`` and False in their padding.

    Args:
        region_dropout: Config of what subsamples the proposals in training.
        **options: As for :class:`BaseRegionHead`.
    """

    with_bbox, with_mask, with_shared_head = True, False, False

    def __init__(self, region_dropout: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.region_dropout = MODELS.build(region_dropout) if region_dropout else None

    def score_regions(
        self,
        feats: Sequence[Tensor],
        regions: Sequence[Tensor],
        batch_data_samples: Sequence[DetDataSample],
        proposal_scores: Sequence[Tensor | None] = (),
    ) -> tuple[Tensor, Tensor]:
        """As in the base class. The default ``proposal_scores`` are those of the samples."""
        proposal_scores = proposal_scores or [x.get('proposal_scores') for x in batch_data_samples]
        return super().score_regions(feats, regions, batch_data_samples, proposal_scores)

    def loss(
        self,
        feats: Sequence[Tensor],
        proposals: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> dict[str, Tensor]:
        """The head's losses, from the samples' ``tags`` or else their ``gt_instances.labels``."""
        if self.region_dropout:
            proposals = self.region_dropout(proposals)
        regions = [x.bboxes for x in proposals]
        tags = upload(torch.stack(list(map(self._get_tags, batch_data_samples))), feats[0].device)
        extras = self._get_head_extras(feats, batch_data_samples)
        features = self.encode_regions(feats, regions, [x.get('scores') for x in proposals])
        return self.head.loss(features, regions, tags, **extras)

    def predict(
        self,
        feats: Sequence[Tensor],
        proposals: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = False,
    ) -> list[InstanceData]:
        """Each image's detections."""
        return self._detect(feats, proposals, batch_data_samples, rescale)

    def _get_tags(self, sample: DetDataSample) -> Tensor:
        if 'tags' in sample:
            return sample.tags
        labels = sample.gt_instances.labels
        return torch.zeros(self.num_classes, device=labels.device).index_fill(0, labels, 1)

    def _get_head_extras(
        self, feats: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Any]:
        if not getattr(self.head, 'needs_feature_maps', False):
            return {}
        heights, widths = np.transpose([x.img_shape for x in batch_data_samples])[..., None, None]
        masks = []
        for maps, stride in zip(feats, self.encoder.featmap_strides):
            rows, columns = (np.arange(size) * stride for size in maps.shape[2:])
            mask = (rows[:, None] < heights) & (columns < widths)
            masks.append(upload(mask[:, None], maps.device))
        return dict(feats=[maps.float() for maps in feats[: self.num_maps]], masks=masks)
