"""Rows from JSONL, CSV, TSV and `.xlsx`, one at a time, with each value as it was typed."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from ..common.display import excerpt
from ..common.errors import BoolangError, LimitError, notes
from ..common.limits import MIB
from .columns import Rows, Unreadable
from .delimited import delimited_rows
from .headers import Columns, HeaderLine, labelled
from .workbooks import sheets

MAX_ROW_CHARACTERS = 16 * MIB  # more than any context holds; it also stops a quote left open
HEADER_LINES = 100  # the header must be among the first this many

_UNDECODED = re.compile("[\udc80-\udcff]")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", *_WORKBOOKS, *_OTHER_SPREADSHEETS)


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
        return TableReader(_sheet_rows(sheets(stream, name, sheet), name, columns))
    lines = _lines(stream, name)
    head: list[str] = []
    for line in lines:
        head.append(line)
        if len(head) == HEADER_LINES or sum(map(len, head)) > MIB:
            break
    start = "".join(head).lstrip()
    if not start:
        raise BoolangError(f"{name} is empty")
    if start.startswith("```"):
        raise BoolangError(f"{name} starts with a code fence", hint="delete the ``` lines")
    if suffix not in (".csv", ".tsv") and re.match(r"\[\s*\{", start):
        hint = "write one object a line; jq -c '.[]' converts it"
        raise BoolangError(f"{name} is one JSON array, not JSONL", hint=hint)
    if suffix in _JSON_SUFFIXES or (suffix not in (".csv", ".tsv") and start.startswith("{")):
        return TableReader(_json_rows(chain(head, lines)))
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    return TableReader(*delimited_rows(head, lines, name, columns))


class TableReader(Iterator[dict[str, Any] | Unreadable]):
    def __init__(self, rows: Rows, separator: str | None = None) -> None:
        self._rows, self.separator = rows, separator

    def __next__(self) -> dict[str, Any] | Unreadable:
        return next(self._rows)


def _sheet_rows(book: Mapping[str, Iterator[list[str]]], name: str, columns: Columns) -> Rows:
    """Those of the first sheet that names the most wanted columns."""
    heads = {title: list(islice(rows, HEADER_LINES)) for title, rows in book.items()}
    readings = {title: _readings(head) for title, head in heads.items() if any(map(any, head))}
    if not readings:
        raise BoolangError(f"{name} is empty")
    title = max(readings, key=lambda title: max(map(columns.matches, readings[title])))
    if len(readings) > 1:
        notes.info(f"reading the sheet {excerpt(title)} of {name}; --sheet chooses another")
    header = columns.header_among(readings[title], name)
    body = chain(heads[title][header.end :], book[title])
    return (labelled(cells, header.names) for cells in body if "".join(cells).strip())


def _readings(head: list[list[str]]) -> list[HeaderLine]:
    readings = [HeaderLine(n, n + 1, [cell.strip() for cell in row]) for n, row in enumerate(head)]
    for reading in readings:
        while reading.names and not reading.names[-1]:  # cells that have a format and no text
            reading.names.pop()
    return readings


def _lines(stream: IO[bytes], name: str) -> Iterator[str]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if _UNDECODED.search(line):
                hint = 'save it as UTF-8; in a spreadsheet, that is "CSV UTF-8"'
                if number == 1 and line.startswith("PK\x03\x04"):
                    hint = "if it is a workbook, name it .xlsx, or give --sheet"
                raise BoolangError(f"{name} is not UTF-8 text (see line {number:,})", hint=hint)
            if len(line) > MAX_ROW_CHARACTERS:
                limit = f"the limit of {MAX_ROW_CHARACTERS:,} characters"
                raise LimitError(f"line {number:,} of {name} is longer than {limit}")
            yield line
    finally:
        if not stream.closed:
            text.detach()  # or it would close the caller's stream


class _Spelled(float):
    """A JSON number that goes into a prompt as it was typed: 1.50, not 1.5."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


def _spelled(text: str) -> float | str:
    number = _Spelled(text)
    number.spelling = text
    return number if math.isfinite(number) else text


def _json_rows(lines: Iterator[str]) -> Rows:
    decoder = json.JSONDecoder(
        parse_float=_spelled, parse_constant=lambda text: None if text == "NaN" else text
    )
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Unreadable(f"line {number} is not valid JSON ({cause}): {excerpt(line.strip())}")
        else:
            is_object = isinstance(row, dict)
            yield row if is_object else Unreadable(f"line {number} is not a JSON object")
