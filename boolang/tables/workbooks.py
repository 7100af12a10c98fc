"""Reads and writes `.xlsx`, a row at a time."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile
from zlib import error as ZlibError

from ..common.display import excerpt, listed
from ..common.errors import BoolangError, BoolangWarning, LimitError, require
from ..common.files import is_seekable, replacing_bytes
from .columns import find_column
from .number_formats import UnknownFormat, plain, shown

MAX_ROWS = 1_048_575  # below the header
_MAX_CHARACTERS = 32_767  # in a cell
# What XML cannot hold, and text that would be read as its escape.
_NEEDS_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def sheets(stream: IO[bytes], name: str, sheet: str | None) -> dict[str, Iterator[list[str]]]:
    """The named sheet, or else all that are not hidden: each row's cells, as they are shown."""
    openpyxl = require("openpyxl", "xlsx")
    with _readable(name):
        file = stream if is_seekable(stream) else io.BytesIO(stream.read())
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    titles: list[Any] = [each.title for each in book.worksheets if each.sheet_state == "visible"]
    if sheet is not None:
        if (title := find_column(sheet, [each.title for each in book.worksheets])) is None:
            names = listed([excerpt(each, 40) for each in titles] or ["none"])
            raise BoolangError(f"{name} has no sheet {excerpt(sheet)}", hint=f"it has {names}")
        titles = [title]
    return {title: _rows(book[title], name) for title in titles}


def _rows(sheet: Any, name: str) -> Iterator[list[str]]:
    unknown: set[str] = set()
    with _readable(name):
        sheet.reset_dimensions()  # some programs state too few
        for row in sheet:
            yield [_text(cell, unknown) for cell in row]


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except (BadZipFile, ZlibError, KeyError, IndexError, ValueError, SyntaxError, OSError) as error:
        hint = "save it again as .xlsx with no password, or as CSV UTF-8"
        raise BoolangError(f"{name} cannot be read as .xlsx ({error})", hint=hint) from None


def _text(cell: Any, unknown: set[str]) -> str:
    from openpyxl.utils.escape import unescape

    if cell.value is None or isinstance(cell.value, str):
        return re.sub("\r\n?", "\n", unescape(cell.value or ""))
    try:
        return shown(cell.value, code := cell.number_format or "General")
    except UnknownFormat:
        if code not in unknown:
            unknown.add(code)
            message = f"cells of the format {excerpt(code)} are read as plain numbers"
            warnings.warn(BoolangWarning(message), stacklevel=1)
        return plain(cell.value)


def check_row_count(count: int) -> None:
    if count > MAX_ROWS:
        message = f"a sheet holds {MAX_ROWS:,} rows, and there are {count:,}"
        raise LimitError(message, hint="export to a .csv")


def write_sheet(rows: Iterable[Sequence[Any]], path: Path) -> None:
    """A cell is None, a number or text. Text stays text, whatever it starts with."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book, cut = Workbook(write_only=True), 0
    sheet = book.create_sheet("Results")
    for row in rows:
        cells = list(row)
        for index, value in enumerate(cells):
            if isinstance(value, str):
                text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", value)
                cut += len(text) > _MAX_CHARACTERS
                cells[index] = WriteOnlyCell(sheet, text)
                cells[index].data_type, cells[index].number_format = "s", "@"
        sheet.append(cells)
    with replacing_bytes(path) as file:
        book.save(file)
    if cut:
        message = (
            f"{cut:,} cells of {path} are cut at {_MAX_CHARACTERS:,} characters, a cell's limit"
        )
        warnings.warn(BoolangWarning(message, hint="a .csv holds them whole"), stacklevel=1)
