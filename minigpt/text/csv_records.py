"""Parses CSV and TSV into records, with the delimiters and title rows that spreadsheets write."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NoReturn

from minigpt.text.records import Record, find_fine_tuning_schema, match_fields
from minigpt.validation import format_option

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 20
DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # decode_file rejects a file that contains it

_LINE = re.compile(r"[^\r\n]*+(?:\r*+\n|\r)|[^\r\n]++")
_PREAMBLE = re.compile(r"sep=.?$|# ")  # Excel's delimiter declaration, or a comment
_QUOTED_TSV = re.compile(r'(?:(?:"(?:[^"]++|"")*+"|[^"\t\r\n]*+)(?:[\t\r\n]|\Z))*+')


@dataclass(frozen=True)
class _Row:
    cells: list[str]
    delimiter: str
    line_number: int  # of its last line
    is_after_blank_row: bool

    @property
    def column_count(self) -> int:
        """The number of cells, without trailing blank ones."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())


def parse_csv_records(
    content: str, path: Path, text_field: str | None, default_delimiter: str
) -> Iterator[Record]:
    """Yield each row below the header. `text_field` locates the header; `path` is for errors."""
    csv.field_size_limit(max(len(content), csv.field_size_limit()))
    tables = [_sample_rows(content, d) for d in dict.fromkeys(default_delimiter + DELIMITERS)]
    if not all(tables):
        return
    header = _find_named_header(tables, text_field) or _infer_header(tables, path)
    if header.line_number > tables[0][0].line_number:
        logger.info("%s: the header is on line %d", path, header.line_number)
    names, column_count = list(map(_unquote, header.cells)), header.column_count
    columns = {name: index for index, name in enumerate(names) if name}
    if any(names.count(name) > 1 for name in match_fields(names, text_field)):
        _reject_line(path, header.line_number, "the text column appears twice; rename one")

    # A single column has no delimiter, so a comma in it is text.
    delimiter = header.delimiter if len(names) > 1 else NO_DELIMITER
    # TSV has two conventions: quoted as CSV is, or with quotes as ordinary characters.
    is_quoted = header.delimiter != "\t" or _QUOTED_TSV.fullmatch(content)
    reader = csv.reader(
        islice(_iter_lines(content), header.line_number, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=len(names) > 1 and all(cell[:1] == " " for cell in header.cells[1:]),
        strict=True,
    )
    line_number = header.line_number + 1
    try:
        for cells in reader:
            is_repeated_header = cells == header.cells and column_count > 1  # in concatenated files
            if any(map(str.strip, cells)) and not is_repeated_header:
                if len(cells) < column_count or any(map(str.strip, cells[column_count:])):
                    reason = (
                        f"expected {column_count} columns as in the header, got {len(cells)}; "
                        f"quote each text that contains {delimiter!r} or a line break"
                    )
                    _reject_line(path, line_number, reason)
                yield Record({name: cells[i] for name, i in columns.items()}, path, line_number)
            line_number = header.line_number + reader.line_num + 1
    except csv.Error:
        reason = 'a quoted text does not end with its cell; close it, and write inner quotes as ""'
        _reject_line(path, line_number, reason)


def _sample_rows(content: str, delimiter: str) -> list[_Row]:
    """Return the first rows that are not blank."""
    reader = csv.reader(_iter_lines(content), delimiter=delimiter)
    rows: list[_Row] = []
    is_blank = False
    for cells in reader:
        is_after_blank_row, is_blank = is_blank, not any(map(str.strip, cells))
        if not is_blank:
            rows.append(_Row(cells, delimiter, reader.line_num, is_after_blank_row))
        if len(rows) == HEADER_SEARCH_ROWS:
            break
    return rows


def _find_named_header(tables: list[list[_Row]], text_field: str | None) -> _Row | None:
    """Return the first row that has the text field. `tables` has a sample for each delimiter."""
    candidates = []
    for rows in tables:
        for index, row in enumerate(rows):
            names = list(map(_unquote, row.cells))
            if not (match_fields(names, text_field) or find_fine_tuning_schema(names)):
                continue
            # Below a full row, "text" is a value, as in a column of content types.
            width = row.column_count
            is_below_header = any(
                above.column_count >= max(width, 2) and all(above.cells[1:width])
                for above in rows[:index]
            )
            is_split = len(row.cells) > 1 or rows is tables[0]
            if is_split and (text_field or not is_below_header):
                candidates.append(row)
    return min(candidates, key=lambda row: row.line_number, default=None)


def _infer_header(tables: list[list[_Row]], path: Path) -> _Row:
    """Return the header of a table without the text field: its first row of the usual width."""
    for rows in tables:
        [(width, count)] = Counter(len(row.cells) for row in rows).most_common(1)
        if width > 1 and count >= len(rows) / 2:
            return next(row for row in rows if len(row.cells) == width)
    header, *rows = [row for row in tables[0] if not _PREAMBLE.match(row.cells[0])] or tables[0]
    is_title = rows and (rows[0].is_after_blank_row or header.cells[0].startswith("```"))
    if is_title and len(header.cells) == 1:
        reason = (
            "cannot tell whether this is a title or the header; "
            f"name the column with {format_option('text_field')}"
        )
        _reject_line(path, header.line_number, reason)
    return header


def _unquote(name: str) -> str:
    """Strip a column name. After a delimiter and a space, the csv module keeps its quotes."""
    return name.strip().strip('"')


def _iter_lines(content: str) -> Iterator[str]:
    """Yield lines with their ends. `io.StringIO` would copy `content` at four bytes a character."""
    return (match[0] for match in _LINE.finditer(content))


def _reject_line(path: Path, line_number: int, reason: str) -> NoReturn:
    Record({}, path, line_number).reject(reason)
