"""Finds a table's header below any title, and names each row's cells by it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from ..common.display import excerpt, listed
from ..common.errors import BoolangError, did_you_mean
from .columns import MESSAGE_COLUMNS, MESSAGES, column_key, find_column
from .logs import INSTRUCTION, LOG_COLUMNS

_RARER = {*LOG_COLUMNS[1:], INSTRUCTION}  # an error does not list these
_USUAL = {*MESSAGE_COLUMNS, *_RARER}


class HeaderLine(NamedTuple):
    start: int  # it is lines[start:end]
    end: int
    names: list[str]
    separator: str = ""

    @property
    def named(self) -> list[str]:
        return [name for name in self.names if name]


class Columns(NamedTuple):
    """A header must have the `required` of the `wanted` columns."""

    wanted: Sequence[str]
    required: Sequence[str]
    remedies: Mapping[str, str]
    """What to do about a missing column that `--set` should not fill."""

    def matches(self, header: HeaderLine) -> float:
        """The names for a user's message are usual words, so together they count for a half."""
        found = set(map(column_key, self.wanted)) & set(map(column_key, header.names))
        usual = _USUAL - set(self.required) if MESSAGES in self.wanted else set()
        return len(found - usual) + bool(found & usual) / 2

    def header_among(self, readings: Iterable[HeaderLine], table: str) -> HeaderLine:
        """The one that has the most wanted columns."""
        found = [each for each in readings if each.named]
        found.sort(key=lambda each: (-self.matches(each), each.start, -len(each.names)))
        best = found[0] if found else HeaderLine(0, 0, [], ",")
        if len(best.named) == 1 and best.names[0]:  # a title may be a column's name: "Animal"
            below = min((each.start for each in found if each.start >= best.end), default=None)
            wider = (each for each in found if each.start == below and len(each.named) > 1)
            best = next((each for each in wider if self._outranks(each, best, found)), best)
        self._check(best, table)
        return best

    def _outranks(
        self, wider: HeaderLine, title: HeaderLine, readings: Sequence[HeaderLine]
    ) -> bool:
        if self.matches(wider) or self.matches(title):
            return self.matches(wider) >= self.matches(title)
        # Neither is known. In a single column, only some lines would have a comma.
        below = (e for e in readings if e.separator == wider.separator and e.start > wider.start)
        return all(len(each.names) > 1 for each in below)

    def _check(self, header: HeaderLine, table: str) -> None:
        absent = [column for column in self.wanted if find_column(column, header.named) is None]
        # A user's messages may be a table's only column, under any name.
        is_only = MESSAGE_COLUMNS[0] in self.wanted and len(header.names) == 1
        is_known = is_only or self.matches(header)
        if missing := [n for n in absent if n in self.required or not (is_known or n in _RARER)]:
            has = listed([excerpt(column, 30) for column in header.named[:12]] or ["nothing"])
            name = "message" if "message" in missing and not self.required else missing[0]
            usual = f"say which it is with --column {name}=COLUMN"
            usual += f", or give --set {name}=VALUE for all rows" * (name in self.required)
            remedy = f"name it in the header, or {self.remedies.get(name, usual)}"
            raise BoolangError(
                f"{table} has no column {listed(missing, 'or')}: line {header.start + 1} has {has}",
                hint=did_you_mean(name, header.named) or remedy,
            )


def labelled(cells: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    """A cell under no name, or under a second use of one, goes by its column's number."""
    row: dict[str, Any] = {}
    for index, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
        if name or cell:
            row[name if name and name not in row else f"column {index + 1}"] = cell or None
    return row
