"""What a layout reports when it detects itself in a data root."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

from ...utils.errors import InputError
from .catalog import Catalog
from .splits import Split

# In a file's name or content, it suggests labels.
LABEL_WORD = re.compile(r'label|tag|annot|class|categor|metadata', re.I)

_HEAD_LENGTH = 2**16


class SourceKind(Enum):
    """How far a source can be used."""

    LABELS = auto()
    # A detector's output: it gives no ground truth, and tags only if nothing else does.
    PREDICTIONS = auto()
    # It appears to label the images, but ``read`` raises the reason why it cannot be used.
    UNSUPPORTED = auto()


@dataclass(eq=False)
class LabelSource:
    """One way to label images of a data root. Detection never raises; ``read`` may.

    Attributes:
        layout: The layout's key in ``LAYOUTS``.
        title: The layout's name in messages, such as "a YOLO dataset".
        paths: The label files. The first one names the source.
        split: The split that the file's name states.
    """

    layout: str
    title: str
    paths: Sequence[Path]
    read: Callable[[], Catalog]
    kind: SourceKind = SourceKind.LABELS
    split: Split | None = None

    @cached_property
    def catalog(self) -> Catalog:
        """The result of ``read``, without ground truth if it holds predictions."""
        catalog = self.read()
        if self.kind is SourceKind.PREDICTIONS:
            catalog.records = [record._replace(instances=None) for record in catalog.records]
        return catalog


def make_unsupported_source(
    layout: str, paths: Sequence[Path], cause: str, split: Split | None = None
) -> LabelSource:
    """Return a source whose ``read`` raises an ``InputError`` with the message ``cause``."""
    read = partial(_raise_input_error, cause)
    return LabelSource(layout, 'a label file', paths, read, SourceKind.UNSUPPORTED, split)


def _raise_input_error(message: str) -> NoReturn:
    raise InputError(message)


def read_head(path: Path) -> str:
    """Return the start of any file as text, for detection. It is empty if the file is unreadable.

    Bytes that are not UTF-8 are dropped, so that a label file in another encoding is still
    detected, and then refused by its reader.
    """
    try:
        with open(path, encoding='utf-8-sig', errors='ignore') as file:
            return file.read(_HEAD_LENGTH).replace('\0', '')
    except OSError:
        return ''
