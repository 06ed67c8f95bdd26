"""Finding files with identical content."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from ...utils.cache import compute_file_hash

_SAMPLE_BYTES = 1024


def compute_content_keys(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to a key that only identical, readable and non-empty files share.

    A file is read whole only if another has its size and the same bytes in the middle.
    """
    keys = {path: path for path in paths}
    candidates = list(keys)
    for compute_key in (os.path.getsize, _hash_middle_bytes, compute_file_hash):
        values = {}
        for path in candidates:
            with suppress(OSError):
                values[path] = compute_key(path)
        counts = Counter(values.values())
        candidates = [path for path, value in values.items() if value and counts[value] > 1]
    return keys | {path: str(values[path]) for path in candidates}


def _hash_middle_bytes(path: str) -> int:
    with open(path, 'rb') as file:
        file.seek((size := os.path.getsize(path)) // 2)
        return hash((size, file.read(_SAMPLE_BYTES)))
