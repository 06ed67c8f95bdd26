"""The COCO export: ``annotations.json``."""

import json
from pathlib import Path

from ...utils.coco import PREDICTIONS_DESCRIPTION
from ...utils.files import get_relative_path
from .predictions import ExportPlan, Predictions


def plan_coco_export(predictions: Predictions, output_directory: Path) -> ExportPlan:
    """Return the source file, filtered by score, with ``info.image_root`` rebased."""
    info = {**predictions.content['info'], 'description': PREDICTIONS_DESCRIPTION}
    if predictions.image_root is not None:
        info['image_root'] = get_relative_path(predictions.image_root, output_directory)
    return {'annotations.json': json.dumps({**predictions.content, 'info': info})}
