"""The YOLO export: a dataset on which Ultralytics trains without changes."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import cv2
import yaml
from mmengine.logging import print_log

from ...utils.decoders import open_image
from ...utils.errors import InputError, raise_together
from ...utils.images import (
    MAX_PIXELS,
    find_bit_depth,
    read_image,
    read_image_shape,
    validate_bit_depth,
)
from ...utils.output_names import assign_output_names
from ...utils.parallel import thread_map
from ...utils.videos import FrameReader, read_frames
from .predictions import GENERATOR_NAME, ExportPlan, ImagePredictions, Predictions

# Every fifth image is held out for validation.
_VALIDATION_INTERVAL = 5


def plan_yolo_export(predictions: Predictions) -> ExportPlan:
    """Return ``labels/``, ``images/``, ``classes.txt``, the two split lists and ``data.yaml``.

    Without an ``image_root``, there are no images and no split lists.
    """
    images, image_root = predictions.images, predictions.image_root
    # Ultralytics finds a label by replacing the last `images` component of its image's path.
    stems = [re.sub(r'(?<![^/])images/', 'images_/', image.stem) for image in images]
    stems = [name.removesuffix('.txt') for name in assign_output_names(stems, '.txt')]
    plan: ExportPlan = {f'labels/{x}.txt': _format_labels(image) for x, image in zip(stems, images)}
    plan['classes.txt'] = _join_lines(' '.join(name.splitlines()) for name in predictions.classes)
    # Without a `path` key, Ultralytics resolves the lists against the directory of this file.
    config: dict[str, object] = dict(generator=GENERATOR_NAME)
    if image_root is None:
        message = 'The source records no image_root, so only labels are exported. For a dataset '
        print_log(
            f'{message}that Ultralytics trains on, pass --image-root.', 'current', logging.WARNING
        )
    else:
        # A video is checked by its first frame alone.
        input_images = [image for image in images if not image.frame_index]
        problems = thread_map(partial(_find_image_problem, image_root), input_images)
        raise_together(
            'Missing or changed images. If they have moved, pass --image-root',
            list(filter(None, problems)),
        )
        paths = [image_root / x.file_name for x in images if x.frame_index is None]
        bit_depth = validate_bit_depth(predictions.content['info'].get('bit_depth'))
        bit_depth = bit_depth or find_bit_depth(paths)
        image_names, frame_readers = [], _create_frame_readers(image_root, images)
        for stem, image in zip(stems, images):
            suffix = '.png' if image.file_name.lower().endswith('.png') else '.jpg'
            image_names.append(f'images/{stem}{suffix}')
            plan[image_names[-1]] = (
                partial(_encode_image, image_root / image.file_name, suffix, bit_depth)
                if image.frame_index is None
                else partial(_encode_frame, frame_readers[image.file_name], image.frame_index)
            )
        for split, indices in _split_images(images).items():
            plan[f'{split}.txt'] = _join_lines(f'./{image_names[index]}' for index in indices)
            config[split] = f'{split}.txt'
    config['names'] = dict(enumerate(predictions.classes))
    plan['data.yaml'] = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    return plan


def _join_lines(lines: Iterable[str]) -> str:
    return ''.join(f'{line}\n' for line in lines)


def _format_labels(image: ImagePredictions) -> str:
    lines = []
    for (x1, y1, x2, y2), label in zip(image.boxes, image.labels):
        values = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        sides = (image.width, image.height) * 2
        lines.append(' '.join([str(label), *(f'{x / side:.6f}' for x, side in zip(values, sides))]))
    return _join_lines(lines)


def _find_image_problem(image_root: Path, image: ImagePredictions) -> str | None:
    path = image_root / image.file_name
    try:
        if image.frame_index is None:
            height, width = read_image_shape(path)
        else:
            height, width, _ = next(read_frames(path)).read_pixels().shape
    except InputError as error:
        return str(error)
    if (height, width) != (image.height, image.width):
        return (
            f'{path}: {width}x{height} pixels, but its boxes are for {image.width}x{image.height}'
        )
    return None


def _encode_image(path: Path, suffix: str, bit_depth: int | None) -> bytes:
    """Return the image as a file that every reader decodes to the pixels that the model saw."""
    with open_image(path) as decoder:
        is_upright = decoder.orientation == 1
    if suffix == '.jpg' and is_upright:
        content = path.read_bytes()
        if content.startswith(b'\xff\xd8') and content.endswith(b'\xff\xd9'):
            return content
    # OpenCV's defaults are JPEG at quality 95, and lossless PNG.
    return cv2.imencode(suffix, read_image(path, MAX_PIXELS, bit_depth).pixels)[1].tobytes()


def _create_frame_readers(
    image_root: Path, images: Sequence[ImagePredictions]
) -> dict[str, FrameReader]:
    """Return a reader of the frames among ``images`` for each video's ``file_name``."""
    frame_indices = defaultdict(list)
    for image in images:
        if image.frame_index is not None:
            frame_indices[image.file_name].append(image.frame_index)
    return {name: FrameReader(image_root / name, frame_indices[name]) for name in frame_indices}


def _encode_frame(reader: FrameReader, frame_index: int) -> bytes:
    return cv2.imencode('.jpg', reader.read_pixels(frame_index))[1].tobytes()


def _split_images(images: Sequence[ImagePredictions]) -> dict[str, list[int]]:
    """Return the indices of a deterministic split, stratified by each image's rarest class."""
    image_counts = Counter(label for image in images for label in set(image.labels))
    strata = defaultdict(list)
    hashes = [hashlib.sha256(ascii(image.image_name).encode()).digest() for image in images]
    for index in sorted(range(len(images)), key=hashes.__getitem__):
        strata[min(images[index].labels, key=image_counts.__getitem__, default=None)].append(index)
    # Starting at the second image of each stratum keeps every class in the training split.
    held_out = {index for indices in strata.values() for index in indices[1::_VALIDATION_INTERVAL]}
    train_indices = [index for index in range(len(images)) if index not in held_out]
    if not held_out:
        print_log(
            'Too few images to hold any out: val.txt repeats train.txt.', 'current', logging.WARNING
        )
    return dict(train=train_indices, val=sorted(held_out) or train_indices)
