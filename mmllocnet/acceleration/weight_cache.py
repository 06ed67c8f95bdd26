"""Converted copies of a module's weights, rebuilt when the weights change."""

from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from torch import nn

T = TypeVar('T')

# Outside the modules, because oneDNN's packed tensors cannot be copied or pickled.
_CACHE: WeakKeyDictionary[nn.Module, dict[Callable[..., Any], Any]] = WeakKeyDictionary()
_LOCK = Lock()


def get_converted_weights(module: nn.Module, convert: Callable[[Any], T]) -> T:
    """``convert(module)``, cached until a parameter is replaced or modified in place."""
    # A tensor created in inference mode has no version counter.
    versions = [(p.data_ptr(), p.is_inference() or p._version) for p in module.parameters()]
    with _LOCK:
        entries = _CACHE.setdefault(module, {})
        if convert not in entries or entries[convert][0] != versions:
            entries[convert] = versions, convert(module)
        return entries[convert][1]


def discard_converted_weights(module: nn.Module) -> None:
    """Drop the copies, for writes that bypass the version counter (``.data``, fused optimisers)."""
    with _LOCK:
        _CACHE.pop(module, None)
