"""Test-time augmentation."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseTTAModel


@MODELS.register_module()
class RegionTTAModel(BaseTTAModel):
    """Averages each proposal's scores over scales and flips before NMS, not boxes after it."""

    def test_step(self, data: dict[str, Any]) -> list[DetDataSample]:
        """``data`` has a batch for each augmentation under each key."""
        batches = [dict(zip(data, values)) for values in zip(*data.values())]
        return self.merge_preds([self.module.data_preprocessor(batch) for batch in batches])

    def merge_preds(self, batches: Sequence[dict[str, Any]]) -> list[DetDataSample]:
        """Detect in the preprocessed copies of one batch."""
        return self.module.predict_augmented([(x['inputs'], x['data_samples']) for x in batches])
