"""CSV and TSV as people save them: finds the separator for `csv`."""

import csv
import re
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import chain

from ..common.errors import BoolangError, BoolangWarning
from .columns import Rows, Unreadable
from .headers import Columns, HeaderLine, labelled

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udc00"  # for a table of one column; no line that was decoded holds it


def delimited_rows(
    head: list[str], rest: Iterator[str], name: str, columns: Columns
) -> tuple[Rows, str | None]:
    """The rows, and their separator if they have one. The header is a line of `head`."""
    header = columns.header_among(_readings(head), name)
    separator = header.separator if len(header.names) > 1 else None
    header = header._replace(separator=separator or _NO_SEPARATOR)
    lines = chain(head[header.end :], rest)
    return _labelled(_cells(lines, name, header, _is_padded(head, header)), header), separator


def _readings(head: list[str]) -> Iterator[HeaderLine]:
    for separator in _SEPARATORS:
        reader, start = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
        for cells in reader:
            yield HeaderLine(start, reader.line_num, [cell.strip() for cell in cells], separator)
            start = reader.line_num


def _is_padded(head: list[str], header: HeaderLine) -> bool:
    """Whether a space follows each separator, as in `a, b`, in the header and in the first row."""
    first = next((line for line in head[header.end :] if line.strip()), "")
    unpadded = re.compile(" {0}|{0}[^ \n]".format(re.escape(header.separator)))
    return f"{header.separator} " in first and not unpadded.search(head[header.start])


def _cells(
    lines: Iterator[str], name: str, header: HeaderLine, is_padded: bool
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row's first line number and cells. The cells are None if its quotes are wrong."""
    separator, number = header.separator, header.end + 1
    may_be_unquoted = separator in ("\t", _NO_SEPARATOR)  # most TSV and lists know no quoting
    taken: list[str] = []
    given_back: deque[str] = deque()

    def take() -> str | None:
        if taken and given_back:  # a failed quote ran over these lines, so none is read thrice
            return None
        line = given_back.popleft() if given_back else next(lines, None)
        taken.extend([line] if line else [])
        return line

    while True:
        taken.clear()
        reader = csv.reader(
            iter(take, None), delimiter=separator, skipinitialspace=is_padded, strict=True
        )
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if len(taken) > 1 and not may_be_unquoted:  # no telling where the next row starts
                raise BoolangError(
                    f"the quote that opens on line {number:,} of {name} is not closed properly",
                    hint='put the whole value in quotes, and write a quote inside it as ""',
                ) from None
            cells = taken[0].removesuffix("\n").split(separator) if may_be_unquoted else None
            given_back.extendleft(reversed(taken[1:]))
            del taken[1:]
        if len(taken) > 1 and separator == "\t":
            _warn_if_rows_were_joined(taken, number, name, header)
        yield number, cells
        number += len(taken)


def _warn_if_rows_were_joined(lines: list[str], number: int, name: str, header: HeaderLine) -> None:
    if all(line.count("\t") == len(header.names) - 1 for line in lines if line.strip()):
        span = f"lines {number:,} to {number + len(lines) - 1:,} of {name}"
        hint = 'if the first quote is text, put its cell in quotes and write it as ""'
        warning = BoolangWarning(f"a pair of quotes makes {span} one row", hint=hint)
        warnings.warn(warning, stacklevel=1)


def _labelled(rows: Iterator[tuple[int, list[str] | None]], header: HeaderLine) -> Rows:
    width = len(header.names)
    last_named = max(index for index, column in enumerate(header.names) if column)
    for number, cells in rows:
        if cells is None:
            yield Unreadable(f'line {number} has a stray quote; inside quotes, write one as ""')
        elif len(cells) > width and "".join(cells[last_named + 1 :]).strip():
            yield Unreadable(
                f"line {number} has {len(cells)} cells and the header has {width}; "
                f"a value that holds {header.separator!r} needs quotes"
            )
        elif "".join(cells).strip():
            yield labelled(cells[:width], header.names)
