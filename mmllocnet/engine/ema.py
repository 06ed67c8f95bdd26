"""Making MMEngine's ``EMAHook`` follow the two phases."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmengine.hooks import EMAHook
from mmengine.runner import Runner


def _find_ema_hooks(runner: Runner) -> list[EMAHook]:
    return [hook for hook in runner.hooks if isinstance(hook, EMAHook)]


def restart_ema(runner: Runner) -> None:
    """Make the next update copy the model's whole state.

    The average would keep the old integer ``phase``, and the view heads' random initial weights.
    """
    for hook in _find_ema_hooks(runner):
        hook.ema_model.steps.zero_()


@contextmanager
def use_ema_weights(runner: Runner) -> Iterator[None]:
    """Within the block, the model has the averaged weights, as it does in evaluation."""
    for hook in _find_ema_hooks(runner):
        hook.before_test_epoch(runner)
    try:
        yield
    finally:
        for hook in _find_ema_hooks(runner):
            hook.after_test_epoch(runner)
