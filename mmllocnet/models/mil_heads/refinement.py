"""OICR, PCL and MIST: WSDDN followed by refiners, each supervised by the one before."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.model import BaseModule, ModuleList
from torch import Tensor

from ...mining.selectors import select_instances
from ...ops import Instances, RaggedLayout, upload
from ..instance_head import InstanceHead
from .wsddn import WSDDNHead


@MODELS.register_module()
class RefinementHead(BaseModule):
    """A phase-one head. It predicts the mean of its refiners.

    Args:
        in_channels: The width of a region's features.
        num_classes: C.
        selector: Config of what selects pseudo ground truth from the previous stage's scores.
        refiner: Options of each refiner, an :class:`InstanceHead`: its loss and its regressor.
        stage_weights: The weight of each refiner's losses.
        background: As for :class:`WSDDNHead`.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        selector: dict[str, Any] | None = None,
        refiner: dict[str, Any] | None = None,
        stage_weights: Sequence[float] = (3.0, 1.0, 1.0),
        background: bool = False,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        self.wsddn = WSDDNHead(in_channels, num_classes, background)
        self.stage_weights = stage_weights
        self.selector = TASK_UTILS.build(selector or dict(type='TopSelector'))
        self.refiners = ModuleList(
            InstanceHead(in_channels, num_classes, **(refiner or {})) for _ in stage_weights
        )

    def predict(self, features: Tensor, regions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """``(R, D)`` features to ``(R, C)`` scores and ``(R, K, 4)`` boxes."""
        outputs = [refiner.predict(features, regions) for refiner in self.refiners]
        scores, boxes = (torch.stack(field).mean(0) for field in zip(*outputs))
        return scores, boxes

    def loss(self, features: Tensor, regions: Sequence[Tensor], tags: Tensor) -> dict[str, Tensor]:
        """WSDDN's loss, as a mean over classes, and each refiner's, given ``(N, C)`` 0/1 tags."""
        scores = self.wsddn.predict(features, regions)
        losses = self.wsddn.loss_by_scores(scores, regions, tags)
        losses['loss_tags'] = losses['loss_tags'] / tags.shape[1]
        for stage, (refiner, weight) in enumerate(zip(self.refiners, self.stage_weights), 1):
            instances = self._select_instances(regions, scores.detach(), tags)
            for name, value in refiner.loss(features, regions, instances).items():
                losses[f'{name}_{stage}'] = weight * value
            if stage < len(self.refiners):
                scores = refiner.predict(features.detach(), regions)[0]
        return losses

    def _select_instances(
        self, regions: Sequence[Tensor], scores: Tensor, tags: Tensor
    ) -> list[Instances]:
        """Each image's pseudo ground truth, from the previous stage's ``(R, C)`` scores."""
        # On the CPU, because each iteration of a selector's loop would synchronise with a GPU.
        layout = RaggedLayout.from_tensors(regions)
        boxes, image_scores = (layout.split(x.cpu()) for x in (torch.cat(list(regions)), scores))
        labels = [row.nonzero()[:, 0].tolist() for row in tags.cpu()]
        return [
            Instances(*(upload(x, layout.device) for x in select_instances(self.selector, *inputs)))
            for inputs in zip(boxes, image_scores, labels)
        ]
