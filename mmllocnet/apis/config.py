"""From a config file and a few options to a ``Runner``."""

import contextlib
import io
import logging
import os
import re
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.dist import init_dist, is_distributed
from mmengine.registry import init_default_scope
from mmengine.utils.dl_utils import set_multi_processing

from ..engine.saved_settings import get_config_source
from ..utils.configs import find_leaf_datasets, iter_nested_dicts
from ..utils.devices import describe_device, select_device
from ..utils.errors import InputError
from ..utils.files import PathLike
from ..utils.plain_config import KeyPath, to_plain_data
from .runner import PrebuiltDatasetRunner

# MMEngine's remarks on its own internals, and a line for every parameter with its own rate.
_NOISE = re.compile(
    'FileClient|HardDiskBackend|(save|resume)_param_scheduler|paramwise_options|is skipped'
    '|skip resuming this key'
)
_SHIPPED_CONFIGS_DIRECTORY = Path(__file__).parents[1] / '.mim' / 'configs'


def _get_dataloaders(cfg: Config) -> list[Any]:
    return [cfg.get(f'{split}_dataloader') for split in ('train', 'val', 'test')]


def find_config_file(path: PathLike) -> Path:
    """Return ``path`` if it is a file, and otherwise the shipped config with that name."""
    if Path(path).is_file():
        return Path(path)
    for shipped_path in _SHIPPED_CONFIGS_DIRECTORY.resolve().glob('[!_]*/*.py'):
        if os.fspath(path) in (shipped_path.name, shipped_path.stem):
            return shipped_path
    raise InputError(f'{path}: no such config file, and no shipped config has this name')


def load_config(
    path: PathLike,
    data_root: PathLike | None = None,
    work_dir: PathLike | None = None,
    options: dict[str, Any] | None = None,
) -> Config:
    """Read a config.

    Args:
        path: The file, or a shipped config's name, such as ``'ml-locnet_dinov2-s_custom'``.
        data_root: Replaces the root of every dataset, and of the evaluators' files.
        work_dir: The default is ``work_dirs/<the config's name>``.
        options: Values to replace, by dotted key, as in ``--cfg-options``.
    """
    path = find_config_file(path)
    options = dict(options or {})
    # On its own, this key would change nothing: the datasets have already copied it.
    from_options = options.pop('data_root', None)
    data_root = data_root or from_options
    try:
        cfg = Config.fromfile(path)
        source = get_config_source(cfg)
        source.name, source.file_values = Path(path).stem, to_plain_data(cfg.to_dict())
        source.option_paths = list(_iter_option_paths(options))
        cfg.merge_from_dict(options)
    except (ImportError, KeyError, NameError, OSError, SyntaxError, TypeError) as error:
        raise InputError(f'{path}: {type(error).__name__}: {error}') from error
    if data_root is not None:
        for part in iter_nested_dicts([cfg.get('val_evaluator'), cfg.get('test_evaluator')]):
            with contextlib.suppress(KeyError, ValueError, TypeError):
                part['ann_file'] = str(
                    data_root / Path(part['ann_file']).relative_to(cfg['data_root'])
                )
        for dataset in find_leaf_datasets(_get_dataloaders(cfg)):
            dataset['data_root'] = os.fspath(data_root)
        cfg.data_root = os.fspath(data_root)
    cfg.work_dir = os.fspath(work_dir or cfg.get('work_dir') or Path('work_dirs', Path(path).stem))
    init_default_scope(cfg.get('default_scope', 'mmdet'))
    return cfg


def _iter_option_paths(options: dict[str, Any], prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """The keys that ``Config.merge_from_dict`` sets."""
    for key, value in options.items():
        path = (*prefix, *(int(x) if x.isdecimal() else x for x in str(key).split('.')))
        if isinstance(value, dict) and not value.get('_delete_'):
            yield from _iter_option_paths(value, path)
        else:
            yield path


def set_layout(cfg: Config, layout: str) -> None:
    """Make every ``FolderTagDataset`` read its directory as ``layout``."""
    datasets = find_leaf_datasets(_get_dataloaders(cfg))
    datasets = [dataset for dataset in datasets if dataset.get('type') == 'FolderTagDataset']
    if not datasets:
        raise InputError('--layout applies to a FolderTagDataset, and the config has none.')
    for dataset in datasets:
        dataset['layout'] = layout


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    """Give the model and every dataset these classes."""
    cfg.model.num_classes = len(classes)
    for dataset in find_leaf_datasets(_get_dataloaders(cfg)):
        dataset['metainfo'] = {**(dataset.get('metainfo') or {}), 'classes': tuple(classes)}


def build_dataset(dataloader: dict[str, Any]) -> Any:
    """The dataset of a dataloader's config."""
    return DATASETS.build(dataloader['dataset'])


def join_ranks(cfg: Config, device: torch.device | None = None) -> None:
    """Initialise the process group that ``cfg.launcher`` asks for, on GPUs or on the CPU."""
    if cfg.get('launcher', 'none') == 'none':
        return
    device = device or select_device(cfg.get('device'))
    if device.index is not None:
        raise InputError(f'With a launcher, each rank has its own GPU: use cuda, not {device}.')
    # MMEngine would ask for NCCL and a GPU.
    if cfg.launcher == 'pytorch' and device.type == 'cpu':
        if not is_distributed():
            torch.distributed.init_process_group('gloo')
        cfg.model_wrapper_cfg = dict(
            type='MMDistributedDataParallel', device_ids=None, find_unused_parameters=True
        )
    elif not is_distributed():
        environment = cfg.get('env_cfg', {})
        set_multi_processing(**environment.get('mp_cfg', {}), distributed=True)
        init_dist(cfg.launcher, **environment.get('dist_cfg', {}))


def build_runner(cfg: Config, device: torch.device | None = None) -> PrebuiltDatasetRunner:
    """A ``Runner`` whose listings of the environment and the config go to its log file alone.

    Args:
        cfg: From :func:`load_config`.
        device: The default is ``cfg.device``, or a GPU if there is one.
    """
    device = device or select_device(cfg.get('device'))
    if device.index is not None:
        torch.cuda.set_device(device)
    if cfg.get('visualizer'):
        # MMEngine keeps one for each name, so a second run would log into the first's directory.
        cfg.visualizer['name'] = f'visualizer-{uuid.uuid4().hex}'
    # Its logger is kept by name too, and the default name changes only once a second.
    name = Path(cfg.filename or 'run').stem
    cfg.setdefault('experiment_name', f'{name}_{uuid.uuid4().hex[:6]}')
    # The Runner takes no device: it moves the model to this one.
    with (
        mock.patch('mmengine.device.utils.DEVICE', device.type),
        contextlib.redirect_stdout(io.StringIO()) as captured_stdout,
    ):
        runner = PrebuiltDatasetRunner.from_cfg(cfg)
    for handler in runner.logger.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is captured_stdout:
            handler.setStream(sys.stdout)
            handler.addFilter(lambda record: not _NOISE.search(record.getMessage()))
    runner.logger.info(f'Device: {describe_device(device)}')
    return runner
