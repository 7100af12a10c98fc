"""Tells what kind of table a file is, and gives its rows one at a time."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from ..common.display import excerpt
from ..common.errors import BoolangError, LimitError, notes
from ..common.limits import MIB
from .columns import MAX_ROW_CHARACTERS, Rows, Unreadable
from .delimited import delimited_rows
from .headers import Columns, HeaderLine, labelled
from .json_rows import array_rows, line_rows, parquet_rows
from .workbooks import Workbook

HEADER_LINES = 100  # the header must be among the first this many

_UNDECODED = re.compile("[\udc80-\udcff]")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".jsonl",
    ".ndjson",
    ".parquet",
    *_WORKBOOKS,
    *_OTHER_SPREADSHEETS,
)


def read_table(
    stream: IO[bytes],
    name: str,
    wanted: Sequence[str],
    required: Sequence[str],
    remedies: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> "TableReader":
    """The rows that are not empty. A header must have the `required` of the `wanted` columns.

    `remedies` says what to do about a missing column that `--set` should not fill.
    """
    columns, suffix = Columns(wanted, required, remedies or {}), PurePath(name).suffix.lower()
    if suffix in _OTHER_SPREADSHEETS:
        raise BoolangError(f"{name} is a {suffix} file", hint="save it as .xlsx, or as CSV UTF-8")
    if suffix in _WORKBOOKS or sheet is not None:
        if suffix in TABLE_SUFFIXES and suffix not in _WORKBOOKS:
            raise BoolangError(f"{name} has no sheets", hint="leave out --sheet")
        return TableReader(_sheet_rows(Workbook(stream, name), name, sheet, columns))
    if suffix == ".parquet":
        return TableReader(parquet_rows(stream, name, columns))
    pieces = _pieces(stream, name)
    head: list[str] = []
    for line in pieces:
        head.append(line)
        if len(head) == HEADER_LINES or sum(map(len, head)) > MIB:
            break
    start = "".join(head).lstrip()
    if not start:
        raise BoolangError(f"{name} is empty")
    if start.startswith("```"):
        raise BoolangError(f"{name} starts with a code fence", hint="delete the ``` lines")
    if suffix not in (".csv", ".tsv") and re.match(r"\[\s*[{\]]", start):
        return TableReader(array_rows(chain(head, pieces), name))
    lines = _lines(chain(head, pieces), name)
    if suffix in _JSON_SUFFIXES or (suffix not in (".csv", ".tsv") and start.startswith("{")):
        return TableReader(line_rows(lines))
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    return TableReader(*delimited_rows(list(islice(lines, len(head))), lines, name, columns))


class TableReader(Iterator[dict[str, Any] | Unreadable]):
    def __init__(self, rows: Rows, separator: str | None = None) -> None:
        self._rows, self.separator = rows, separator

    def __next__(self) -> dict[str, Any] | Unreadable:
        return next(self._rows)


def _sheet_rows(book: Workbook, name: str, sheet: str | None, columns: Columns) -> Rows:
    """Those of the first sheet that names the most wanted columns."""
    heads = {title: islice(book.rows(title), HEADER_LINES) for title in book.titles(sheet)}
    readings = {
        title: lines
        for title, head in heads.items()
        if (lines := [HeaderLine(n - 1, n, list(map(str.strip, cells))) for n, cells in head])
    }
    if not readings:
        raise BoolangError(f"{name} is empty")
    title = max(readings, key=lambda title: max(map(columns.matches, readings[title])))
    if len(readings) > 1:
        notes.info(f"reading the sheet {excerpt(title)} of {name}; --sheet chooses another")
    header = columns.header_among(readings[title], name)
    body = book.rows(title, below=header.end)
    return (labelled(cells, header.names) for _, cells in body if "".join(cells).strip())


def _lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    for number, line in enumerate(pieces, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
            raise LimitError(f"line {number:,} of {name} is longer than {limit}")
        yield line


def _pieces(stream: IO[bytes], name: str) -> Iterator[str]:
    """The lines, with any that is too long for a row in parts."""
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if _UNDECODED.search(line):
                hint = 'save it as UTF-8; in a spreadsheet, that is "CSV UTF-8"'
                if number == 1 and line.startswith(("PK\x03\x04", "PAR1")):
                    hint = "a workbook needs the name .xlsx, or --sheet; Parquet, the name .parquet"
                raise BoolangError(f"{name} is not UTF-8 text (see line {number:,})", hint=hint)
            yield line
    finally:
        if not stream.closed:
            text.detach()  # or it would close the caller's stream
