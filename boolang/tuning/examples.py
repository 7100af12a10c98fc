"""A table's rows with their right answers, checked before any model loads and kept on disk."""

import hashlib
import json
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from ..batching.columns import as_list, as_text, cell, no_value
from ..batching.plan import BatchPlan, Filling, row_seed
from ..common.display import excerpt, listed
from ..common.errors import BoolangWarning, OptionError
from ..common.files import writing
from ..common.options import CONSTRAINTS
from .metrics import Metric, folded

_TEXTS = re.compile(r"""\s*\[\s*["']""")  # a list of answers, where [1, 2] is one answer


class Example(NamedTuple):
    row: int
    held_out: bool
    filling: Filling
    choices: list[str]  # empty when the answer is generated
    gold: Any


def is_held_out(seed: int, row: int) -> bool:
    """One of each two neighbours, at random: the halves are even, and alike in a sorted table."""
    return (row_seed(seed, row // 2) + row) % 2 == 1


class Examples:
    def __init__(
        self,
        plan: BatchPlan,
        tried: Iterable[str],
        gold: str,
        metric: str | Metric,
        file: IO[bytes],
    ) -> None:
        self._plan, self._gold, self._file, self._tried = plan, gold, file, set(tried)
        self._keeps_gold = callable(metric)  # it gets the cell, and the others a list of texts
        is_fixed = metric == "exact" and self._tried.isdisjoint(CONSTRAINTS)
        self._written = list(plan.settings.choices or ()) if is_fixed else []
        """The only answers that a constraint lets the model write, so a gold must be one."""
        self.counts = {False: 0, True: 0}  # of the validation rows, and of the held-out ones
        self.digests: list[str] = []  # of each table

    def __len__(self) -> int:
        return sum(self.counts.values())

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
            content = [example.filling.params, example.filling.messages, example.choices]
            digest.update(json.dumps([*content, example.gold], default=str).encode())
            self._keep(example)
            self.counts[part] += 1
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
        filling = self._plan.read(row)
        assert isinstance(row, Mapping)
        choices, gold = [*filling.choices, *self._plan.continuation], cell(row, self._gold)
        if gold is None:
            raise no_value(row, [self._gold])
        if choices or not self._keeps_gold:
            texts = self._right_answers(gold, choices or self._written)
            gold = gold if self._keeps_gold else texts
        return Example(number, held_out, filling, choices, gold)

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
