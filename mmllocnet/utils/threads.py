"""Running a compiled kernel on torch's thread count."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


def run_in_threads(kernel: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call ``kernel(start, stop, *arguments)`` on one slice of ``range(count)`` per thread."""
    thread_count = min(torch.get_num_threads(), count)
    if thread_count <= 1:
        return kernel(0, count, *arguments)
    bounds = [count * index // thread_count for index in range(thread_count + 1)]
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda start, stop: kernel(start, stop, *arguments), bounds, bounds[1:]))
