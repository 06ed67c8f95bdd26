"""PASCAL VOC XML."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from ...utils.errors import InputError, raise_together
from ...utils.files import read_text
from .catalog import Catalog, Instance, Record, casefold_name, parse_declared_shape
from .image_index import ImageIndex
from .source import LabelSource, SourceKind, read_head

VOC_CLASSES = (
    *('aeroplane', 'bicycle', 'bird', 'boat', 'bottle', 'bus', 'car', 'cat', 'chair', 'cow'),
    *('diningtable', 'dog', 'horse', 'motorbike', 'person', 'pottedplant', 'sheep', 'sofa'),
    *('train', 'tvmonitor'),
)

_ROOT_ELEMENT = re.compile(r'(\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^>]*>)*<annotation[\s>/]', re.S)
_EXPORT_MARK = re.compile(r'<annotation>\s*mmllocnet\s*</annotation>')
# Release 0.1 exported no mark, but exactly these elements with this indentation. Labelling
# tools add others when they save a file.
_UNMARKED_EXPORT = re.compile(
    r'<annotation>\n  <folder( />|>.*)\n  <filename>.*\n  <size>\n(    <.*\n){3}  </size>\n'
    r'(</annotation>\n|  <object>\n    <name>.*\n    <pose>Unspecified</pose>\n'
    r'    <truncated>0</truncated>\n    <difficult>0</difficult>\n    <bndbox>\n)'
)


def find_voc_sources(index: ImageIndex) -> Iterator[LabelSource]:
    """Yield a source for the user's XML files, and one for those that we exported."""
    paths_by_kind = defaultdict(list)
    for path in index.get_files('.xml'):
        head = read_head(path)
        is_empty_annotation = not head.strip() and index.has_image(path.stem)
        if _ROOT_ELEMENT.match(head) or is_empty_annotation:
            is_export = _EXPORT_MARK.search(head) or _UNMARKED_EXPORT.match(head)
            paths_by_kind[SourceKind.PREDICTIONS if is_export else SourceKind.LABELS].append(path)
    for kind, paths in paths_by_kind.items():
        yield LabelSource('voc', 'a VOC dataset', paths, partial(_read_files, paths, index), kind)


def read_voc(
    directory: Path, splits: Sequence[str], classes: Sequence[str], private_split: str | None = None
) -> Catalog:
    """Read ``splits`` of a directory such as ``VOCdevkit/VOC2007``, with only these ``classes``.

    If any XML file of ``private_split`` is missing, none is read and its images have no labels:
    the files in the test archive of VOC 2012 are for other tasks, and omit most objects.
    """
    known_classes, records, problems = set(map(casefold_name, classes)), [], []
    for split in splits:
        lines = read_text(directory / 'ImageSets' / 'Main' / f'{split}.txt').splitlines()
        names = list(filter(None, map(str.strip, lines)))
        paths = [directory / 'Annotations' / f'{name}.xml' for name in names]
        images = [directory / 'JPEGImages' / f'{name}.jpg' for name in names]
        if split == private_split and not all(path.is_file() for path in paths):
            records += [Record(image, ()) for image in images]
            continue
        for path, image in zip(paths, images):
            try:
                annotation = _parse_xml(path)
                record = _make_record(annotation, image)
            except InputError as error:
                problems.append(f'{path}: {error}')
                continue
            is_export = annotation.findtext('source/annotation') == 'mmllocnet'
            records.append(record._replace(instances=None) if is_export else record)
            unknown = {tag for tag in record.tags if casefold_name(tag) not in known_classes}
            problems += [f'{path}: unknown class "{tag}"' for tag in sorted(unknown)]
    raise_together('Annotations that cannot be used', problems)
    return Catalog(records, tuple(classes))


def _read_files(paths: Sequence[Path], index: ImageIndex) -> Catalog:
    records, problems = [], []
    for path in paths:
        try:
            annotation = _parse_xml(path)
            record = _make_record(annotation, _locate_image(annotation, path, index))
            records.append(record._replace(split=index.get_image_split(path)))
        except InputError as error:
            problems.append(f'{path}: {error}')
    raise_together('Annotations that cannot be used', problems)
    return Catalog(records)


def _locate_image(annotation: ElementTree.Element, path: Path, index: ImageIndex) -> Path:
    # Beside the XML file, in a parallel directory, or at the same path without its top directory.
    directory, inner_parts = path.parent, index.get_parts(path)[1:-1]
    near = [
        directory,
        directory.parent / 'JPEGImages',
        directory.parent / 'images',
        *(index.root.joinpath(top, *inner_parts) for top in ('', 'images', 'JPEGImages')),
    ]
    # The <filename> element goes stale when files are renamed.
    name = path.stem if index.has_image(path.stem, near) else annotation.findtext('filename')
    return index.locate(name or path.stem, near)


def _parse_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except OSError as error:
        raise InputError(error.strerror) from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f'not valid XML: {error}') from None


def _make_record(annotation: ElementTree.Element, image: Path) -> Record:
    """Return the record of a parsed XML file. Objects without a ``bndbox`` give a tag alone."""
    tags, instances = [], []
    for element in annotation.findall('object'):
        name = element.findtext('name', '').strip()
        if not name:
            raise InputError('an object has no name')
        tags.append(name)
        if (box := element.find('bndbox')) is not None:
            edges = [box.findtext(edge, '') for edge in ('xmin', 'ymin', 'xmax', 'ymax')]
            try:
                x1, y1, x2, y2 = map(float, edges)
            except ValueError:
                raise InputError(f'the box of "{name}" is not numeric: {edges}') from None
            is_difficult = casefold_name(element.findtext('difficult', '')) in ('1', 'true')
            # VOC counts pixels from 1, and includes the last.
            instances.append(Instance(name, (x1 - 1, y1 - 1, x2, y2), is_difficult))
    if len(instances) < len(tags):
        return Record(image, tuple(tags))
    shape = parse_declared_shape(*map(annotation.findtext, ('size/height', 'size/width')))
    return Record(image, tuple(tags), tuple(instances), declared_shape=shape)
