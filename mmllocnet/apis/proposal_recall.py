"""How many ground-truth boxes a config's proposals cover."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from torch import Tensor

from ..engine.acceleration_hook import accelerate_detector
from ..engine.scorer import map_dataset
from ..models.head_inputs import get_proposals
from ..ops import iou
from ..utils.parallel import show_progress, thread_map


def describe_proposal_recall(cfg: Config, dataset: Any, indices: Sequence[int]) -> str:
    """One line on some images of a dataset in test mode."""
    results = show_progress(_generate_proposals(cfg, dataset, indices), 'Proposals', len(indices))
    counts, overlaps = zip(
        *((len(boxes), iou(x.gt_instances.bboxes, boxes).amax(1)) for x, boxes in results)
    )
    at_50, at_70 = (float((torch.cat(overlaps) >= x).float().mean()) for x in (0.5, 0.7))
    return (
        f'Proposal recall on {len(indices)} images, with {sum(counts) / len(counts):.0f} proposals '
        f'each: {at_50:.1%} at IoU 0.5, {at_70:.1%} at IoU 0.7'
    )


def _generate_proposals(
    cfg: Config, dataset: Any, indices: Sequence[int]
) -> Iterable[tuple[DetDataSample, Tensor]]:
    """Each image's sample and ``(R, 4)`` proposals, from the pipeline or else from the model."""
    if 'proposals' in dataset[indices[0]]['data_samples']:
        samples = (data['data_samples'] for data in thread_map(dataset.__getitem__, indices))
        return ((sample, sample.proposals.bboxes) for sample in samples)
    model = MODELS.build(cfg.model).eval()
    accelerate_detector(model)

    def generate(_: Any, batch: dict[str, Any]) -> Iterable[tuple[DetDataSample, Tensor]]:
        features = model.feature_extractor(batch['inputs'], batch['data_samples'])
        return zip(batch['data_samples'], get_proposals(features))

    return map_dataset(generate, dataset, indices, model.data_preprocessor)
