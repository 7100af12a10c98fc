"""A table's rows: which column a name means, and what a cell holds."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

from ..common.display import excerpt, listed
from ..common.errors import OptionError, did_you_mean
from ..common.limits import MIB
from .cells import Uncalculated

MAX_ROW_CHARACTERS = 16 * MIB  # more than any context holds; it also stops a quote left open
MESSAGES = "messages"  # the column of a whole conversation
MESSAGE_COLUMNS = ("message", "input", "prompt", "question", "text")  # for a user's message

_GAPS = re.compile(r"[\s_\-\ufeff\u200b]+")
_LONGEST_PYTHON_LIST = 100_000  # characters: Python's parser needs far more memory than JSON's


class Unreadable(NamedTuple):
    """Stands for a row of a file that cannot be parsed."""

    reason: str


Rows = Iterator[dict[str, Any] | Unreadable]


def column_key(name: Hashable) -> str:
    """The same for `First name`, `first-name ` and `first_name`."""
    return _GAPS.sub("_", unicodedata.normalize("NFKC", str(name)).casefold()).strip("_")


def find_column(name: str, columns: Iterable[Hashable]) -> Hashable | None:
    """The column with exactly this name, or else the only one with its key."""
    key = column_key(name)
    # csv.DictReader files a row's surplus cells under None, which is no column.
    similar = [column for column in columns if column is not None and column_key(column) == key]
    found = [column for column in similar if column == name] or similar
    if len(found) > 1:
        names = listed(excerpt(str(column)) for column in found)
        raise OptionError(f"the columns {names} could each be {name}", hint="rename all but one")
    return found[0] if found else None


def cell(row: Mapping[Any, Any], name: str) -> Any:
    """The row's value in the column of this name, or None if it has none."""
    column = name if name in row else find_column(name, row)
    value = None if column is None else row[column]
    if isinstance(value, Uncalculated):
        raise OptionError(value.reason)
    return None if isinstance(value, float) and math.isnan(value) else value


def no_value(row: Mapping[Any, Any], names: Sequence[str]) -> OptionError:
    """JSONL has no header to check, so a misnamed column first shows here."""
    columns = [str(column) for column in row if column is not None]
    absent = [name for name in names if find_column(name, row) is None]
    has = f"the row has {listed([excerpt(column, 30) for column in columns[:12]] or ['nothing'])}"
    hint = (did_you_mean(absent[0], columns) or has) if absent else None
    return OptionError(f"no value for {listed(names)}", hint=hint)


def as_list(value: Any) -> list[Any] | None:
    """A cell that holds a list, or its text in JSON or as pandas saves it. Otherwise None."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        text = value.strip()
        try:
            value = json.loads(text, parse_float=str)
        except (ValueError, RecursionError):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = ast.literal_eval(text) if len(text) <= _LONGEST_PYTHON_LIST else None
    is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_list else None


def as_text(value: Any, name: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | Real):
        raise OptionError(f"{name} must hold text or numbers, not {value!r:.60}")
    return str(value)


def as_choices(value: Any, name: str) -> list[str]:
    """The choices in a cell: a list, or text with `|` or line breaks between them."""
    items = as_list(value)
    if items is None and isinstance(value, str) and not value.lstrip().startswith("["):
        pieces = value.split("\n" if "\n" in value.strip() else "|")
        items = [piece.strip() for piece in pieces if piece.strip()]
    # One choice in a text is more likely a list in some other spelling.
    if not items or (isinstance(value, str) and len(items) < 2):
        example = '["yes", "no"] or yes|no'
        raise OptionError(f"{name} must be a list such as {example}, not {excerpt(str(value))}")
    choices = [as_text(item, name) for item in items]
    if not all(map(str.strip, choices)):
        raise OptionError(f"one of the row's {name} is empty")
    return choices


def as_words(value: Any, name: str) -> list[str]:
    """A list, or text with commas, semicolons, `|` or line breaks between its words."""
    items = as_list(value)
    if items is None:
        items = re.split(r"[,;|\n]", as_text(value, name))
    if not (words := [word for item in items if (word := as_text(item, name).strip())]):
        raise OptionError(f"no value for {name}")
    return words


def folded(text: str) -> str:
    """The same for texts that differ in case, in their spaces, or in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())
