"""The few patches that the OpenMMLab stack needs, each with its reason."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NoReturn


def prepare_stack() -> None:
    """Check that MMDetection is installed, and make it importable."""
    missing = [name for name in ('mmengine', 'mmcv', 'mmdet') if find_spec(name) is None]
    if missing:
        raise ImportError(
            f'mmllocnet needs {", ".join(missing)}. In a clone of mmllocnet, run '
            '`make install` or `pip install ".[full]"`.'
        )
    if find_spec('mmcv._ext') is None:
        _defer_missing_ops()


def ignore_stack_warnings() -> None:
    """Filter the deprecation warnings of MMEngine's own imports, which users cannot act on."""
    warnings.filterwarnings('ignore', message='pkg_resources is deprecated')
    warnings.filterwarnings('ignore', message=r'`torch\.jit\.\w+` is deprecated')


@contextmanager
def suppress_stack_warnings() -> Iterator[None]:
    """Apply :func:`ignore_stack_warnings` within the block only.

    ``warnings.catch_warnings`` would also discard the filters that torch and NumPy add at import.
    """
    filters: Any = warnings.filters
    previous_filters = list(filters)
    ignore_stack_warnings()
    added_filters = [item for item in filters if item not in previous_filters]
    try:
        yield
    finally:
        filters[:] = [item for item in filters if item not in added_filters]


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Importing the stack makes many lasting objects, which the collector would keep scanning."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _MissingOps:
    """Stands in for ``mmcv._ext``: its ops fail when called, not when imported."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def op(*args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(
                f'The op "{name}" needs the compiled mmcv, and mmcv-lite is installed. '
                "mmllocnet's own models do not use it."
            )

        return op


def _defer_missing_ops() -> None:
    """Let mmdet import on mmcv-lite, which lacks the ops that mmdet loads at import."""
    from mmcv.utils import ext_loader

    ext_loader.load_ext = lambda name, funcs: _MissingOps()
