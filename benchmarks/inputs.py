"""What the jobs work on: VOC 2007's images if they are given, and otherwise synthetic scenes."""

import csv
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from mmllocnet.datasets import FolderTagDataset, VOCTagDataset, get_data_infos
from mmllocnet.datasets.scenes import make_scenes
from mmllocnet.evaluation import GroundTruth
from mmllocnet.proposals import EdgeBoxes
from mmllocnet.utils.images import find_images, read_image

RECALL_IMAGES = 40


def write(directory: Path, data_root: str | None) -> Any:
    """Write ``1x`` and ``10x`` (tagged images), ``truths.pt`` and ``step.pt``."""
    shutil.rmtree(directory, ignore_errors=True)
    if data_root is None:
        make_scenes(directory / 'scenes', 'train', 500, seed=0)
        dataset = FolderTagDataset(data_root=directory / 'scenes', test_mode=True)
    else:
        dataset = VOCTagDataset(data_root=data_root, splits='val', indices=500, test_mode=True)
    infos, classes = get_data_infos(dataset), dataset.metainfo['classes']

    for name, subset in (('1x', infos[:50]), ('10x', infos)):
        (directory / name).mkdir(parents=True)
        copies = [Path(shutil.copy(info['img_path'], directory / name)) for info in subset]
        _write_tags(copies, ([classes[tag] for tag in info['tags']] for info in subset))

    ground_truths = {x['img_path']: GroundTruth.of(x['instances']) for x in infos[:RECALL_IMAGES]}
    easy = {path: torch.from_numpy(x.boxes[~x.difficult]) for path, x in ground_truths.items()}
    torch.save(easy, directory / 'truths.pt')

    resized_images = (cv2.resize(read_image(x['img_path']).pixels, (688, 458)) for x in infos)
    with_boxes = ((image, EdgeBoxes(2000)(image)) for image in resized_images)
    image, boxes = next(pair for pair in with_boxes if len(pair[1]) == 2000)
    step = image.transpose(2, 0, 1), boxes
    torch.save([torch.from_numpy(array) for array in step], directory / 'step.pt')
    return lambda: None


def write_extremes(source: Path, large: Path, crowd: Path) -> Any:
    """From a directory of 500 images: 50 of 12 megapixels, and 5,000 with random tags of 80."""
    images, rng = list(find_images(source)), np.random.default_rng(0)
    large.mkdir(parents=True)
    crowd.mkdir()
    for image in images[:50]:
        pixels = cv2.resize(read_image(image).pixels, (4000, 3000))
        # A camera's noise is most of what a decoder spends its time on.
        noise = rng.integers(8, size=pixels.shape, dtype=np.uint8)
        cv2.imwrite(str(large / image.name), cv2.add(pixels, noise))
    for index, image in enumerate(10 * images):
        (crowd / f'{index:04d}.jpg').hardlink_to(image)
    for copies in (list(find_images(directory)) for directory in (large, crowd)):
        _write_tags(copies, ([f'class {i}' for i in rng.choice(80, 3, False)] for _ in copies))
    return lambda: None


def _write_tags(images: Sequence[Path], tags: Iterable[Sequence[str]]) -> None:
    with open(images[0].with_name('tags.csv'), 'w', newline='') as file:
        rows = ([image.name, ';'.join(names)] for image, names in zip(images, tags))
        csv.writer(file).writerows([['image', 'tags'], *rows])
