"""Running long steps on all cores and ranks, with a progress bar."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from mmengine.dist import all_gather_object, get_dist_info, is_main_process
from tqdm import tqdm

T = TypeVar('T')
U = TypeVar('U')


def count_usable_cores() -> int:
    """How many cores this process may run on."""
    if hasattr(os, 'sched_getaffinity'):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def show_progress(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """Show progress and time left on the main process, once the step has taken a second."""
    return tqdm(
        items,
        desc=title,
        total=total,
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        disable=not is_main_process(),
    )


def thread_map(
    function: Callable[[T], U], items: Iterable[T], workers: int | None = None
) -> Iterator[U]:
    """``map`` on all cores, in order, holding only a few results at a time.

    The workers share torch's threads between them.
    """
    workers, threads = workers or count_usable_cores(), torch.get_num_threads()
    worker_threads = max(threads // workers, 1)
    pending: deque[Future[U]] = deque()
    pool = ThreadPoolExecutor(
        workers, initializer=torch.set_num_threads, initargs=(worker_threads,)
    )
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def model_map(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """:func:`thread_map` for a function that runs a network on one image.

    A few images at once keep the cores busier than one does; more would only cost memory.
    """
    return thread_map(function, items, min(torch.get_num_threads(), 4))


def get_rank_shard(items: Sequence[T]) -> Sequence[T]:
    """This process's part of a job that all ranks work on."""
    rank, world_size = get_dist_info()
    return items[rank::world_size]


def gather_shards(results: Iterable[T]) -> list[T]:
    """All ranks' results for their :func:`get_rank_shard`, in the order of the whole job."""
    shards = all_gather_object(list(results))
    return [shards[i % len(shards)][i // len(shards)] for i in range(sum(map(len, shards)))]
