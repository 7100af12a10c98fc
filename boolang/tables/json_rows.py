"""Rows of JSON values: from JSON lines, from one array, and from Parquet."""

import json
import math
import re
from collections.abc import Iterator
from typing import IO, Any

from ..common.display import excerpt
from ..common.errors import BoolangError, require
from .columns import MAX_ROW_CHARACTERS, Rows, Unreadable
from .headers import Columns, HeaderLine

_GAP = re.compile(r"[\s,]*")
_PARQUET_BATCH = 256  # rows


class _Spelled(float):
    """A JSON number that goes into a prompt as it was typed: 1.50, not 1.5."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


def _spelled(text: str) -> float | str:
    number = _Spelled(text)
    number.spelling = text
    return number if math.isfinite(number) else text


_DECODER = json.JSONDecoder(
    parse_float=_spelled, parse_constant=lambda text: None if text == "NaN" else text
)


def _row(value: Any, place: str) -> dict[str, Any] | Unreadable:
    return value if isinstance(value, dict) else Unreadable(f"{place} is not a JSON object")


def line_rows(lines: Iterator[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield _row(_DECODER.decode(line), f"line {number}")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            yield Unreadable(f"line {number} is not valid JSON ({cause}): {excerpt(line.strip())}")


def array_rows(pieces: Iterator[str], name: str) -> Rows:
    """An item at a time, since a published log is often one array of hundreds of megabytes."""
    text = next(piece for piece in pieces if piece.strip())
    place, number = text.index("[") + 1, 1
    while not text.startswith("]", place := _GAP.match(text, place).end()):  # type: ignore[union-attr]
        try:
            item, place = _DECODER.raw_decode(text, place)
        except (ValueError, RecursionError) as error:
            held, more = text[place:], []
            size = len(held)
            # Doubling keeps a long item from being parsed again for each of its lines.
            while size <= 2 * len(held) <= 2 * MAX_ROW_CHARACTERS and (piece := next(pieces, "")):
                more.append(piece)
                size += len(piece)
            if not more:
                cause = getattr(error, "msg", error) if held else "the array is not closed"
                message = f"item {number:,} of {name} is not valid JSON ({cause})"
                raise BoolangError(f"{message}: {excerpt(held)}") from None
            text, place = held + "".join(more), 0
        else:
            yield _row(item, f"item {number}")
            number += 1
    if text[place + 1 :].strip() or any(map(str.strip, pieces)):
        hint = 'write one array of rows, or one object a line, such as {"messages": [...]}'
        raise BoolangError(f"{name} goes on after its array ends", hint=hint)


def parquet_rows(stream: IO[bytes], name: str, columns: Columns) -> Rows:
    """Dates and decimals become their text."""
    arrow, parquet = (require(module, "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        file = parquet.ParquetFile(stream)
        columns.header_among([HeaderLine(0, 1, file.schema_arrow.names)], name)
        for batch in file.iter_batches(_PARQUET_BATCH):
            yield from _DECODER.decode(json.dumps(batch.to_pylist(), default=_text))
    except (arrow.ArrowException, OSError) as error:
        raise BoolangError(f"{name} cannot be read as Parquet ({error})") from None


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
