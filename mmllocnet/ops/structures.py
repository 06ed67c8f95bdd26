"""What the detector, the miners and the pseudo labeler exchange, for one image."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor

from .boxes import make_resize_homography


class Instances(NamedTuple):
    """Objects, best first within each class. A lighter ``InstanceData``, for inner loops.

    Attributes:
        boxes: ``(N, 4)``, in original pixels unless a docstring says otherwise.
        labels: ``(N,)`` class indices.
        scores: ``(N,)`` in [0, 1].
    """

    boxes: Tensor
    labels: Tensor
    scores: Tensor

    @classmethod
    def concat(cls, parts: Sequence['Instances']) -> 'Instances':
        """One after another. No parts give no instances, on the CPU."""
        if not parts:
            return cls.from_label(0, torch.zeros(0, 4), torch.zeros(0))
        return cls(*map(torch.cat, zip(*parts)))

    @classmethod
    def from_label(cls, label: int, boxes: Tensor, scores: Tensor) -> 'Instances':
        """Instances that all have one label."""
        return cls(boxes, torch.full((len(boxes),), label, device=boxes.device), scores)

    @classmethod
    def from_instance_data(cls, data: InstanceData) -> 'Instances':
        """From mmdet's structure. Instances with no ``scores`` score 1."""
        scores = data.scores if 'scores' in data else data.bboxes.new_ones(len(data))
        return cls(data.bboxes, data.labels, scores)

    def to_instance_data(self) -> InstanceData:
        """As mmdet's structure."""
        return InstanceData(bboxes=self.boxes, labels=self.labels, scores=self.scores)

    def select(self, index: Tensor | slice) -> 'Instances':
        """Those that a mask, indices or a slice select."""
        return Instances(self.boxes[index], self.labels[index], self.scores[index])


class ImageMaps(NamedTuple):
    """One image without its scores. The attributes are as in :class:`ScoredRegions`."""

    shape: tuple[int, int]
    feats: Sequence[Tensor]
    homography: np.ndarray
    img_path: str

    def warp(self, values: np.ndarray, pixels_per_cell: int = 1) -> np.ndarray:
        """``(H, W, K)`` values that span the original image, moved onto the last map's grid."""
        rows, columns = (pixels_per_cell * side for side in self.feats[-1].shape[1:])
        matrix = np.diag([pixels_per_cell, pixels_per_cell, 1]) @ self.homography
        # Area sampling first, since a warp aliases when it shrinks.
        scale = np.sqrt(abs(np.linalg.det(matrix[:2, :2])))
        shape = np.clip(np.round(np.multiply(self.shape, scale)), 1, values.shape[:2]).astype(int)
        values = cv2.resize(values, shape[::-1].tolist(), interpolation=cv2.INTER_AREA)
        # OpenCV's coordinates are at the pixels' centres.
        to_edges = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
        matrix = matrix @ make_resize_homography(shape.tolist(), self.shape) @ to_edges
        matrix = np.linalg.inv(to_edges) @ matrix
        return cv2.warpPerspective(values, matrix, (columns, rows), borderMode=cv2.BORDER_REPLICATE)


class ScoredRegions(NamedTuple):
    """The output of each of V views for R regions. Phase one has a single, fused view.

    Attributes:
        boxes: ``(V, R, K, 4)`` in original pixels, on the CPU. K is C where each class has its
            own box, and 1 otherwise.
        scores: ``(V, R, C)``, on the CPU.
        shape: The original image's ``(height, width)``.
        feats: The backbone's ``(channels, h, w)`` maps, for miners that read them.
        homography: ``(3, 3)``, from original pixels to the cells of the last map.
        img_path: The image's file, for miners that read it.
    """

    boxes: Tensor
    scores: Tensor
    shape: tuple[int, int]
    feats: Sequence[Tensor] = ()
    homography: np.ndarray = np.eye(3)
    img_path: str = ''

    @property
    def image(self) -> ImageMaps:
        """The attributes that do not depend on a head."""
        return ImageMaps(self.shape, self.feats, self.homography, self.img_path)

    def average_views(self, views: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """``(R, C, 4)`` boxes and ``(R, C)`` scores, averaged over all or some of the views."""
        index = slice(None) if views is None else list(views)
        scores = self.scores[index].mean(0)
        return self.boxes[index].mean(0).expand(*scores.shape, 4), scores
