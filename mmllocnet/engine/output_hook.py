"""The outputs of training: the model, the boxes, and their CorLoc where it can be known."""

from pathlib import Path

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from safetensors.torch import save_file

from ..datasets.pipeline import get_bit_depth
from ..datasets.wrappers import unwrap_datasets
from ..evaluation import GroundTruth, corloc
from ..ops import make_image_box
from ..utils.coco import LOCALIZATIONS_FILE, CocoFile
from ..utils.files import atomic_path, get_relative_path
from .checkpoints import MODEL_FILE, write_model
from .pseudo_labeler import Localizations

HEATMAPS_FILE = 'heatmaps.safetensors'


@HOOKS.register_module()
class OutputHook(Hook):
    """Writes ``localizations.json``, its heatmaps and ``model.pth``, and logs each stage's CorLoc.

    The ground truth that CorLoc needs is read here, and goes nowhere but to the log.

    Attributes:
        per_class: The latest stage's CorLoc in per cent, for the classes that have one.
    """

    def __init__(self) -> None:
        self.per_class: dict[str, float] = {}
        self._ground_truth: dict[int, GroundTruth] = {}

    def before_train(self, runner: Runner) -> None:
        datasets = unwrap_datasets(runner.train_loop.scorer.dataset)
        annotations = (x.get_ground_truth(index) for x in datasets for index in range(len(x)))
        self._ground_truth = {
            index: GroundTruth.of(x) for index, x in enumerate(annotations) if x is not None
        }

    @master_only
    def after_localize(self, runner: Runner, localizations: Localizations, final: bool) -> None:
        loop = runner.train_loop
        if final:
            _write_localizations(runner, localizations)
            # Last, because it marks the run as finished.
            write_model(Path(runner.work_dir, MODEL_FILE), loop.model, runner.cfg, loop.classes)
        if any(len(x.boxes) for x in self._ground_truth.values()):
            self._log_corloc(runner, localizations)

    def _log_corloc(self, runner: Runner, localizations: Localizations) -> None:
        loop, ground_truth = runner.train_loop, list(self._ground_truth.values())
        instances = [localizations.instances[index] for index in self._ground_truth]
        whole_images = [
            x._replace(boxes=make_image_box(localizations.shapes[index]).expand_as(x.boxes))
            for index, x in zip(self._ground_truth, instances)
        ]
        values, baseline = (
            100 * corloc(x, ground_truth, len(loop.classes)) for x in (instances, whole_images)
        )
        self.per_class = {
            name: float(x) for name, x in zip(loop.classes, values) if not np.isnan(x)
        }
        mean = loop.history[localizations.stage]['CorLoc'] = float(np.nanmean(values))
        runner.logger.info(
            f'After {localizations.stage}, CorLoc on the training images is {mean:.1f} '
            f'(a box around the whole image: {np.nanmean(baseline):.1f})'
        )


def _write_localizations(runner: Runner, localizations: Localizations) -> None:
    scorer = runner.train_loop.scorer
    coco = CocoFile(runner.train_loop.classes)
    for info, shape, instances in zip(scorer.infos, localizations.shapes, localizations.instances):
        coco.add(info['file_name'], shape, *instances)
    data_root = unwrap_datasets(scorer.dataset)[0].data_root
    coco.info['image_root'] = get_relative_path(data_root, runner.work_dir)
    if bit_depth := get_bit_depth(runner.cfg.train_dataloader):
        coco.info['bit_depth'] = bit_depth
    coco.write(Path(runner.work_dir, LOCALIZATIONS_FILE))

    # COCO's ids count from 1.
    ids = 1 + torch.tensor([(i, tag) for i, x in enumerate(scorer.infos) for tag in x['tags']])
    image_ids, category_ids = (column.clone() for column in ids.T.contiguous())
    heatmaps = torch.cat(list(localizations.heatmaps))
    with atomic_path(Path(runner.work_dir, HEATMAPS_FILE)) as partial:
        save_file(dict(heatmaps=heatmaps, image_ids=image_ids, category_ids=category_ids), partial)
