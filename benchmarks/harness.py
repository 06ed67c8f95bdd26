"""Timing jobs in turn, each in a process of its own so that its peak memory is its own.

A job is a function that prepares, and returns the function to time. That one may return a dict
of figures, in which ``seconds`` replaces the time of the whole call.
"""

import importlib
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any

# ('module.function', *arguments). This process imports none of them, and so stays small.
Job = tuple[Any, ...]
Figures = dict[str, float]


@cache
def _prepared(name: str, *arguments: Any) -> Any:
    module, function = f'{__package__}.{name}'.rsplit('.', 1)
    return getattr(importlib.import_module(module), function)(*arguments)


def _run(job: Job) -> Figures:
    work = _prepared(*job)
    start = time.perf_counter()
    figures = work() or {}
    seconds = time.perf_counter() - start
    who = resource.RUSAGE_CHILDREN if job[0] == 'harness.python' else resource.RUSAGE_SELF
    peak = resource.getrusage(who).ru_maxrss * (1 if sys.platform == 'darwin' else 1024)
    return {'seconds': seconds, 'gigabytes': peak / 1e9, **figures}


def alternate(*jobs: Job, repeats: int = 3, warm_up: int = 1) -> list[Figures]:
    """Each job's median time, and the other figures of its last turn."""
    with ExitStack() as stack:
        context = multiprocessing.get_context('spawn')
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in jobs]
        turns = [
            [pool.submit(_run, job).result() for pool, job in zip(pools, jobs)]
            for _ in range(warm_up + repeats)
        ]
    return [
        {**runs[-1], 'seconds': statistics.median(run['seconds'] for run in runs)}
        for runs in zip(*turns[warm_up:])
    ]


def python(environment: tuple[tuple[str, str], ...], *arguments: Any) -> Any:
    """The job of a whole Python command, from start-up to exit, with further variables."""

    def work() -> None:
        variables = {**os.environ, **dict(environment)}
        subprocess.run([sys.executable, *arguments], check=True, stdout=sys.stderr, env=variables)

    return work


def format_figures(figures: Figures) -> str:
    """A table cell."""
    units = dict(seconds='s', gigabytes='GB', detect='s to detect')
    return ', '.join(f'{value:.4g} {units.get(key, key)}' for key, value in figures.items())
