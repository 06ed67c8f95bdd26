"""Files that appear to label the images in a format that no layout reads."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ...utils.errors import InputError
from ...utils.files import read_json
from .image_index import ImageIndex
from .rows import JSON_SUFFIXES, has_table_header
from .source import LABEL_WORD, LabelSource, make_unsupported_source, read_head

_TEXT_SUFFIXES = ('.csv', '.tsv', '.txt', '.xml', *JSON_SUFFIXES)
_BINARY_SUFFIXES = ('.xlsx', '.xls', '.ods', '.parquet')
_UNRELATED_NAME = re.compile(
    r'readme|licen[cs]e|credit|attribution|checksum|md5|sha\d|urls|submission|\blogs?\b', re.I
)


def find_unknown_files(index: ImageIndex, known_files: Collection[Path]) -> Iterator[LabelSource]:
    """Yield an unsupported source for the first such file that is not among ``known_files``."""
    # A training run's files name images and classes.
    work_directories = {path.parent for path in index.get_files('.pth')} - {index.root}
    for path in index.get_files(*_BINARY_SUFFIXES, *_TEXT_SUFFIXES):
        is_known = path in known_files or not work_directories.isdisjoint(path.parents)
        if not is_known and _appears_to_hold_labels(path, index):
            cause = (
                f'{path} appears to label the images, but is empty or in an unsupported format. '
                'Save the labels as a CSV table with the header "image,tags".'
            )
            yield make_unsupported_source('', [path], cause, index.get_file_split(path))
            return


def describe_invalid_json(index: ImageIndex) -> list[str]:
    """Return the error of the first invalid JSON file, which may be why no labels were found."""
    for path in index.get_files('.json'):
        try:
            read_json(path)
        except InputError as error:
            return [str(error)]
        except RecursionError:
            continue
    return []


def _appears_to_hold_labels(path: Path, index: ImageIndex) -> bool:
    if path.suffix.lower() in _BINARY_SUFFIXES:
        return bool(LABEL_WORD.search(path.stem))
    if _UNRELATED_NAME.search(path.stem):
        return False
    head = read_head(path)
    # A failed export leaves an empty table.
    if not head.strip():
        return path.suffix.lower() != '.txt' and bool(LABEL_WORD.search(path.stem))
    # The table layout has examined these. A plain list of images has no labels.
    if has_table_header(path, head) or all(map(index.has_image, head.splitlines()[:3])):
        return False
    if path.suffix.lower() in ('.csv', '.tsv'):
        first_cells = (re.split(r'[,;\t]', line)[0] for line in head.splitlines()[:20])
        has_label_word = LABEL_WORD.search(f'{path.stem} {head[:200]}')
        if has_label_word and any(map(index.has_image, first_cells)):
            return True
    # A sidecar, such as LabelMe's, is named after its image.
    if index.has_image(path.stem):
        return bool(LABEL_WORD.search(head))
    if path.suffix.lower() in JSON_SUFFIXES and not LABEL_WORD.search(f'{path.stem} {head}'):
        # Logs name images too, but not as keys.
        return index.is_mentioned_in(' '.join(re.findall(r'"([^"\n]{1,255})"\s*:', head)))
    return index.is_mentioned_in(head)
