"""Choosing the sources of a data root's labels, among all that the layouts detect."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NoReturn

from ...utils.errors import InputError
from .catalog import casefold_name
from .class_directories import find_class_directories, has_plausible_classes
from .coco import find_coco_sources
from .image_index import ImageIndex
from .imagenet import find_imagenet_sources
from .keywords import find_keyword_sources
from .source import LabelSource, SourceKind
from .splits import Split, is_held_out, remove_split_words
from .table import SPACED_LAYOUT, find_table_sources, is_default_table
from .unknown_files import describe_invalid_json, find_unknown_files
from .voc import find_voc_sources
from .yolo import find_yolo_sources

SourceFinder = Callable[[ImageIndex], Iterable[LabelSource]]

# Of sources that agree on the tags, the first is used, so the layouts with boxes come first.
_FILE_LAYOUTS: dict[str, SourceFinder] = {
    'coco': find_coco_sources,
    'voc': find_voc_sources,
    'yolo': find_yolo_sources,
    'imagenet': find_imagenet_sources,
    'table': find_table_sources,
}
LAYOUTS: dict[str, SourceFinder] = {
    **_FILE_LAYOUTS,
    SPACED_LAYOUT: partial(find_table_sources, split_on_spaces=True),
    'keywords': find_keyword_sources,
    'directories': find_class_directories,
}


def select_sources(
    index: ImageIndex, choice: str | Path | None, split_lists: Collection[Path]
) -> tuple[list[LabelSource], list[LabelSource]]:
    """Return the sources to use, and those that were detected but are not used.

    Args:
        choice: A key of ``LAYOUTS``, a label file, or None to detect the layout.
        split_lists: Files that are known to hold no labels.

    Raises:
        InputError: There are no labels, or there are two readings that differ.
    """
    if isinstance(choice, str):
        detected = list(LAYOUTS[choice](index))
        if not detected:
            raise InputError(f'{index.root} has no labels in the layout "{choice}".')
        return _select_label_files(detected, index) or detected[:1], []
    detected = [source for find in _FILE_LAYOUTS.values() for source in find(index)]
    if choice is not None:
        return _select_by_path(detected, choice, index), []
    known_files = {*split_lists, *(path for source in detected for path in source.paths)}
    detected += find_unknown_files(index, known_files)
    selected = _detect_sources(detected, index)
    return selected, [source for source in detected if source not in selected]


def describe_source(source: LabelSource, index: ImageIndex) -> str:
    """Return the source's title and its first label file."""
    if not source.paths:
        return source.title
    ellipsis = ', ...' if len(source.paths) > 1 else ''
    return f'{source.title} ({index.format_path(source.paths[0])}{ellipsis})'


def format_option(source: LabelSource, index: ImageIndex) -> str:
    """Return the command-line option that selects ``source``."""
    has_one_file = source.paths and source.layout != 'voc'
    value = index.format_path(source.paths[0]) if has_one_file else source.layout
    return f'--layout "{value}"' if ' ' in value else f'--layout {value}'


def _select_by_path(
    detected: list[LabelSource], path: Path, index: ImageIndex
) -> list[LabelSource]:
    """Return the source of ``path``, with the files of its other splits."""
    chosen = next((source for source in detected if path in source.paths), None)
    if chosen is None:
        raise InputError(
            f'{path} is not a label file for the images in {index.root}. A table needs the header '
            '"image,tags", or "image" and a column for each class.'
        )
    siblings = [x for x in detected if (x.layout, x.kind) == (chosen.layout, chosen.kind)]
    family = [x for x in siblings if _get_family(x, index) == _get_family(chosen, index)]
    if len(family) == 1:
        family += [x for x in siblings if is_held_out(x.split) and x.split != chosen.split]
    _check_agreement(family, index)
    return family


def _detect_sources(detected: list[LabelSource], index: ImageIndex) -> list[LabelSource]:
    """Return the sources to use. A source that is found here is appended to ``detected``."""
    (directories,) = find_class_directories(index)
    label_files = _select_label_files(detected, index, directories)
    if any(is_default_table(source.paths[0], index.root) for source in label_files):
        return label_files
    training_files = [source for source in label_files if not is_held_out(source.split)]
    if training_files:
        if _is_plausible(directories):
            if _competes_with(directories, label_files):
                _refuse_readings(training_files[0], directories, index)
            if not _collect_tags(directories) <= _collect_tags(training_files[0]):
                detected.append(directories)
        return label_files

    unsupported = [source for source in detected if source.kind is SourceKind.UNSUPPORTED]
    if blocking := [x for x in unsupported if not is_held_out(x.split)]:
        _read_source(blocking[0], index, directories)
    keywords = next(find_keyword_sources(index), None)
    if _is_plausible(directories):
        if keywords is not None:
            detected.append(keywords)
            if _keywords_compete_with(keywords, directories):
                _refuse_readings(keywords, directories, index)
        # Labels for held-out images complement class directories.
        return [*label_files, directories]
    if keywords is not None:
        return [*label_files, keywords]
    return label_files or _select_last_resort(detected, directories, index)


def _select_label_files(
    detected: list[LabelSource], index: ImageIndex, directories: LabelSource | None = None
) -> list[LabelSource]:
    """Return the user's label files that no other takes precedence over, if they agree."""
    sources = [source for source in detected if source.kind is SourceKind.LABELS]
    held_out = [source for source in sources if is_held_out(source.split)]
    sources = [source for source in sources if source not in held_out]
    if tables := [x for x in sources if x.paths and is_default_table(x.paths[0], index.root)]:
        sources, directories = tables, None
    if any(source.layout == 'coco' for source in sources):
        sources = [source for source in sources if source.layout != 'voc']
    # train.json takes precedence over all.json.
    split_layouts = {source.layout for source in sources if source.split is Split.TRAIN}
    sources = [x for x in sources if x.split is Split.TRAIN or x.layout not in split_layouts]
    for source in (*sources, *held_out):
        _read_source(source, index, directories)
    _check_agreement([*sources, *held_out], index)
    return [*sources, *held_out]


def _select_last_resort(
    detected: list[LabelSource], directories: LabelSource, index: ImageIndex
) -> list[LabelSource]:
    """Return predictions, or class directories with implausible names."""
    predictions = [source for source in detected if source.kind is SourceKind.PREDICTIONS]
    predictions = sorted(predictions, key=lambda source: is_held_out(source.split))[:1]
    try:
        directory_classes = _collect_tags(directories)
    except InputError as error:
        if predictions or detected:
            return predictions or detected[:1]
        lines = [f'{index.root} has no label files or keywords, and {error}']
        raise InputError('\n'.join([*lines, *describe_invalid_json(index)])) from None
    if predictions and directory_classes.isdisjoint(_collect_tags(predictions[0])):
        return predictions
    return [directories]


def _read_source(source: LabelSource, index: ImageIndex, directories: LabelSource | None) -> None:
    """Read ``source``. If that fails, name the class directories as the alternative."""
    try:
        _ = source.catalog
    except InputError as error:
        if directories is None or not _is_plausible(directories):
            raise
        option = format_option(directories, index)
        raise InputError(f'{error}\nTo use the class directories instead, pass {option}.') from None


def _is_plausible(directories: LabelSource) -> bool:
    try:
        return has_plausible_classes(directories.catalog)
    except InputError:
        return False


def _get_tags(source: LabelSource) -> dict[Path, frozenset[str]]:
    return {x.path: frozenset(map(casefold_name, x.tags)) for x in source.catalog.records}


def _collect_tags(source: LabelSource) -> frozenset[str]:
    return frozenset().union(*_get_tags(source).values())


def _get_family(source: LabelSource, index: ImageIndex) -> str:
    """Return what the paths of one dataset's splits have in common."""
    return remove_split_words(index.format_path(source.paths[0])).replace('_', '').replace('-', '')


def _check_agreement(sources: Sequence[LabelSource], index: ImageIndex) -> None:
    """Refuse sources for one split, unless they have equal tags or are parts of one dataset.

    Parts, such as each directory's ``metadata.csv``, have one file name or are named as splits.
    """
    tags = {source: _get_tags(source) for source in sources}
    for first, second in combinations(sources, 2):
        if (first.split or Split.TRAIN) != (second.split or Split.TRAIN):
            continue
        common_images = tags[first].keys() & tags[second].keys()
        if any(tags[first][image] != tags[second][image] for image in common_images):
            _refuse_readings(first, second, index)
        names = {remove_split_words(source.paths[0].name) for source in (first, second)}
        if len(names) == 1 or (first.split and second.split and not common_images):
            continue
        for source, other in ((first, second), (second, first)):
            # One layout may have a file per split, or omit the images without tags.
            parts = [tags[x] for x in sources if x.layout == other.layout and x is not source]
            if any(y and all(x not in part for part in parts) for x, y in tags[source].items()):
                _refuse_readings(first, second, index)


def _competes_with(directories: LabelSource, label_files: Sequence[LabelSource]) -> bool:
    """Return whether the label files omit most images, or contradict their directories."""
    directory_tags = _get_tags(directories)
    tags = {image: x for source in label_files for image, x in _get_tags(source).items()}
    if len(directory_tags.keys() & tags.keys()) < len(directory_tags) / 2:
        return True
    # Box annotations are finer than directories, and may lack the directory's class.
    if all(source.layout in ('coco', 'voc') for source in label_files):
        return False
    classes = frozenset().union(*tags.values())
    return any((directory_tags.get(image, x) & classes) - x for image, x in tags.items())


def _keywords_compete_with(keywords: LabelSource, directories: LabelSource) -> bool:
    """Return whether most images have other keywords. Downloaded ones often have a few."""
    directory_tags = _get_tags(directories)
    try:
        tags = {image: x for image, x in _get_tags(keywords).items() if x}
    except InputError:
        return False
    is_equal = all(directory_tags.get(image, x) == x for image, x in tags.items())
    return len(tags) >= len(directory_tags) / 2 and not is_equal


def _refuse_readings(first: LabelSource, second: LabelSource, index: ImageIndex) -> NoReturn:
    readings = [
        f'{describe_source(source, index)}, with {len(source.catalog.records)} images and the '
        f'classes {sorted(_collect_tags(source))[:5]}: pass {format_option(source, index)}'
        for source in (first, second)
    ]
    raise InputError('\n  '.join([f'{index.root} has two readings that differ:', *readings]))
