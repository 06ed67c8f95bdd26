"""The projection of a batch's boxes from original pixels to the input pixels that heads use."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from ..ops import (
    BatchFeatures,
    Instances,
    RaggedLayout,
    area,
    clip_boxes,
    make_image_box,
    project_boxes,
    upload,
)
from ..utils.errors import InputError


def get_proposals(features: BatchFeatures) -> list[Tensor]:
    """Each image's ``(R_n, 4)`` proposals in original pixels."""
    proposals = [image.proposals for image in features.images if image.proposals is not None]
    if len(proposals) < len(features.images):
        raise InputError('Add GenerateProposals to the pipeline, or set model.proposal_generator.')
    return proposals


def project_to_input(
    boxes: Tensor, layout: RaggedLayout, homographies: np.ndarray, input_shapes: np.ndarray
) -> Tensor:
    """All images' ``(R, 4)`` boxes from original pixels to input pixels, clipped."""
    boxes = project_boxes(upload(boxes, layout.device), layout.broadcast(homographies))
    return clip_boxes(boxes, layout.broadcast(input_shapes))


def make_head_samples(
    features: BatchFeatures,
    batch_data_samples: Sequence[DetDataSample],
    flip_flags: np.ndarray | None = None,
) -> list[DetDataSample]:
    """Samples whose ``proposals`` and ``gt_instances`` are in input pixels, on the device.

    Args:
        features: The batch's.
        batch_data_samples: With ``tags`` or ``gt_instances``, in original pixels.
        flip_flags: ``(N,)``: project as if these inputs were flipped left to right.
    """
    homographies, input_shapes = features.homographies, features.input_shapes
    if flip_flags is not None:
        flips = np.array([[[-1, 0, width], [0, 1, 0], [0, 0, 1]] for width in input_shapes[:, 1]])
        homographies = np.where(flip_flags[:, None, None], flips @ homographies, homographies)

    def project(boxes: Sequence[Tensor]) -> tuple[RaggedLayout, Sequence[Tensor]]:
        layout = RaggedLayout([len(x) for x in boxes], features.device)
        projected = project_to_input(torch.cat(list(boxes)), layout, homographies, input_shapes)
        return layout, layout.split(projected)

    samples = make_empty_samples(features)
    for sample, boxes in zip(samples, project(get_proposals(features))[1]):
        sample.proposals = InstanceData(bboxes=boxes)
        if 'proposal_scores' in sample:
            sample.proposals.scores = sample.pop('proposal_scores')
    if 'view' in batch_data_samples[0]:
        instances = [Instances.from_instance_data(x.gt_instances) for x in batch_data_samples]
        layout, gt_boxes = project([x.boxes for x in instances])
        fields = (layout.split(upload(x, features.device)) for x in Instances.concat(instances)[1:])
        for sample, *values in zip(samples, gt_boxes, *fields):
            sample.gt_instances = Instances(*values).to_instance_data()
    for sample, source, homography in zip(samples, batch_data_samples, features.homographies):
        sample.set_data({key: source.get(key) for key in ('tags',) if key in source})
        if _is_cropped(homography, source.ori_shape, sample.img_shape):
            _remove_invisible_boxes(sample)
    return samples


def make_empty_samples(features: BatchFeatures) -> list[DetDataSample]:
    """Samples with the metainfo that mmdet's heads read, in which the input is the original.

    They have ``(R_n,)`` ``proposal_scores`` on the device if all images' proposals are scored.
    """
    batch_shape = tuple(features.input_shapes.max(0).tolist())
    samples = [
        DetDataSample(
            metainfo=dict(
                dict.fromkeys(('img_shape', 'ori_shape', 'pad_shape'), image.input_shape),
                batch_input_shape=batch_shape,
                scale_factor=(1.0, 1.0),
            )
        )
        for image in features.images
    ]
    scores = [x.proposal_scores for x in features.images if x.proposal_scores is not None]
    if len(scores) == len(samples):
        uploaded_scores = upload(torch.cat(scores), features.device)
        for sample, values in zip(samples, uploaded_scores.split([len(x) for x in scores])):
            sample.proposal_scores = values
    return samples


def _is_cropped(homography: np.ndarray, shape: Sequence[int], input_shape: Sequence[int]) -> bool:
    """Whether a corner of the original lies outside the input. The host can tell by itself."""
    height, width = shape
    x, y, z = homography @ np.array([[0, width, width, 0], [0, 0, height, height], [1, 1, 1, 1]])
    offsets = np.stack([y / z, x / z], 1) - np.divide(input_shape, 2)
    return bool((np.abs(offsets) > np.divide(input_shape, 2) + 0.5).any())


def _remove_invisible_boxes(sample: DetDataSample) -> None:
    """Remove the boxes that clipping has emptied, but leave at least one proposal."""
    proposals = sample.proposals[area(sample.proposals.bboxes) > 0]
    if not len(proposals):
        proposals = sample.proposals[:1]
        proposals.bboxes = make_image_box(sample.img_shape).to(proposals.bboxes)
    sample.proposals = proposals
    if 'gt_instances' in sample:
        sample.gt_instances = sample.gt_instances[area(sample.gt_instances.bboxes) > 0]
