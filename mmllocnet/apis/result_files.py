"""The predictions of a test loop, as files for other tools."""

import pickle
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..datasets import VOCTagDataset
from ..datasets.readers import VOC_CLASSES
from ..evaluation.submission import ARCHIVE_NAME, encode_submission, get_submission_name
from ..utils.output_directory import OutputDirectory

PREDICTIONS_FILE = 'predictions.pkl'
_META_KEYS = ('img_id', 'img_path', 'ori_shape')
_INSTANCE_KEYS = ('pred_instances', 'top_instances', 'gt_instances', 'ignored_instances')

# A data sample as nested dicts, which is how an MMEngine metric receives it.
Result = dict[str, Any]


class ResultCollector(Hook):
    """Keeps what metrics read of each tested sample, on the CPU."""

    def __init__(self) -> None:
        self._results: dict[str, Result] = {}

    def before_test(self, runner: Runner) -> None:
        self._results = {}

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for sample in outputs:
            result = {key: sample.get(key) for key in _META_KEYS}
            result.update({x: sample.get(x).cpu().to_dict() for x in _INSTANCE_KEYS if x in sample})
            self._results[sample.img_path] = result

    def gather_results(self) -> dict[str, Result]:
        """All ranks' results of the last test loop, by image path."""
        return dict(ChainMap(*all_gather_object(self._results)))


def get_predictions(result: Result, score_thr: float = 0.0) -> tuple[Any, Any, Any]:
    """The boxes, labels and scores of the detections that reach ``score_thr``, as arrays."""
    instances = result['pred_instances']
    is_kept = instances['scores'] >= score_thr
    boxes, labels, scores = (instances[x][is_kept].numpy() for x in ('bboxes', 'labels', 'scores'))
    return boxes, labels, scores


class ResultWriter:
    """Writes ``predictions.pkl`` and, for one split of VOC, the evaluation server's files.

    The constructor reserves their names, so that a conflict is found before the test loop runs.
    """

    def __init__(self, output: OutputDirectory, dataset: Any) -> None:
        self._output, self._submission_names = output, {}
        if isinstance(dataset, VOCTagDataset) and len(dataset.splits) == 1:
            self._submission_names = {
                label: get_submission_name(dataset.year, Path(dataset.splits[0]).name, name)
                for label, name in enumerate(dataset.metainfo['classes'])
                if name in VOC_CLASSES
            }
        names = [*self._submission_names.values(), ARCHIVE_NAME] if self._submission_names else []
        output.reserve_names([PREDICTIONS_FILE, *names])

    def write_results(self, results: Sequence[Result]) -> None:
        """Write the files, given a result for each image in the dataset's order."""
        files = {PREDICTIONS_FILE: pickle.dumps(list(results))}
        if self._submission_names:
            predictions = {Path(x['img_path']).stem: get_predictions(x) for x in results}
            files.update(encode_submission(predictions, self._submission_names))
        for name, content in files.items():
            self._output.write_file(name, content)
