"""Which rows the adapter learns from, and which measure it."""

import heapq
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ..common.errors import OptionError
from ..runs.inputs import Warn
from ..runs.run import check_readable, failure_warning
from ..runs.runner import row_seed
from ..scoring.split import split
from ..tables.stored import StoredRows
from .plan import BakePlan

MIN_ROWS = 30  # different ones; with fewer, an adapter only learns its replies by heart
MAX_HELD_OUT = 100
HELD_OUT_SHARE = 5  # one row in this many
_FITTING_ROWS = 40


class Parts(NamedTuple):
    training: Sequence[int]
    held_out: Sequence[int]
    fitting: Sequence[int]
    """Training rows, on whose plain replies a new habit gets its threshold."""
    columns: set[str]
    """The student's parameters that some row fills."""


def divide(plan: BakePlan, rows: StoredRows, name: str, warn: Warn) -> Parts:
    """The held-out rows are among `tune`'s, so none of them chose the program."""
    numbers, failures = range(len(rows)), {}
    columns: set[str] = set()
    check_readable(plan.teacher, rows, numbers, name, warn)
    for number in numbers:
        try:
            plan.teacher.reader.read(cells := rows[number], warn)
            columns.update(plan.student.reader.read(cells).own)
        except OptionError as error:
            failures[number] = error.message
    if failures:
        warn(failure_warning(failures, len(rows), ", and are left out"))
    halves = split(rows, plan.teacher.plain(), plan.seed, numbers, answer=lambda *row: None)
    if (count := len(rows) - len(halves.copies) - len(failures)) < MIN_ROWS:
        raise OptionError(
            f"{name} has {count} different rows, and a bake needs at least {MIN_ROWS}",
            hint="add messages like those that the model will get; 200 is a good start",
        )
    usable = (row for row in halves.held_out if row not in failures)
    most = min(MAX_HELD_OUT, count // HELD_OUT_SHARE)
    held_out = set(heapq.nsmallest(most, usable, key=lambda row: row_seed(plan.seed, row)))
    others = (row for row in numbers if halves.copies.get(row, row) not in held_out)
    training = array("q", (row for row in others if row not in failures))
    return Parts(training, sorted(held_out), halves.validation[:_FITTING_ROWS], columns)
