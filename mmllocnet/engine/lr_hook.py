"""A learning rate that follows the loop's stages, however many there are."""

import math
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner


@HOOKS.register_module()
class StageLRHook(Hook):
    """In each stage, a linear warm-up and then a cosine to zero.

    It does nothing when the config has a ``param_scheduler``.

    Args:
        peaks: The peak of phase one, round 1, ..., as multiples of the optimiser's rate. The
            last serves all later rounds.
        warmup: The fraction of a stage that warms up.
    """

    # Before the hook that logs the rate.
    priority = 'HIGHEST'

    def __init__(self, peaks: tuple[float, ...] = (1.0,), warmup: float = 0.1) -> None:
        self.peaks, self.warmup = peaks, warmup

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if runner.param_schedulers:
            return
        loop = runner.train_loop
        done = (runner.iter - loop.stage_iters.start + 0.5) / len(loop.stage_iters)
        if done < self.warmup:
            factor = done / self.warmup
        else:
            factor = (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2
        factor *= self.peaks[min(loop.stage, len(self.peaks) - 1)]
        for group in runner.optim_wrapper.param_groups:
            group['lr'] = group.setdefault('initial_lr', group['lr']) * factor
