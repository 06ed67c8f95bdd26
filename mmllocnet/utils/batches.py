"""Running a network over many images, in the batches that suit its device."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch

from .parallel import model_map, thread_map

Source = TypeVar('Source')
Item = TypeVar('Item')
Result = TypeVar('Result')

GPU_BATCH_SIZE = 16


def map_batches(
    load: Callable[[Source], Item],
    process: Callable[[list[Item]], Iterable[Result]],
    sources: Iterable[Source],
    device: torch.device,
) -> Iterator[Result]:
    """Load the sources and chain ``process`` over batches of them, in order and without grad.

    On a CPU, each core takes one image, whose tensors then stay in its cache. For a GPU, the
    cores load ahead.
    """

    @torch.no_grad()
    def run(items: list[Item]) -> list[Result]:
        return list(process(items))

    if device.type == 'cpu':
        for results in model_map(lambda source: run([load(source)]), sources):
            yield from results
    else:
        items = thread_map(load, sources)
        while batch := list(islice(items, GPU_BATCH_SIZE)):
            yield from run(batch)
