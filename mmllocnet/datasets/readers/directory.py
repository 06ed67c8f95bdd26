"""Reading a user's own data root, in whichever layout it has, and dividing it into splits."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ...utils.errors import InputError
from ...utils.files import PathLike
from ...utils.walk import walk_files
from .catalog import Catalog, Record, casefold_name, collect_classes
from .image_index import ImageIndex
from .selection import LAYOUTS, describe_source, format_option, select_sources
from .source import LabelSource, SourceKind
from .split_lists import read_split_lists
from .splits import Split, is_held_out
from .yolo import remove_exported_copies


def read_directory(root: Path, held_out: bool = False, layout: PathLike | None = None) -> Catalog:
    """Read the training images of a data root. The classes are always the training images'.

    Args:
        held_out: Read the validation split instead, or else the test split, if there is one.
        layout: A key of ``LAYOUTS`` or the path of a label file. By default it is detected.
    """
    if not root.is_dir():
        raise InputError(
            f'{root}: no such directory. Give the directory of your images with --data-root.'
        )
    choice = _parse_layout(layout, root)
    index = ImageIndex(root, _list_files(root, choice))
    split_lists = read_split_lists(index)
    sources, unused_sources = select_sources(index, choice, split_lists)
    records, notes = _assign_splits(sources, split_lists.values(), index)
    train_records, held_out_records = _partition_records(records, index)

    training_sources = [x for x in sources if not is_held_out(x.split)] or sources
    declared_classes = [name for source in training_sources for name in source.catalog.classes]
    classes = collect_classes([*declared_classes, *(t for x in train_records for t in x.tags)])
    notes += _describe_unknown_classes(held_out_records, classes)
    notes += [note for source in sources for note in source.catalog.notes]
    notes += _describe_sources(sources, unused_sources, index)
    notes += _describe_unused_images(records, sources, index)

    description = (
        f'{describe_source(training_sources[0], index)}: {len(train_records)} images to train, '
        f'{len(held_out_records)} held out, {len(classes)} classes'
    )
    if test_count := len(records) - len(train_records) - len(held_out_records):
        description += f' (unused test split: {test_count})'
    records = held_out_records if held_out and held_out_records else train_records
    return Catalog(records, classes, notes, description)


def _parse_layout(layout: PathLike | None, root: Path) -> str | Path | None:
    """Return ``layout`` as a key of ``LAYOUTS``, or as the absolute path of a file."""
    if layout is None or (isinstance(layout, str) and layout in LAYOUTS):
        return layout
    path = Path(str(layout)).expanduser()
    for candidate in (root / path, path):
        if os.path.isfile(candidate):
            return Path(os.path.abspath(candidate))
    raise InputError(f'layout="{layout}" is neither a label file nor one of {", ".join(LAYOUTS)}.')


def _list_files(root: Path, choice: str | Path | None) -> list[Path]:
    files = remove_exported_copies(list(walk_files(root)))
    # The chosen file may be outside the root, or one that the walk skips.
    return [*files, choice] if isinstance(choice, Path) and choice not in files else files


def _assign_splits(
    sources: Sequence[LabelSource], split_lists: Iterable[Mapping[Path, Split]], index: ImageIndex
) -> tuple[list[Record], list[str]]:
    """Return one record per image, each with its split, and notes.

    The split is the first that is stated by the labels, a split list, the label file's name or
    the image's directories. An image that is in several splits is held out.
    """
    listed_splits: dict[Path, Split] = {}
    for splits in split_lists:
        listed_splits |= {x: max(y, listed_splits.get(x, y)) for x, y in splits.items()}
    has_train_list = Split.TRAIN in listed_splits.values()
    records: dict[Path, Record] = {}
    training_records: dict[Path, Record] = {}
    for source in sources:
        for record in source.catalog.records:
            split = record.split or listed_splits.get(record.path) or source.split
            split = split or index.get_image_split(record.path)
            if split is None and has_train_list and record.path in index:
                continue
            record = record._replace(split=split or Split.TRAIN)
            if record.split is Split.TRAIN:
                training_records.setdefault(record.path, record)
            first = records.setdefault(record.path, record)
            records[record.path] = max(first, record, key=lambda x: x.split or 0)
    overlap_count = sum(is_held_out(records[path].split) for path in training_records)
    if overlap_count == len(training_records) > 0:
        # As in "train: images" with "val: images", which YOLO requires if there is no split.
        note = 'The held-out split repeats the training images, so they are not held out.'
        return list((records | training_records).values()), [note]
    note = f'{overlap_count} training images are also held out, and are not trained on.'
    return list(records.values()), [note] if overlap_count else []


def _partition_records(
    records: list[Record], index: ImageIndex
) -> tuple[list[Record], list[Record]]:
    """Return the records to train on, and those to evaluate on."""
    train, test, val = ([x for x in records if x.split is split] for split in Split)
    if train:
        return train, val or test
    if (val and test) or (records and index.get_split_directories(Split.TRAIN)):
        raise InputError(f'{index.root} has held-out images, but no training images with labels.')
    # A single split is the whole dataset, whatever its name.
    return records, []


def _describe_unknown_classes(records: Sequence[Record], classes: Sequence[str]) -> list[str]:
    known_classes = set(map(casefold_name, classes))
    names = collect_classes(
        t for x in records for t in x.tags if casefold_name(t) not in known_classes
    )
    return [f'Classes that only held-out images have are not used: {names[:5]}'] if names else []


def _describe_unused_images(
    records: Sequence[Record], sources: Sequence[LabelSource], index: ImageIndex
) -> list[str]:
    used_images = {record.path for record in records}.union(*(x.catalog.copies for x in sources))
    images = [image for image in index.images if image not in used_images]
    if not images:
        return []
    return [
        f'{len(images)} images are not listed, and not used: {index.format_path(images[0])}, ...'
    ]


def _describe_sources(
    sources: Sequence[LabelSource], unused_sources: Sequence[LabelSource], index: ImageIndex
) -> list[str]:
    notes = [
        f'The boxes in {index.format_path(source.paths[0])} are predictions, so only their '
        'classes are used, as tags.'
        for source in sources
        if source.kind is SourceKind.PREDICTIONS
    ]
    reasons = {
        SourceKind.PREDICTIONS: 'It holds predictions.',
        SourceKind.UNSUPPORTED: 'It cannot be read as labels.',
    }
    for source in unused_sources:
        reason = reasons.get(source.kind, f'To use it, pass {format_option(source, index)}.')
        notes.append(f'Not used: {describe_source(source, index)}. {reason}')
    return notes
