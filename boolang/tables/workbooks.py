"""Reads an `.xlsx`, a row at a time.

No library does: calamine holds a whole sheet and shows no formula, and openpyxl refuses Strict Open
XML and many programs' styles. Tags are matched in any namespace, which is all that Strict needs.
"""

import io
import posixpath
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import IO
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

from ..common.display import excerpt, listed
from ..common.errors import BoolangError, BoolangWarning
from ..common.files import is_seekable
from ..common.limits import MIB
from .cells import EPOCH, Format, Uncalculated, Valued, number_cell
from .columns import find_column

_DAYS_TO_1904 = 1462
_TRUE = ("1", "true")
_MERGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d+):[A-Z]+(\d+)["']""")
_ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
_DAMAGE = (BadZipFile, ZlibError, LookupError, ValueError, ArithmeticError, SyntaxError, OSError)


class Workbook:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._name, self._has_warned = name, False
        with self._readable():
            self._zip = ZipFile(stream if is_seekable(stream) else io.BytesIO(stream.read()))
            path = dict(self._links("").values())["officeDocument"]
            book, links = fromstring(self._zip.read(path)), self._links(path)
            self._sheets: dict[str, tuple[str, bool]] = {}  # each one's part, and if it is shown
            for sheet in book.iterfind("{*}sheets/{*}sheet"):
                (link,) = (value for key, value in sheet.items() if key.endswith("}id"))
                if links[link][0] == "worksheet":
                    is_shown = sheet.get("state", "visible") == "visible"
                    self._sheets[sheet.attrib["name"]] = links[link][1], is_shown
            flags = {key for each in book for key, value in each.items() if value in _TRUE}
            self._first_day = _DAYS_TO_1904 * ("date1904" in flags)
            # A script that leaves its formulas to the spreadsheet may store 0 for each.
            self._no_values = ("", "0") if "fullCalcOnLoad" in flags else ("",)
            parts = dict(links.values())
            self._texts = list(map(_text, self._elements(parts.get("sharedStrings"), "sst")))
            self._formats = _formats(self._zip.read(parts["styles"])) if "styles" in parts else {}

    def titles(self, wanted: str | None) -> list[str]:
        """The sheet of this name, or else all that are not hidden."""
        shown = [title for title, (_, is_shown) in self._sheets.items() if is_shown]
        if wanted is not None and (title := find_column(wanted, self._sheets)) is None:
            hint = f"it has {listed([excerpt(each, 40) for each in shown] or ['none'])}"
            raise BoolangError(f"{self._name} has no sheet {excerpt(wanted)}", hint=hint)
        return shown if wanted is None else [str(title)]

    def rows(self, title: str, below: int | None = None) -> Iterator[tuple[int, list[str]]]:
        """Those that have a value, with their numbers. `below` a header, merges are filled."""
        with self._readable():
            path, number = self._sheets[title][0], 0
            merges = [] if below is None else self._merges(path, below)
            spans: dict[int, tuple[int, str]] = {}  # by column: the last row, and the value
            for row in self._elements(path, "sheetData"):
                number = int(row.get("r") or number + 1)
                if number > (below or 0) and (cells := self._cells(row, number)):
                    while merges and merges[-1][0] <= number:
                        top, column, bottom = merges.pop()
                        spans[column] = bottom, cells.get(column, "") if top == number else ""
                    cells |= {
                        column: text for column, (end, text) in spans.items() if number <= end
                    }
                    yield number, [cells.get(column, "") for column in range(max(cells) + 1)]

    def _cells(self, row: Element, number: int) -> dict[int, str]:
        cells, column = {}, -1
        for cell in row:
            place = cell.get("r")
            column = _column(place.rstrip("0123456789")) if place else column + 1
            if len(cell) and (text := self._value(cell, place or f"{column + 1} of row {number}")):
                cells[column] = text
        return cells

    def _value(self, cell: Element, place: str) -> str:
        parts = {part.tag.rpartition("}")[2]: part for part in cell}
        kind, text = cell.get("t"), parts["v"].text or "" if "v" in parts else ""
        if "is" in parts:
            return _text(parts["is"])
        if "f" in parts and text in self._no_values and not (kind == "str" and "v" in parts):
            return self._uncalculated(parts["f"].text or "", place)
        if not text or kind in ("str", "e"):
            return _unescaped(text)
        if kind == "s":
            return self._texts[int(text)]
        if kind == "b":
            return Valued.of(str(text in _TRUE).upper(), text in _TRUE)
        number_format = self._formats.get(cell.get("s") or "0", 0)
        if kind == "d":  # Strict spells a date out
            moment = datetime.fromisoformat(text if "-" in text[:5] else f"{EPOCH:%Y-%m-%d}T{text}")
            days = (moment.replace(tzinfo=None) - EPOCH) / timedelta(days=1)
            return number_cell(str(days), number_format or 22)
        return number_cell(text, number_format, self._first_day)

    def _uncalculated(self, formula: str, place: str) -> Uncalculated:
        cell = Uncalculated(f"={formula}")
        cell.reason = f"cell {place} of {self._name} has a formula with no saved value"
        if not self._has_warned:
            self._has_warned, hint = True, "open the workbook in a spreadsheet, and save it"
            warnings.warn(BoolangWarning(cell.reason, hint=hint), stacklevel=1)
        return cell

    def _merges(self, path: str, below: int) -> list[tuple[int, int, int]]:
        """The top, column and bottom of each, the lowest first. A sheet lists them at its end."""
        found, data = set(), b""
        with self._zip.open(path) as part:
            while chunk := part.read(MIB):
                found.update(_MERGE.findall(data := data[-100:] + chunk))
        merges = ((int(top), _column(column.decode()), int(end)) for column, top, end in found)
        return sorted((each for each in merges if below < each[0] < each[2]), reverse=True)

    def _links(self, path: str) -> dict[str, tuple[str, str]]:
        """The kind and the path of each part that this one names."""
        folder, name = posixpath.split(path)
        return {
            link.attrib["Id"]: (
                posixpath.basename(link.attrib["Type"]),
                posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/"),
            )
            for link in fromstring(self._zip.read(posixpath.join(folder, "_rels", f"{name}.rels")))
        }

    def _elements(self, path: str | None, tag: str) -> Iterator[Element]:
        """The children of the element with this tag, each forgotten once it is read."""
        if path is None:
            return
        with self._zip.open(path) as part:
            events, depth = iterparse(part, ("start", "end")), 0
            parent = next((e for _, e in events if e.tag.rpartition("}")[2] == tag), Element(tag))
            for event, element in events:
                if (depth := depth + (1 if event == "start" else -1)) < 0:
                    return
                if not depth:
                    yield element
                    parent.clear()

    @contextmanager
    def _readable(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            message = f"{self._name} cannot be read as .xlsx ({error})"
            hint = "save it again as .xlsx with no password, or as CSV UTF-8"
            raise BoolangError(message, hint=hint) from None


def _formats(styles: bytes) -> dict[str, Format]:
    """By the number of a cell's style."""
    root = fromstring(styles)
    codes = {e.get("numFmtId"): e.get("formatCode") for e in root.iterfind("{*}numFmts/*")}
    used = (style.get("numFmtId") or "0" for style in root.iterfind("{*}cellXfs/*"))
    return {str(index): codes.get(each) or int(each) for index, each in enumerate(used)}


def _column(letters: str) -> int:
    return sum((ord(each) - 64) * 26**power for power, each in enumerate(letters[2::-1])) - 1


def _text(element: Element) -> str:
    """Of all its runs, without the phonetic guide that Japanese text may have."""
    runs = [*element.iterfind("{*}t"), *element.iterfind("{*}r/{*}t")]
    return _unescaped("".join(run.text or "" for run in runs))


def _unescaped(text: str) -> str:
    return re.sub("\r\n?", "\n", _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text))
