"""A table's rows, read once before any model loads, divided, and kept on disk."""

import hashlib
import heapq
import json
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, NamedTuple

from ..batching.columns import cell, no_value
from ..batching.plan import Filling
from ..common.errors import BoolangWarning, OptionError
from ..common.files import writing
from ..tuning.replies import words_in_cell
from .plan import BakePlan

MIN_ROWS = 30  # different ones; with fewer, an adapter only learns its replies by heart
MAX_HELD_OUT = 100
_HELD_OUT_SHARE = 5  # one row in this many


class Row(NamedTuple):
    number: int
    teacher: Filling
    student: Filling
    words: list[str]  # the row's own, to avoid
    key: bytes  # the same for rows with the same prompt, and otherwise random


class Rows:
    """The held-out rows are those of the least keys, so no copy of one is trained on."""

    def __init__(self, rows: Iterable[object], name: str, plan: BakePlan, file: IO[bytes]) -> None:
        self._file, self._plan = file, plan
        self.total = self._usable = 0
        self.columns: set[str] = set()
        """The student's parameters that some row fills."""
        digest, first_fault = hashlib.blake2b(digest_size=8), None
        least: set[bytes] = set()  # enough of the keys to count them, as far as that matters
        for number, cells in enumerate(rows):
            self.total += 1
            try:
                row = self._read(number, cells)
            except OptionError as error:
                first_fault = first_fault or (number, error)
                continue
            with writing(f"a working copy of the rows in {tempfile.gettempdir()}"):
                pickle.dump(row, file)
                file.flush()
            self._usable += 1
            self.columns.update(row.student.own)
            # A stored format rests on this, so it lists what it holds.
            content = [number, row.key.hex(), row.student.params, row.student.messages]
            digest.update(json.dumps(content, sort_keys=True).encode())
            least.add(row.key)
            if len(least) > 2 * MAX_HELD_OUT * _HELD_OUT_SHARE:
                least = set(heapq.nsmallest(MAX_HELD_OUT * _HELD_OUT_SHARE, least))
        self.digest = digest.hexdigest()

        if first_fault:
            number, fault = first_fault
            cause = f"in row {number}, counting from 0, {fault.message}"
            if not self._usable:
                raise OptionError(f"no row of {name} can run: {cause}", hint=fault.hint)
            message = f"{self.total - self._usable:,} of the rows of {name} are left out: {cause}"
            plan.teacher.warn(BoolangWarning(message, hint=fault.hint))
        if len(least) < MIN_ROWS:
            raise OptionError(
                f"{name} has {len(least)} different rows, and a bake needs at least {MIN_ROWS}",
                hint="add messages like those that the model will get; 200 is a good start",
            )
        self.held_out_count = min(MAX_HELD_OUT, len(least) // _HELD_OUT_SHARE)
        self._held_out = set(heapq.nsmallest(self.held_out_count, least))
        self.training_count = sum(1 for _ in self.training())

    def _read(self, number: int, cells: object) -> Row:
        plan = self._plan
        teacher, student, words = plan.teacher.read(cells), plan.student.read(cells), []
        assert isinstance(cells, Mapping)
        if column := plan.habit.column:
            if (value := cell(cells, column)) is None:
                raise no_value(cells, [column])
            words = words_in_cell(value, column)
        content = json.dumps([plan.seed, teacher.params, teacher.messages], sort_keys=True)
        key = hashlib.blake2b(content.encode(), digest_size=8).digest()
        return Row(number, teacher, student, words, key)

    def _all(self) -> Iterator[Row]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._usable))

    def training(self) -> Iterator[Row]:
        return (row for row in self._all() if row.key not in self._held_out)

    def held_out(self) -> list[Row]:
        first: dict[bytes, Row] = {}
        for row in self._all():
            if row.key in self._held_out:
                first.setdefault(row.key, row)
        return list(first.values())
