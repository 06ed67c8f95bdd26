"""Edge Boxes and Selective Search, by OpenCV's contrib build.

A generator maps an ``(H, W, 3)`` BGR image to ``(R, 4)`` float32 boxes in its pixels. It
may find none. One that scores its boxes also has ``generate_scored``. Its ``repr`` names all
that its result depends on, and keys the cache.
"""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmdet.registry import TASK_UTILS

from ..utils.cache import compute_file_hash
from ..utils.errors import InputError


def _get_ximgproc() -> Any:
    if not hasattr(getattr(cv2, 'ximgproc', None), 'createEdgeBoxes'):
        raise InputError(
            "Edge Boxes and Selective Search need OpenCV's contrib build. Run `pip install "
            '--force-reinstall --no-deps opencv-contrib-python-headless`.'
        )
    return cv2.ximgproc


def _convert_to_corners(xywh: Any) -> np.ndarray:
    boxes = np.array(xywh, np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def compute_gradient_edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Thinned Lab gradients: ``(H, W)`` strength in [0, 1] and the edge normal in [0, pi)."""
    lab = cv2.cvtColor(image.astype(np.float32) / 255, cv2.COLOR_BGR2Lab)
    lab = cv2.GaussianBlur(lab, (0, 0), 1.5)
    gx, gy = cv2.Sobel(lab, cv2.CV_32F, 1, 0), cv2.Sobel(lab, cv2.CV_32F, 0, 1)
    # The structure tensor joins the channels without opposite signs cancelling.
    xx, yy, xy = (gx * gx).sum(2), (gy * gy).sum(2), (gx * gy).sum(2)
    strength = np.sqrt(xx + yy)
    normal = (np.arctan2(2 * xy, xx - yy) / 2 % np.pi).astype(np.float32)

    y, x = np.indices(strength.shape, dtype=np.float32)
    dx, dy = np.cos(normal), np.sin(normal)
    ridge = np.ones(strength.shape, bool)
    for side in (-1, 1):
        ridge &= strength >= cv2.remap(strength, x + side * dx, y + side * dy, cv2.INTER_LINEAR)
    scale = max(float(np.percentile(strength, 99)), 1)
    return (np.minimum(strength / scale, 1) * ridge).astype(np.float32), normal


@cache
def _load_forest(path: str) -> Any:
    try:
        return _get_ximgproc().createStructuredEdgeDetection(path)
    except (cv2.error, SystemError) as error:
        raise InputError(f'{path}: not a structured-forest edge model: {error}') from None


@TASK_UTILS.register_module()
@dataclass
class EdgeBoxes:
    """Edge Boxes (Zitnick and Dollar, 2014), best first.

    Args:
        max_boxes: How many to keep.
        edge_model: A structured-forest model file (``model.yml.gz``). Without one, the edges
            are thinned colour gradients.
    """

    max_boxes: int = 2000
    edge_model: str | None = None
    _edge_model_digest: str = field(init=False, default='')
    # In the repr, so that cache entries that were stored without scores are not used.
    _has_scores: bool = field(init=False, default=True)

    def __post_init__(self) -> None:
        if self.edge_model is not None:
            if not Path(self.edge_model).is_file():
                raise InputError(f'{self.edge_model}: no such edge model file')
            _load_forest(self.edge_model)
            self._edge_model_digest = compute_file_hash(self.edge_model)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self.generate_scored(image)[0]

    def generate_scored(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """``(R, 4)`` boxes and their ``(R,)`` objectness scores, in descending order."""
        # The object keeps state from one image to the next, so each gets its own.
        finder = _get_ximgproc().createEdgeBoxes(maxBoxes=self.max_boxes, minBoxArea=400)
        xywh, scores = finder.getBoundingBoxes(*self._compute_edges(image))
        # OpenCV counts from 1 here, and leaves the last row and column out of the size.
        boxes = _convert_to_corners(xywh) - np.array([1, 1, 0, 0], np.float32)
        return boxes, np.array(scores if len(boxes) else [], np.float32).ravel()

    def _compute_edges(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.edge_model is None:
            return compute_gradient_edges(image)
        forest = _load_forest(self.edge_model)
        edges = forest.detectEdges(image[..., ::-1].astype(np.float32) / 255)
        normal = forest.computeOrientation(edges)
        return forest.edgesNms(edges, normal), normal


@TASK_UTILS.register_module()
@dataclass
class SelectiveSearch:
    """Selective Search (Uijlings et al., 2013) in its fast mode.

    Args:
        max_boxes: How many to keep. OpenCV's order is random, so a fixed sample is kept.
        min_side: Narrower boxes are dropped, in pixels.
    """

    max_boxes: int = 2000
    min_side: int = 16

    def __call__(self, image: np.ndarray) -> np.ndarray:
        search = _get_ximgproc().segmentation.createSelectiveSearchSegmentation()
        search.setBaseImage(image)
        search.switchToSelectiveSearchFast()
        boxes = np.unique(_convert_to_corners(search.process()), axis=0)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= self.min_side).all(1)]
        return np.random.default_rng(0).permutation(boxes)[: self.max_boxes]
