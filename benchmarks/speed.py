"""Time mmllocnet beside its baselines, and write the ratios to work_dirs/bench.json."""

from collections.abc import Iterator
from pathlib import Path

from .groups import DIRECTORY, LARGE_SET, MODEL, SMALL_SET, Row, run_groups
from .harness import alternate


def time_network() -> Iterator[Row]:
    steps = [('network.train_step', DIRECTORY, precision) for precision in ('auto', 'fp32')]
    baseline, default, fp32 = alternate(('baseline.train_step', DIRECTORY), *steps, warm_up=2)
    yield 'train_step', baseline, default
    yield 'train_step_fp32', baseline, fp32
    yield 'forward', *alternate(('baseline.forward', DIRECTORY), ('network.forward', DIRECTORY))
    yield 'roi_pool', *alternate(*(('network.roi_pool', DIRECTORY, ours) for ours in (False, True)))


def time_metric() -> Iterator[Row]:
    theirs, ours = alternate(*(('fast_recipe.voc_map', x) for x in (False, True)), repeats=1)
    assert abs(theirs['mAP'] - ours['mAP']) < 1e-3
    yield 'voc_map', theirs, ours


def time_fast_recipe() -> Iterator[Row]:
    def detect(images: Path) -> tuple[object, ...]:
        options = '--out', DIRECTORY / 'detections', '--no-pictures'
        return 'harness.python', (), 'tools/detect.py', MODEL, images, *options

    once = dict(repeats=1, warm_up=0)
    yield (
        'epoch_10x',
        *alternate(*(('fast_recipe.epoch', x) for x in (LARGE_SET, SMALL_SET)), **once),
    )
    jobs = (('fast_recipe.proposals', MODEL, DIRECTORY, ours) for ours in (False, True))
    yield 'proposals', *alternate(*jobs, repeats=1)
    image = min(SMALL_SET.glob('*.jpg'))
    yield (
        'detect_one_photo',
        *alternate(detect(image), ('harness.python', (), '-c', 'import mmllocnet')),
    )
    jobs = detect(LARGE_SET), ('fast_recipe.backbone', MODEL, LARGE_SET), detect(SMALL_SET)
    large, backbone, small = alternate(*jobs, **once)
    yield 'detect_over_backbone', large, backbone
    yield 'detect_10x', large, small


if __name__ == '__main__':
    run_groups(__doc__, [time_network, time_metric, time_fast_recipe], write_inputs=True)
