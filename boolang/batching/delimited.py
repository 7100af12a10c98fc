"""CSV and TSV as people save them: finds the header and the separator for `csv`."""

import csv
import re
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from ..common.display import excerpt, listed
from ..common.errors import BoolangError, BoolangWarning, did_you_mean
from .columns import MESSAGE_COLUMNS, Rows, Unreadable, column_key, find_column

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\udc00"  # for a table of one column; no line that was decoded holds it


class _Header(NamedTuple):
    matches: int
    start: int  # it is lines[start:end]
    end: int
    names: list[str]
    separator: str

    @property
    def named(self) -> list[str]:
        return [name for name in self.names if name]


def delimited_rows(
    head: list[str],
    rest: Iterator[str],
    name: str,
    wanted: Sequence[str],
    required: Sequence[str],
    remedies: Mapping[str, str],
) -> Rows:
    """The header is the line of `head` that has the most `wanted` columns."""
    header = _find_header(head, wanted)
    absent = [column for column in wanted if find_column(column, header.named) is None]
    # A user's messages may be a table's only column, under any name.
    is_known = header.matches or (MESSAGE_COLUMNS[0] in wanted and len(header.names) == 1)
    if missing := [column for column in absent if column in required or not is_known]:
        found = listed([excerpt(column, 30) for column in header.named[:12]] or ["nothing"])
        remedy = remedies.get(missing[0], f"give --set {missing[0]}=VALUE for all rows")
        raise BoolangError(
            f"{name} has no column {listed(missing, 'or')}: line {header.start + 1} has {found}",
            hint=did_you_mean(missing[0], header.named) or f"name it in the header, or {remedy}",
        )
    lines = chain(head[header.end :], rest)
    return _labelled(_cells(lines, name, header, _is_padded(head, header)), header)


def _find_header(head: list[str], wanted: Sequence[str]) -> _Header:
    keys, readings = set(map(column_key, wanted)), []
    for separator in _SEPARATORS:
        reader, start = csv.reader(head, delimiter=separator, skipinitialspace=True), 0
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]):
                matches = len(keys & set(map(column_key, names)))
                readings.append(_Header(matches, start, reader.line_num, names, separator))
            start = reader.line_num
    readings.sort(key=lambda each: (-each.matches, each.start, -len(each.names)))
    best = readings[0] if readings else _Header(0, 0, 0, [], ",")
    if len(best.named) == 1 and best.names[0]:  # a title may be a column's name: "Animal"
        below = min((each.start for each in readings if each.start >= best.end), default=None)
        wider = (each for each in readings if each.start == below and len(each.named) > 1)
        best = next((each for each in wider if each.matches >= best.matches), best)
    return best._replace(separator=_NO_SEPARATOR) if len(best.names) == 1 else best


def _is_padded(head: list[str], header: _Header) -> bool:
    """Whether a space follows each separator, as in `a, b`, in the header and in the first row."""
    first = next((line for line in head[header.end :] if line.strip()), "")
    unpadded = re.compile(" {0}|{0}[^ \n]".format(re.escape(header.separator)))
    return f"{header.separator} " in first and not unpadded.search(head[header.start])


def _cells(
    lines: Iterator[str], name: str, header: _Header, is_padded: bool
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


def _warn_if_rows_were_joined(lines: list[str], number: int, name: str, header: _Header) -> None:
    if all(line.count("\t") == len(header.names) - 1 for line in lines if line.strip()):
        span = f"lines {number:,} to {number + len(lines) - 1:,} of {name}"
        hint = 'if the first quote is text, put its cell in quotes and write it as ""'
        warning = BoolangWarning(f"a pair of quotes makes {span} one row", hint=hint)
        warnings.warn(warning, stacklevel=1)


def _labelled(rows: Iterator[tuple[int, list[str] | None]], header: _Header) -> Rows:
    columns = [
        column if column and column not in header.names[:index] else f"column {index + 1}"
        for index, column in enumerate(header.names)
    ]
    last_named = max(index for index, column in enumerate(header.names) if column)
    for number, cells in rows:
        if cells is None:
            yield Unreadable(f'line {number} has a stray quote; inside quotes, write one as ""')
        elif len(cells) > len(columns) and "".join(cells[last_named + 1 :]).strip():
            yield Unreadable(
                f"line {number} has {len(cells)} cells and the header has {len(columns)}; "
                f"a value that holds {header.separator!r} needs quotes"
            )
        elif "".join(cells).strip():
            cells += [""] * (len(columns) - len(cells))
            labelled = zip(columns, header.names, cells, strict=False)
            yield {column: cell or None for column, named, cell in labelled if named or cell}
