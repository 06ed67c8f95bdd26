"""Phase two: one view's proposal-free detector."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...ops import (
    DetectionPostprocessor,
    Instances,
    RaggedLayout,
    area,
    clip_boxes,
    compute_giou,
    rescale_boxes,
    upload,
)
from .assignment import assign_points
from .unet import UNet, depth_to_space

# Each cell predicts this many points along each axis, so that a small object has several.
UPSAMPLE = 2
_MAX_LOG_DISTANCE = 6.0
_INITIAL_CLASS_LOGIT = -4.0


class DenseOutput(NamedTuple):
    """The predictions of an ``(h, w)`` grid of points.

    Attributes:
        class_logits: ``(N, h, w, C)``.
        boxes: ``(N, h, w, 4)`` in input pixels.
        quality_logits: ``(N, h, w)``: an estimate of each box's GIoU with its object.
        mask: ``(N, h, w)``: 0 in the padding.
    """

    class_logits: Tensor
    boxes: Tensor
    quality_logits: Tensor
    mask: Tensor


@MODELS.register_module()
class MLLocNetDenseHead(BaseModule):
    """Predicts class scores, a box and the box's quality at every point of one map.

    The class scores are linear in the map: with context, they would fit the pseudo labels' errors.

    Args:
        in_channels: The map's channels.
        num_classes: C.
        strides: One number: the input pixels to a cell.
        feat_channels: The width of the U-Net behind the boxes.
        depth: Its number of resolutions.
        area_exponent: An object's loss grows with this power of its area.
        background_weight: Of the class loss outside the class's boxes.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        strides: Sequence[int],
        feat_channels: int = 64,
        depth: int = 3,
        area_exponent: float = 0.4,
        background_weight: float = 2.0,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        self.num_classes, (self.stride,) = num_classes, strides
        self.area_exponent, self.background_weight = area_exponent, background_weight
        self.classifier = nn.Linear(in_channels, num_classes)
        self.projection = nn.Linear(in_channels, feat_channels)
        self.unet = UNet(feat_channels, depth)
        self.norm = nn.LayerNorm(feat_channels)
        self.regressor = nn.Linear(feat_channels, 5 * UPSAMPLE**2)
        with torch.no_grad():
            self.classifier.bias.fill_(_INITIAL_CLASS_LOGIT)
            self.classifier.weight *= 0.1
            self.regressor.weight *= 0.1

    def forward(
        self, feats: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample]
    ) -> DenseOutput:
        """The predictions for one ``(N, D, H, W)`` map, whose samples have an ``img_shape``."""
        maps = feats[0].permute(0, 2, 3, 1)
        heights, widths = np.transpose([x.img_shape for x in batch_data_samples])[..., None, None]
        rows, columns = (np.arange(size) * self.stride for size in maps.shape[1:3])
        mask = (rows[:, None] < heights) & (columns < widths)
        mask = upload(mask[..., None].astype(np.float32), maps.device)

        hidden = self.norm(self.unet(self.projection(maps), mask))
        outputs = depth_to_space(self.regressor(hidden).float(), UPSAMPLE)
        distances = self.stride * (outputs[..., :4] + 1).clamp(max=_MAX_LOG_DISTANCE).exp()
        ys, xs = (torch.arange(size, device=maps.device) + 0.5 for size in outputs.shape[1:3])
        points = torch.stack(torch.meshgrid(xs, ys, indexing='xy'), 2) * (self.stride / UPSAMPLE)
        boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], 3)
        class_logits = _repeat_cells(self.classifier(maps).float())
        return DenseOutput(class_logits, boxes, outputs[..., 4], _repeat_cells(mask)[..., 0])

    def loss(
        self, feats: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample]
    ) -> dict[str, Tensor]:
        """The losses against ``gt_instances``, weighted by their ``scores``, in input pixels."""
        instances = [Instances.from_instance_data(x.gt_instances) for x in batch_data_samples]
        return self.loss_by_output(self(feats, batch_data_samples), instances)

    def loss_by_output(
        self, output: DenseOutput, instances: Sequence[Instances]
    ) -> dict[str, Tensor]:
        """The same, from the result of :meth:`forward` and each image's instances."""
        class_logits, boxes, quality_logits, mask = (x.flatten(1, 2) for x in output)
        layout = RaggedLayout.from_tensors([x.boxes for x in instances])
        gt_boxes, labels, scores = Instances.concat(instances)
        gt_boxes, labels = layout.pad(gt_boxes, -self.stride), layout.pad(labels)
        grid_shape = output.mask.shape[1], output.mask.shape[2]
        assignment = assign_points(
            gt_boxes * (UPSAMPLE / self.stride), labels, grid_shape, self.num_classes
        )
        indices = assignment.box_indices
        box_weights = layout.pad(scores) * (area(gt_boxes) / self.stride**2) ** self.area_exponent
        weights = assignment.weights * box_weights.gather(1, indices) * mask
        weights = weights / box_weights.sum().clamp(min=1)

        giou = compute_giou(boxes, gt_boxes.gather(1, indices[..., None].expand_as(boxes)))
        quality_losses = F.binary_cross_entropy_with_logits(
            quality_logits, giou.detach().clamp(min=0), reduction='none'
        )
        object_logits = class_logits.gather(2, labels.gather(1, indices)[..., None])[..., 0]
        # As in the focal loss, background counts only where it resembles a class.
        resemblance = class_logits.detach().sigmoid() * ~assignment.is_inside * mask[..., None]
        background_loss = (resemblance * F.softplus(class_logits)).sum()
        background_loss = background_loss / (assignment.masses * box_weights).sum().clamp(min=32)
        return dict(
            loss_cls=(weights * F.softplus(-object_logits)).sum()
            + self.background_weight * background_loss,
            loss_bbox=2 * (weights * (1 - giou)).sum(),
            loss_quality=(weights * quality_losses).sum(),
        )

    def score_points(
        self, feats: Sequence[Tensor], batch_data_samples: Sequence[DetDataSample]
    ) -> list[tuple[Tensor, Tensor]]:
        """Each image's ``(P, 4)`` boxes in input pixels, and their ``(P, C)`` scores."""
        output = self(feats, batch_data_samples)
        all_scores = output.class_logits.sigmoid() * output.quality_logits.sigmoid()[..., None]
        results = []
        for sample, boxes, scores in zip(batch_data_samples, output.boxes, all_scores):
            window = tuple(slice(UPSAMPLE * -(-side // self.stride)) for side in sample.img_shape)
            boxes = clip_boxes(boxes[window].flatten(0, 1), sample.img_shape)
            results.append((boxes, scores[window].flatten(0, 1)))
        return results

    def predict(
        self,
        feats: Sequence[Tensor],
        batch_data_samples: Sequence[DetDataSample],
        rescale: bool = False,
    ) -> list[InstanceData]:
        """Each image's detections in input pixels or, with ``rescale``, in original pixels."""
        results, outputs = [], self.score_points(feats, batch_data_samples)
        for sample, (boxes, scores) in zip(batch_data_samples, outputs):
            if rescale:
                boxes = rescale_boxes(boxes, sample.scale_factor[::-1], (1, 1))
            detections = DetectionPostprocessor().detect(
                boxes[:, None].expand(*scores.shape, 4), scores
            )
            results.append(detections.to_instance_data())
        return results


def _repeat_cells(maps: Tensor) -> Tensor:
    """``(N, H, W, C)`` values of cells to those of their points."""
    return depth_to_space(maps.tile(UPSAMPLE**2), UPSAMPLE)
