"""A table's rows and their gold, checked before any model loads and kept on disk."""

import hashlib
import json
import pickle
import re
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from ..batching.columns import as_list, as_text, cell, find_column, no_value
from ..batching.plan import BatchPlan, Filling, row_seed
from ..common.display import excerpt, listed
from ..common.errors import BoolangWarning, OptionError
from ..common.files import writing
from ..common.options import CONSTRAINTS
from .metrics import Metric, folded
from .replies import Goal, words_in_cell

NO_GOLD = "with no right answers, name a habit with --avoid"

_TEXTS = re.compile(r"""\s*\[\s*["']""")  # a list of answers, where [1, 2] is one answer


class Example(NamedTuple):
    row: int
    held_out: bool
    fillings: list[Filling]  # for the program, and then for each file to compare with
    choices: list[str]  # empty when the answer is generated
    gold: Any
    words: Sequence[str] = ()  # the row's own, to avoid

    @property
    def filling(self) -> Filling:
        return self.fillings[0]


def is_held_out(seed: int, row: int) -> bool:
    """One of each two neighbours, at random: the halves are even, and alike in a sorted table."""
    return (row_seed(seed, row // 2) + row) % 2 == 1


class Examples:
    def __init__(
        self,
        plans: Sequence[BatchPlan],
        tried: Iterable[str],
        gold: str,
        metric: str | Metric,
        goal: Goal,
        file: IO[bytes],
    ) -> None:
        self._plans, self._gold, self._file, self._tried = plans, gold, file, set(tried)
        self._plan = plan = plans[0]
        self._goal = goal
        self._keeps_gold = callable(metric)  # it gets the cell, and the others a list of texts
        is_fixed = metric == "exact" and self._tried.isdisjoint(CONSTRAINTS)
        self._written = list(plan.settings.choices or ()) if is_fixed else []
        """The only answers that a constraint lets the model write, so a gold must be one."""
        self.rows = {False: array("q"), True: array("q")}
        """The numbers of the validation rows, and of the held-out ones."""
        self.digests: list[str] = []  # of each table

    def __len__(self) -> int:
        return sum(map(len, self.rows.values()))

    def add(self, rows: Iterable[object], name: str, held_out: bool | None, seed: int) -> None:
        """Take in a table. If `held_out` is None, the seed divides it."""
        digest, first = hashlib.blake2b(digest_size=8), len(self)
        for number, row in enumerate(rows):
            part = is_held_out(seed, number) if held_out is None else held_out
            try:
                example = self._example(first + number, part, row)
            except OptionError as error:
                message = f"row {number} of {name}, counting from 0: {error.message}"
                raise OptionError(message, hint=error.hint) from None
            for column in self._tried.intersection(example.filling.own):
                message = f"{column} is being tried, so the column of that name is not used"
                self._plan.warn(BoolangWarning(message))
            # A stored format rests on this, so it lists what it holds.
            content: list[Any] = [*example.filling[:2], example.choices]
            content += [example.gold, *example.words, *(each[:2] for each in example.fillings[1:])]
            digest.update(json.dumps(content, default=str).encode())
            self._keep(example)
            self.rows[part].append(example.row)
        if len(self) == first:
            raise OptionError(f"{name} has no rows")
        self.digests.append(digest.hexdigest())

    def _keep(self, example: Example) -> None:
        try:
            data = pickle.dumps(example)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise OptionError(f"{self._gold} must hold plain data: {error}") from None
        with writing(f"a working copy of the rows in {tempfile.gettempdir()}"):
            self._file.write(data)
            self._file.flush()

    def _example(self, number: int, held_out: bool, row: object) -> Example:
        words: list[str] = []
        if (name := self._goal.habit.column) and isinstance(row, Mapping):
            if (value := cell(row, name)) is None:
                raise no_value(row, [name])
            words = words_in_cell(value, name)
            # A program may name them too, and a parameter takes no list.
            row = {**row, find_column(name, row): ", ".join(words)}
        fillings = [plan.read(row) for plan in self._plans]
        assert isinstance(row, Mapping)
        if self._goal:
            return Example(number, held_out, fillings, [], None, words)
        choices, gold = [*fillings[0].choices, *self._plan.continuation], cell(row, self._gold)
        if gold is None:
            error = no_value(row, [self._gold])
            error.hint = error.hint and f"{error.hint}; {NO_GOLD}"
            raise error
        if choices or not self._keeps_gold:
            texts = self._right_answers(gold, choices or self._written)
            gold = gold if self._keeps_gold else texts
        return Example(number, held_out, fillings, choices, gold)

    def _right_answers(self, gold: Any, choices: list[str]) -> list[str]:
        known = set(map(folded, choices))
        is_one = isinstance(gold, str) and (folded(gold) in known or not _TEXTS.match(gold))
        several = None if is_one else as_list(gold)
        texts = [as_text(answer, self._gold) for answer in ([gold] if several is None else several)]
        if not texts or not all(map(folded, texts)):
            raise OptionError(f"no value for {self._gold}")
        if choices and (strays := [text for text in texts if folded(text) not in known]):
            offered = listed([excerpt(choice, 30) for choice in choices[:8]], "or")
            raise OptionError(
                f"the gold {excerpt(strays[0])} is none of the choices",
                hint=f"it must be a choice's text, such as {offered}",
            )
        return texts

    def part(self, held_out: bool) -> Iterator[Example]:
        self._file.seek(0)
        examples = (pickle.load(self._file) for _ in range(len(self)))
        return (example for example in examples if example.held_out == held_out)
