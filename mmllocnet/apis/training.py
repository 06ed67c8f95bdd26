"""A whole training run: checks, both phases, evaluation and the report."""

import copy
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.runner import Runner

from ..datasets import get_data_infos
from ..datasets.checks import check_duplicates, check_images, check_tags, count_tags
from ..datasets.pipeline import get_bit_depth, set_bit_depth
from ..datasets.wrappers import rebuild_pipelines
from ..engine import OutputHook
from ..engine.checkpoints import MODEL_FILE, read_checkpoint
from ..engine.saved_settings import get_config_source, restore_settings
from ..utils.coco import LOCALIZATIONS_FILE
from ..utils.configs import find_leaf_datasets
from ..utils.devices import select_device
from ..utils.errors import InputError, MissingFileError
from ..utils.files import write_json
from ..utils.images import merge_bit_depths
from .bit_depth import describe_bit_depth
from .config import build_dataset, build_runner, join_ranks, set_classes
from .held_out import is_held_out, run_test_loop
from .report import METRICS_FILE, REPORT_FILE, TRAIN_DETECTION_KEY, write_report
from .resolution import apply_resolution_factor, select_resolution_factor
from .training_checks import adapt_mixed_precision, check_mixed_precision, check_training_config
from .work_directory import WorkDirectory, run_on_main_rank


def train(cfg: Config, resume: bool | str = False, overwrite: bool = False) -> dict[str, Any]:
    """Train, and write ``model.pth``, ``localizations.json``, ``metrics.json`` and ``report.html``.

    Args:
        cfg: From :func:`load_config`. ``cfg.device``, if set, names the device.
        resume: Continue from the work dir's latest checkpoint, if any, or from the one named,
            with the settings saved in it.
        overwrite: Start again although the work dir holds another run.

    Returns:
        The content of ``metrics.json``: ``stages`` (loss, agreement and CorLoc by stage),
        ``train`` (CorLoc by class) and ``test`` (the evaluator's metrics on held-out images).
        If training has seen the evaluated images, ``test`` is empty and ``train_detection``
        has those metrics. ``prompted_classes`` are those whose names served as text prompts.
    """
    cfg = copy.deepcopy(cfg)
    device = select_device(cfg.get('device'))
    check_mixed_precision(cfg, device)
    join_ranks(cfg, device)
    if not resume and cfg.get('resume'):
        resume = cfg.get('load_from') or True
    work_directory = WorkDirectory(cfg, resume or False, overwrite)
    try:
        return _run_training(cfg, device, work_directory)
    finally:
        work_directory.unlock()


def _run_training(
    cfg: Config, device: torch.device, work_directory: WorkDirectory
) -> dict[str, Any]:
    checkpoint = run_on_main_rank(work_directory.select_checkpoint)
    restored_settings, saved_bit_depth = [], None
    cfg.resume = checkpoint is not None
    if checkpoint is not None:
        state = read_checkpoint(checkpoint)
        restored_settings = _restore_settings(cfg, state, checkpoint)
        saved_bit_depth = get_bit_depth(state['config'])
        del state
        cfg.load_from = str(checkpoint)
    check_training_config(cfg)
    adapt_mixed_precision(cfg, device)

    train_dataset, train_infos = _build_train_dataset(cfg)
    classes = train_dataset.metainfo['classes']
    warnings = check_tags(count_tags(train_infos, classes), len(train_infos))
    test_dataset, test_infos = _build_test_dataset(cfg)
    train_paths, test_paths = ([x['img_path'] for x in y] for y in (train_infos, test_infos))
    bit_depth = check_images([*train_paths, *test_paths])
    # A resumed run may have another test set, which must not change the gain in training.
    bit_depth = saved_bit_depth or merge_bit_depths(bit_depth, get_bit_depth(cfg.to_dict()))

    run_on_main_rank(functools.partial(work_directory.lock, checkpoint))
    if cfg.get('auto_resolution'):
        _resolve_resolution(cfg, train_dataset, bit_depth, device)
    # mmdet's own load step refuses `bit_depth`, so the config is saved without it.
    stock_cfg = copy.deepcopy(cfg)
    set_bit_depth(list(cfg.values()), bit_depth)
    runner = build_runner(cfg, device)
    if 'visualizer' in cfg:
        stock_cfg.visualizer = cfg.visualizer  # It has the name that build_runner generates.
    datasets = [(train_dataset, cfg.train_dataloader.dataset)]
    if test_paths:
        datasets.append((test_dataset, cfg.test_dataloader.dataset))
    for dataset, dataset_cfg in datasets:
        rebuild_pipelines(dataset, dataset_cfg)
        runner.add_dataset(dataset_cfg, dataset)
    _log_dataset(runner, train_dataset, warnings + check_duplicates(train_infos, test_infos))
    if bit_depth is not None:
        runner.logger.info(describe_bit_depth(bit_depth))
        runner.register_hook(_ConfigTextHook(stock_cfg.pretty_text))
    if (factor := cfg.get('resolution_factor', 1)) > 1:
        runner.logger.info(f'The objects are small, so images get {factor} times num_patches')
    if restored_settings:
        runner.logger.warning(f'Resuming with the saved settings {", ".join(restored_settings)}')
    start_run = functools.partial(work_directory.start_run, stock_cfg, checkpoint)
    runner.register_hook(_StartRunHook(start_run), 'HIGHEST')
    runner.train()

    output_hook = next(hook for hook in runner.hooks if isinstance(hook, OutputHook))
    metrics = dict(stages=runner.train_loop.history, train=output_hook.per_class, test={})
    metrics['prompted_classes'] = runner.train_loop.pseudo_labeler.prompted_classes
    if not is_held_out(test_paths, train_paths):
        runner.logger.info('Evaluating on images that training has seen, not on held-out ones')
        metrics[TRAIN_DETECTION_KEY] = run_test_loop(runner, 'training')
    elif test_paths:
        metrics['test'] = runner.test()
    if is_main_process():
        write_json(work_directory.path / METRICS_FILE, metrics)
        data_root = find_leaf_datasets(cfg.train_dataloader)[0].get('data_root')
        write_report(work_directory.path, data_root)
        runner.logger.info(
            f'Wrote {MODEL_FILE}, {LOCALIZATIONS_FILE} and {REPORT_FILE} in {work_directory.path}'
        )
    return metrics


def _restore_settings(cfg: Config, state: dict[str, Any], checkpoint: Path) -> list[str]:
    """:func:`restore_settings`, with ``num_patches`` compared at one ``resolution_factor``."""
    saved_config = state.get('config') or {}
    saved_factor = saved_config.get('resolution_factor', 1)
    apply_resolution_factor(saved_config, cfg.get('resolution_factor', 1))
    restored_settings = restore_settings(cfg, state, checkpoint)
    apply_resolution_factor(cfg, saved_factor)
    return restored_settings


def _resolve_resolution(
    cfg: Config, dataset: Any, bit_depth: int | None, device: torch.device
) -> None:
    probe_cfg = copy.deepcopy(cfg)
    set_bit_depth(probe_cfg.train_dataloader, bit_depth)
    select = functools.partial(select_resolution_factor, probe_cfg, dataset, device)
    apply_resolution_factor(cfg, cfg.get('resolution_factor', 1) * run_on_main_rank(select))


class _StartRunHook(Hook):
    """Calls ``start_run`` once the model, the loop and the optimizer are built and loaded."""

    def __init__(self, start_run: Callable[[], None]) -> None:
        self._start_run = start_run

    def before_train(self, runner: Runner) -> None:
        run_on_main_rank(self._start_run)


class _ConfigTextHook(Hook):
    """Saves ``config_text`` in both entries of a checkpoint that mmdet's inferencer may read."""

    def __init__(self, config_text: str) -> None:
        self._config_text = config_text

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint['meta']['cfg'] = self._config_text
        checkpoint['message_hub']['runtime_info']['cfg'] = self._config_text


def _build_train_dataset(cfg: Config) -> tuple[Any, list[dict[str, Any]]]:
    """The training set and its data infos. ``cfg`` gets its classes."""
    dataset = build_dataset(cfg.train_dataloader)
    infos, classes = get_data_infos(dataset), dataset.metainfo['classes']
    if not all('tags' in info for info in infos):
        raise InputError(f'{type(dataset).__name__} gives no tags: derive it from TagDataset.')
    get_config_source(cfg).infers_classes = not any(
        'classes' in (x.get('metainfo') or {}) for x in find_leaf_datasets(cfg.train_dataloader)
    )
    set_classes(cfg, classes)
    return dataset, infos


def _build_test_dataset(cfg: Config) -> tuple[Any, list[dict[str, Any]]]:
    """The test set and its data infos, of which there are none if it cannot be evaluated."""
    try:
        dataset = build_dataset(cfg.test_dataloader)
    except MissingFileError as error:
        # Test sets are separate downloads, and training does not need them.
        print_log(f'There will be no evaluation on a test set. {error}', 'current', logging.WARNING)
        return None, []
    infos = get_data_infos(dataset)
    has_boxes = all('instances' in info for info in infos) and any(i['instances'] for i in infos)
    return dataset, infos if has_boxes else []


def _log_dataset(runner: Runner, dataset: Any, warnings: list[str]) -> None:
    if description := getattr(dataset, 'description', None):
        runner.logger.info(f'Found {description}')
    class_count = len(dataset.metainfo['classes'])
    runner.logger.info(f'Training on {len(dataset)} images and {class_count} classes')
    for warning in (*getattr(dataset, 'notes', ()), *warnings):
        runner.logger.warning(warning)
