"""The validated content of ``localizations.json`` or ``detections.json``."""

import math
import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...utils.errors import InputError
from ...utils.files import PathLike, read_json
from ...utils.videos import format_frame_name, is_video

# The mark in VOC and YOLO exports by which readers tell their boxes from ground truth.
GENERATOR_NAME = 'mmllocnet'

# Each file's content by relative POSIX path: text, or a function that produces the bytes.
ExportPlan = dict[str, str | Callable[[], bytes]]


@dataclass
class ImagePredictions:
    """One image's boxes, as ``x1, y1, x2, y2`` in upright pixels, and their class indices.

    For a frame, ``file_name`` is its video.
    """

    file_name: str
    width: int
    height: int
    frame_index: int | None = None
    boxes: list[tuple[float, ...]] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)

    @property
    def image_name(self) -> str:
        """``file_name``, or for a frame the name of its extracted image."""
        if self.frame_index is None:
            return self.file_name
        return format_frame_name(self.file_name, self.frame_index)

    @property
    def stem(self) -> str:
        """``image_name`` with its directories and without its suffix."""
        return posixpath.splitext(self.image_name)[0]


@dataclass
class Predictions:
    """The boxes to export.

    Attributes:
        content: The COCO file, without the annotations under the score threshold.
        classes: The class names, by index.
        images: The same annotations, by image.
        image_root: The directory to which each ``file_name`` is relative, if known.
    """

    content: dict[str, Any]
    classes: list[str]
    images: list[ImagePredictions]
    image_root: Path | None


def read_predictions(path: Path, score_thr: float, image_root: PathLike | None) -> Predictions:
    """Read the boxes that score at least ``score_thr``. ``image_root`` overrides the file's."""
    content = read_json(path)
    try:
        annotations = [x for x in content['annotations'] if x.get('score', 1) >= score_thr]
        content = {**content, 'info': dict(content.get('info') or {}), 'annotations': annotations}
        if image_root is None and 'image_root' in content['info']:
            image_root = path.resolve().parent / content['info']['image_root']
        classes = [str(category['name']) for category in content['categories']]
        images = _group_annotations(content)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f'{path}: not a COCO file of boxes: {error!r}') from None
    return Predictions(content, classes, images, None if image_root is None else Path(image_root))


def _read_frame_index(image: dict[str, Any]) -> int | None:
    # Other programs also give a frame_index to frames that they have extracted to image files.
    is_frame = 'frame_index' in image and is_video(Path(str(image['file_name'])))
    return int(image['frame_index']) if is_frame else None


def _group_annotations(content: dict[str, Any]) -> list[ImagePredictions]:
    labels = {category['id']: label for label, category in enumerate(content['categories'])}
    images = {
        image['id']: ImagePredictions(
            str(image['file_name']),
            int(image['width']),
            int(image['height']),
            _read_frame_index(image),
        )
        for image in content['images']
    }
    if len(images) < len(content['images']) or len(labels) < len(content['categories']):
        raise ValueError('two images or categories have the same id')
    if any(min(image.width, image.height) < 1 for image in images.values()):
        raise ValueError('an image has no positive width and height')
    frame_names = [x.image_name for x in images.values() if x.frame_index is not None]
    if len(set(frame_names)) < len(frame_names):
        raise ValueError('two images have the same file_name and frame_index')
    for annotation in content['annotations']:
        image, (x, y, width, height) = images[annotation['image_id']], annotation['bbox']
        if not math.isfinite(x + y + width + height) or min(width, height) < 0:
            raise ValueError(f'invalid bbox {annotation["bbox"]}')
        corners = zip((x, y, x + width, y + height), (image.width, image.height) * 2)
        image.boxes.append(tuple(min(max(value, 0), side) for value, side in corners))
        image.labels.append(labels[annotation['category_id']])
    return list(images.values())
