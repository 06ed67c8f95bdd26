"""Applying acceleration to a runner's model."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import Runner

from ..acceleration import accelerate_model
from .contract import unwrap_model


def accelerate_detector(model: Any) -> str:
    """Accelerate an ``MLLocNet`` on its device as its settings allow, and describe its runtime."""
    acceleration = accelerate_model(model, model.precision, model.int8)
    model.feature_extractor.output_dtype = acceleration.dtype
    model.feature_extractor.runtime = acceleration.description
    return acceleration.description


def get_detector(runner: Runner) -> Any:
    """The runner's model, without wrappers for several devices or for TTA."""
    model = unwrap_model(runner.model)
    return model.module if isinstance(model, BaseTTAModel) else model


@HOOKS.register_module()
class MLLocNetAccelerationHook(Hook):
    """Applies ``model.precision`` and ``model.int8``. Without it, the model is plain float32."""

    # Before the cache is filled, whose key names the runtime.
    priority = 'HIGHEST'

    def before_train(self, runner: Runner) -> None:
        if hasattr(model := get_detector(runner), 'feature_extractor'):
            runner.logger.info(f'Runtime: {accelerate_detector(model)}')

    before_test = before_train
