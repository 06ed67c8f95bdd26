"""Phase two: one view's Fast R-CNN detector."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from ...ops import Instances
from .base import BaseRegionHead


@MODELS.register_module()
class MLLocNetRoIHead(BaseRegionHead):
    """A view head on each sample's ``proposals``, with the interface of mmdet's dense heads.

    Args:
        sampler: Config of what samples the regions of a training step.
        **options: As for :class:`BaseRegionHead`, with an :class:`InstanceHead` as ``head``.
    """

    def __init__(self, sampler: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.sampler = TASK_UTILS.build(sampler or dict(type='RegionSampler'))

    def loss(
        self, feats: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """The losses against ``gt_instances``, weighted by their ``scores``, in input pixels."""
        instances = [Instances.from_instance_data(x.gt_instances) for x in batch_data_samples]
        regions = self.sampler(
            [sample.proposals.bboxes for sample in batch_data_samples],
            [x.boxes for x in instances],
            [sample.img_shape for sample in batch_data_samples],
        ).unbind()
        return self.head.loss(self.encode_regions(feats, regions), regions, instances)

    def predict(
        self,
        feats: Sequence[Tensor],
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = False,
    ) -> list[InstanceData]:
        """Each image's detections."""
        proposals = [sample.proposals for sample in batch_data_samples]
        return self._detect(feats, proposals, batch_data_samples, rescale)
