"""Jobs on the fast recipe: its proposals, its backbone, its epochs and its metric."""

import multiprocessing
import statistics
import time
from pathlib import Path
from typing import Any

import mmllocnet  # isort: skip  # noqa: F401  # On mmcv-lite, mmdet imports only after it.
import numpy as np
import torch
from mmdet.evaluation import eval_map
from mmdet.registry import HOOKS
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook

from mmllocnet import Detector, load_config, train
from mmllocnet.apis.process import configure_process
from mmllocnet.evaluation import GroundTruth, average_precision
from mmllocnet.ops import iou, rescale_boxes
from mmllocnet.proposals import MergeTree, SelectiveSearch
from mmllocnet.utils.images import find_images, read_image
from mmllocnet.utils.parallel import thread_map

from .baseline import wait

CONFIG = Path(__file__).parents[1] / 'configs/ml_locnet/ml-locnet_dinov2-s_custom.py'


@HOOKS.register_module()
class EpochClock(Hook):
    seconds: list[float] = []

    def before_train_epoch(self, runner: Any) -> None:
        self.start = time.perf_counter()

    def after_train_epoch(self, runner: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def epoch(images: Path) -> Any:
    """A short run. Its time is the median of three epochs, and its memory that of all of it."""
    configure_process()
    options = {
        'train_cfg.phase_one_epochs': 1,
        'train_cfg.round_epochs': [4],
        'train_dataloader.sampler.min_samples': 0,
        'custom_hooks': [dict(type='EpochClock')],
        'log_level': 'ERROR',
    }

    def work() -> dict[str, float]:
        train(load_config(CONFIG, images, images.with_suffix('.run'), options), overwrite=True)
        return dict(seconds=statistics.median(EpochClock.seconds[-3:]))

    return work


def backbone(checkpoint: Path, images: Path) -> Any:
    """The forward passes alone, one image after another, in the detector's own precision."""
    configure_process()
    detector = Detector(checkpoint)
    model = detector.model
    batches = [pseudo_collate([detector.pipeline(dict(img_path=x))]) for x in find_images(images)]

    @torch.no_grad()
    def work() -> dict[str, float]:
        seconds = 0.0
        for batch in map(model.data_preprocessor, batches):
            start = time.perf_counter()
            model.backbone(batch['inputs'])
            wait()
            seconds += time.perf_counter() - start
        return dict(seconds=seconds)

    return work


def proposals(checkpoint: Path, directory: Path, ours: bool) -> Any:
    """The RoI recipe's proposals on all cores, and their recall at IoU 0.5."""
    paths, ground_truths = zip(*torch.load(directory / 'truths.pt').items())
    images = [read_image(path) for path in paths]
    generate: Any = SelectiveSearch(max_boxes=10**6, min_side=0)
    inputs: Any = [image.pixels for image in images]
    if ours:
        detector = Detector(checkpoint)
        generate, inputs = MergeTree(layers=[1, 2]), []
        for image in images:
            data = pseudo_collate([detector.pipeline(dict(img=image.pixels))])
            features = detector.model.feature_extractor(
                *detector.model.data_preprocessor(data).values()
            )
            inputs.append(features.images[0].get_maps())

    def work() -> dict[str, float]:
        start = time.perf_counter()
        predictions = list(thread_map(generate, inputs))
        seconds = time.perf_counter() - start
        predictions = [
            rescale_boxes(x, (1, 1), p.shape) if ours else torch.from_numpy(x)
            for x, p in zip(predictions, images)
        ]
        overlaps = torch.cat([iou(*pair).amax(1) for pair in zip(ground_truths, predictions)])
        boxes = sum(map(len, predictions)) / len(predictions)
        return dict(
            seconds=seconds, recall=100 * float((overlaps >= 0.5).float().mean()), boxes=boxes
        )

    return work


def voc_map(ours: bool) -> Any:
    """5,000 synthetic images of 20 classes, each with 3 objects and 100 detections."""
    rng, predictions, ground_truths = np.random.default_rng(0), [], []
    for _ in range(5000):
        corners = rng.uniform(0, 300, (3, 2))
        boxes = np.hstack([corners, corners + rng.uniform(80, 200, (3, 2))]).astype(np.float32)
        ground_truths.append(GroundTruth(boxes, rng.integers(20, size=3), rng.random(3) < 0.1))
        near = rng.integers(3, size=100)
        labels = np.where(
            rng.random(100) < 0.2, ground_truths[-1].labels[near], rng.integers(20, size=100)
        )
        moved = (boxes[near] + rng.uniform(-39, 39, (100, 4))).astype(np.float32)
        predictions.append((moved, labels, rng.random(100)))
    if ours:
        return lambda: dict(
            mAP=100 * float(average_precision(predictions, ground_truths, 20).mean())
        )
    rows = [[np.c_[b, s][labels == c] for c in range(20)] for b, labels, s in predictions]
    annotations = [
        dict(bboxes=b[~hard], labels=c[~hard], bboxes_ignore=b[hard], labels_ignore=c[hard])
        for b, c, hard in ground_truths
    ]
    # Its workers must inherit the patch that lets mmdet import on mmcv-lite.
    multiprocessing.set_start_method('fork', force=True)
    options = dict(eval_mode='11points', logger='silent')
    return lambda: dict(mAP=100 * eval_map(rows, annotations, **options)[0])
