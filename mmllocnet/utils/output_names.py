"""Output file names that are valid and distinct on every file system."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath

_MAX_COMPONENT_BYTES = 255
# macOS limits a whole path to 1,024 bytes, of which the output directory takes some.
_MAX_DIRECTORY_BYTES = 500
# Characters that Windows reserves, line breaks, undecodable bytes, and a leading dot.
_INVALID_CHARACTERS = re.compile(r'[\\:*?"<>|\x00-\x1f\x85\u2028\u2029\ud800-\udfff]|^\.')


def casefold_path(name: str) -> str:
    """Return the form in which a case-insensitive file system compares the path ``name``."""
    return unicodedata.normalize('NFC', name).casefold()


def assign_output_names(stems: Sequence[str], suffix: str) -> list[str]:
    """Return a distinct relative POSIX path that ends in ``suffix`` for each of ``stems``.

    A stem is kept wherever possible. It is sanitised if it is absolute, has a ``..`` component or
    has a reserved character, and gets a hash if it is too long or collides with another.
    """
    names = [_sanitize_path(stem, suffix) for stem in stems]
    used_keys = {casefold_path(str(x)) for name in names for x in PurePosixPath(name).parents}
    # Names that needed no change have priority.
    for index in sorted(range(len(names)), key=lambda i: names[i] != stems[i] + suffix):
        stem, attempt = names[index].removesuffix(suffix), 0
        while casefold_path(names[index]) in used_keys:
            attempt += 1
            names[index] = _sanitize_path(
                f'{stem}-{_hash_text(stems[index] + str(attempt))}', suffix
            )
        used_keys.add(casefold_path(names[index]))
    return names


def _sanitize_path(stem: str, suffix: str) -> str:
    parts = [part for part in stem.split('/') if part not in ('', '.')] or ['_']
    *directories, name = ('__' if x == '..' else _INVALID_CHARACTERS.sub('_', x) for x in parts)
    directories = [_truncate_name(directory, _MAX_COMPONENT_BYTES) for directory in directories]
    if len('/'.join(directories).encode()) > _MAX_DIRECTORY_BYTES:
        directories = [_truncate_name('_'.join(directories), _MAX_COMPONENT_BYTES)]
    name = _truncate_name(name, _MAX_COMPONENT_BYTES - len(suffix))
    return '/'.join([*directories, name + suffix])


def _truncate_name(name: str, max_bytes: int) -> str:
    if len(name.encode()) <= max_bytes:
        return name
    ending = f'-{_hash_text(name)}'
    return name.encode()[: max_bytes - len(ending)].decode(errors='ignore') + ending


def _hash_text(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
