"""What phase one's and phase two's RoI heads share."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops import DetectionPostprocessor, clip_boxes, convert_to_rois, rescale_boxes


class BaseRegionHead(BaseModule):
    """A region encoder, and a head that scores its features.

    Args:
        in_channels: The channels of each map that it reads, or one number for all.
        featmap_strides: The input pixels to a cell of each map.
        num_classes: C.
        encoder: Config of a :class:`RegionEncoder`.
        head: Config of the head. It is given ``in_channels`` and ``num_classes``.
        train_cfg: Unused. mmdet's detectors pass it.
        test_cfg: For ``predict``, as in mmdet: ``score_thr``, ``nms`` and ``max_per_img``.
    """

    def __init__(
        self,
        in_channels: int | Sequence[int],
        featmap_strides: Sequence[int],
        num_classes: int,
        encoder: dict[str, Any],
        head: dict[str, Any],
        train_cfg: Any = None,
        test_cfg: dict[str, Any] | None = None,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        if isinstance(in_channels, int):
            in_channels = [in_channels] * len(featmap_strides)
        sizes: dict[str, Any] = dict(in_channels=in_channels, featmap_strides=featmap_strides)
        self.encoder = MODELS.build({**encoder, **sizes})
        sizes = dict(in_channels=self.encoder.out_channels, num_classes=num_classes)
        self.head = MODELS.build({**head, **sizes})
        self.num_classes, self.num_maps = num_classes, len(featmap_strides)
        test_cfg = test_cfg or {}
        self.score_thr = test_cfg.get('score_thr', 0.0)
        self.postprocessor = DetectionPostprocessor(
            test_cfg.get('nms', {}).get('iou_threshold', 0.3), test_cfg.get('max_per_img', 100)
        )

    def encode_regions(
        self,
        feats: Sequence[Tensor],
        regions: Sequence[Tensor],
        proposal_scores: Sequence[Tensor | None] = (),
    ) -> Tensor:
        """``(R, D)`` float32 features of each image's ``(R_n, 4)`` regions, in input pixels.

        Each image's ``(R_n,)`` ``proposal_scores`` reach an encoder with a ``proposal_score_gain``.
        """
        inputs = [feats[: self.num_maps], convert_to_rois(regions)]
        scores = [x for x in proposal_scores if x is not None]
        if getattr(self.encoder, 'proposal_score_gain', 0) and len(scores) == len(regions):
            inputs.append(torch.cat(scores))
        return self.encoder(*inputs).float()

    def score_regions(
        self,
        feats: Sequence[Tensor],
        regions: Sequence[Tensor],
        batch_data_samples: Sequence[DetDataSample],
        proposal_scores: Sequence[Tensor | None] = (),
    ) -> tuple[Tensor, Tensor]:
        """``(R, K, 4)`` boxes in input pixels and ``(R, C)`` scores of all images' regions."""
        extras = self._get_head_extras(feats, batch_data_samples)
        features = self.encode_regions(feats, regions, proposal_scores)
        output = self.head.predict(features, regions, **extras)
        scores, boxes = output if isinstance(output, tuple) else (output, torch.cat(list(regions)))
        return boxes.float().reshape(len(scores), -1, 4), scores.float()

    def forward(
        self,
        feats: Sequence[Tensor],
        proposals: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
    ) -> tuple[Tensor, Tensor]:
        """:meth:`score_regions` of each image's proposals, which are in input pixels."""
        regions, scores = [x.bboxes for x in proposals], [x.get('scores') for x in proposals]
        return self.score_regions(feats, regions, batch_data_samples, scores)

    def _get_head_extras(
        self, feats: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Any]:
        """The keyword arguments that the head takes besides the regions' features."""
        return {}

    def _detect(
        self,
        feats: Sequence[Tensor],
        proposals: Sequence[InstanceData],
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool,
    ) -> list[InstanceData]:
        """Each image's detections in input pixels or, with ``rescale``, in original pixels."""
        counts = [len(x) for x in proposals]
        outputs = (x.split(counts) for x in self(feats, proposals, batch_data_samples))
        results = []
        for sample, boxes, scores in zip(batch_data_samples, *outputs):
            boxes = clip_boxes(boxes, sample.img_shape)
            if rescale:
                boxes = rescale_boxes(boxes, sample.scale_factor[::-1], (1, 1))
            detections = self.postprocessor.detect(boxes.expand(*scores.shape, 4), scores)
            results.append(
                detections.select(detections.scores >= self.score_thr).to_instance_data()
            )
        return results
