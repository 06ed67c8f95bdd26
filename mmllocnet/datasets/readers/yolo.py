"""YOLO: a text file per image, with class names in ``data.yaml`` or ``classes.txt``."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import InputError, raise_together
from ...utils.files import read_text
from ...utils.images import IMAGE_SUFFIXES, find_images
from .catalog import NORMALIZED_SHAPE, Catalog, Instance, Record, check_distinct_names
from .image_index import ImageIndex
from .source import LabelSource, SourceKind, make_unsupported_source, read_head
from .splits import Split, parse_split_name

_TITLE = 'a YOLO dataset'
_MAX_YAML_BYTES = 10**6
_NAMES_FILES = ('classes.txt', 'labels.txt', 'obj.names', 'classes.names', '_darknet.labels')
_NAMES_KEY = re.compile(r'(^|[{,])\s*["\']?names["\']?\s*:', re.M)
_SPLIT_KEY = re.compile(r'(^|[{,])\s*["\']?train["\']?\s*:', re.M)
_EXPORT_MARK = re.compile(r'^["\']?generator["\']?:\s*["\']?mmllocnet\b', re.M)
_LABEL_LINE = re.compile(r'\s*\d+(\.0*)?([ \t]+[-+.\deE]+){4,}\s*$', re.M)
_UNMARKED_EXPORT_LINES = re.compile(r'(\d+( -?\d\.\d{6}){4}\n)*')
# Rotated boxes overshoot the image, but not by as much as pixel coordinates do.
_MAX_COORDINATE = 1.5


def find_yolo_sources(index: ImageIndex) -> Iterator[LabelSource]:
    """Yield a source for each dataset YAML file, and for the label files that none describes."""
    has_user_dataset, export_directories = False, []
    for path in index.get_files('.yaml', '.yml'):
        head = read_head(path)
        if _NAMES_KEY.search(head) and _SPLIT_KEY.search(head):
            kind = SourceKind.PREDICTIONS if _is_marked(path) else SourceKind.LABELS
            yield LabelSource('yolo', _TITLE, [path], partial(_read_dataset, path, index), kind)
            has_user_dataset |= kind is SourceKind.LABELS
            export_directories.append(path.with_name('labels'))
    if not has_user_dataset:
        yield from _find_undescribed_sources(index, export_directories)


def remove_exported_copies(files: list[Path]) -> list[Path]:
    """Return ``files`` without the content of our exports, unless no image would remain.

    An export holds copies of the images, and a split of its own. Its ``data.yaml`` remains.
    """
    exported_files = set()
    for directory in (x.parent for x in files if x.name == 'data.yaml' and _is_marked(x)):
        for split_list in filter(Path.is_file, (directory / 'train.txt', directory / 'val.txt')):
            images = [directory / line for line in read_text(split_list).splitlines()]
            exported_files |= {split_list, *images, *map(_find_label_file, images)}
    remaining = [path for path in files if path not in exported_files]
    return remaining if any(x.suffix.lower() in IMAGE_SUFFIXES for x in remaining) else files


def _is_marked(yaml_path: Path) -> bool:
    return bool(_EXPORT_MARK.search(read_head(yaml_path)))


def read_class_names(path: Path) -> dict[int, str]:
    """Read a file with one class name per line, or the ``names`` of a YAML file."""
    if path.suffix.lower() in ('.yaml', '.yml'):
        return _parse_names(_read_yaml(path), path)
    return dict(enumerate(line.strip() for line in read_text(path).strip().splitlines()))


def _find_undescribed_sources(
    index: ImageIndex, export_directories: Sequence[Path]
) -> Iterator[LabelSource]:
    names_files = [
        *(
            x
            for x in index.get_files('.txt', '.names', '.labels')
            if x.name.lower() in _NAMES_FILES
        ),
        *(x for x in index.get_files('.yaml', '.yml') if _NAMES_KEY.search(read_head(x))),
    ]
    groups: dict[Path | None, list[Path]] = {}
    nearest_names_files: dict[Path, Path | None] = {}
    for path in index.get_files('.txt'):
        if index.has_image(path.stem) and not any(map(path.is_relative_to, export_directories)):
            if path.parent not in nearest_names_files:
                nearest_names_files[path.parent] = _find_nearest_file(path, names_files)
            groups.setdefault(nearest_names_files[path.parent], []).append(path)
    for names_file, paths in groups.items():
        if not any(_LABEL_LINE.match(read_head(path)) for path in paths):
            continue
        if names_file is None:
            cause = (
                f'{paths[0]}: YOLO labels need class names. Add classes.txt, with one name per '
                'line, or data.yaml.'
            )
            yield make_unsupported_source('yolo', paths, cause)
            continue
        is_marked = _is_marked(names_file.with_name('data.yaml'))
        is_export = is_marked or _is_unmarked_export(names_file, paths, index)
        kind = SourceKind.PREDICTIONS if is_export else SourceKind.LABELS
        read = partial(_read_label_files, names_file, paths, index)
        yield LabelSource('yolo', _TITLE, [names_file, *paths], read, kind)


def _find_nearest_file(path: Path, candidates: Sequence[Path]) -> Path | None:
    """Return the candidate with the deepest common ancestor, preferring a parent directory's."""
    return max(
        candidates,
        key=lambda x: (len(os.path.commonpath([x, path])), path.is_relative_to(x.parent)),
        default=None,
    )


def _is_unmarked_export(names_file: Path, paths: Sequence[Path], index: ImageIndex) -> bool:
    """Return whether these are files of release 0.1, whose ``labels`` mirror the whole root."""
    directory = names_file.with_name('labels')
    stems = {str(image.with_suffix('')) for image in index.images}
    return names_file.name == 'classes.txt' and all(
        path.is_relative_to(directory)
        and str(index.root / path.relative_to(directory).with_suffix('')) in stems
        and _UNMARKED_EXPORT_LINES.fullmatch(read_head(path))
        for path in paths
    )


def _read_label_files(names_file: Path, paths: Sequence[Path], index: ImageIndex) -> Catalog:
    label_files: dict[Path, Path | None] = {}
    for path in paths:
        parts = index.get_parts(path.parent)
        near = [path.parent, _replace_last_part(path.parent, 'labels', 'images')]
        if 'labels' in parts:
            near.append(index.root.joinpath(*parts[parts.index('labels') + 1 :]))
        image = index.locate(path.stem, near)
        if (other := label_files.setdefault(image, path)) != path:
            raise InputError(f'{other} and {path} both label {image}. Keep one.')
    # YOLO omits the label file of an image without objects.
    for directory in dict.fromkeys([image.parent for image in label_files]):
        for image in index.directories.get(directory, ()):
            label_files.setdefault(image, None)
    return Catalog(_read_records(label_files, read_class_names(names_file), names_file))


def _read_dataset(path: Path, index: ImageIndex) -> Catalog:
    content = _read_yaml(path)
    names, records, notes = _parse_names(content, path), [], []
    for key, entries in content.items():
        if (split := parse_split_name(str(key))) is None or not entries:
            continue
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            images = _list_images(entry, str(content.get('path') or ''), path, index)
            label_files = {image: _find_label_file(image) for image in images}
            if any(label_files.values()):
                split_records = _read_records(label_files, names, path, 'kpt_shape' in content)
                records += [record._replace(split=split) for record in split_records]
                continue
            problem = f'{path}: "{key}: {entry}" has no {"label files" if images else "images"}.'
            if split is Split.TRAIN:
                raise InputError(problem)
            notes.append(problem)
    return Catalog(records, notes=notes)


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        # BaseLoader keeps class names such as "no" and "007" as they are written.
        content = yaml.load(read_text(path, _MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f'{path}: not valid YAML: {error}') from None
    if not isinstance(content, dict):
        raise InputError(f'{path}: not a YAML mapping')
    return {key: value for key, value in content.items() if value not in ('null', '~')}


def _parse_names(content: Mapping[Any, Any], path: Path) -> dict[int, str]:
    names = content.get('names')
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(name, str) for key, name in names.items()
    ):
        raise InputError(f'{path}: "names" must be a list of class names, or map indices to them')
    return {int(key): name for key, name in names.items()}


def _list_images(entry: str, prefix: str, yaml_path: Path, index: ImageIndex) -> list[Path]:
    """Return the images of a split's ``entry``: a directory, or a text file that lists them."""
    # ``prefix`` and absolute entries are often another computer's, and Roboflow's entries start
    # with a spurious "../". So the longest ending that exists in the data root is preferred.
    parts = Path(prefix.replace('\\', '/'), entry.replace('\\', '/')).parts
    entry_length = max(len(Path(entry).parts), 1)
    bases = (yaml_path.parent, index.root)
    candidates = [
        Path(os.path.normpath(base.joinpath(*parts[start:])))
        for start in range(max(len(parts), 1))
        for base in bases
        if start <= len(parts) - entry_length or re.match(r'\.\.|/|[a-zA-Z]:|data/', entry)
    ]
    inside = [x for x in candidates if x.is_relative_to(index.root)]
    target = next((x for x in (*inside, *candidates[:1]) if os.path.exists(x)), None)
    if target is None:
        return []
    if target.is_dir():
        return list(find_images(target))
    lines = filter(str.strip, read_text(target).splitlines())
    return [index.locate(line, (target.parent, yaml_path.parent)) for line in lines]


def _find_label_file(image: Path) -> Path | None:
    name = f'{image.stem}.txt'
    candidates = (_replace_last_part(image.parent, 'images', 'labels') / name, image.parent / name)
    return next(filter(os.path.isfile, candidates), None)


def _replace_last_part(directory: Path, old: str, new: str) -> Path:
    head, separator, tail = f'{directory.as_posix()}/'.rpartition(f'/{old}/')
    return Path(f'{head}/{new}/{tail}') if separator else directory


def _read_records(
    label_files: Mapping[Path, Path | None],
    names: Mapping[int, str],
    names_file: Path,
    has_keypoints: bool = False,
) -> list[Record]:
    records, problems, used_ids = [], [], set()
    for image, path in label_files.items():
        tags, instances = [], []
        for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
            if not line.strip():
                continue
            try:
                class_id, box = _parse_line(line, has_keypoints)
                if not names.get(class_id):
                    raise ValueError(f'{names_file.name} has no class {class_id}')
            except ValueError as error:
                problems.append(f'{path}, line {number}: {error}')
                continue
            used_ids.add(class_id)
            tags.append(names[class_id])
            if box is not None:
                instances.append(Instance(names[class_id], box))
        ground_truth = tuple(instances) if len(instances) == len(tags) else None
        records.append(Record(image, tuple(tags), ground_truth, declared_shape=NORMALIZED_SHAPE))
    raise_together('Labels that cannot be used', problems)
    check_distinct_names({key: names[key] for key in sorted(used_ids)}, names_file)
    return records


def _parse_line(line: str, has_keypoints: bool) -> tuple[int, tuple[float, ...] | None]:
    """Return the class index and the normalised corners, or None if there is no ground truth."""
    class_id, *values = map(float, line.split())
    if not class_id.is_integer():
        raise ValueError(f'the class index {class_id} is not an integer')
    values = values[:4] if has_keypoints else values
    # An odd count ends with a detector's confidence.
    if not values or (len(values) > 4 and len(values) % 2):
        return int(class_id), None
    if len(values) < 4:
        raise ValueError('expected "class x_center y_center width height", or a polygon')
    if not all(abs(value) <= _MAX_COORDINATE for value in values):
        raise ValueError('coordinates must be fractions of the image size, from 0 to 1')
    if len(values) == 4:
        x, y, width, height = values
        values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return int(class_id), tuple(min(max(value, 0.0), 1.0) for value in corners)
