"""Reading text files, and writing files that an interruption cannot leave half written."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import InputError, MissingFileError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = '.partial'
MAX_FILE_BYTES = 2 * 10**9


class WriteError(OSError):
    """A file could not be written. The message names its final path and the cause."""


@contextmanager
def atomic_path(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that is renamed to ``path`` when the block ends without error.

    Args:
        path: The file to write. Missing parent directories are created.
        durable: Call ``fsync`` before the rename, so that the file survives a power failure.

    Raises:
        WriteError: The block or the rename raised OSError, or RuntimeError as ``torch.save`` does.
    """
    path = Path(path)
    temporary_path = path.with_name(f'.{uuid.uuid4().hex}{PARTIAL_SUFFIX}')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        if durable:
            with open(temporary_path, 'r+b') as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise WriteError(f'{path}: cannot be written: {error.strerror or error}') from error
    except RuntimeError as error:
        raise WriteError(f'{path}: cannot be written. Is the disk full? {error}') from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """A UTF-8 file's text, with or without a byte order mark."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f'{path}: larger than the limit of {max_bytes // 10**6} MB')
        return path.read_text(encoding='utf-8-sig')
    except FileNotFoundError:
        raise MissingFileError(f'{path}: no such file') from None
    except OSError as error:
        raise InputError(f'{path}: {error.strerror}') from None
    except UnicodeDecodeError:
        raise InputError(f'{path}: not UTF-8 text. Save it again as UTF-8 ("CSV UTF-8").') from None


def read_json(path: Path) -> Any:
    """The content of a JSON file."""
    text = read_text(path)
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f'{path}: not valid JSON: {error}') from None
    except RecursionError:
        raise InputError(f'{path}: not valid JSON: nested too deeply') from None


def write_text(path: PathLike, text: str, durable: bool = True) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path, durable) as partial:
        partial.write_text(text, encoding='utf-8', errors='backslashreplace')


def write_json(path: PathLike, content: Any) -> None:
    """Write JSON atomically."""
    write_text(path, json.dumps(content))


def get_relative_path(path: PathLike, directory: PathLike) -> str:
    """Return ``path`` relative to ``directory`` in POSIX form, or absolute on another drive."""
    path = Path(path).resolve()
    with suppress(ValueError):
        path = Path(os.path.relpath(path, Path(directory).resolve()))
    return path.as_posix()
