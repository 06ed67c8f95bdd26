"""The metrics as MMEngine evaluators, in per cent. They suit any mmdet detector."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log
from terminaltables import AsciiTable

from ..utils.errors import InputError
from .functional import GroundTruth, Predictions, average_precision, corloc

_INCLUSIVE_TO_EDGES = np.array([0, 0, 1, 1], np.float32)


class _PerClassMetric(BaseMetric):
    """Collects predictions and ground truth, and reports a value per class and their mean.

    Args:
        iou_thr: The overlap that counts as correct.
        inclusive_corners: The dataset's ``x2, y2`` are the indices of a box's last pixels, not its
            edges. By default this holds for mmdet's ``VOCDataset``, and for no other.
        inclusive_predictions: The same for the predictions. By default a stock detector is taken
            to follow the dataset, as in mmdet's ``VOCMetric``. ``MLLocNet`` predicts edges.
    """

    default_prefix = 'voc'
    name: str
    mean_name: str
    # Where to look for predictions, in order.
    fields: tuple[str, ...] = ('pred_instances',)

    def __init__(
        self,
        iou_thr: float = 0.5,
        inclusive_corners: bool | None = None,
        inclusive_predictions: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.iou_thr = iou_thr
        self.inclusive_corners, self.inclusive_predictions = (
            inclusive_corners,
            inclusive_predictions,
        )

    def compute_per_class(
        self,
        predictions: Sequence[Predictions],
        ground_truths: Sequence[GroundTruth],
        num_classes: int,
    ) -> np.ndarray:
        """``(C,)`` values in [0, 1], NaN for a class with no ground truth."""
        raise NotImplementedError

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        inclusive_gt = self.inclusive_corners
        if inclusive_gt is None:
            # Of mmdet's datasets only VOCDataset sets this key, to None if it finds no year.
            inclusive_gt = 'dataset_type' in (self.dataset_meta or {})
        for sample in data_samples:
            if 'gt_instances' not in sample:
                raise InputError(f'{sample["img_path"]} has no ground truth to evaluate against.')
            inclusive_predictions = self.inclusive_predictions
            if inclusive_predictions is None:
                # Only MLLocNet sets top_instances.
                inclusive_predictions = inclusive_gt and 'top_instances' not in sample
            pred_instances = next(sample[field] for field in self.fields if field in sample)
            boxes, labels, scores = (
                pred_instances[key].cpu().numpy() for key in ('bboxes', 'labels', 'scores')
            )
            groups = [
                sample[key] for key in ('gt_instances', 'ignored_instances') if sample.get(key)
            ]
            gt_boxes, gt_labels = (
                np.concatenate([group[key].cpu().numpy() for group in groups])
                for key in ('bboxes', 'labels')
            )
            difficult = np.arange(len(gt_labels)) >= len(groups[0]['labels'])
            predictions = (boxes + _INCLUSIVE_TO_EDGES * inclusive_predictions, labels, scores)
            gt = GroundTruth(gt_boxes + _INCLUSIVE_TO_EDGES * inclusive_gt, gt_labels, difficult)
            self.results.append((predictions, gt))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        classes = self.dataset_meta['classes']
        predictions = [result[0] for result in results]
        # Collecting the results has made plain tuples of them.
        ground_truths = [GroundTruth._make(result[1]) for result in results]
        values = 100 * self.compute_per_class(predictions, ground_truths, len(classes))
        present = {name: float(x) for name, x in zip(classes, values) if not np.isnan(x)}
        mean = float(np.mean(list(present.values()))) if present else 0.0
        rows = [[name, f'{value:.1f}'] for name, value in (*present.items(), ('mean', mean))]
        table = AsciiTable([['class', self.name], *rows])
        table.inner_footing_row_border = True
        print_log(f'\n{table.table}', 'current')
        return {self.mean_name: mean, **{f'{self.name}.{name}': x for name, x in present.items()}}


@METRICS.register_module()
class CorLocMetric(_PerClassMetric):
    """Correct localisation: how often a class's top box is right, in the images that hold it.

    Args:
        skip_difficult: Leave out the images in which the class is only difficult.
    """

    name = mean_name = 'CorLoc'
    fields = ('top_instances', 'pred_instances')

    def __init__(self, skip_difficult: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.skip_difficult = skip_difficult

    def compute_per_class(
        self,
        predictions: Sequence[Predictions],
        ground_truths: Sequence[GroundTruth],
        num_classes: int,
    ) -> np.ndarray:
        return corloc(predictions, ground_truths, num_classes, self.iou_thr, self.skip_difficult)


@METRICS.register_module()
class VOCAPMetric(_PerClassMetric):
    """VOC's average precision.

    Args:
        eleven_points: True for VOC 2007's, and False for the area under the curve.
    """

    name, mean_name = 'AP', 'mAP'

    def __init__(self, eleven_points: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.eleven_points = eleven_points

    def compute_per_class(
        self,
        predictions: Sequence[Predictions],
        ground_truths: Sequence[GroundTruth],
        num_classes: int,
    ) -> np.ndarray:
        return average_precision(
            predictions, ground_truths, num_classes, self.iou_thr, self.eleven_points
        )
