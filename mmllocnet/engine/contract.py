"""What the co-training loop needs of a model."""

from typing import Any, Protocol

from mmdet.structures import DetDataSample
from mmengine.model import is_model_wrapper
from torch import Tensor

from ..ops import DetectionPostprocessor, ScoredRegions
from ..utils.errors import InputError


class CoTrainModel(Protocol):
    """An MMEngine ``BaseModel`` that :class:`MultiViewCoTrainLoop` can train.

    In phase one, its ``loss`` gets samples with ``tags``. In phase two, they also have ``view``,
    the index of the view that is to learn from them, and ``gt_instances``, that view's pseudo
    labels: ``bboxes`` in original pixels, ``labels``, and ``scores`` that weight the loss. A
    batch is each view's mini-batch in turn. A model with a ``feature_extractor`` may also have
    ``fit_statistics(feats)``, which gets some images' backbone maps before the first epoch.
    """

    num_classes: int
    postprocessor: DetectionPostprocessor
    data_preprocessor: Any

    @property
    def num_views(self) -> int:
        """How many views co-train."""

    def set_phase(self, phase: int) -> None:
        """Called with 1 or 2 before each epoch."""

    def score_regions(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescore: bool
    ) -> list[ScoredRegions]:
        """Each image's output: of one fused view in phase one, and of each view in phase two.

        Only with ``rescore`` may one view's output depend on another's.
        """

    def eval(self) -> Any:
        """As for any module."""


def unwrap_model(model: Any) -> Any:
    """A model without its wrapper for several devices."""
    return model.module if is_model_wrapper(model) else model


def check_model(model: Any) -> None:
    """Refuse a model that is no :class:`CoTrainModel`."""
    names = ('num_classes', 'num_views', 'postprocessor', 'set_phase', 'score_regions')
    if missing := [name for name in names if not hasattr(model, name)]:
        raise InputError(
            f'MultiViewCoTrainLoop cannot train {type(model).__name__}, which has no '
            f'{", ".join(missing)}. See "The loop" in docs/extending.md.'
        )
