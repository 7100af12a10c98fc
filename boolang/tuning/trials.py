"""Runs candidates and scores them, and remembers how each setting did on the validation rows."""

import json
from collections.abc import Callable, Sequence

from ..runs.candidate import Candidate
from ..scoring.comparison import Figures
from ..scoring.evaluation import Evaluation, Outcomes
from .grid import Setting


class Trials:
    def __init__(self, evaluation: Evaluation, rows: Sequence[int], has_costs: bool) -> None:
        self.evaluation, self.run, self._has_costs = evaluation, evaluation.run, has_costs
        self.plain = self.outcomes([evaluation.plain], rows, "plain replies")[0]
        self.rows = list(self.plain)
        """The validation rows that the plain prompt could answer."""
        self.plain_figures = Figures.of(self.plain, self.plain)
        self._tried: dict[str, tuple[Setting, Figures]] = {}

    def write(self, candidates: Sequence[Candidate], rows: Sequence[int], about: str) -> None:
        self.run.write(candidates, rows, about, self.evaluation.plain if self._has_costs else None)

    def outcomes(
        self, candidates: Sequence[Candidate], rows: Sequence[int], about: str
    ) -> list[Outcomes]:
        self.write(candidates, rows, about)
        return [self.evaluation.outcomes(each, rows) for each in candidates]

    def measure(
        self,
        settings: Sequence[Setting],
        candidate_of: Callable[[Setting], Candidate],
        rows: Sequence[int],
        about: str,
    ) -> None:
        candidates = list(map(candidate_of, settings))
        self.write(candidates, rows, about)
        # A row that fails under one setting counts for none, or failing could win.
        failed = self.run.failures(candidates, rows)
        self.evaluation.failures |= failed
        usable = [row for row in rows if row not in failed]
        for setting, candidate in zip(settings, candidates, strict=True):
            figures = Figures.of(self.evaluation.outcomes(candidate, usable), self.plain)
            self._tried[json.dumps(setting)] = setting, figures

    def __getitem__(self, setting: Setting) -> Figures:
        return self._tried[json.dumps(setting)][1]

    def ranked(self, settings: Sequence[Setting], max_cost: float | None = None) -> list[Setting]:
        """The best first, and of equals the first."""
        return sorted(settings, key=lambda each: self[each].rank(max_cost), reverse=True)

    @property
    def tried(self) -> list[tuple[Setting, Figures]]:
        return list(self._tried.values())
