"""``object_counts.csv``: a row for each image or video frame, and a column for each class."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from .detection_journal import ImageRecord

OBJECT_COUNTS_FILE = 'object_counts.csv'

# What a spreadsheet would evaluate or convert, even between quotes.
_NON_TEXT_CELL = re.compile(
    r"""
    [-=+@'＝＋－＠] .*                 # a formula, or the escape character itself
    | true | false | \#[\w/]+[!?]?     # a Boolean or an error value
    | (?=.*\d) (                       # a number, a time or a date
        [-+\d\s.,:/%$€£¥()] | (?<=\d)[et] | [ap]m
        | jan(uary)? | feb(ruary)? | mar(ch)? | apr(il)? | may | june? | july? | aug(ust)?
        | sep(t|tember)? | oct(ober)? | nov(ember)? | dec(ember)?
    )+
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


def escape_cell(text: str) -> str:
    """Return ``text``, after an apostrophe if a spreadsheet would not keep it as text."""
    return f"'{text}" if _NON_TEXT_CELL.fullmatch(text.strip()) else text


def encode_object_counts(records: Iterable[ImageRecord], classes: Sequence[str]) -> bytes:
    """Return the file's content, as UTF-8 with the byte order mark that Excel requires."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(['file_name', 'frame_index', 'time_seconds', *map(escape_cell, classes)])
    for record in records:
        label_counts = Counter(record.labels)
        counts = [label_counts[label] for label in range(len(classes))]
        writer.writerow(
            [escape_cell(record.file_name), record.frame_index, record.time_seconds, *counts]
        )
    return buffer.getvalue().encode('utf-8-sig', errors='backslashreplace')
