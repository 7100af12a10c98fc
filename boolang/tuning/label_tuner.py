"""`tune --classify`: the labels are the gold column's, and a classifier is fitted to its rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from ..bytecode.program import Program
from ..common.classifier import Classifier
from ..common.display import excerpt, listed
from ..common.errors import OptionError, notes, require
from ..runs.candidate import Candidate
from ..runs.identity import fitted_for
from ..runs.run import Run, check_some_ran
from ..scoring.coverage import Confidences, calibration_error
from ..scoring.evaluation import Outcomes
from ..scoring.gold import Gold, grade
from ..scoring.split import Split
from ..tables.columns import as_text, cell, folded
from ..tables.stored import StoredRows
from .fitting import Fit, Fitter
from .gold_tuner import GoldTuner
from .grid import Grid, Setting
from .result import PROGRAM, Tuning
from .saving import Saving
from .trials import Trials

TRAINED = "trained"
UNREAD_LABELS = ("yes", "no")  # they stand in for the table's until it is read

_USUAL_THRESHOLD = 0.8
_TIE = 1e-6  # nats a row: the first of such settings wins


class LabelTuner(GoldTuner):
    # What `choose` learns from the validation rows:
    _rows: Sequence[int]
    _fit: Fit
    _trained: Classifier
    _accuracies: list[float]

    def __init__(
        self,
        program: Candidate,
        grid: Grid,
        against: Mapping[str, Program],
        gold: Gold,
        shots: int | None = None,
        target_accuracy: float | None = None,
    ) -> None:
        if program.reading.choices or gold.metric != "exact":
            message = "classify gives each row one label of the gold column"
            raise OptionError(message, hint="leave out --choices and --metric")
        super().__init__(program, grid, against, gold, shots, target_accuracy)
        self._spellings: Counter[str] | None = None
        if program.reading.continuation is UNREAD_LABELS:
            self._spellings = Counter()
        self._table: Sequence[int] = ()
        self._saved: Classifier | None = None

    @property
    def chooses(self) -> bool:
        return True

    @property
    def labels(self) -> Sequence[str]:
        return self.program.reading.continuation

    def check_rows(self, rows: StoredRows, numbers: Sequence[int], name: str) -> None:
        require("sklearn", "classify")
        if self._spellings is not None and (labelled := self.labelled(rows, numbers)):
            for number in labelled:
                with suppress(OptionError):  # the check below names the row
                    if isinstance(cells := rows[number], Mapping):
                        gold = as_text(cell(cells, self.gold.column), self.gold.column)
                        self._spellings[gold.strip()] += 1
            self._take_labels(self._spellings, name)
        super().check_rows(rows, numbers, name)

    def _take_labels(self, spellings: Counter[str], name: str) -> None:
        """Each in its commonest spelling."""
        known = {folded(text): text for text, _ in reversed(spellings.most_common())}
        labels = tuple(known[key] for key in sorted(known))
        if not 2 <= len(labels) <= max(2, spellings.total() / 2):
            values = f"{len(labels):,} different value{'s' * (len(labels) != 1)}"
            message = f"{self.gold.column} has {values} in {spellings.total():,} rows of {name}"
            raise OptionError(
                message, hint="classify needs two labels or more, in several rows each"
            )
        self.program, self.plain, *self.against = (
            replace(each, reading=each.reading._replace(continuation=labels))
            for each in (self.program, self.plain, *self.against)
        )

    def split(
        self, rows: StoredRows, table: Sequence[int], test: Sequence[int] | None = None
    ) -> Split:
        if self._spellings:  # with their counts, so that a mistyped one stands out
            counts = Counter(map(folded, self._spellings.elements()))
            shown = [f"{excerpt(each, 30)} ({counts[folded(each)]:,})" for each in self.labels]
            notes.info(f"the labels are {listed(shown)}")
        self._table = table
        return super().split(rows, table, test)

    def choose(self, trials: Trials) -> Setting:
        super().choose(trials)
        run, failed = trials.run, trials.evaluation.failures
        check_some_ran(failed, trials.rows)
        self._rows = [row for row in trials.rows if row not in failed]
        fitter, best = self._fitter(run, self._rows), self.grid.settings[0]
        self._trained, self._accuracies = fitter.trained, []
        for setting in self.grid.settings:
            fit = fitter.fit(self._scores(run, setting, self._rows))
            self._accuracies.append(fmean(each["score"] for each in fit.outcomes))
            if setting is best or fit.loss < self._fit.loss - _TIE:
                best, self._fit = setting, fit
        return best

    def _fitter(self, run: Run, rows: Sequence[int]) -> Fitter:
        places = {folded(label): place for place, label in enumerate(self.labels)}
        texts, golds = zip(*(self._text_and_gold(run, row) for row in rows), strict=True)
        return Fitter(self.labels, texts, [places[folded(gold[0])] for gold in golds], self.seed)

    def _text_and_gold(self, run: Run, row: int) -> tuple[str, Any]:
        inputs = self.program.reader.read(cells := run.rows[row])
        return inputs.question, self.answer(cells, inputs)

    def _scores(
        self, run: Run, setting: Setting, rows: Sequence[int]
    ) -> list[Sequence[float | None]]:
        candidate = self.candidate(setting)
        return [run.replies(candidate, row)[0].logprobs for row in rows]

    def compare(
        self, trials: Trials, best: Setting, rows: Sequence[int]
    ) -> tuple[dict[str, Outcomes], dict[str, str]]:
        outcomes, commands = super().compare(trials, best, rows)
        rows = list(outcomes[PROGRAM])
        scores = self._scores(trials.run, best, rows)
        for name, classifier in (PROGRAM, self._fit.classifier), (TRAINED, self._trained):
            outcomes[name] = {}
            for row, each in zip(rows, scores, strict=True):
                text, gold = self._text_and_gold(trials.run, row)
                winner, confidence, _ = classifier.answer(each, text).values()
                score = grade("exact", winner, gold)
                outcomes[name][row] = {"answer": winner, "score": score, "confidence": confidence}
        return outcomes, commands | {TRAINED: ""}

    def finish(self, tuning: Tuning, trials: Trials) -> Tuning:
        comparison = tuning.comparison
        tuning = self.with_target(tuning, dict(enumerate(self._fit.outcomes)))
        comparison.titles[PROGRAM] += ", fitted"
        comparison.notes += [
            f"Fitted to the validation rows: {self._fit.way}, as cross-validation chose.",
            f"The rival {TRAINED} is TF-IDF and logistic regression on them, with no model.",
        ]
        remark = self._fit_for_saving(tuning, trials.run)
        pairs = zip(tuning.validation, self._accuracies, strict=True)
        return replace(
            tuning,
            validation=[(setting, replace(old, accuracy=new)) for (setting, old), new in pairs],
            calibration_error=calibration_error(comparison.outcomes[PROGRAM].values()),
            verdict=f"{tuning.verdict}\n{remark}",
            program=self.saving(tuning.best).program(),
        )

    def _fit_for_saving(self, tuning: Tuning, run: Run) -> str:
        """Once they have been measured, the table's held-out rows teach too. Returns a remark."""
        rows = [*self._rows, *(row for row in tuning.comparison.rows if row in self._table)]
        fit, target = self._fit, self.target_accuracy
        if rows != self._rows:
            fit = self._fitter(run, rows).fit(self._scores(run, tuning.best, rows))
        shown = Confidences(fit.outcomes).threshold_for(target) if target else None
        threshold = (target or _USUAL_THRESHOLD) if shown is None else shown
        made_for = fitted_for(self.candidate(tuning.best), run.worker)
        self._saved = replace(fit.classifier, threshold=float(threshold), fitted_for=made_for)
        remark = (
            f"The final classifier is fitted to all {len(rows):,} labelled rows. "
            f"It calls a row doubtful below a confidence of {threshold:g}"
        )
        if target and shown is None:
            return f"{remark}, the target itself: these rows are too few to prove a threshold."
        return f"{remark}, which shows {target:.1%} on them." if target else f"{remark}."

    def saving(self, setting: Setting) -> Saving:
        return super().saving(setting)._replace(classifier=self._saved)
