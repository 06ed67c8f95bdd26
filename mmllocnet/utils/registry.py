"""Validation of the ``type`` fields in a config that comes from an untrusted file."""

from typing import Any

from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS

from .configs import iter_nested_dicts
from .errors import InputError
from .files import PathLike


def check_registered_types(config: Any, source: PathLike) -> None:
    """Refuse a ``type`` that is not a registered model, task utility or transform.

    MMEngine imports and calls any dotted ``type``, so a config could run any function.

    Args:
        config: Nested dicts and lists. ``init_cfg`` and ``_scope_`` are removed in place, since
            the checkpoint that holds the config also holds the weights.
        source: The file that the error message names.
    """
    allowed_types: set[str] = set()
    for registry in (MODELS, TASK_UTILS, TRANSFORMS):
        for level in (registry, registry.root):
            # mmdet's tracking modules pass an argument to eval().
            names = [n for n, x in level.module_dict.items() if 'tracking' not in x.__module__]
            allowed_types.update(names, [f'{level.scope}.{name}' for name in names])
    for node in iter_nested_dicts(config):
        node.pop('init_cfg', None)
        if (
            node.pop('_scope_', 'mmdet') != 'mmdet'
            or str(node.get('type', 'MLLocNet')) not in allowed_types
        ):
            raise InputError(
                f'{source} uses "{node.get("type")}", which is not registered. If it is your '
                'own class, import its module first (detect.py --import MODULE).'
            )
