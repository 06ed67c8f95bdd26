"""The data that every reader returns, and the comparison of class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import InputError
from .splits import Split

# As a tag or a directory name, it marks an image that has none of the classes.
NO_TAG = '_none'
# The ``declared_shape`` of boxes that are given as fractions of the upright image.
NORMALIZED_SHAPE = (1.0, 1.0)

_INVISIBLE = re.compile(r'[\x00-\x08\x0e-\x1f\u200b\ufeff]')


class Instance(NamedTuple):
    """A ground-truth object. ``box`` is ``x1, y1, x2, y2`` on the pixels' edges."""

    name: str
    box: tuple[float, ...]
    difficult: bool = False


class Record(NamedTuple):
    """An image and its labels.

    Attributes:
        instances: None if the ground truth is unknown.
        declared_shape: ``(height, width)`` of the boxes' frame, if the label file states it.
        split: None if the label file does not state it.
    """

    path: Path
    tags: tuple[str, ...]
    instances: tuple[Instance, ...] | None = None
    image_id: int | str | None = None
    declared_shape: tuple[float, float] | None = None
    split: Split | None = None


@dataclass
class Catalog:
    """The images of a dataset.

    Attributes:
        classes: The classes that the labels declare. They need not include every tag.
        notes: Warnings about what was not used.
        description: The layout and the splits, in one line.
        copies: Image files that a record with the same content stands for.
    """

    records: list[Record]
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    description: str = ''
    copies: list[Path] = field(default_factory=list)


@lru_cache(maxsize=2**14)
def casefold_name(name: str) -> str:
    """Return the key by which names are compared: without case, width or a final period."""
    key = normalize_name(unicodedata.normalize('NFKC', name)).casefold()
    return key[:-1] if key.endswith('.') and key[-2:-1].isalpha() else key


def normalize_name(name: str) -> str:
    """Return ``name`` in NFC, without redundant whitespace or invisible characters."""
    return ' '.join(_INVISIBLE.sub('', unicodedata.normalize('NFC', name)).split())


def collect_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct ``names`` in alphabetical order, each in its most common spelling."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(casefold_name(name), normalize_name(name))
    return tuple(spellings[key] for key in sorted(spellings))


def check_distinct_names(names: Mapping[Any, str], path: Path) -> None:
    """Refuse two class ids with one name, which would be merged into one class."""
    first_ids: dict[str, Any] = {}
    for class_id, name in names.items():
        first_id = first_ids.setdefault(casefold_name(name), class_id)
        if first_id != class_id:
            raise InputError(
                f'{path}: the class ids {first_id} ("{names[first_id]}") and {class_id} '
                f'("{name}") have the same name. Rename one, or use one id for both.'
            )


def parse_declared_shape(height: Any, width: Any) -> tuple[float, float] | None:
    """Return ``(height, width)``, or None for the zeros and blanks of an unknown size."""
    try:
        shape = float(height), float(width)
    except (TypeError, ValueError):
        return None
    return shape if all(1 < side < float('inf') for side in shape) else None
