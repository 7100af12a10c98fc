"""Scores a candidate's stored replies."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from ..common.errors import BoolangError
from ..runs.candidate import Candidate
from ..runs.replies import Reply
from ..runs.run import Run
from ..runs.runner import reason_of
from .scorer import Case, Outcome, Scorer

Outcomes = dict[int, Outcome]  # by row

_BATCH = 16  # rows


class Evaluation:
    def __init__(self, run: Run, plain: Candidate, scorers: Sequence[Scorer]) -> None:
        self.run, self.plain, self.scorers = run, plain, scorers
        self.failures: dict[int, str] = {}
        """Why a row could not be answered or scored, under some candidate."""

    def outcomes(self, candidate: Candidate, rows: Sequence[int]) -> Outcomes:
        """Of those of the rows that did not fail. A row of several replies gets their means."""
        failed = self.run.failures([candidate, self.plain], rows)
        self.failures |= failed
        costs, unread = self.plain.cost_of(candidate), (row for row in rows if row not in failed)
        found: Outcomes = {}
        while batch := list(islice(unread, _BATCH)):
            found |= self._scored({row: list(self._pairs(candidate, costs, row)) for row in batch})
        return found

    def _pairs(
        self, candidate: Candidate, costs: Candidate, row: int
    ) -> Iterator[tuple[Case, Reply]]:
        cells = self.run.rows[row]
        inputs, plain = self.plain.reader.read(cells), self.run.replies(self.plain, row)
        for index, reply in enumerate(self.run.replies(candidate, row, costs)):
            yield Case(cells, inputs, plain[index % len(plain)]), reply

    def _scored(self, rows: dict[int, list[tuple[Case, Reply]]]) -> Outcomes:
        cases, replies = zip(*(pair for pairs in rows.values() for pair in pairs), strict=True)
        try:
            found = [scorer(cases, replies) for scorer in self.scorers]
        except BoolangError:
            raise  # a scorer that is set up wrongly would fail in every row
        except Exception as error:  # a judge or a metric may be the user's own code
            if len(rows) == 1:
                self.failures |= dict.fromkeys(rows, reason_of(error))
                return {}
            return {k: v for row in rows for k, v in self._scored({row: rows[row]}).items()}
        merged = map(_merged, replies, *found)
        return {row: _mean(list(islice(merged, len(pairs)))) for row, pairs in rows.items()}


def _merged(reply: Reply, *outcomes: Outcome) -> Outcome:
    merged: Outcome = {"answer": reply.text}
    for outcome in outcomes:
        marked = [*merged.get("marked", ()), *outcome.get("marked", ())]
        merged |= outcome | ({"marked": marked} if marked else {})
    merged["score"] = math.prod(outcome["score"] for outcome in outcomes)
    if "has_words" in merged:
        others = (outcome["score"] for outcome in outcomes if "has_words" not in outcome)
        merged["score_without_words"] = math.prod(others)
    return merged


def _mean(values: Sequence[Any]) -> Any:
    """Of numbers, or of each entry of tables. Of anything else, the first."""
    if len(values) > 1 and all(isinstance(each, dict) for each in values):
        return {name: _mean([each.get(name) for each in values]) for name in values[0]}
    is_number = len(values) > 1 and all(isinstance(each, int | float) for each in values)
    return fmean(values) if is_number else values[0]
