"""A directory in which a command replaces only the files that it wrote itself."""

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import InputError, raise_together
from .files import PathLike, atomic_path
from .manifest import OutputGroup, append_to_journal, read_manifest, write_manifest
from .output_names import casefold_path

LOCK_FILE = '.mmllocnet-outputs.lock'


class OutputDirectory:
    """A context manager that locks a directory, and lists what is written in its manifest.

    File names are POSIX paths relative to the directory. The methods are thread-safe.

    Args:
        path: The directory, which is created if missing.
        command: The name of the writer. Each command has its own files.
        is_dataset: See :class:`OutputGroup`.
        is_standalone: See :class:`OutputGroup`. The first run of ``command`` decides it.

    Attributes:
        previous_files: The size and digest of each file that earlier runs of ``command`` wrote.
    """

    def __init__(
        self, path: PathLike, command: str, is_dataset: bool = False, is_standalone: bool = False
    ) -> None:
        self.path, self.command = Path(path), command
        self._group = OutputGroup(is_dataset, is_standalone)
        self._process_lock = FileLock(self.path / LOCK_FILE, timeout=0)
        self._thread_lock = threading.Lock()
        self._obsolete_names: set[str] = set()
        self._has_written = False

    def __enter__(self) -> 'OutputDirectory':
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._process_lock.acquire()
        except Timeout:
            raise InputError(f'{self.path}: another run is writing to this directory.') from None
        except OSError as error:
            raise InputError(f'{self.path}: not a writable directory: {error.strerror}') from None
        try:
            self._groups = read_manifest(self.path)
        except BaseException:
            self._process_lock.release()
            raise
        self._group = self._groups.setdefault(self.command, self._group)
        self.previous_files = dict(self._group.files)
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._has_written:
                write_manifest(self.path, self._groups)
        finally:
            self._process_lock.release()

    def reserve_names(
        self,
        names: Iterable[str],
        input_paths: Iterable[PathLike] = (),
        keep_previous: bool = False,
        replace_modified: bool = False,
    ) -> None:
        """Check that ``names`` can be written without loss, before the work that produces them.

        The first write then deletes the files of earlier runs, except those modified since.

        Args:
            names: Every file that the run may write.
            input_paths: The files that the run reads, which must not be among those deleted.
            keep_previous: Delete and replace nothing.
            replace_modified: Also replace modified files of earlier runs that are among ``names``.

        Raises:
            InputError: Lists each file that is in the way.
        """
        names = list(names)
        keys = {casefold_path(name) for name in names}
        self._obsolete_names = {
            name
            for name, fingerprint in ({} if keep_previous else self.previous_files).items()
            if (replace_modified and casefold_path(name) in keys)
            or _fingerprint_file(self.path / name) == fingerprint
            or not os.path.lexists(self.path / name)
        }
        obsolete_ids = {_get_file_id(self.path / name) for name in self._obsolete_names} - {None}
        paths = [self.path / name for name in names]
        parents = {self.path / parent for name in names for parent in Path(name).parents}
        conflicts = [
            path
            for path in (*paths, *sorted(parent for parent in parents if not parent.is_dir()))
            if os.path.lexists(path) and _get_file_id(path) not in obsolete_ids
        ]
        raise_together(
            'Choose another output directory, or move these files: they were not written by '
            f'"{self.command}", or have been modified since',
            list(map(str, conflicts)),
        )
        raise_together(
            'Choose another output directory: these input files would be replaced',
            [str(x) for x in input_paths if _get_file_id(Path(x).resolve()) in obsolete_ids],
        )

    def write_file(self, name: str, content: bytes, durable: bool = False) -> None:
        """Write one of the reserved names atomically. For ``durable``, see :func:`atomic_path`."""
        with atomic_path(self._prepare_path(name), durable) as temporary_path:
            temporary_path.write_bytes(content)
            self.record_file(name, content)

    def record_file(self, name: str, content: bytes) -> None:
        """List a file in the manifest, for example one that a library has written."""
        fingerprint = _fingerprint_bytes(content)
        with self._thread_lock:
            self._start_writing()
            self._group.files[name] = fingerprint
            append_to_journal(self.path, self.command, name, fingerprint)

    def _prepare_path(self, name: str) -> Path:
        with self._thread_lock:
            self._start_writing()
        path = self.path / name
        if os.path.lexists(path):
            raise InputError(f'{path}: another program created this file during the run.')
        return path

    def _start_writing(self) -> None:
        """Delete the obsolete files, once. A run that fails before it writes leaves them."""
        if self._has_written:
            return
        for name in self._obsolete_names:
            if not (self.path / name).is_dir():
                (self.path / name).unlink(missing_ok=True)
            del self._group.files[name]
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()
        self._obsolete_names.clear()
        write_manifest(self.path, self._groups)
        self._has_written = True


def _fingerprint_bytes(content: bytes) -> tuple[int, str]:
    return len(content), hashlib.sha256(content).hexdigest()


def _fingerprint_file(path: Path) -> tuple[int, str] | None:
    is_regular_file = path.is_file() and not path.is_symlink()
    return _fingerprint_bytes(path.read_bytes()) if is_regular_file else None


def _get_file_id(path: Path) -> tuple[int, int] | str | None:
    """Return what identifies a file under any spelling of its path, or None if it is missing."""
    try:
        status = path.lstat()
    except OSError:
        return None
    # Hard links share an inode, and some network file systems have no inode numbers.
    if status.st_nlink > 1 or not status.st_ino:
        return casefold_path(os.path.realpath(path))
    return status.st_dev, status.st_ino
