"""A directory per class, possibly below split directories or ``images``."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ...utils.errors import InputError
from .catalog import NO_TAG, Catalog, Record, casefold_name
from .duplicates import compute_content_keys
from .image_index import ImageIndex
from .source import LabelSource
from .splits import Split, is_held_out

_NO_TAG_NAMES = (NO_TAG, 'no_label')
_UNLABELLED_NAMES = ('unlabeled', 'unlabelled')
_CONTAINER_NAMES = ('images', 'imgs', 'jpegimages')
# Dates, and the directories that cameras create.
_ALBUM_NAME = re.compile(r'(19|20)\d\d(\d\d){0,2}(\D.*)?|dcim|\d{3}[a-z_]{5}')


def find_class_directories(index: ImageIndex) -> Iterator[LabelSource]:
    """Yield the one source. Reading it raises if the images are not in class directories."""
    yield LabelSource('directories', 'class directories', [], partial(_read_catalog, index))


def has_plausible_classes(catalog: Catalog) -> bool:
    """Return whether the directories distinguish images, and are not albums named by date."""
    tag_sets = {frozenset(map(casefold_name, record.tags)) for record in catalog.records}
    names = frozenset().union(*tag_sets)
    return len(tag_sets) > 1 and not all(map(_ALBUM_NAME.fullmatch, names))


def _read_catalog(index: ImageIndex) -> Catalog:
    if not index.images:
        raise InputError('it holds no images.')
    class_names = dict(_assign_classes(index.images, 0, index))
    content_keys = compute_content_keys(map(str, class_names))
    records, copies = dict[object, Record](), []
    for image in filter(class_names.__contains__, index.images):
        # An image that was copied into two directories of one split has both tags.
        key = content_keys[str(image)], index.get_image_split(image) or Split.TRAIN
        record = records.setdefault(key, Record(image, ()))
        if record.path != image:
            copies.append(image)
        if casefold_name(class_names[image]) not in _NO_TAG_NAMES:
            records[key] = record._replace(tags=(*record.tags, class_names[image]))
    return Catalog(list(records.values()), copies=copies)


def _assign_classes(
    images: list[Path], depth: int, index: ImageIndex, is_held_out_split: bool = False
) -> Iterator[tuple[Path, str]]:
    """Yield each image's class. All ``images`` are below one directory, ``depth`` levels down."""
    children, loose_images, leaf_names = defaultdict(list), [], set()
    for image in images:
        parts = index.get_parts(image)[depth:]
        if len(parts) == 1:
            loose_images.append(image)
        elif casefold_name(parts[0]) not in _UNLABELLED_NAMES:
            children[parts[0]].append(image)
            if len(parts) == 2:
                leaf_names.add(parts[0])
    # A test split often comes without labels.
    if loose_images and not is_held_out_split:
        raise InputError(
            f'{len(loose_images)} images, such as {index.format_path(loose_images[0])}, are in no '
            f'class directory. Those with none of the classes go in "{NO_TAG}".'
        )
    splits = {name: index.parse_split(name) for name in children}
    has_held_out_split = any(map(is_held_out, splits.values()))
    # "train" is a class too, if it is among other classes.
    train_is_split = all(splits.values()) or (
        has_held_out_split and not any(splits[name] is Split.TRAIN for name in leaf_names)
    )
    has_train_split = train_is_split and Split.TRAIN in splits.values()
    for name, child_images in children.items():
        is_container = casefold_name(name) in _CONTAINER_NAMES
        if is_held_out(splits[name]) or (splits[name] and train_is_split):
            is_held_out_child = is_held_out_split or (is_held_out(splits[name]) and len(splits) > 1)
            yield from _assign_classes(child_images, depth + 1, index, is_held_out_child)
        elif has_train_split:
            continue
        elif len(children) == 1 and (is_container or _wraps_classes(child_images, depth, index)):
            yield from _assign_classes(child_images, depth + 1, index, is_held_out_split)
        elif is_container:
            raise InputError(
                f'"{name}" is beside other directories, but is no class name. Rename it, or give '
                'the directory that holds only the class directories with --data-root.'
            )
        else:
            yield from ((image, name) for image in child_images)


def _wraps_classes(images: list[Path], depth: int, index: ImageIndex) -> bool:
    """Return whether the only directory at ``depth`` holds directories instead of being a class.

    A split may hold a single class, so only a directory above the splits qualifies.
    """
    is_above_splits = not any(map(index.parse_split, index.get_parts(images[0])[:depth]))
    return is_above_splits and all(len(index.get_parts(image)) > depth + 2 for image in images)
