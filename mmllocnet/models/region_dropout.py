"""Region dropout."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from mmengine.structures import InstanceData

from ..ops import RaggedLayout
from ..utils.errors import InputError


@MODELS.register_module()
class RegionDropout(BaseModule):
    """In training, keep a random subset of each image's proposals, and at least one.

    The most discriminative part of an object is then often absent, and others must score.

    Args:
        keep_ratio: The fraction of proposals to keep.
        max_regions: A bound on their number, and so on the cost of a step.
    """

    def __init__(
        self, keep_ratio: float = 0.5, max_regions: int | None = None, init_cfg: Any = None
    ) -> None:
        super().__init__(init_cfg)
        if not 0 < keep_ratio <= 1:
            raise InputError(f'keep_ratio must be over 0 and at most 1, not {keep_ratio}.')
        self.keep_ratio, self.max_regions = keep_ratio, max_regions

    def forward(self, proposals: Sequence[InstanceData]) -> list[InstanceData]:
        """Each image's proposals, as an RPN gives them, to a subset with the same tensor fields."""
        if not self.training:
            return list(proposals)
        layout = RaggedLayout.from_tensors([x.bboxes for x in proposals])
        counts = [
            min(max(round(self.keep_ratio * count), 1), count, self.max_regions or count)
            for count in layout.counts
        ]
        kept = RaggedLayout(counts, layout.device)
        keys = layout.pad(torch.rand(sum(layout.counts), device=layout.device), -1)
        columns = kept.unpad(keys.topk(kept.max_count).indices)
        names = proposals[0].keys()
        fields = [layout.pad(torch.cat([x[name] for x in proposals])) for name in names]
        subsets = zip(*(kept.split(field[kept.image_indices, columns]) for field in fields))
        return [InstanceData(**dict(zip(names, subset))) for subset in subsets]
