"""Writes an `.xlsx`, a row at a time."""

import io
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..common.errors import BoolangWarning, LimitError, require
from ..common.files import replacing_bytes
from .cells import Valued

MAX_ROWS = 1_048_575  # below the header
_MAX_CHARACTERS = 32_767  # in a cell
_INEXACT = 10**15  # a spreadsheet rounds a whole number from here on
_NARROWEST, _WIDEST = 10, 60  # of a column, in characters
_RICH_TEXT = re.compile("<r>.*</r>", re.DOTALL)  # XlsxWriter would write it as XML


def check_sheet(rows: int) -> None:
    require("xlsxwriter", "xlsx")
    if rows > MAX_ROWS:
        message = f"a sheet holds {MAX_ROWS:,} rows, and there are {rows:,}"
        raise LimitError(message, hint="export to a .csv")


def write_sheet(rows: Iterable[Sequence[Any]], path: Path) -> None:
    """A cell is None, a number, a truth value or text. Text stays text, whatever it starts with."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    # A zip that fails half way tries again when it is collected, so it is made in memory.
    packed = io.BytesIO()
    with replacing_bytes(path) as file, tempfile.TemporaryDirectory(dir=path.parent) as folder:
        book = Workbook(packed, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
        cut = _fill(book, rows)
        try:
            book.close()
        except FileCreateError as error:
            cause = error.args[0].args  # the error itself would keep that zip past its buffer
        else:
            cause = None
        if cause:
            raise OSError(*cause)
        file.write(packed.getbuffer())
    if cut:
        message = f"{cut:,} cells of {path} are cut at a cell's {_MAX_CHARACTERS:,} characters"
        warnings.warn(BoolangWarning(message, hint="a .csv holds them whole"), stacklevel=1)


def _fill(book: Any, rows: Iterable[Sequence[Any]]) -> int:
    """Returns how many cells were cut."""
    sheet, cut, widths = book.add_worksheet("Results"), 0, Counter[int]()
    # XlsxWriter would take the format 0, General, for "0", which shows no decimals.
    style = cache(lambda code: book.add_format({"num_format": code}) if code else None)
    for number, row in enumerate(rows):
        for column, cell in enumerate(row):
            value = cell.value if isinstance(cell, Valued) else cell
            if isinstance(value, str) or (isinstance(value, int) and abs(value) >= _INEXACT):
                text = str(value).encode(errors="backslashreplace").decode()
                cut, text = cut + (len(text) > _MAX_CHARACTERS), text[:_MAX_CHARACTERS]
                sheet.write_string(number, column, text, style("@"))
                if _RICH_TEXT.fullmatch(text):
                    sheet.write_rich_string(number, column, "<", "r", text[2:], style("@"))
            elif value is not None:
                sheet.write(number, column, value, style(getattr(cell, "number_format", 0)))
            if isinstance(cell, str):
                widths[column] = max(widths[column], len(cell))
    for column, width in widths.items():  # a date that does not fit shows as ####
        sheet.set_column(column, column, min(max(width + 2, _NARROWEST), _WIDEST))
    sheet.freeze_panes(1, 0)
    return cut
