"""From a batch to its backbone features, whether computed or cached."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from ..ops import BatchFeatures, ImageFeatures, project_boxes, rescale_boxes
from ..utils.parallel import thread_map

# Multiples of the usual strides and patch sizes: up to 32, and up to 128.
_PROBE_SIDE, _PROBE_INCREMENT = 224, 896


class FeatureExtractor:
    """Runs a backbone on the samples of a batch that bring no ``features`` from the cache.

    Args:
        backbone: Returns a sequence of ``(N, C_i, H_i, W_i)`` maps.
        proposal_generator: Config of what makes proposals from those maps, for samples that
            bring none.
        storage_dtype: The type to which a frozen backbone's maps are rounded. It is applied with
            or without a cache, so that the cache's state changes no result.

    Attributes:
        output_dtype: The type of the batch's maps.
        runtime: Describes any acceleration that changes the features.
    """

    def __init__(
        self,
        backbone: nn.Module,
        proposal_generator: dict[str, Any] | None = None,
        storage_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.backbone, self.storage_dtype = backbone, storage_dtype
        self.proposal_generator: Any = proposal_generator and TASK_UTILS.build(proposal_generator)
        self.output_dtype, self.runtime = torch.float32, 'plain'

    @property
    def is_frozen(self) -> bool:
        """Whether no parameter of the backbone requires grad."""
        return not any(parameter.requires_grad for parameter in self.backbone.parameters())

    def __call__(
        self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]
    ) -> BatchFeatures:
        """Extract the features of normalised, padded ``(N, 3, H, W)`` inputs."""
        images = [sample.get('features') for sample in batch_data_samples]
        # Padding would change a transformer's real tokens, so each shape is its own batch.
        groups = defaultdict(list)
        for index, sample in enumerate(batch_data_samples):
            if images[index] is None:
                groups[tuple(sample.get('img_shape', batch_inputs.shape[2:]))].append(index)
        for (height, width), indices in groups.items():
            inputs = batch_inputs if len(indices) == len(images) else batch_inputs[indices]
            samples = [batch_data_samples[index] for index in indices]
            for index, image in zip(indices, self._encode(inputs[..., :height, :width], samples)):
                images[index] = image
        images = list(map(_attach_proposals, images, batch_data_samples))
        if self.proposal_generator:
            self._add_proposals([image for image in images if image.proposals is None])
        return BatchFeatures(images, batch_inputs.device, self.output_dtype)

    def _encode(self, inputs: Tensor, samples: Sequence[DetDataSample]) -> list[ImageFeatures]:
        """The features of ``(N, 3, H, W)`` inputs with no padding."""
        feats = self.backbone(inputs.contiguous(memory_format=torch.channels_last))
        grid_shapes = [tuple(x.shape[2:]) for x in feats]
        feats = [x.permute(0, 2, 3, 1).flatten(1, 2) for x in feats]
        if self.is_frozen:
            feats = [x.to(self.storage_dtype) for x in feats]
        input_shape = inputs.shape[2], inputs.shape[3]
        return [
            ImageFeatures(
                tokens, grid_shapes, sample.get('homography_matrix', np.eye(3)), input_shape
            )
            for sample, *tokens in zip(samples, *feats)
        ]

    def _add_proposals(self, images: Sequence[ImageFeatures]) -> None:
        def generate(image: ImageFeatures) -> Tensor:
            fractions = self.proposal_generator(image.get_maps())
            boxes = rescale_boxes(fractions, (1, 1), image.input_shape)
            return project_boxes(boxes, np.linalg.inv(image.homography))

        # Generators run on the CPU, whose cores are idle only if the backbone is on a GPU.
        is_on_gpu = bool(images) and not images[0].tokens[0].is_cpu
        for image, proposals in zip(
            images, list((thread_map if is_on_gpu else map)(generate, images))
        ):
            image.proposals = proposals


def _attach_proposals(image: ImageFeatures, sample: DetDataSample) -> ImageFeatures:
    """``image`` with the proposals of ``sample``, if it has any."""
    if 'proposals' not in sample:
        return image
    proposals = sample.proposals
    return replace(image, proposals=proposals.bboxes, proposal_scores=proposals.get('scores'))


@torch.no_grad()
def probe_network(network: Callable[[Tensor], Sequence[Tensor]]) -> tuple[list[int], list[int]]:
    """The channels and the stride of each map of a network in eval mode, found by running it."""
    feats = network(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
    channels, widths = [x.shape[1] for x in feats], [x.shape[3] for x in feats]
    if all(width >= 7 and _PROBE_SIDE % width == 0 for width in widths):
        return channels, [_PROBE_SIDE // width for width in widths]
    # Rounding or unpadded convolutions have changed a width, but they cancel in a difference.
    feats = network(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE + _PROBE_INCREMENT))
    increments = [x.shape[3] - width for x, width in zip(feats, widths)]
    return channels, [round(_PROBE_INCREMENT / increment) for increment in increments]
