"""The header and rows of a CSV, TSV, JSON or JSON Lines table, as people and tools save it."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import InputError
from ...utils.files import read_text
from .catalog import casefold_name

MAX_TABLE_BYTES = 50 * 10**6
MAX_TABLE_ROWS = 500_000
JSON_SUFFIXES = ('.json', '.jsonl', '.ndjson')
TAG_COLUMN = re.compile(
    r'(tags?|labels?|class(es)?|category|categories|choices?|keywords?|objects)'
    r'[ _-]?(\d*|names?)'
)

_IMAGE_COLUMN = re.compile(
    r'(image|img|photo|picture|file|path)s?([ _-]?(file|name|path|id|url)){0,2}|fname'
)
# Beside a tag column, these name the image if nothing else does, as on Kaggle.
GENERIC_IMAGE_COLUMNS = ('name', 'id')
_DELIMITERS = ',;\t|'
_MAX_TITLE_ROWS = 50
# Short rows are padded to the header's length, so the file's size does not bound this.
_MAX_CELLS = MAX_TABLE_BYTES // 2


class Row(NamedTuple):
    """A table row. ``line`` is its line number, or its position in a JSON array, from 1."""

    line: int
    cells: list[str]


class Table(NamedTuple):
    """A table whose rows have at least the header's length. JSON values are kept as JSON text."""

    header: list[str]
    rows: list[Row]
    image_column: int


def read_rows(path: Path) -> Table:
    """Read a table that has an image column and at least one other."""
    # Python 3.10's CSV reader refuses NUL, which is as invisible as what normalize_name drops.
    text = read_text(path, MAX_TABLE_BYTES).replace('\0', '')
    # A table that was copied from a chat or a README keeps its code fence.
    text = re.sub(r'^```\w*$', '', text, flags=re.M)
    is_json = path.suffix.lower() in JSON_SUFFIXES
    header, rows = _parse_json_table(path, text) if is_json else _parse_csv_table(path, text)
    if (image_column := _find_image_column(header)) is None:
        raise InputError(f'{path}: no image column found. Call it "image" or "file_name".')
    padded_rows = []
    for count, row in enumerate(rows, 1):
        if count > MAX_TABLE_ROWS or count * len(header) > _MAX_CELLS:
            raise InputError(
                f'{path}: larger than the limit of {MAX_TABLE_ROWS:,} rows or {_MAX_CELLS:,} cells'
            )
        padded_rows.append(Row(row.line, row.cells + [''] * (len(header) - len(row.cells))))
    return Table(header, padded_rows, image_column)


def has_table_header(path: Path, head: str) -> bool:
    """Return whether ``head``, the start of the file at ``path``, names an image column."""
    if path.suffix.lower() not in JSON_SUFFIXES:
        return _find_csv_header(path, head) is not None
    # One JSON object is no table, unless the suffix says JSON Lines.
    is_table = path.suffix.lower() != '.json' or re.match(r'\s*(\[\s*\{|\{.*\}\s*\n\{)', head)
    keys = re.findall(r'"([^"\n]{1,30})"\s*:', head)
    return bool(is_table) and any(_IMAGE_COLUMN.fullmatch(casefold_name(key)) for key in keys)


def _find_image_column(header: list[str]) -> int | None:
    names = list(map(casefold_name, header))
    columns = [column for column, name in enumerate(names) if _IMAGE_COLUMN.fullmatch(name)]
    if not columns and any(map(TAG_COLUMN.fullmatch, names)):
        return next((names.index(name) for name in GENERIC_IMAGE_COLUMNS if name in names), None)
    # Beside a file name, an id or a URL does not name the local file.
    return min(columns, key=lambda column: names[column].endswith(('id', 'url')), default=None)


def _parse_csv_table(path: Path, text: str) -> tuple[list[str], Iterator[Row]]:
    if (match := _find_csv_header(path, text)) is None:
        raise InputError(
            f'{path}: no header found. It must be "image,tags", or "image" and a column for '
            'each class.'
        )
    delimiter, (header_line, header) = match
    # Spaces after a closing quotation mark are harmless, and the strict reader refuses them.
    text = re.sub(rf'" +(?=[{re.escape(delimiter)}\n]|$)', '"', text)
    rows = _iter_csv_rows(path, text, delimiter, strict=True)
    return header, (row for row in rows if row.line > header_line and row.cells != header)


def _find_csv_header(path: Path, text: str) -> tuple[str, Row] | None:
    """Return the delimiter and the header row, which may be below a title."""
    top = '\n'.join(text.split('\n', _MAX_TITLE_ROWS + 1)[: _MAX_TITLE_ROWS + 1])
    candidates = []
    for delimiter in _DELIMITERS:
        for row in _iter_csv_rows(path, top, delimiter, strict=False):
            column_count = sum(map(bool, row.cells))
            if column_count > 1 and _find_image_column(row.cells) is not None:
                has_tags = any(TAG_COLUMN.fullmatch(casefold_name(cell)) for cell in row.cells)
                candidates.append(((not has_tags, -column_count, row.line), delimiter, row))
    return min(candidates)[1:] if candidates else None


def _iter_csv_rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for raw_cells in reader:
            if any(cells := [cell.strip() for cell in raw_cells]):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'{path}, line {line}: {error}. Is a quotation mark missing?') from None


def _parse_json_table(path: Path, text: str) -> tuple[list[str], Iterator[Row]]:
    if text.lstrip().startswith('['):
        items = list(enumerate(_parse_json(text, str(path)), 1))
    else:
        lines = ((number, x) for number, x in enumerate(text.split('\n'), 1) if x.strip())
        items = [(number, _parse_json(x, f'{path}, line {number}')) for number, x in lines]
    for position, (line, item) in enumerate(items):
        if not isinstance(item, dict):
            raise InputError(f'{path}, line {line}: not a JSON object')
        # Label Studio's full export nests the image and the labels.
        if isinstance(item.get('data'), dict) and 'annotations' in item:
            items[position] = line, {**item['data'], 'labels': item['annotations']}
    header = list(dict.fromkeys(key for _, item in items for key in item))
    return header, (Row(line, [_format_cell(x.get(key)) for key in header]) for line, x in items)


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{location}: not valid JSON: {error}') from None


def _format_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return (value or '').strip()
    return json.dumps(value)
