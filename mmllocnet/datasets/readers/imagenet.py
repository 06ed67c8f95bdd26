"""ImageNet lists, as CVAT exports them: lines of an image and its indices in ``synsets.txt``."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...utils.errors import InputError, raise_together
from ...utils.files import read_text
from .catalog import Catalog, Record, check_distinct_names
from .image_index import ImageIndex
from .source import LabelSource, read_head
from .yolo import read_class_names

_NAMES_FILES = ('synsets.txt', 'classes.txt')


def find_imagenet_sources(index: ImageIndex) -> Iterator[LabelSource]:
    """Yield a source for each list that is beside a file of class names."""
    paths = index.get_files('.txt')
    names_files = {path.parent: path for path in paths if path.name.lower() in _NAMES_FILES}
    for path in paths:
        if names_file := names_files.get(path.parent):
            entries = map(_parse_line, read_head(path).splitlines())
            if path != names_file and any(ids and index.has_image(name) for name, ids in entries):
                read = partial(_read_list, path, names_file, index)
                split = index.get_file_split(path)
                yield LabelSource('imagenet', 'an ImageNet list', [path], read, split=split)


def _parse_line(line: str) -> tuple[str, list[int]]:
    words = line.split()
    name_length = len(words)
    while name_length > 1 and words[name_length - 1].isdecimal():
        name_length -= 1
    # Names with spaces are quoted.
    return ' '.join(words[:name_length]).replace('"', ''), list(map(int, words[name_length:]))


def _read_list(path: Path, names_file: Path, index: ImageIndex) -> Catalog:
    names, records, problems = read_class_names(names_file), [], []
    check_distinct_names(names, names_file)
    near = [path.parent / 'images', path.parent / path.stem, index.root / path.stem, path.parent]
    for number, line in enumerate(read_text(path).splitlines(), 1):
        name, class_ids = _parse_line(line)
        try:
            if unknown_ids := [key for key in class_ids if key not in names]:
                raise InputError(f'{names_file.name} has no class {unknown_ids[0]}')
            if name:
                records.append(
                    Record(index.locate(name, near), tuple(names[key] for key in class_ids))
                )
        except InputError as error:
            problems.append(f'{path}, line {number}: {error}')
    raise_together('Lines that cannot be used', problems)
    return Catalog(records)
