"""Listing the user's files under a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from .coco import DETECTIONS_FILE, LOCALIZATIONS_FILE, PREDICTIONS_DESCRIPTION
from .errors import InputError
from .manifest import MANIFEST_FILE, list_generated_files

_SYSTEM_NAMES = {'__MACOSX', '@eaDir', 'lost+found', '$RECYCLE.BIN', 'System Volume Information'}


def walk_files(root: Path) -> Iterator[Path]:
    """Yield the files under ``root``: each directory's own by name, then its subdirectories'.

    Symbolic links are followed, except to an ancestor. Hidden files, system directories and this
    package's outputs (see :func:`list_generated_files`) are skipped.

    Raises:
        InputError: A directory cannot be listed.
    """
    if not root.is_dir():
        return
    generated_paths: set[str] = set()
    parents = {*Path(os.path.abspath(root)).parents, *root.resolve().parents}
    stack = [(root, frozenset(map(_get_directory_id, filter(os.path.isdir, parents))))]
    while stack:
        directory, ancestor_ids = stack.pop()
        try:
            directory_id = _get_directory_id(directory)
            if directory is not root and directory_id in ancestor_ids:
                continue
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f'{directory}: cannot be listed: {error.strerror}') from None
        if any(entry.name == MANIFEST_FILE for entry in entries):
            generated_paths |= list_generated_files(directory, is_data_root=directory is root)
        subdirectories = []
        for entry in entries:
            if entry.name.startswith('.') or entry.name in _SYSTEM_NAMES:
                continue
            path = directory / entry.name
            # DirEntry.is_dir raises on a link to itself.
            if os.path.isdir(path) if entry.is_symlink() else entry.is_dir():
                subdirectories.append(path)
            elif str(path) not in generated_paths and not _is_prediction_file(path):
                yield path
        ancestor_ids |= {directory_id}
        stack.extend((path, ancestor_ids) for path in reversed(subdirectories))


def _get_directory_id(directory: Path) -> tuple[int, int] | Path:
    status = directory.stat()
    # Some network file systems have no inode numbers.
    return (status.st_dev, status.st_ino) if status.st_ino else directory.resolve()


def _is_prediction_file(path: Path) -> bool:
    """Whether ``path`` is a result of training or detection, with or without a manifest."""
    if path.name not in (DETECTIONS_FILE, LOCALIZATIONS_FILE) or not path.is_file():
        return False
    with open(path, 'rb') as file:
        return PREDICTIONS_DESCRIPTION.encode() in file.read(4096)
