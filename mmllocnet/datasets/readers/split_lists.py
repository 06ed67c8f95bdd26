"""Files that assign images to splits without labelling them, such as ``ImageSets/Main/val.txt``."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from ...utils.errors import InputError
from ...utils.files import read_text
from .image_index import ImageIndex
from .rows import has_table_header
from .source import read_head
from .splits import Split, parse_split_name
from .table import read_split_column

_PROBED_LINE_COUNT = 20
_SPLIT_HEADER = re.compile(r'split|set|partition|usage|is[ _]?(val|test)', re.I)


def read_split_lists(index: ImageIndex) -> dict[Path, dict[Path, Split]]:
    """Return each list file, with the split of each image that it names."""
    lists = {}
    for path in index.get_files('.txt', '.csv', '.tsv'):
        # VOC's own lists are two levels below the directory of its images' directory.
        near = [path.parent, path.parent.parent.parent / 'JPEGImages']
        splits: dict[Path, Split] = {}
        for name, split in _iter_entries(path, index):
            # An ambiguous name is held out in every directory, to be safe.
            for image in index.find_images(name, [*near, *index.get_split_directories(split)]):
                splits[image] = max(split, splits.get(image, split))
        if splits:
            lists[path] = splits
    return lists


def _iter_entries(path: Path, index: ImageIndex) -> Iterator[tuple[str, Split]]:
    # The other directories of ImageSets hold the splits of other tasks.
    if path.parent.parent.name == 'ImageSets' and path.parent.name != 'Main':
        return
    if split := parse_split_name(path.stem):
        lines = read_head(path).splitlines()[:_PROBED_LINE_COUNT]
        if any(index.has_image(line.strip('" ')) for line in lines):
            yield from ((line.strip('" '), split) for line in read_text(path).splitlines())
            return
    if path.suffix.lower() != '.txt':
        head = read_head(path)
        if _SPLIT_HEADER.search(head[:1000]) and has_table_header(path, head):
            # The table reader reports an invalid table.
            with contextlib.suppress(InputError):
                yield from read_split_column(path)
