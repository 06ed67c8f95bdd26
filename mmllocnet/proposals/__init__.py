"""Region proposals, from pixels or from features: arrays in, boxes out."""

from .grid import SlidingWindows
from .merge_tree import MergeTree
from .opencv import EdgeBoxes, SelectiveSearch

__all__ = [
    'EdgeBoxes',
    'MergeTree',
    'SelectiveSearch',
    'SlidingWindows',
]
