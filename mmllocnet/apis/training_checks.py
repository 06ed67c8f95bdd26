"""Settings that training cannot use, refused before any data is read."""

import logging

import torch
from mmdet.registry import DATASETS, LOOPS
from mmengine.config import Config
from mmengine.logging import print_log

from ..acceleration.precision import has_native_bf16
from ..engine import MultiViewCoTrainLoop
from ..utils.configs import find_leaf_datasets
from ..utils.errors import InputError

_AMP_NEEDS_GPU = (
    "AmpOptimWrapper (--amp) needs a CUDA GPU. On a CPU, model.precision='auto' already uses "
    'bfloat16 where that is faster.'
)
_SCHEDULE_KEYS = 'train_cfg.phase_one_epochs and train_cfg.round_epochs'


def check_training_config(cfg: Config) -> None:
    """Refuse MMDetection's usual loops, schedule keys and datasets, and name the replacement."""
    train_cfg = cfg.get('train_cfg') or {}
    loop_type = train_cfg.get('type')
    loop_class = LOOPS.get(loop_type) if isinstance(loop_type, str) else loop_type
    if not (isinstance(loop_class, type) and issubclass(loop_class, MultiViewCoTrainLoop)):
        raise InputError(
            f"train_cfg.type must be 'MultiViewCoTrainLoop', not {loop_type!r}. With "
            'train_cfg.round_epochs=[] it trains phase one alone, for train_cfg.phase_one_epochs.'
        )
    for key in ('max_epochs', 'max_iters', 'by_epoch'):
        if key in train_cfg:
            raise InputError(f'train_cfg.{key} is not used: set {_SCHEDULE_KEYS}.')
    for dataset in find_leaf_datasets(cfg.train_dataloader):
        dataset_type = dataset.get('type')
        dataset_class = DATASETS.get(dataset_type) if isinstance(dataset_type, str) else None
        if getattr(dataset_class, '__module__', '').startswith(('mmdet.', 'mmengine.')):
            raise InputError(
                f'{dataset_type} gives no image-level tags. In train_dataloader, use '
                'VOCTagDataset, CocoTagDataset or FolderTagDataset.'
            )


def check_mixed_precision(cfg: Config, device: torch.device) -> None:
    """Refuse a request for ``AmpOptimWrapper`` on the CPU."""
    if _uses_amp(cfg) and device.type == 'cpu':
        raise InputError(_AMP_NEEDS_GPU)


def adapt_mixed_precision(cfg: Config, device: torch.device) -> None:
    """Train in float16 on a GPU without bfloat16, and resume such a run on the CPU without it."""
    wrapper = cfg.optim_wrapper
    if device.type == 'cpu':
        if _uses_amp(cfg):
            print_log(f'Continuing without AMP: {_AMP_NEEDS_GPU}', 'current', logging.WARNING)
            for key in ('type', 'loss_scale', 'dtype'):
                wrapper.pop(key, None)
    elif (
        cfg.model.get('precision', 'auto') == 'auto'
        and wrapper.get('type', 'OptimWrapper') == 'OptimWrapper'
        and not has_native_bf16(device)
    ):
        wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic', dtype='float16')


def _uses_amp(cfg: Config) -> bool:
    return (cfg.get('optim_wrapper') or {}).get('type') == 'AmpOptimWrapper'
