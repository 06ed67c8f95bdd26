"""The size limit of the disk cache, and the eviction of least recently used entries."""

import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

from .errors import InputError

DEFAULT_BUDGET_GB = 20
ENTRY_SUFFIX = '.mmllocnet.safetensors'
# The root may be a directory with other files, so only these relative paths are ever deleted:
# entries, the entries of cache version 1, and the temporary files of killed processes.
_OWN_FILE_PATTERN = re.compile(
    rf'[^/]+/[0-9a-f]{{32}}/[^/]+{re.escape(ENTRY_SUFFIX)}'
    r'|(features|pictures|proposals)/[0-9a-f]{32}/'
    r'([0-9a-f]{32}\.safetensors|\.[0-9a-f]{32}\.partial)'
)
# An upper estimate of an entry's safetensors header.
_HEADER_BYTES = 1024
# Other processes write too, so the root is scanned again after this much time or output.
_RESCAN_SECONDS = 120
_RESCAN_BUDGET_FRACTION = 0.02
_MIN_RESCAN_BYTES = 16 * 10**6


def read_budget_bytes() -> float:
    """The limit on the total size of all caches: ``$MMLLOCNET_CACHE_GB``, in bytes."""
    text = os.environ.get('MMLLOCNET_CACHE_GB') or DEFAULT_BUDGET_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f'MMLLOCNET_CACHE_GB must be a number of gigabytes from 0 up, not "{text}".')


class CacheBudget:
    """One process's account of the bytes under a cache root.

    Args:
        root: The directory of all caches.
        budget_bytes: The limit on their total size.
    """

    def __init__(self, root: Path, budget_bytes: float) -> None:
        self.root, self.budget_bytes = root, budget_bytes
        self._lock = threading.Lock()
        self._stored_bytes = self._pending_bytes = self._bytes_since_scan = 0
        self._scan_time = -math.inf
        # (access time in ns, size, path), most recently used first.
        self._entries: list[tuple[int, int, str]] = []

    @contextmanager
    def reserve(self, tensor_bytes: int, run_start_ns: int) -> Iterator[None]:
        """Free the space for one entry, which the block writes.

        Entries used since ``run_start_ns`` are never evicted: a dataset larger than the budget
        would otherwise evict each entry just before its next use.

        Raises:
            OSError: The entry does not fit.
        """
        size = tensor_bytes + _HEADER_BYTES
        with self._lock:
            if size > self.budget_bytes or not self._free_space(size, run_start_ns):
                raise OSError(
                    f'its budget of {self.budget_bytes / 1e9:g} GB is in use. '
                    'Set MMLLOCNET_CACHE_GB to raise it.'
                )
            self._pending_bytes += size
        written_bytes = 0
        try:
            yield
            written_bytes = size
        finally:
            with self._lock:
                self._pending_bytes -= size
                self._stored_bytes += written_bytes
                self._bytes_since_scan += written_bytes

    def _free_space(self, size: int, run_start_ns: int) -> bool:
        rescan_bytes = max(self.budget_bytes * _RESCAN_BUDGET_FRACTION, _MIN_RESCAN_BYTES)
        is_expired = time.monotonic() - self._scan_time > _RESCAN_SECONDS
        if is_expired or self._bytes_since_scan > rescan_bytes:
            self._scan_entries()
        while self._stored_bytes + self._pending_bytes + size > self.budget_bytes:
            if not self._entries:
                return False
            _, entry_size, path = self._entries.pop()
            # If the file is gone, the process that evicted it uses the space itself.
            with suppress(OSError):
                # The entry may have been used since the scan.
                if os.stat(path).st_atime_ns < run_start_ns:
                    os.unlink(path)
                    self._stored_bytes -= entry_size
        return True

    def _scan_entries(self) -> None:
        entries = []
        for directory in self.root.glob('*/' + '[0-9a-f]' * 32):
            prefix = directory.relative_to(self.root).as_posix()
            with suppress(OSError), os.scandir(directory) as files:
                for file in files:
                    if _OWN_FILE_PATTERN.fullmatch(f'{prefix}/{file.name}'):
                        with suppress(OSError):
                            stat = file.stat(follow_symlinks=False)
                            if S_ISREG(stat.st_mode):
                                entries.append((stat.st_atime_ns, stat.st_size, file.path))
        self._entries = sorted(entries, reverse=True)
        self._stored_bytes = sum(size for _, size, _ in entries)
        self._bytes_since_scan, self._scan_time = 0, time.monotonic()


_budgets: dict[tuple[int, Path, float], CacheBudget] = {}


def get_cache_budget(root: Path, budget_bytes: float) -> CacheBudget:
    """This process's account of ``root``. A forked worker gets its own, with its own lock."""
    return _budgets.setdefault((os.getpid(), root, budget_bytes), CacheBudget(root, budget_bytes))
