"""Evaluating a trained model."""

import copy
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.dist import is_main_process
from mmengine.runner import Runner

from ..datasets import get_data_infos
from ..datasets.checks import check_images
from ..datasets.pipeline import get_bit_depth
from ..engine.checkpoints import FORMAT_VERSION, load_weights, read_checkpoint, remove_weight_paths
from ..engine.contract import unwrap_model
from ..utils.configs import find_leaf_datasets, with_ground_truth
from ..utils.errors import InputError
from ..utils.files import PathLike
from ..utils.images import merge_bit_depths, read_image
from ..utils.output_directory import OutputDirectory
from ..utils.parallel import show_progress, thread_map
from ..utils.registry import check_registered_types
from .bit_depth import apply_bit_depth, describe_bit_depth
from .config import build_dataset, build_runner, join_ranks, set_classes
from .drawing import assign_drawing_names, draw_boxes, encode_jpeg
from .held_out import is_held_out, run_test_loop
from .resolution import apply_resolution_factor
from .result_files import ResultCollector, ResultWriter, get_predictions


def evaluate(
    cfg: Config,
    checkpoint: PathLike,
    splits: Sequence[str] = ('train', 'test'),
    tta: bool = False,
    show_dir: PathLike | None = None,
    results_dir: PathLike | None = None,
) -> dict[str, dict[str, float]]:
    """Measure CorLoc on the training images, and the config's metrics on the test images.

    Args:
        cfg: From :func:`load_config`.
        checkpoint: ``model.pth`` or an ``epoch_*.pth``.
        splits: ``'train'``, ``'test'`` or both.
        tta: Average over the scales and flips of the config's ``tta_pipeline``.
        show_dir: The directory in which to draw the detections, in place of an earlier run's.
        results_dir: The directory for the test split's ``predictions.pkl`` and, on VOC, the
            evaluation server's files. With it, the test split needs no ground truth.

    Returns:
        The metrics by split. If the test set has training images, its metrics are under
        ``'train'``, and there is no ``'test'``.
    """
    if results_dir is not None and 'test' not in splits:
        raise InputError("results_dir (--results-dir) needs the split 'test'.")
    cfg, state = copy.deepcopy(cfg), read_checkpoint(checkpoint)
    join_ranks(cfg)
    if state['meta']['mmllocnet_format'] < FORMAT_VERSION:
        _restore_model_config(cfg, state, checkpoint)
    if cfg.get('auto_resolution'):
        apply_resolution_factor(cfg, state['recipe'].get('resolution_factor', 1))
    classes = state['meta']['dataset_meta']['classes']
    set_classes(cfg, classes)
    cfg.update(load_from=None, resume=False)
    pipeline = cfg.tta_pipeline if tta else find_leaf_datasets(cfg.test_dataloader)[0]['pipeline']
    loaders = {
        split: {**cfg.test_dataloader, 'dataset': with_ground_truth(source.dataset, pipeline)}
        for split, source in dict(train=cfg.train_dataloader, test=cfg.test_dataloader).items()
    }
    evaluators = dict(train=dict(type='CorLocMetric'), test=cfg.test_evaluator)
    datasets = {split: build_dataset(loaders[split]) for split in splits}
    paths = {}
    for split, dataset in datasets.items():
        infos = get_data_infos(dataset)
        paths[split] = [info['img_path'] for info in infos]
        if unannotated := [info['img_path'] for info in infos if 'instances' not in info]:
            if split != 'test' or results_dir is None:
                raise InputError(
                    f'Evaluation needs ground-truth boxes, and {unannotated[0]} has none. '
                    '--split test --results-dir DIR writes the detections without metrics.'
                )
            evaluators[split] = []
    has_test_set = 'test' in paths and is_held_out(paths['test'], _list_images(loaders['train']))
    image_paths = list(dict.fromkeys(path for split in splits for path in paths[split]))
    drawing_names = assign_drawing_names(
        [
            Path(os.path.relpath(path, cfg.get('data_root') or '.')).as_posix()
            for path in image_paths
        ]
    )

    with ExitStack() as stack:
        output, result_writer = None, None
        if show_dir is not None and is_main_process():
            output = stack.enter_context(OutputDirectory(show_dir, 'test --show-dir'))
            output.reserve_names(drawing_names, image_paths)
        if results_dir is not None and is_main_process():
            if output is not None and output.path.resolve() == Path(results_dir).resolve():
                raise InputError(f'{results_dir}: show_dir and results_dir must differ.')
            directory = stack.enter_context(OutputDirectory(results_dir, 'test --results-dir'))
            result_writer = ResultWriter(directory, datasets['test'])
        bit_depth = merge_bit_depths(
            check_images(image_paths), get_bit_depth([state.get('recipe'), pipeline])
        )
        runner = build_runner(cfg)
        if bit_depth is not None:
            runner.logger.info(describe_bit_depth(bit_depth))
        for split, dataset in datasets.items():
            apply_bit_depth(dataset, loaders[split]['dataset'], bit_depth)
            runner.add_dataset(loaders[split]['dataset'], dataset)
        model = unwrap_model(runner.model)
        load_weights(model, state, checkpoint)
        if tta:
            runner.model = MODELS.build({**cfg.tta_model, 'module': model})
        collector, results = ResultCollector(), {}
        if show_dir is not None or results_dir is not None:
            runner.register_hook(collector)
        metrics: dict[str, dict[str, float]] = {}
        for split in splits:
            name = 'test' if split == 'test' and has_test_set else 'train'
            if name != split:
                runner.logger.warning('The evaluation images are not held out from training.')
            split_metrics = _evaluate_split(runner, name, loaders[split], evaluators[split])
            metrics.setdefault(name, {}).update(split_metrics)
            results.update(collector.gather_results())
            if split == 'test' and result_writer is not None:
                result_writer.write_results([results[path] for path in paths[split]])
        if output is not None:
            predictions = {path: get_predictions(x, model.score_thr) for path, x in results.items()}
            names_by_path = dict(zip(image_paths, drawing_names))
            _save_drawings(output, names_by_path, predictions, classes, bit_depth)
    return metrics


def _restore_model_config(cfg: Config, state: dict[str, Any], checkpoint: PathLike) -> None:
    """Build an earlier release's model as it was trained, since the shipped defaults change.

    ``precision`` and a local weights file still come from ``cfg``, as does ``test_cfg`` if it is
    for the same kind of view head.
    """
    model = ConfigDict(remove_weight_paths(state['recipe']['model']))
    check_registered_types(model, checkpoint)
    head_types = {(x.get('view_head') or {}).get('type') for x in (model, cfg.model)}
    keys = ('precision', 'test_cfg') if len(head_types) == 1 else ('precision',)
    model.update({key: cfg.model[key] for key in keys if key in cfg.model})
    if isinstance(weights_file := cfg.model.backbone.get('pretrained'), str):
        model.backbone.pretrained = weights_file
    cfg.model = model


def _list_images(train_loader: dict[str, Any]) -> list[str]:
    try:
        return [info['img_path'] for info in get_data_infos(build_dataset(train_loader))]
    except (InputError, OSError):
        # A test set can be evaluated where the training set has not been downloaded.
        return []


def _evaluate_split(
    runner: Runner, name: str, loader: dict[str, Any], evaluator: Any
) -> dict[str, float]:
    """Run the test loop on ``loader``, under the split ``name`` in the log."""
    runner.logger.info(f'Evaluating on the {name} images')
    runner._test_loop, runner._test_dataloader = dict(runner.cfg.test_cfg), loader
    runner._test_evaluator = evaluator
    metrics = run_test_loop(runner, name)
    # Otherwise the next split's log line would repeat this split's metrics.
    runner.message_hub.log_scalars.clear()
    return metrics


def _save_drawings(
    output: OutputDirectory,
    drawing_names: dict[str, str],
    predictions: dict[str, tuple[Any, Any, Any]],
    classes: Sequence[str],
    bit_depth: int | None,
) -> None:
    def save_drawing(path: str) -> None:
        drawing = draw_boxes(read_image(path, bit_depth=bit_depth), *predictions[path], classes)
        output.write_file(drawing_names[path], encode_jpeg(drawing))

    list(show_progress(thread_map(save_drawing, predictions), 'Drawing', len(predictions)))
