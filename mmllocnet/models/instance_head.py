"""The instance-level (Fast R-CNN) head and the weighted loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ..ops import Instances, RaggedLayout, apply_deltas, compute_deltas, iou


class Matches(NamedTuple):
    """For each of R regions: its best IoU, and that instance's box, label, score and index."""

    overlaps: Tensor
    boxes: Tensor
    labels: Tensor
    weights: Tensor
    instance_indices: Tensor


def match_regions(
    regions: Sequence[Tensor], instances: Sequence[Instances], min_iou: float
) -> Matches:
    """Match each image's ``(R_n, 4)`` regions to its instances, in the same frame.

    A region's weight is its instance's score, or 0 below ``min_iou``: it may lie on an object
    that was not mined. In an image with no instances, all are background with weight 1.
    """
    layout = RaggedLayout.from_tensors(regions)
    gt_layout = RaggedLayout.from_tensors([x.boxes for x in instances])
    all_regions = torch.cat(list(regions))
    gt_boxes, gt_labels, gt_scores = map(gt_layout.pad, Instances.concat(instances))
    overlaps, columns = map(layout.unpad, iou(layout.pad(all_regions), gt_boxes).max(2))
    index = layout.image_indices, columns
    has_instance = gt_layout.mask[index]
    return Matches(
        overlaps,
        gt_boxes[index].where(has_instance[:, None], all_regions),
        gt_labels[index],
        (gt_scores[index] * (overlaps >= min_iou)).where(has_instance, 1),
        layout.image_indices * gt_layout.max_count + columns,
    )


def weighted_log_loss(
    logits: Tensor,
    labels: Tensor,
    foreground: Tensor,
    weights: Tensor,
    clusters: Tensor | None = None,
) -> Tensor:
    """The mean of ``-w log p``, where w is the score from the previous round.

    Args:
        logits: ``(R, C + 1)``, with the background last.
        labels: ``(R,)`` classes.
        foreground: ``(R,)`` in [0, 1]: how far a region is its class rather than background.
        weights: ``(R,)``.
        clusters: ``(R,)``, equal for the regions of one instance. If given, a foreground region
            has its cluster's mean probability, as in PCL.
    """
    log_p = logits.log_softmax(1)
    class_log_p = log_p.gather(1, labels[:, None])[:, 0]
    if clusters is not None:
        class_log_p = _compute_cluster_log_mean(class_log_p.exp(), foreground, clusters)
    return -(weights * (foreground * class_log_p + (1 - foreground) * log_p[:, -1])).mean()


def _compute_cluster_log_mean(p: Tensor, foreground: Tensor, clusters: Tensor) -> Tensor:
    distinct, clusters = clusters.unique(return_inverse=True)
    total, count = (
        p.new_zeros(len(distinct)).index_add(0, clusters, x) for x in (p * foreground, foreground)
    )
    return (total / count.clamp(min=1e-6) + 1e-9).log()[clusters]


@MODELS.register_module()
class InstanceHead(BaseModule):
    """Classifies regions, and optionally moves them, supervised by pseudo labels.

    Args:
        in_channels: The width of a region's features.
        num_classes: C.
        foreground_iou: The target rises from background to the class between these IoUs.
            Equal values make a step.
        min_iou: Regions that overlap every instance by less are left out.
        regression_weight: The weight of the box loss. 0 leaves boxes as they are.
        regression_iou: The box loss applies from this IoU up.
        class_specific: One box for each class, rather than one for all.
        cluster_loss: Use the mean probability of an instance's regions, as PCL does.
        bbox_coder: Config of an mmdet box coder. By default, the regression targets are the
            edges' offsets in units of the region's sides.
        smooth_l1_beta: The box loss is quadratic below this error. 0 gives the L1 loss.
    """

    # Scales the predicted edge offsets, so that one learning rate suits both layers.
    DELTA_SCALE = 0.2

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        foreground_iou: tuple[float, float] = (0.5, 0.5),
        min_iou: float = 0.1,
        regression_weight: float = 0.0,
        regression_iou: float = 0.5,
        class_specific: bool = False,
        cluster_loss: bool = False,
        bbox_coder: dict[str, Any] | None = None,
        smooth_l1_beta: float = 0.0,
        init_cfg: Any = None,
    ) -> None:
        super().__init__(init_cfg)
        self.foreground_iou, self.min_iou, self.cluster_loss = foreground_iou, min_iou, cluster_loss
        self.regression_weight, self.regression_iou = regression_weight, regression_iou
        self.bbox_coder = TASK_UTILS.build(bbox_coder) if bbox_coder else None
        self.smooth_l1_beta = smooth_l1_beta
        self.classifier = nn.Linear(in_channels, num_classes + 1)
        nn.init.normal_(self.classifier.weight, std=0.1 / in_channels**0.5)
        # Most regions are background, and the first steps need not be spent on that.
        nn.init.constant_(self.classifier.bias[:-1], -4.0)
        self.regressor = None
        if regression_weight:
            self.regressor = nn.Linear(in_channels, 4 * (num_classes if class_specific else 1))
            nn.init.normal_(self.regressor.weight, std=0.001)
            nn.init.zeros_(self.regressor.bias)

    def _predict_deltas(self, features: Tensor) -> Tensor:
        """``(R, D)`` features to ``(R, K, 4)`` deltas."""
        assert self.regressor is not None
        deltas = self.regressor(features).float().unflatten(1, (-1, 4))
        return deltas if self.bbox_coder else deltas * self.DELTA_SCALE

    def _decode_boxes(self, regions: Tensor, deltas: Tensor) -> Tensor:
        """``(R, 4)`` regions and ``(R, K, 4)`` deltas to ``(R, K, 4)`` boxes."""
        if self.bbox_coder is None:
            return apply_deltas(regions[:, None], deltas)
        return self.bbox_coder.decode(regions, deltas.flatten(1)).view_as(deltas)

    def predict(self, features: Tensor, regions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """``(R, D)`` features to ``(R, C)`` scores and ``(R, K, 4)`` boxes, with K 1 or C."""
        scores = self.classifier(features).float().softmax(1)[:, :-1]
        boxes = torch.cat(list(regions))
        if self.regressor is None:
            return scores, boxes[:, None]
        return scores, self._decode_boxes(boxes, self._predict_deltas(features))

    def loss(
        self, features: Tensor, regions: Sequence[Tensor], instances: Sequence[Instances]
    ) -> dict[str, Tensor]:
        """The weighted losses, given each image's regions and instances in one frame.

        Each is a mean over an image's regions, and then over the images.
        """
        matches = match_regions(regions, instances, self.min_iou)
        layout = RaggedLayout.from_tensors(regions)
        image_weights = np.mean(layout.counts) / np.maximum(layout.counts, 1)
        matches = matches._replace(weights=matches.weights * layout.broadcast(image_weights))
        overlaps, _, labels, weights, indices = matches
        low, high = self.foreground_iou
        if high > low:
            foreground = ((overlaps - low) / (high - low)).clamp(0, 1)
        else:
            foreground = (overlaps >= low).float()
        logits = self.classifier(features).float()
        clusters = indices if self.cluster_loss else None
        losses = dict(loss_cls=weighted_log_loss(logits, labels, foreground, weights, clusters))
        if self.regressor is not None:
            losses['loss_box'] = self._compute_box_loss(features, torch.cat(list(regions)), matches)
        return losses

    def _compute_box_loss(self, features: Tensor, regions: Tensor, matches: Matches) -> Tensor:
        deltas = self._predict_deltas(features)
        columns = matches.labels.clamp(max=deltas.shape[1] - 1)
        deltas = deltas.take_along_dim(columns.view(-1, 1, 1), 1)[:, 0]
        encode_boxes = self.bbox_coder.encode if self.bbox_coder else compute_deltas
        # A coder's targets for a region with no area are not finite.
        targets = encode_boxes(regions, matches.boxes).nan_to_num(0, 0, 0)
        errors = F.smooth_l1_loss(deltas, targets, reduction='none', beta=self.smooth_l1_beta)
        weights = matches.weights * (matches.overlaps >= self.regression_iou)
        return self.regression_weight * (weights * errors.sum(1)).mean()
