"""Configs as plain data: conversion, parsing without execution, and comparison."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

# The dict keys and list indices that lead to a value.
KeyPath = tuple[str | int, ...]
MAX_TEXT_LENGTH = 10**7


class _Unset:
    def __repr__(self) -> str:
        return 'unset'


UNSET = _Unset()


def to_plain_data(value: Any) -> Any:
    """A copy made of dicts, lists, tuples and scalars. Any other object becomes its ``str``."""
    if isinstance(value, Mapping):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(to_plain_data, value))
    if isinstance(value, np.generic):
        return value.item()
    return value if value is None or type(value) in (bool, int, float) else str(value)


def parse_config_text(text: str) -> dict[str, Any] | None:
    """The values in ``Config.pretty_text``, or None if ``text`` is not a list of assignments.

    Nothing is executed: an expression other than a literal or ``dict()`` stays source text.
    """
    if len(text) > MAX_TEXT_LENGTH:
        return None
    config = {}
    try:
        for statement in ast.parse(text).body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    config[name] = _parse_expression(value)
                case _:
                    return None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return config


def _parse_expression(node: ast.expr | None) -> Any:
    match node:
        case None:
            raise ValueError('dict unpacking')
        case ast.Call(func=ast.Name(id='dict'), args=[], keywords=items) if all(
            item.arg for item in items
        ):
            return {item.arg: _parse_expression(item.value) for item in items}
        case ast.Call(func=ast.Name(id='dict'), args=[ast.Dict() as mapping], keywords=[]):
            return _parse_expression(mapping)
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_parse_expression, keys), map(_parse_expression, values)))
        case ast.List(elts=items):
            return [_parse_expression(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(map(_parse_expression, items))
    source = ast.unparse(node)
    try:
        return float(source) if source in ('inf', '-inf') else to_plain_data(ast.literal_eval(node))
    except ValueError:
        return source


def get_value(config: Any, path: KeyPath) -> Any:
    """The value at ``path``, or ``UNSET``."""
    for key in path:
        is_index = isinstance(config, list | tuple) and isinstance(key, int) and key < len(config)
        if not (is_index or (isinstance(config, dict) and key in config)):
            return UNSET
        config = config[key]
    return config


def replace_value(config: Any, path: KeyPath, value: Any) -> Any:
    """A copy of ``config`` with ``value`` at ``path``. ``UNSET`` removes a dict's key.

    The containers along ``path`` are copied, because configs share dicts between their keys.
    """
    if not path:
        return value
    items: Any = dict(config) if isinstance(config, dict) else list(config)
    items[path[0]] = replace_value(get_value(config, path[:1]), path[1:], value)
    if items[path[0]] is UNSET:
        del items[path[0]]
    return tuple(items) if isinstance(config, tuple) else items


def find_differences(first: Any, second: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The paths at which two values differ. A list equals a tuple of the same items.

    Dicts of different ``type``, lists of different length and lists of scalars differ as a whole.
    """
    if isinstance(first, dict) and isinstance(second, dict):
        if 'type' in first and 'type' in second and first['type'] != second['type']:
            yield path
            return
        for key in {**first, **second}:
            yield from find_differences(first.get(key, UNSET), second.get(key, UNSET), (*path, key))
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        paths = [
            item_path
            for index, pair in enumerate(zip(first, second))
            for item_path in find_differences(pair[0], pair[1], (*path, index))
        ]
        is_scalar_list = not any(isinstance(item, dict | list | tuple) for item in first)
        yield from [path] if len(first) != len(second) or (paths and is_scalar_list) else paths
    elif first != second:
        yield path


def format_path(path: KeyPath) -> str:
    """The dotted key, as ``--cfg-options`` takes it."""
    return '.'.join(map(str, path))
