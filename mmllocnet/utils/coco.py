"""Writing boxes as a COCO file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .files import PathLike, write_json

LOCALIZATIONS_FILE = 'localizations.json'
DETECTIONS_FILE = 'detections.json'
# As ``info.description``, it keeps readers from taking the boxes for ground truth.
PREDICTIONS_DESCRIPTION = 'Boxes found by mmllocnet'


class CocoFile:
    """Collects images and boxes into a file that pycocotools and mmdet open.

    Args:
        classes: The class names, by label.
        is_ground_truth: Write neither scores nor the description that marks predictions.
    """

    def __init__(self, classes: Sequence[str], is_ground_truth: bool = False) -> None:
        self.is_ground_truth = is_ground_truth
        self.info: dict[str, Any] = dict(
            description='Ground truth' if is_ground_truth else PREDICTIONS_DESCRIPTION
        )
        self.categories = [dict(id=label + 1, name=name) for label, name in enumerate(classes)]
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []

    def add(
        self, file_name: str, shape: Sequence[int], boxes: Any, labels: Any, scores: Any = None
    ) -> None:
        """Add an image of ``(height, width)``, with ``(N, 4)`` corner boxes in its pixels.

        ``labels`` and ``scores`` are ``(N,)`` arrays. Ground truth takes no ``scores``.
        """
        image_id = len(self.images) + 1
        height, width = map(int, shape)
        self.images.append(dict(id=image_id, file_name=file_name, width=width, height=height))
        corners = np.asarray(boxes, float).round(2).tolist()
        for index, ((x1, y1, x2, y2), label) in enumerate(zip(corners, labels.tolist())):
            annotation = dict(
                id=len(self.annotations) + 1,
                image_id=image_id,
                category_id=label + 1,
                bbox=[x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
                area=round((x2 - x1) * (y2 - y1), 2),
                iscrowd=0,
            )
            if not self.is_ground_truth:
                annotation['score'] = float(f'{float(scores[index]):.5g}')
            self.annotations.append(annotation)

    def write(self, path: PathLike) -> None:
        """Write the file atomically."""
        content = dict(images=self.images, categories=self.categories, annotations=self.annotations)
        write_json(path, dict(info=self.info, **content))
