"""Running MMDetection's analysis scripts on our configs.

The scripts expect ground-truth boxes in training samples, a ``LoadAnnotations`` step or a
validation set. Our configs have none of these, so each script gets an adapted copy.
"""

import copy
import functools
import math
import runpy
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mmdet
import torch
from mmdet.registry import TRANSFORMS
from mmengine.config import Config
from mmengine.structures import InstanceData
from torch.utils.flop_counter import FlopCounterMode

from ..datasets import PackTagInputs
from ..datasets.transforms import Results
from ..ops import clip_boxes, project_boxes
from ..utils.configs import find_leaf_datasets
from .config import build_dataset, set_classes


@TRANSFORMS.register_module()
class PackAnalysisInputs(PackTagInputs):
    """Also gives a sample ``pad_shape``, and ``gt_instances`` in input pixels, as mmdet does."""

    def transform(self, results: Results) -> Results:
        packed = super().transform({'instances': [], **results})
        sample = packed['data_samples']
        sample.set_metainfo(dict(pad_shape=sample.img_shape))
        boxes = project_boxes(sample.gt_instances.bboxes, sample.homography_matrix)
        sample.gt_instances = InstanceData(
            bboxes=clip_boxes(boxes, sample.img_shape), labels=sample.gt_instances.labels
        )
        return packed


def _use_analysis_inputs(dataloader: dict[str, Any]) -> None:
    for dataset in find_leaf_datasets(dataloader):
        pipeline = [*dataset['pipeline'][:-1], dict(type='PackAnalysisInputs')]
        dataset.update(test_mode=True, pipeline=pipeline)


def _adapt_for_browse_dataset(cfg: Config) -> None:
    _use_analysis_inputs(cfg.train_dataloader)


def _adapt_for_get_flops(cfg: Config) -> None:
    _use_analysis_inputs(cfg.test_dataloader)
    cfg.val_dataloader = cfg.test_dataloader


def _adapt_for_analyze_results(cfg: Config) -> None:
    # The script applies the training pipeline's loading steps to the test set.
    for dataset in find_leaf_datasets(cfg.train_dataloader):
        dataset['pipeline'] = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]


def _adapt_for_eval_metric(cfg: Config) -> None:
    cfg.val_evaluator = cfg.test_evaluator


def count_complexity(
    model: Any, *_: Any, inputs: Any, phase: int, **options: Any
) -> dict[str, int]:
    """The multiply-adds of one prediction in ``phase``, and the number of parameters.

    This replaces MMEngine's ``get_model_complexity_info``, whose JIT tracer cannot follow Numba
    kernels. ``model.forward`` already has its data samples.
    """
    formulas = {}
    # torch has no formula for the CPU's own attention operator, which torch 2.1 lacks.
    if attention := getattr(torch.ops.aten, '_scaled_dot_product_flash_attention_for_cpu', None):
        formulas[attention] = _count_attention_flops
    model.set_phase(phase)
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        model(inputs, mode='predict')
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return dict(flops=counter.get_total_flops() // 2, params=parameter_count)


def _count_attention_flops(query: Any, key: Any, value: Any, *_: Any, **options: Any) -> int:
    """The FLOPs of both matrix products, given the ``(..., length, channels)`` shapes."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


MMDET_TOOLS: dict[str, Callable[[Config], None]] = dict(
    analyze_results=_adapt_for_analyze_results,
    browse_dataset=_adapt_for_browse_dataset,
    eval_metric=_adapt_for_eval_metric,
    get_flops=_adapt_for_get_flops,
)


def run_mmdet_tool(cfg: Config, name: str, arguments: Sequence[str] = ()) -> None:
    """Run a script of the installed mmdet's ``tools/analysis_tools`` in this process.

    Args:
        cfg: From :func:`load_config`.
        name: A key of ``MMDET_TOOLS``.
        arguments: The script's command-line arguments after the config.
    """
    cfg = copy.deepcopy(cfg)
    set_classes(cfg, build_dataset(cfg.train_dataloader).metainfo['classes'])
    MMDET_TOOLS[name](cfg)
    script = Path(mmdet.__file__).parent / f'.mim/tools/analysis_tools/{name}.py'
    count = functools.partial(count_complexity, phase=2 if cfg.train_cfg.get('round_epochs') else 1)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch('mmengine.analysis.get_model_complexity_info', count),
    ):
        cfg.dump(config_path := str(Path(directory, 'adapted_config.py')))
        with mock.patch.object(sys, 'argv', [str(script), config_path, *arguments]):
            runpy.run_path(str(script), run_name='__main__')
