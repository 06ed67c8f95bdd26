"""One module for each export format: from :class:`Predictions` to the files to write."""

from .coco import plan_coco_export
from .predictions import ExportPlan, Predictions, read_predictions
from .voc import plan_voc_export
from .yolo import plan_yolo_export

__all__ = [
    'ExportPlan',
    'Predictions',
    'plan_coco_export',
    'plan_voc_export',
    'plan_yolo_export',
    'read_predictions',
]
