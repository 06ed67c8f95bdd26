"""Tensors stored on disk under the hash of everything that they were computed from."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import platformdirs
import torch
import xxhash
from mmengine.logging import print_log
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .cache_budget import ENTRY_SUFFIX, get_cache_budget, read_budget_bytes
from .errors import InputError
from .files import atomic_path

# Increment this when any cached computation changes its result.
CACHE_VERSION = 2
# The cache never takes the last of the disk: checkpoints need it more.
RESERVED_BYTES = 2 * 10**9
# The coarsest timestamps among common file systems.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9
_PROCESS_START_NS = time.time_ns() - _TIMESTAMP_RESOLUTION_NS

Tensors = dict[str, Tensor]

# The inode, size and modification time of each entry when this process verified its checksum.
_verified_versions: dict[str, tuple[int, int, int]] = {}
# For each cache root, the one warning about a failed store.
_logged_warnings: dict[Path, str] = {}


def get_cache_root() -> Path:
    """The directory of all caches: ``$MMLLOCNET_CACHE``, or the user's cache directory."""
    return Path(os.environ.get('MMLLOCNET_CACHE') or platformdirs.user_cache_dir('mmllocnet'))


def compute_hash(*parts: object) -> str:
    """A hash of tensors and arrays (by content) and of anything else (by ``repr``).

    Checkpoints store such hashes, so the result for given ``parts`` must never change.
    """
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = torch.from_numpy(np.require(part, requirements=['C', 'W']))
        if isinstance(part, Tensor):
            # A contiguous tensor of one element or none can have any stride.
            values = part.detach().cpu().contiguous().as_strided((part.numel(),), (1,))
            # XXH3 runs at memory bandwidth, which SHA-256 is far below.
            sha.update(xxhash.xxh3_128_digest(values.view(torch.uint8).numpy().data))
            part = (tuple(part.shape), part.dtype)
        sha.update(repr(part).encode())
    return sha.hexdigest()[:32]


def compute_tensors_hash(tensors: Mapping[str, object]) -> str:
    """A hash of the names, shapes, dtypes and values of ``tensors``, in any order."""
    return compute_hash(*(part for name in sorted(tensors) for part in (name, tensors[name])))


def compute_file_hash(path: str) -> str:
    """A hash of a file's content, read again only when the file has changed."""
    stat = os.stat(path)
    return _compute_file_hash(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=2**18)
def _compute_file_hash(path: str, version: tuple[int, ...]) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]


class DiskCache:
    """One safetensors file per key, with a checksum. A failure costs time, never a result.

    It is picklable, and safe to share between threads and processes: files are replaced or
    unlinked but never rewritten, so tensors that are already mapped stay valid.

    Args:
        kind: The subdirectory of :func:`get_cache_root`.
        settings: Everything that the values depend on besides their key.
    """

    def __init__(self, kind: str, *settings: object) -> None:
        self.root = get_cache_root()
        self.directory = self.root / kind / compute_hash(CACHE_VERSION, *settings)
        self.budget_bytes = read_budget_bytes()
        # An attribute, so that spawned workers do not evict their parent's entries.
        self._run_start_ns = _PROCESS_START_NS

    def load(self, key: str) -> Tensors | None:
        """The tensors stored under ``key``, mapped copy-on-write; None if absent or corrupt."""
        path = self._get_path(key)
        try:
            stat = os.stat(path)
            with safe_open(path, 'pt') as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                metadata = file.metadata()
        except (OSError, RuntimeError, SafetensorError):  # torch's mmap raises RuntimeError.
            return None
        version = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        if _verified_versions.get(path) != version:
            if metadata != dict(checksum=compute_tensors_hash(tensors)):
                return None
            _verified_versions[path] = version
            # Eviction goes by access time, which many mounts do not update by themselves.
            with suppress(OSError):
                os.utime(path, ns=(time.time_ns(), stat.st_mtime_ns))
        return tensors

    def store(self, key: str, tensors: Tensors) -> bool:
        """Store ``tensors`` under ``key``, and return whether they were stored."""
        try:
            self._write_entry(self._get_path(key), tensors)
        except (OSError, InputError, SafetensorError) as error:
            message = f'Further results are not cached in {self.root}: {error}'
            if _logged_warnings.setdefault(self.root, message) is message:
                print_log(message, 'current', logging.WARNING)
            return False
        return True

    def fetch(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        """The tensors stored under ``key``; on a miss, those of ``compute``, which are stored."""
        tensors = self.load(key)
        if tensors is None:
            tensors = compute()
            self.store(key, tensors)
        return tensors

    def _get_path(self, key: str) -> str:
        return f'{self.directory}{os.sep}{key}{ENTRY_SUFFIX}'

    def _write_entry(self, path: str, tensors: Tensors) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        budget = get_cache_budget(self.root, self.budget_bytes)
        with budget.reserve(sum(x.nbytes for x in tensors.values()), self._run_start_ns):
            if shutil.disk_usage(self.directory).free < RESERVED_BYTES:
                raise OSError('the disk is nearly full. Set MMLLOCNET_CACHE to use another.')
            tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
            with atomic_path(path, durable=False) as partial:
                save_file(tensors, partial, dict(checksum=compute_tensors_hash(tensors)))
                # Backdated, so that any later write changes the modification time.
                now_ns = time.time_ns()
                os.utime(partial, ns=(now_ns, now_ns - _TIMESTAMP_RESOLUTION_NS))
