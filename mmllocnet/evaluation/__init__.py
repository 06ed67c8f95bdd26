"""CorLoc and VOC's average precision: the only code that reads ground-truth boxes."""

from .functional import GroundTruth, average_precision, corloc
from .metrics import CorLocMetric, VOCAPMetric

__all__ = ['CorLocMetric', 'GroundTruth', 'VOCAPMetric', 'average_precision', 'corloc']
