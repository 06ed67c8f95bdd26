"""Distinguishing held-out images from training images, in the metrics and in the log."""

import logging
import os
import re
from collections.abc import Iterable

from mmengine.runner import Runner


def is_held_out(paths: Iterable[str], train_paths: Iterable[str]) -> bool:
    """Whether no file of ``paths`` is among ``train_paths``, with symbolic links resolved."""
    return set(map(os.path.realpath, train_paths)).isdisjoint(map(os.path.realpath, paths))


def run_test_loop(runner: Runner, split_name: str) -> dict[str, float]:
    """Return ``runner.test()``, with its log lines labelled by ``split_name``."""

    def rename_split(record: logging.LogRecord) -> bool:
        # MMEngine labels every line of a test loop "test", whichever images it runs on.
        if split_name != 'test' and isinstance(record.msg, str):
            record.msg = re.sub(r'^(Epoch|Iter)\(test\)', rf'\1({split_name} images)', record.msg)
        return True

    runner.logger.addFilter(rename_split)
    try:
        return runner.test()
    finally:
        runner.logger.removeFilter(rename_split)
