"""The C library's allocator."""

import ctypes
import os
import platform
from functools import cache

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, unless the user has set ``MALLOC_MMAP_MAX_``.

    It would return each to the system, and a VGG16 step would wait for 2 GB of fresh pages.
    """
    if platform.libc_ver()[0] == 'glibc' and 'MALLOC_MMAP_MAX_' not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
