"""Checkpoints and ``model.pth``: written atomically, and read without running any code."""

import functools
import io
import os
import re
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.config import Config
from mmengine.fileio import LocalBackend, register_backend
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader, Runner
from mmengine.runner.checkpoint import _load_checkpoint_to_model

from ..utils.cache import compute_hash
from ..utils.configs import find_leaf_datasets, iter_nested_dicts
from ..utils.errors import InputError
from ..utils.files import PathLike, atomic_path
from ..utils.migration import migrate_checkpoint
from ..utils.plain_config import parse_config_text, to_plain_data
from ..utils.safe_loading import restrict_torch_load
from .contract import unwrap_model
from .saved_settings import check_same_settings, export_settings

FORMAT_VERSION = 2
MODEL_FILE = 'model.pth'


@register_backend('atomic')
class AtomicBackend(LocalBackend):
    """For ``CheckpointHook``: a checkpoint appears whole or not at all."""

    def put(self, obj: bytes, filepath: PathLike) -> None:
        with atomic_path(filepath) as partial:
            partial.write_bytes(obj)


def list_epoch_checkpoints(work_dir: PathLike) -> list[Path]:
    """A run's checkpoints, oldest first."""
    paths = [p for p in Path(work_dir).glob('epoch_*.pth') if re.fullmatch(r'epoch_\d+', p.stem)]
    return sorted(paths, key=lambda path: int(path.stem.removeprefix('epoch_')))


def compute_data_fingerprint(infos: Sequence[dict[str, Any]]) -> str:
    """Changes with the images' names, sizes and tags, but not when their directory moves."""
    return compute_hash(
        [(i['file_name'], os.path.getsize(i['img_path']), i['tags']) for i in infos]
    )


def extract_recipe(cfg: Config) -> dict[str, Any]:
    """What detection needs of a config, as plain data with no path of initial weights."""
    recipe = to_plain_data(
        dict(
            model=cfg.model,
            pipeline=find_leaf_datasets(cfg.test_dataloader)[0]['pipeline'],
            tta_pipeline=cfg.get('tta_pipeline'),
            resolution_factor=cfg.get('resolution_factor', 1),
        )
    )
    return remove_weight_paths(recipe)


def remove_weight_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Edit a config so that building it reads no local file of initial weights."""
    for node in iter_nested_dicts(config):
        node.pop('init_cfg', None)
        # Only the hub's weights are omitted from a state dict.
        if isinstance(node.get('pretrained'), str):
            node['pretrained'] = False
    return config


def write_model(path: PathLike, model: Any, cfg: Config, classes: Sequence[str]) -> None:
    """Write ``model.pth``."""
    meta = dict(mmllocnet_format=FORMAT_VERSION, dataset_meta=dict(classes=tuple(classes)))
    if hasattr(model, 'feature_extractor'):
        meta['runtime'] = model.feature_extractor.runtime
    state_dict = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    # Given a path, torch.save names the archive after it and hides the cause of a failure.
    buffer = io.BytesIO()
    torch.save(dict(meta=meta, recipe=extract_recipe(cfg), state_dict=state_dict), buffer)
    AtomicBackend().put(buffer.getvalue(), path)


def read_checkpoint(path: PathLike, allow_foreign: bool = False) -> dict[str, Any]:
    """Read ``model.pth`` or an ``epoch_*.pth``, admitting tensors and plain data only.

    Args:
        path: The file.
        allow_foreign: Also accept other programs' checkpoints, and MMEngine's URL schemes.

    Returns:
        The content. That of an ``epoch_*.pth`` has the run's ``config``, as plain data.
    """
    try:
        with restrict_torch_load():
            if allow_foreign:
                checkpoint = CheckpointLoader.load_checkpoint(os.fspath(path), 'cpu')
            else:
                checkpoint = torch.load(os.fspath(path), 'cpu', weights_only=True, mmap=True)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f'{path}: no such checkpoint') from None
    except OSError as error:
        raise InputError(f'{path}: not a checkpoint that can be read: {error}') from None
    except (RuntimeError, EOFError, LookupError, ValueError, struct.error):
        raise InputError(f'{path}: not a checkpoint, or a damaged one') from None
    if allow_foreign and isinstance(checkpoint, dict) and _get_format_version(checkpoint) is None:
        return checkpoint
    check_format(checkpoint, path)
    if _get_format_version(checkpoint) == 1:
        _parse_saved_config(checkpoint)
        migrate_checkpoint(checkpoint)
    return checkpoint


def _parse_saved_config(checkpoint: dict[str, Any]) -> None:
    """Add ``config`` to a checkpoint that has only MMEngine's Python text of it."""
    meta = checkpoint['meta']
    if 'config' not in checkpoint and isinstance(meta.get('cfg'), str):
        checkpoint['config'] = parse_config_text(meta['cfg'])
        name = re.sub(r'_\d{8}_\d{6}$', '', str(meta.get('experiment_name')))
        checkpoint['config_source'] = dict(name=name)


def _get_format_version(checkpoint: Any) -> Any:
    meta = checkpoint.get('meta') if isinstance(checkpoint, dict) else None
    return meta.get('mmllocnet_format') if isinstance(meta, dict) else None


def check_format(checkpoint: Any, source: PathLike) -> None:
    """Refuse what another program, or a later release, has written."""
    version = _get_format_version(checkpoint)
    if version is None:
        raise InputError(f'{source} was not written by mmllocnet.')
    if version not in (1, FORMAT_VERSION):
        raise InputError(
            f'{source} has format {version}, from a later mmllocnet. Upgrade to read it.'
        )


def load_weights(model: torch.nn.Module, checkpoint: dict[str, Any], source: PathLike) -> None:
    """Load all of a model's weights. MMEngine would only warn about those that do not fit."""
    try:
        model.load_state_dict(checkpoint['state_dict'])
    except RuntimeError as error:
        raise InputError(
            f'{source} does not fit the configured model: {str(error)[:600]}'
        ) from None


@HOOKS.register_module()
class SafeCheckpointLoadHook(Hook):
    """Makes any Runner read ``load_from``, and resume, through :func:`read_checkpoint`."""

    def before_run(self, runner: Runner) -> None:
        runner.load_checkpoint = functools.partial(self._load_checkpoint, runner)

    @staticmethod
    def _load_checkpoint(
        runner: Runner, filename: str, map_location: Any = None, **options: Any
    ) -> dict[str, Any]:
        """``Runner.load_checkpoint``. Tensors stay on the CPU until a module copies them."""
        checkpoint = read_checkpoint(filename, allow_foreign=not runner._resume)
        if isinstance(checkpoint.get('meta'), dict):
            # Runner.resume would execute this entry of old mmdet checkpoints.
            checkpoint['meta'].pop('config', None)
        runner.call_hook('after_load_checkpoint', checkpoint=checkpoint)
        model = unwrap_model(runner.model)
        _load_checkpoint_to_model(model, checkpoint, **options)
        runner._has_loaded = True
        runner.logger.info(f'Loaded {filename}')
        return checkpoint


class StateHook(SafeCheckpointLoadHook):
    """Carries the settings and the co-training loop's state through checkpoints."""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint['meta']['mmllocnet_format'] = FORMAT_VERSION
        checkpoint.update(export_settings(runner.cfg))
        checkpoint['recipe'] = extract_recipe(runner.cfg)
        checkpoint['co_training'] = runner.train_loop.state_dict()
        # A safe load refuses the log's buffers and NumPy's numbers.
        hub = checkpoint['message_hub']
        for key in hub['log_scalars']:
            hub['resumed_keys'].pop(key, None)
        hub['log_scalars'] = {}
        # Older versions of torch also refuse the Counter of a MultiStepLR.
        for state in iter_nested_dicts(checkpoint.get('param_schedulers')):
            state.update({key: dict(x) for key, x in state.items() if isinstance(x, Counter)})
        info = hub['runtime_info']
        info.update({key: x.item() for key, x in info.items() if isinstance(x, np.generic)})

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if not runner._resume:
            return
        loop, meta = runner.train_loop, checkpoint['meta']
        check_same_settings(runner.cfg, checkpoint, runner._load_from or 'the checkpoint')
        loop.load_state_dict(checkpoint['co_training'])
        model = unwrap_model(runner.model)
        load_weights(model, checkpoint, 'The checkpoint')
        # The learning rate follows the iteration, and an epoch's length the number of ranks.
        meta['iter'] = meta['epoch'] * (loop.max_iters // loop.max_epochs)
        # CheckpointHook deletes the saved ``best_ckpt`` path once it has a better checkpoint.
        info = checkpoint['message_hub']['runtime_info']
        own_paths = [str(path) for path in Path(runner.work_dir).glob('best_*.pth')]
        for key in [key for key in info if key.startswith('best_ckpt')]:
            if info[key] not in own_paths:
                info[key] = None
