"""Process-wide settings. Only the command-line tools apply them, never the library."""

import os

from ..acceleration.memory import keep_freed_memory
from ..compat import ignore_stack_warnings


def configure_process(reuse_freed_memory: bool = True) -> None:
    """Set the warning filters and the memory allocators. Call it before creating any tensor.

    Args:
        reuse_freed_memory: Have glibc keep freed blocks, which saves page faults and raises
            peak memory.
    """
    ignore_stack_warnings()
    # Huge pages save page faults on large tensors. torch reads this at its first allocation.
    if os.path.isdir('/sys/kernel/mm/transparent_hugepage'):
        os.environ.setdefault('THP_MEM_ALLOC_ENABLE', '1')
    if reuse_freed_memory:
        keep_freed_memory()
