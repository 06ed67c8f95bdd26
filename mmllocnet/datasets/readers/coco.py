"""COCO JSON."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...utils.coco import PREDICTIONS_DESCRIPTION
from ...utils.errors import InputError
from ...utils.files import read_json
from .catalog import (
    Catalog,
    Instance,
    Record,
    casefold_name,
    check_distinct_names,
    parse_declared_shape,
)
from .image_index import ImageIndex
from .source import LabelSource, SourceKind, read_head
from .splits import is_held_out

_COCO_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')
_COCO_HEAD = re.compile(r'"(images|annotations)"\s*:\s*\[\s*\{[^{}]*"(file_name|image_id)"')


def find_coco_sources(index: ImageIndex) -> Iterator[LabelSource]:
    """Yield a source for each COCO file."""
    for path in index.get_files('.json'):
        head, split = read_head(path), index.get_file_split(path)
        if not (head.lstrip().startswith('{') and _COCO_KEY.search(head)):
            continue
        locate = partial(index.locate, near=_find_image_directories(path, index))
        try:
            content = read_json(path)
        except (InputError, RecursionError):
            # A truncated COCO file must be reported. Other invalid JSON is unrelated.
            if _COCO_HEAD.search(head):
                kind = SourceKind.LABELS
                if PREDICTIONS_DESCRIPTION in head:
                    kind = SourceKind.PREDICTIONS
                read = partial(read_coco, path, locate)
                yield LabelSource('coco', 'a COCO dataset', [path], read, kind, split)
            continue
        if not {'images', 'categories'} <= content.keys():
            continue
        # COCO's own test split lists images alone.
        if 'annotations' in content or not is_held_out(split):
            kind = (
                SourceKind.PREDICTIONS if _holds_predictions(content, path) else SourceKind.LABELS
            )
            read = partial(_read_used_classes, content, path, locate)
            yield LabelSource('coco', 'a COCO dataset', [path], read, kind, split)


def read_coco(path: Path, locate: Callable[[str], Path]) -> Catalog:
    """Read a COCO file. Predictions, and annotations without a ``bbox``, give tags alone.

    Args:
        locate: Maps an image's ``file_name`` to its path.
    """
    try:
        return _parse_coco(read_json(path), path, locate)
    except RecursionError:
        raise InputError(f'{path}: not a COCO file: it is nested too deeply') from None


def _read_used_classes(content: Any, path: Path, locate: Callable[[str], Path]) -> Catalog:
    # Labelling tools list categories that they never use.
    return Catalog(_parse_coco(content, path, locate).records)


def _find_image_directories(path: Path, index: ImageIndex) -> list[Path]:
    """Return the directories that the names in a COCO file may be relative to."""
    subset, split = path.stem.removeprefix('instances_'), index.get_file_split(path)
    bases = (path.parent, path.parent.parent, index.root)
    named = [base / name for base in bases for name in (subset, f'images/{subset}', 'images')]
    existing = (x for x in named if x.is_relative_to(index.root) and x.is_dir())
    return list(dict.fromkeys((path.parent, *existing, *index.get_split_directories(split))))


def _holds_predictions(content: dict[str, Any], path: Path) -> bool:
    annotations, info = content.get('annotations'), content.get('info')
    scores = [
        annotation['score']
        for annotation in (annotations if isinstance(annotations, list) else ())
        if isinstance(annotation, dict) and annotation.get('score') is not None
    ]
    # Ground truth may have scores, if all are 1: some labelling tools write them.
    if any(score != 1 for score in scores):
        return True
    is_marked = isinstance(info, dict) and info.get('description') == PREDICTIONS_DESCRIPTION
    # Release 0.1 marked its demo's ground truth too.
    return is_marked and not (scores and path.name in ('train.json', 'val.json'))


def _parse_coco(content: Any, path: Path, locate: Callable[[str], Path]) -> Catalog:
    try:
        names = {category['id']: str(category['name']) for category in content['categories']}
        by_image: dict[Any, list[Any]] = {image['id']: [] for image in content['images']}
        if len(by_image) != len(content['images']):
            raise InputError(f'{path}: two images have the same id')
        for annotation in content['annotations']:
            for key, ids in (('category_id', names), ('image_id', by_image)):
                if annotation[key] not in ids:
                    raise InputError(
                        f'{path}: an annotation has the unknown {key} {annotation[key]!r}'
                    )
            by_image[annotation['image_id']].append(annotation)
        # Roboflow adds an unused category that may be named like a class.
        used_ids = {annotation['category_id'] for annotation in content['annotations']}
        check_distinct_names({key: names[key] for key in sorted(used_ids)}, path)
        records = [
            _make_record(locate(image['file_name']), image, by_image[image['id']], names)
            for image in content['images']
        ]
        classes = {casefold_name(names[key]): names[key] for key in sorted(names)}
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f'{path}: not a COCO file: {error} is missing') from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f'{path}: not a COCO file: {error}') from None
    if _holds_predictions(content, path):
        records = [record._replace(instances=None) for record in records]
    return Catalog(records, tuple(classes.values()))


def _make_record(
    path: Path, image: dict[str, Any], annotations: list[Any], names: dict[Any, str]
) -> Record:
    tags = tuple(names[annotation['category_id']] for annotation in annotations)
    instances = []
    for name, annotation in zip(tags, annotations):
        if not annotation.get('bbox'):
            return Record(path, tags, None, image['id'])
        x, y, width, height = map(float, annotation['bbox'])
        if not math.isfinite(x + y + width + height):
            raise ValueError(f'image {image["id"]} has the bbox {annotation["bbox"]}')
        is_crowd = bool(annotation.get('iscrowd'))
        instances.append(Instance(name, (x, y, x + width, y + height), is_crowd))
    shape = parse_declared_shape(image.get('height'), image.get('width'))
    return Record(path, tags, tuple(instances), image['id'], shape)
