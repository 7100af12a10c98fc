"""Results as a table for a spreadsheet: in row order, beside their input columns."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..common.display import listed, to_json
from ..common.errors import OptionError
from ..common.files import replacing
from .columns import column_key
from .sheet_writer import check_sheet, write_sheet

EXPORTS = (".csv", ".tsv", ".xlsx")

Exported = tuple[Mapping[str, Any], Mapping[str, Any]]  # a row's own cells, and its results

_LAST = ("confidence", "doubtful", "error")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_SIGNED_NUMBER = re.compile(r"\s*[-+]\d*[.,]?\d+(?:[eE][-+]?\d+)?%?\s*")


def check_export(path: Path, rows: int = 0) -> None:
    if path.suffix.lower() not in EXPORTS or path.is_dir():
        message = f"--export writes a {listed(EXPORTS, 'or')} file, not {path.name}"
        raise OptionError(message, hint="a spreadsheet opens any of them")
    if path.suffix.lower() == ".xlsx":
        check_sheet(rows)


def export_table(
    read: Callable[[], Iterable[Exported]], path: Path, separator: str | None = None
) -> None:
    """`read` gives the rows in order. A `.csv` gets the input's `separator`."""
    rows, suffix = _rows(read), path.suffix.lower()
    if suffix == ".xlsx":
        write_sheet(rows, path)
        return
    separator = "\t" if suffix == ".tsv" else separator or ","
    # With a BOM, Excel reads the file as UTF-8.
    with replacing(path, encoding="utf-8-sig") as stream:
        writer = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_csv_cell(cell, separator) for cell in row] for row in rows)


def _rows(read: Callable[[], Iterable[Exported]]) -> Iterator[list[Any]]:
    """The header, which needs every column, and then the rest: so the rows are read twice."""
    inputs: dict[str, None] = {}
    outputs: dict[str, None] = {}
    for given, found in read():
        inputs |= dict.fromkeys(given)
        outputs |= dict.fromkeys(found)
    results = [name for name in outputs if name not in _LAST]
    results += [name for name in _LAST if name in outputs]
    taken = set(map(column_key, inputs))
    yield [*inputs, *(_unused(name, taken) for name in results)]
    for given, found in read():
        cells = [*map(given.get, inputs), *map(found.get, results)]
        yield [c if isinstance(c, str | int | float | None) else to_json(c) for c in cells]


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"output_{name}"
    return name


class _DecimalComma(float):
    """Where semicolons part the cells, a spreadsheet takes 0.5 for text or for a date."""

    def __str__(self) -> str:
        return float.__repr__(self).replace(".", ",")


def _csv_cell(value: Any, separator: str) -> Any:
    """The value in a form that no spreadsheet runs as a formula."""
    if isinstance(value, bool):
        return to_json(value)
    if not isinstance(value, str):
        return _DecimalComma(value) if separator == ";" and isinstance(value, float) else value
    is_formula = _FORMULA.match(unicodedata.normalize("NFKC", value))
    return f"'{value}" if is_formula and not _SIGNED_NUMBER.fullmatch(value) else value
