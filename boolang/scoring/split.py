"""Which rows choose, and which are held out. `tune` and `bake` divide a table alike."""

import hashlib
import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..common.errors import OptionError
from ..runs.candidate import Candidate
from ..runs.inputs import Inputs
from ..runs.runner import row_seed
from ..tables.columns import folded
from ..tables.stored import StoredRows

Answer = Callable[[Mapping[Any, Any], Inputs], object]
"""What a row's reply is scored against. Rows that differ in it are not copies."""


class Split(NamedTuple):
    validation: Sequence[int]
    held_out: Sequence[int]
    copies: Mapping[int, int]
    """The rows that are in neither part, each with an earlier one of the same prompt."""


def is_held_out(seed: int, place: int) -> bool:
    """One of each two neighbours, at random: the halves are even, and alike in a sorted table."""
    return (row_seed(seed, place // 2) + place) % 2 == 1


def split(
    rows: StoredRows,
    plain: Candidate,
    seed: int,
    divided: Sequence[int] = (),
    validation: Sequence[int] = (),
    held_out: Sequence[int] = (),
    answer: Answer = lambda cells, inputs: inputs.words,
) -> Split:
    """The seed halves the `divided` rows. Copies count once, and a prompt is on one side only."""
    parts = {False: array("q"), True: array("q")}
    sides: dict[bytes, tuple[bool, int]] = {}
    counted: set[bytes] = set()
    copies = {}
    for numbers, side in (held_out, True), (validation, False), (divided, None):
        for number in numbers:
            prompt, whole = _digests(rows[number], number, plain, answer)
            own = is_held_out(seed, len(sides)) if side is None else side
            first_side, first = sides.setdefault(prompt, (own, number))
            if whole in counted or side not in (None, first_side):
                copies[number] = first
            else:
                counted.add(whole)
                parts[first_side].append(number)
    return Split(parts[False], parts[True], copies)


def _digests(cells: Any, number: int, plain: Candidate, answer: Answer) -> tuple[bytes, bytes]:
    """Of the row's prompt, and of that with its answer. An unreadable one is like no other."""
    try:
        inputs = plain.reader.read(cells)
    except OptionError:
        return _digest(number), _digest(number)
    # A system message is left out: one command may get it from a flag, and the next from a program.
    said = [each["content"] for each in inputs.messages or () if each["role"] != "system"]
    own = [text for name, text in inputs.given.items() if name not in ("messages", "system")]
    prompt = [sorted(map(folded, own)) + list(map(folded, said)), inputs.labels]
    return _digest(prompt), _digest([prompt, answer(cells, inputs)])


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, default=str).encode(), digest_size=8).digest()
