"""Tag tables: an image column, and either tags or a 0/1 column per class."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import InputError, raise_together
from .catalog import NO_TAG, Catalog, Record, casefold_name, collect_classes, normalize_name
from .image_index import ImageIndex
from .rows import (
    GENERIC_IMAGE_COLUMNS,
    JSON_SUFFIXES,
    TAG_COLUMN,
    Row,
    Table,
    has_table_header,
    read_rows,
)
from .source import LABEL_WORD, LabelSource, make_unsupported_source, read_head
from .splits import Split, parse_split_name

SPACED_LAYOUT = 'table-spaces'

_SPLIT_COLUMN = re.compile(r'(data ?)?(split|subset|set|partition|usage)|is[ _]?(val(id)?|test)')
_REMARK_COLUMN = re.compile(
    r'notes?|remarks?|comments?|description|(image[ _-]?)?id|index|unnamed: \d+|text|caption|'
    r'width|height|size|date(time)?|time(stamp)?|url|source|licen[cs]e|author|photographer|camera'
)
_LABEL_STUDIO_COLUMNS = {
    *('annotation_id', 'annotator', 'created_at', 'updated_at', 'lead_time', 'agreement'),
}
# The keys under which Label Studio and Hugging Face nest class names.
_NESTED_TAG_KEY = re.compile(rf'{TAG_COLUMN.pattern}|\w+labels|category_ids?|name|result|value')
_TAG_SEPARATOR = re.compile(r'[,;|\t\n]')
_YES = re.compile(r'1([.,]0+)?(e\+0+)?|true|yes|y|x')
_NO = re.compile(r'(0([.,]0+)?(e\+0+)?|false|no|n)?')
_PROBED_ROW_COUNT = 1000


class _UnusableTableError(Exception):
    """A table may hold labels, but cannot be read as a tag table."""


class _Columns(NamedTuple):
    """The column indices by role. ``others`` are the classes if there are no ``tags``."""

    tags: list[int]
    others: list[int]
    split: int | None


def find_table_sources(index: ImageIndex, split_on_spaces: bool = False) -> Iterator[LabelSource]:
    """Yield a source for each table that labels images of the data root."""
    layout = SPACED_LAYOUT if split_on_spaces else 'table'
    for path in index.get_files('.csv', '.tsv', '.txt', *JSON_SUFFIXES):
        if not (is_default := is_default_table(path, index.root)) and not _may_be_table(
            path, index
        ):
            continue
        split = index.get_file_split(path)
        near = [path.parent, *index.get_split_directories(split)]
        locators = {
            x: partial(index.locate, near=[*near, *index.get_split_directories(x)]) for x in Split
        }
        read = partial(
            read_table, path, partial(index.locate, near=near), split_on_spaces, locators
        )
        try:
            is_source = is_default or _labels_images(path, index, near)
        except _UnusableTableError as error:
            yield make_unsupported_source(layout, [path], str(error), split)
            continue
        if is_source:
            yield LabelSource(layout, 'a tag table', [path], read, split=split)


def _may_be_table(path: Path, index: ImageIndex) -> bool:
    # Kaggle's sample submission has the form of a tag table.
    if 'submission' in path.name.lower():
        return False
    head = read_head(path)
    if path.suffix.lower() == '.txt' and not index.is_mentioned_in(head):
        return False
    return has_table_header(path, head)


def _labels_images(path: Path, index: ImageIndex, near: Sequence[Path]) -> bool:
    """Return whether the table at ``path`` is a tag table for the images, even an invalid one.

    Raises:
        _UnusableTableError: It may be one, but its images or its tag column cannot be identified.
    """
    try:
        table = read_rows(path)
    except InputError:
        head = read_head(path)
        return index.is_mentioned_in(head) or bool(re.search(r'(?i)\b(tag|label)s?\b', head[:200]))
    columns = _classify_columns(table)
    rows = table.rows[:: len(table.rows) // _PROBED_ROW_COUNT + 1]
    names = [row.cells[table.image_column] for row in rows]
    has_images = any(index.has_image(name, near) for name in names)
    if casefold_name(table.header[table.image_column]) in GENERIC_IMAGE_COLUMNS:
        # A list of classes has such a header too, but no repeated tag.
        is_class_list = not any(_is_categorical(table, x) for x in columns.tags or columns.others)
        return has_images and (not is_class_list or index.is_mentioned_in(' '.join(names)))
    if not has_images and columns.tags:
        raise _UnusableTableError(
            f'{path} lists none of the images in {index.root}. Its first rows: {names[:3]}'
        )
    if not has_images or columns.tags or _has_class_columns(table, columns.others):
        return has_images
    # Logs are often JSON Lines that name images.
    may_be_log = path.suffix.lower() in JSON_SUFFIXES and not LABEL_WORD.search(path.stem)
    headers = [table.header[x] for x in columns.others if _is_categorical(table, x)]
    if headers and not may_be_log:
        raise _UnusableTableError(
            f'{path}: if the column "{headers[0]}" lists tags, call it "tags".'
        )
    return False


def is_default_table(path: Path, root: Path) -> bool:
    """Return whether ``path`` is the table that takes precedence over all other labels."""
    return path.parent == root and casefold_name(path.name) in ('tags.csv', 'tags.tsv')


def read_table(
    path: Path,
    locate: Callable[[str], Path],
    split_on_spaces: bool = False,
    locate_by_split: Mapping[Split, Callable[[str], Path]] | None = None,
) -> Catalog:
    """Read a tag table. An image has a record for each split that it is listed in.

    Args:
        locate: Maps an image's name to its path.
        split_on_spaces: Spaces separate tags, as ``,`` and ``;`` do.
        locate_by_split: Replaces ``locate`` for the rows that state a split.
    """
    table = read_rows(path)
    columns = _classify_columns(table)
    presence_column = None
    if columns.tags:
        tag_columns, presence_column = _separate_numeric_columns(path, table, columns.tags)
        columns = columns._replace(tags=tag_columns)
    elif len(columns.others) == 1 and _is_tag_header(table, columns.others[0]):
        raise InputError(
            f'{path}: the column "{table.header[columns.others[0]]}" holds only yes and no '
            "values. Name the column after the class, or put the classes' names in it."
        )

    tags_by_image: dict[tuple[Path, Split | None], list[str]] = {}
    problems = []
    for row in table.rows:
        try:
            if not (name := row.cells[table.image_column]):
                raise InputError('the image cell is empty')
            split = _parse_split(table, row, columns.split)
            key = (locate_by_split[split] if split and locate_by_split else locate)(name), split
            if not columns.tags:
                tags = _parse_flags(table, row, columns.others)
                if tags_by_image.setdefault(key, tags) != tags:
                    raise InputError(f'an earlier row gives "{name}" other values')
                continue
            tags = tags_by_image.setdefault(key, [])
            if presence_column is None or _is_yes(row.cells[presence_column]):
                tags += _parse_tags(table, row, columns.tags, split_on_spaces)
        except InputError as error:
            problems.append(f'{path}, line {row.line}: {error}')
    raise_together('Rows that cannot be used', problems)

    records = [Record(key[0], tuple(tags), split=key[1]) for key, tags in tags_by_image.items()]
    records.sort(key=lambda record: record.path.parts)
    if columns.tags:
        _check_spaced_tags(path, table, columns.tags, records)
        return Catalog(records)
    return Catalog(records, collect_classes(_get_class_names(table, columns.others)))


def read_split_column(path: Path) -> Iterator[tuple[str, Split]]:
    """Yield the image name and the split of each row, if the table has splits and no labels."""
    table = read_rows(path)
    columns = _classify_columns(table)
    if not columns.tags and not _has_class_columns(table, columns.others):
        for row in table.rows:
            if split := _parse_split(table, row, columns.split):
                yield row.cells[table.image_column], split


def _classify_columns(table: Table) -> _Columns:
    names = list(map(casefold_name, table.header))
    columns = [x for x, name in enumerate(names) if name and x != table.image_column]
    split_column = next((x for x in columns if _is_split_column(table, x)), None)
    is_label_studio = 'annotation_id' in names or {'annotator', 'id'} <= set(names)
    others = [
        x
        for x in columns
        if x != split_column
        and not (is_label_studio and names[x] in {*_LABEL_STUDIO_COLUMNS, 'id'})
        and not (_REMARK_COLUMN.fullmatch(names[x]) and not _is_class_column(table, x))
    ]
    tags = [x for x in others if _is_tag_header(table, x)]
    tags = tags or [x for x in others if names[x] in ('species', 'breed')]
    if is_label_studio and not tags and len(others) == 1:
        # Label Studio names the column after a control in the project's configuration.
        tags = others
    elif _count_flag_columns(table, others) == len(others):
        tags = tags if not any(row.cells[x] for row in table.rows for x in others) else []
    return _Columns(tags, others, split_column)


def _is_tag_header(table: Table, column: int) -> bool:
    return bool(TAG_COLUMN.fullmatch(casefold_name(table.header[column])))


def _is_class_column(table: Table, column: int) -> bool:
    """Return whether a column that is named like a remark holds flags, as a class "note" does."""
    values = _collect_values(table, column)
    is_row_number = casefold_name(table.header[column]).endswith(('id', 'index', ': 0'))
    return any(values) and all(map(_is_flag, values)) and not is_row_number


def _is_split_column(table: Table, column: int) -> bool:
    name = casefold_name(table.header[column])
    if not _SPLIT_COLUMN.fullmatch(name):
        return False
    return name.startswith('is') or any(map(parse_split_name, _collect_values(table, column)))


def _is_categorical(table: Table, column: int) -> bool:
    """Return whether a column could hold labels: it has several values, and some are repeated."""
    values = _collect_values(table, column)
    has_lists = any(map(_TAG_SEPARATOR.search, values))
    return len(values) > 1 and (len(values) < len(table.rows) or has_lists)


def _collect_values(table: Table, column: int) -> set[str]:
    return set(map(casefold_name, {row.cells[column] for row in table.rows}))


def _has_class_columns(table: Table, columns: Sequence[int]) -> bool:
    """Return whether most ``columns`` hold flags, and any of the flags is set."""
    has_yes = any(any(map(_is_yes, _collect_values(table, column))) for column in columns)
    return has_yes and _count_flag_columns(table, columns) > len(columns) / 2


def _count_flag_columns(table: Table, columns: Sequence[int]) -> int:
    return sum(all(map(_is_flag, _collect_values(table, column))) for column in columns)


def _is_yes(cell: str) -> bool:
    return bool(_YES.fullmatch(casefold_name(cell)))


def _is_flag(cell: str) -> bool:
    return _is_yes(cell) or bool(_NO.fullmatch(casefold_name(cell)))


def _separate_numeric_columns(
    path: Path, table: Table, columns: list[int]
) -> tuple[list[int], int | None]:
    """Return the tag columns that hold names, and the one that says if a row's tag is present.

    In ``image,class_name,label``, the label is either the class's index or a presence flag.
    """
    numeric_columns = []
    for column in columns:
        values = _collect_values(table, column)
        is_numbered = table.header[column][-1].isdigit()
        is_numeric = all(_is_flag(x) or re.fullmatch(r'[-\d.,;| ]+', x) for x in values)
        if is_numeric and any(values) and not is_numbered:
            numeric_columns.append(column)
    name_columns = [column for column in columns if column not in numeric_columns]
    if not name_columns:
        return columns, None
    presence_column = None
    for column in numeric_columns:
        pairs = {
            (casefold_name(row.cells[name_columns[0]]), casefold_name(row.cells[column]))
            for row in table.rows
        }
        names, values = map(set, zip(*pairs))
        is_index = len(pairs) == len(names) == len(values)
        is_presence = all(map(_is_flag, values))
        has_row_per_image = len(_collect_values(table, table.image_column)) == len(table.rows)
        if is_index and (has_row_per_image or not is_presence):
            continue
        if is_index or not is_presence or presence_column is not None:
            raise InputError(
                f'{path}: "{table.header[column]}" could be the index of the class in '
                f'"{table.header[name_columns[0]]}", whether it is present, or another tag. Keep '
                'one of the two columns, and only the rows of classes that are present.'
            )
        presence_column = column
    return name_columns, presence_column


def _parse_split(table: Table, row: Row, column: int | None) -> Split | None:
    if column is None or not (cell := casefold_name(row.cells[column])):
        return None
    header = casefold_name(table.header[column])
    if header.startswith('is') and _is_flag(cell):
        return parse_split_name(header[2:]) if _is_yes(cell) else Split.TRAIN
    if split := parse_split_name(cell):
        return split
    raise InputError(f'"{cell}" under "{table.header[column]}" is not train, val or test')


def _parse_tags(table: Table, row: Row, columns: list[int], split_on_spaces: bool) -> list[str]:
    named_count = max(x for x, name in enumerate(table.header) if name) + 1
    cells, extra_cells = [row.cells[x] for x in columns], row.cells[named_count:]
    if any(extra_cells):
        # Tags that were typed without quotation marks continue in further cells.
        if columns[-1] != named_count - 1:
            raise InputError('more cells than the header has. Put quotation marks around the tags.')
        cells[-1] = ','.join([cells[-1], *extra_cells]).rstrip(',')
    tags = (tag for cell in cells for tag in _parse_cell(cell))
    words = (word for tag in tags for word in (tag.split() if split_on_spaces else [tag]))
    return [tag for tag in map(normalize_name, words) if tag and casefold_name(tag) != NO_TAG]


def _parse_cell(cell: str) -> list[str]:
    """Return the tags of a cell that holds delimited names, JSON, or a Python list."""
    if cell[:1] + cell[-1:] not in ('[]', '{}'):
        return _TAG_SEPARATOR.split(cell)
    try:
        return list(_iter_nested_tags(json.loads(cell)))
    except InputError:
        raise
    except (ValueError, RecursionError):
        if '{' in cell:
            raise InputError(f'the cell "{cell[:40]}" is not valid JSON') from None
        return _TAG_SEPARATOR.split(re.sub(r"""['"]?\s*(^\[|,|\]$)\s*['"]?""", ',', cell))


def _iter_nested_tags(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _iter_nested_tags(item)
    elif isinstance(value, dict):
        if isinstance(paths := value.get('taxonomy'), list):
            yield from _iter_nested_tags([x[-1:] if isinstance(x, list) else x for x in paths])
            return
        items = [item for key, item in value.items() if _NESTED_TAG_KEY.fullmatch(key.lower())]
        # Label Studio's regions may be unlabelled; an object of another kind is misunderstood.
        if value and not items and not value.keys() & {'x', 'points', 'text'}:
            raise InputError(f'none of the keys {list(value)[:5]} is "label" or "category"')
        tags = list(_iter_nested_tags(items))
        # Names may be accompanied by their indices.
        has_names = len(items) > 1 and not all(map(str.isdecimal, tags))
        yield from (tag for tag in tags if not (has_names and tag.isdecimal()))
    elif value is not None:
        yield str(value)


def _parse_flags(table: Table, row: Row, columns: list[int]) -> list[str]:
    if any(row.cells[len(table.header) :]):
        raise InputError('more cells than the header has')
    present_columns = []
    for column in columns:
        if (cell := row.cells[column]) == '0':
            continue
        if not _is_flag(cell):
            raise InputError(
                f'"{cell}" under "{table.header[column]}" is not 0 or 1. If the column lists '
                'tags, call it "tags".'
            )
        if _is_yes(cell):
            present_columns.append(column)
    return _get_class_names(table, present_columns)


def _get_class_names(table: Table, columns: list[int]) -> list[str]:
    # Roboflow flags the images that have none of the classes as "Unlabeled".
    names = (table.header[column] for column in columns)
    return [name for name in names if casefold_name(name) not in (NO_TAG, 'unlabeled')]


def _check_spaced_tags(path: Path, table: Table, columns: list[int], records: list[Record]) -> None:
    """Refuse names with spaces that look like lists of tags. "polar bear" does not."""
    names = {casefold_name(tag): tag for record in records for tag in record.tags}
    word_sets = {name: frozenset(name.split()) for name in names}
    word_counts = Counter(word for words in word_sets.values() for word in words)
    spaced_names = [name for name in names if ' ' in name]
    suspects = [name for name in spaced_names if word_sets[name] <= names.keys()]
    cells = (row.cells[column] for row in table.rows for column in columns)
    if any(cell.startswith(('[', '{')) for cell in cells):
        return
    has_separator = any(len(set(record.tags)) > 1 for record in records) or any(
        _TAG_SEPARATOR.search(row.cells[columns[0]]) for row in table.rows
    )
    if not suspects and not has_separator:
        combinations = [x for x in spaced_names if all(word_counts[w] > 1 for w in word_sets[x])]
        if len(combinations) > len(spaced_names) / 2:
            suspects = combinations
        elif casefold_name(table.header[columns[0]]).endswith('s'):
            # A plural header promises lists, so less evidence is enough.
            suspects = combinations or [
                name
                for name in spaced_names
                if any(
                    word_counts[word] > 1 and (word in names or len(word_sets[name]) > 2)
                    for word in word_sets[name]
                )
            ]
    if suspects:
        raise InputError(
            f'{path}: "{names[suspects[0]]}" could be one tag or several, since its words occur '
            f'in other tags. If spaces separate tags, pass --layout {SPACED_LAYOUT}. If not, join '
            'the words of a tag with "_".'
        )
