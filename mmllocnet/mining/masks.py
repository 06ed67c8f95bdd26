"""From a heatmap of tokens to masks of single objects, at a finer resolution."""

import cv2
import numpy as np
from scipy import ndimage

from ..utils.jit import compile_kernel

# A mask has this many pixels to a token along each axis.
PIXELS_PER_CELL = 3

# The bilateral filter samples every second pixel of a window of nearly six tokens.
_RADIUS, _STEP = 8, 2
_COLOUR_WEIGHTS = np.exp(-0.5 * (np.arange(766, dtype=np.float32) / 15) ** 2)
_MIN_HEAT = 0.05
_LOCAL_PEAK_WINDOW = np.ones((13, 13), np.uint8)
_MIN_PIXELS = 4


def refine_heatmap(heatmap: np.ndarray, pixels: np.ndarray, strength: float) -> np.ndarray:
    """Upsample an ``(h, w)`` heatmap to ``(H, W, 3)`` uint8 pixels, and fit it to their colours.

    The tokens around a small object resemble it. Their pixels do not, so the mean over nearby
    pixels of the same colour removes that halo. ``strength`` is that mean's exponent, from 0 to 1.
    """
    heatmap = cv2.resize(heatmap, pixels.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    filtered = _filter_bilateral(heatmap, pixels.astype(np.int32), _COLOUR_WEIGHTS)
    return heatmap ** (1 - strength) * filtered**strength


@compile_kernel(fastmath=True)
def _filter_bilateral(values: np.ndarray, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    height, width = values.shape
    output = values.copy()
    for y, x in zip(*np.nonzero(values >= _MIN_HEAT)):
        total = weight_sum = np.float32(0)
        for v in range(max(y - _RADIUS, y % _STEP), min(y + _RADIUS + 1, height), _STEP):
            for u in range(max(x - _RADIUS, x % _STEP), min(x + _RADIUS + 1, width), _STEP):
                distance = 0
                for channel in range(3):
                    distance += abs(pixels[y, x, channel] - pixels[v, u, channel])
                total += weights[distance] * values[v, u]
                weight_sum += weights[distance]
        output[y, x] = total / weight_sum
    return output


def measure_edge_strength(heatmap: np.ndarray, threshold: float) -> float:
    """The mean slope of an ``(H, W)`` heatmap along its contour at ``threshold`` x its peak."""
    heatmap = heatmap / max(heatmap.max(), 1e-30)
    slopes = [abs(np.diff(heatmap, axis=i))[np.diff(heatmap >= threshold, axis=i)] for i in (0, 1)]
    # The constant keeps a single steep pixel from winning.
    return float(sum(x.sum() for x in slopes) / (sum(map(len, slopes)) + 4))


def find_parts(
    heatmap: np.ndarray, threshold: float, min_peak: float, neck_ratio: float
) -> list[np.ndarray]:
    """The ``(n, 2)`` (row, column) pixels of each part of an ``(H, W)`` heatmap: at least one.

    Args:
        heatmap: From :func:`refine_heatmap`.
        threshold: A fraction of the highest value nearby, so that a faint object is whole too.
        min_peak: A fraction of the heatmap's peak, below which nothing is an object.
        neck_ratio: A mask is cut where it narrows to this fraction of its width on both sides.
    """
    local_peaks = cv2.dilate(heatmap, _LOCAL_PEAK_WINDOW)
    mask = (heatmap >= threshold * local_peaks) & (heatmap >= min_peak * heatmap.max())
    depths = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5)
    order = np.argsort(-depths.ravel(), kind='stable')[: mask.sum()]
    labels = _flood_basins(depths.ravel(), order, mask.shape[1], neck_ratio).reshape(mask.shape)
    parts = [np.stack(x, 1) for x in ndimage.value_indices(labels, ignore_value=-1).values()]
    return [part for part in parts if len(part) >= _MIN_PIXELS] or parts[:1]


@compile_kernel()
def _find_root(parents: np.ndarray, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@compile_kernel()
def _flood_basins(depths: np.ndarray, order: np.ndarray, width: int, ratio: float) -> np.ndarray:
    """Label the pixels in ``order``, deepest first, by their basin's deepest pixel; others -1."""
    parents = np.full(len(depths), -1)
    for index in order:
        parents[index], deepest = index, index
        left, right = index - (index % width > 0), index + (index % width < width - 1)
        neighbours = [
            x
            for x in (left, right, index - width, index + width)
            if x != index and 0 <= x < len(depths) and parents[x] >= 0
        ]
        for other in neighbours:
            if deepest == index or depths[other] > depths[deepest]:
                deepest = other
        parents[index] = _find_root(parents, deepest)
        for other in neighbours:
            major, minor = _find_root(parents, index), _find_root(parents, other)
            if depths[major] < depths[minor]:
                major, minor = minor, major
            # A basin one pixel deep is a speck or a thin limb.
            if depths[index] >= ratio * depths[minor] or depths[minor] < 2:
                parents[minor] = major
    for index in order:
        parents[index] = _find_root(parents, index)
    return parents


def pool_to_cells(part: np.ndarray) -> np.ndarray:
    """The ``(m, 2)`` tokens that ``(n, 2)`` pixels mostly cover."""
    cells = part // PIXELS_PER_CELL
    shape = tuple(cells.max(0) + 1)
    counts = np.bincount(np.ravel_multi_index(tuple(cells.T), shape))
    indices = np.flatnonzero(counts >= min(PIXELS_PER_CELL**2 / 2, counts.max()))
    return np.stack(np.unravel_index(indices, shape), 1)
