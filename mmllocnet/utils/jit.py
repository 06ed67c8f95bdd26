"""Compilation of CPU kernels with Numba."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(**numba_options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit`` that releases the GIL, and caches the machine code where it can be written.

    Args:
        **numba_options: For ``numba.njit``, such as ``fastmath``.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **numba_options)(function)
        except RuntimeError:
            # Neither the package nor the user's cache directory is writable.
            return numba.njit(nogil=True, **numba_options)(function)

    return decorate
