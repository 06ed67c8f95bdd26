"""Resuming with the settings that a checkpoint was trained with.

A value that differs from the saved one is *requested* if an option or an edit set it, or if the
config file's value has changed since the run started. A request is refused where it would change
the training. Every other difference is an omitted option, and the saved value is restored.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from mmdet import registry
from mmengine.config import Config

from ..datasets import TagDataset
from ..utils.configs import find_leaf_datasets, iter_nested_dicts
from ..utils.errors import InputError
from ..utils.files import PathLike
from ..utils.plain_config import (
    UNSET,
    KeyPath,
    find_differences,
    format_path,
    get_value,
    replace_value,
    to_plain_data,
)
from ..utils.registry import check_registered_types

# These determine the trained weights.
_TRAINING_SECTIONS: tuple[KeyPath, ...] = tuple(
    (name,)
    for name in (
        *('model', 'data_preprocessor', 'train_dataloader', 'train_cfg', 'randomness'),
        *('optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'default_hooks', 'custom_hooks'),
    )
)
# These are restored too, but may be changed. No other top-level key is read from a checkpoint.
_CHANGEABLE_SECTIONS: tuple[KeyPath, ...] = (
    ('test_dataloader', 'dataset'),
    ('tta_pipeline',),
    *(
        ('default_hooks', name)
        for name in (
            'acceleration',
            'cache',
            'checkpoint',
            'load',
            'logger',
            'output',
            'timer',
            'visualization',
        )
    ),
)
# At any depth, these belong to the machine or act only before the weights are loaded, except
# ``bit_depth``, which ``train`` infers from the data and restores itself.
_LOCAL_KEYS = {
    *('data_root', 'num_workers', 'persistent_workers', 'pin_memory', 'prefetch_factor'),
    *('backend_args', 'file_client_args', 'init_cfg', '_scope_', '_delete_', 'bit_depth'),
}
# MMEngine imports the value of these keys if it is not registered.
_TYPE_KEYS = ('type', 'constructor', 'ema_type')
_TRAINING_REGISTRIES = (
    *(registry.DATASETS, registry.DATA_SAMPLERS, registry.HOOKS, registry.LOOPS),
    *(registry.OPTIMIZERS, registry.OPTIM_WRAPPERS, registry.OPTIM_WRAPPER_CONSTRUCTORS),
    registry.PARAM_SCHEDULERS,
)
# ``adapt_mixed_precision`` sets these for the device.
_AMP_PATHS = [('optim_wrapper', key) for key in ('type', 'loss_scale', 'dtype')]


@dataclass
class ConfigSource:
    """Where a config's values come from.

    Attributes:
        name: The config file's stem.
        file_values: The file's own values, as plain data.
        option_paths: The keys that options have set.
        infers_classes: Whether ``metainfo.classes`` comes from the data, not from the user.
    """

    name: str = ''
    file_values: dict[str, Any] = field(default_factory=dict)
    option_paths: list[KeyPath] = field(default_factory=list)
    infers_classes: bool = False


def get_config_source(cfg: Config) -> ConfigSource:
    """The mutable source of ``cfg``. It survives ``deepcopy``, and is not dumped."""
    return vars(cfg).setdefault('_mmllocnet_source', ConfigSource())


def export_settings(cfg: Config) -> dict[str, Any]:
    """A checkpoint's ``config`` and ``config_source`` entries."""
    source = get_config_source(cfg)
    return dict(
        config=to_plain_data(cfg.to_dict()),
        config_source=dict(
            name=source.name, file_values=source.file_values, infers_classes=source.infers_classes
        ),
    )


def restore_settings(cfg: Config, checkpoint: dict[str, Any], path: PathLike) -> list[str]:
    """Give ``cfg`` the settings saved in the ``checkpoint`` that was read from ``path``.

    Returns:
        ``key=value`` for each restored setting.

    Raises:
        InputError: ``cfg`` requests other training settings, or a saved value is unsafe to use.
    """
    saved, current = _get_saved_config(checkpoint, path), to_plain_data(cfg.to_dict())
    saved_source = checkpoint.get('config_source', {})
    infers_classes = saved_source.get('infers_classes', True)
    differences = list(_find_setting_differences(saved, current, (), infers_classes))
    requests = [
        difference
        for request in _find_requested_paths(cfg, current, saved, saved_source)
        for difference in _find_setting_differences(saved, current, request, infers_classes)
    ]
    _refuse_differences([x for x in requests if not _is_changeable(x)], saved, current, path)

    restored, unsafe = [], []
    data_root = next((x.get('data_root') for x in find_leaf_datasets(cfg.train_dataloader)), None)
    for key_path in differences:
        if any(_is_prefix(key_path, x) or _is_prefix(x, key_path) for x in requests):
            continue
        value = get_value(saved, key_path)
        setting = f'{format_path(key_path)}={value!r}'
        if _is_safe_value(saved, current, key_path):
            cfg[key_path[0]] = replace_value(cfg.get(key_path[0]), key_path[1:], value)
            if cfg[key_path[0]] is UNSET:
                cfg.pop(key_path[0])
            restored.append(setting)
        elif not _is_changeable(key_path):
            unsafe.append(setting)
    if unsafe:
        raise InputError(
            f'{path} was trained with paths or unregistered types, which a checkpoint may not '
            'supply. Give them again, in the config or with --cfg-options:\n  '
            + '\n  '.join(unsafe)
        )
    for dataset in find_leaf_datasets([cfg.train_dataloader, cfg.get('test_dataloader')]):
        if data_root is not None:
            dataset.setdefault('data_root', data_root)
    return restored


def check_same_settings(cfg: Config, checkpoint: dict[str, Any], path: PathLike) -> None:
    """Refuse to resume with other training settings, for Runners that ``train`` did not build."""
    saved, current = _get_saved_config(checkpoint, path), to_plain_data(cfg.to_dict())
    for amp_path in _AMP_PATHS:
        saved, current = (replace_value(x, amp_path, UNSET) for x in (saved, current))
    differences = _find_setting_differences(saved, current, (), infers_classes=True)
    _refuse_differences([x for x in differences if not _is_changeable(x)], saved, current, path)


def _get_saved_config(checkpoint: dict[str, Any], path: PathLike) -> dict[str, Any]:
    if not isinstance(checkpoint.get('config'), dict):
        raise InputError(f'Cannot resume from {path}: it has no settings. Give an epoch_*.pth.')
    saved = to_plain_data(checkpoint['config'])
    for node in iter_nested_dicts(saved):
        for key in _LOCAL_KEYS:
            node.pop(key, None)
    for node in iter_nested_dicts(saved.get('model')):
        # The model's weights from a local file are in the checkpoint. The miner's are not.
        if isinstance(node.get('pretrained'), str):
            node['pretrained'] = False
    return saved


def _find_requested_paths(
    cfg: Config, current: dict[str, Any], saved: dict[str, Any], saved_source: dict[str, Any]
) -> Iterator[KeyPath]:
    source = get_config_source(cfg)
    yield from source.option_paths
    yield from find_differences(current, source.file_values)
    if saved_source.get('file_values'):
        yield from find_differences(source.file_values, saved_source['file_values'])
    elif saved_source.get('name') != source.name:
        # Without the original values, only the same file may differ: a release changes defaults.
        yield from find_differences(source.file_values, saved)


def _find_setting_differences(
    saved: dict[str, Any], current: dict[str, Any], root: KeyPath, infers_classes: bool
) -> Iterator[KeyPath]:
    """The differences under ``root`` that are in a restored section and not local."""
    for path in find_differences(get_value(saved, root), get_value(current, root), root):
        saved_value, value = get_value(saved, path), get_value(current, path)
        is_local = (
            not _LOCAL_KEYS.isdisjoint(path)
            or path == ('model', 'num_classes')
            or ('metainfo' in path and (infers_classes or path[0] != 'train_dataloader'))
            or (path[-1] == 'pretrained' and isinstance(value, str))
            or (str(path[-1]).endswith('_file') and _has_same_name(saved_value, value))
        )
        sections = (*_TRAINING_SECTIONS, *_CHANGEABLE_SECTIONS)
        if not is_local and any(_is_prefix(section, path) for section in sections):
            yield path


def _refuse_differences(
    key_paths: list[KeyPath], saved: dict[str, Any], current: dict[str, Any], path: PathLike
) -> None:
    lines = [
        f'{format_path(x)}: saved {get_value(saved, x)!r}, requested {get_value(current, x)!r}'
        for x in dict.fromkeys(key_paths)
    ]
    if lines:
        raise InputError(
            f"Cannot resume from {path} with other settings. Use the run's own config and "
            'values, or start again in another --work-dir.\n  ' + '\n  '.join(lines)
        )


def _is_safe_value(saved: Any, current: Any, path: KeyPath) -> bool:
    """Whether the saved value at ``path`` can neither run code nor name a file to write.

    Numbers are safe, as is a string that the user's config has at the same key. Other strings
    must be registered types, plain words, or arguments of a ``TagDataset``, which only reads.
    """
    # MMEngine writes keys into the dumped config without escaping them.
    if not re.fullmatch(r'[\w.-]+', str(path[-1])):
        return False
    value = get_value(saved, path)
    if isinstance(value, dict | list | tuple):
        keys = value if isinstance(value, dict) else range(len(value))
        return all(_is_safe_value(saved, current, (*path, key)) for key in keys)
    if not isinstance(value, str) or value == get_value(current, path):
        return True
    if path[-1] in _TYPE_KEYS:
        return _is_registered(value)
    if str(path[0]).endswith('_hooks'):
        return path[-1] == 'priority'
    pattern = r'[\w.-]+' if path[-1] == 'model_name' else r'[\w -]*'
    return bool(re.fullmatch(pattern, value)) or _is_tag_dataset_argument(saved, path)


def _is_tag_dataset_argument(saved: dict[str, Any], path: KeyPath) -> bool:
    types = (get_value(saved, (*path[:length], 'type')) for length in reversed(range(len(path))))
    owner_type = next((name for name in types if name is not UNSET), None)
    owner = registry.DATASETS.module_dict.get(str(owner_type))
    return isinstance(owner, type) and issubclass(owner, TagDataset)


def _is_registered(name: str) -> bool:
    for level in (x for child in _TRAINING_REGISTRIES for x in (child, child.root)):
        level.import_from_location()
        if name.removeprefix(f'{level.scope}.') in level.module_dict:
            return True
    try:
        check_registered_types(dict(type=name), 'The checkpoint')
    except InputError:
        return False
    return True


def _has_same_name(first: Any, second: Any) -> bool:
    """Whether two values are paths of one file whose directory may have moved."""
    if not (isinstance(first, str) and isinstance(second, str)):
        return False
    return PurePath(first).is_absolute() and PurePath(first).name == PurePath(second).name


def _is_changeable(path: KeyPath) -> bool:
    return any(_is_prefix(section, path) for section in _CHANGEABLE_SECTIONS)


def _is_prefix(prefix: KeyPath, path: KeyPath) -> bool:
    return path[: len(prefix)] == prefix
