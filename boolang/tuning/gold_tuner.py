"""Tuning on rows that have right answers."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from ..bytecode.program import Program
from ..common.display import brief
from ..common.errors import BoolangWarning, OptionError, notes
from ..common.options import CONSTRAINTS
from ..runs.candidate import SAMPLING, Candidate
from ..runs.inputs import Inputs, WarnOnce, warn
from ..runs.run import Run
from ..scoring.coverage import Confidences
from ..scoring.evaluation import Evaluation, Outcomes
from ..scoring.gold import Gold
from ..scoring.split import Split
from ..tables.columns import folded
from ..tables.stored import StoredRows
from .grid import Grid, Setting
from .result import PROGRAM, Tuning
from .rivals import Commands, command_for, few_shot
from .saving import Saving
from .trials import Trials
from .tuner import Tuner


class GoldTuner(Tuner):
    def __init__(
        self,
        program: Candidate,
        grid: Grid,
        against: Mapping[str, Program],
        gold: Gold,
        shots: int | None = None,
        target_accuracy: float | None = None,
    ) -> None:
        if shots is not None and (type(shots) is not int or shots < 1):
            raise OptionError(f"shots must be a whole number, 1 or more, not {brief(shots)}")
        if target_accuracy is not None:
            if not (isinstance(target_accuracy, Real) and 0 < float(target_accuracy) <= 1):
                message = "target-accuracy must be a share above 0, up to 1"
                raise OptionError(f"{message}, not {brief(target_accuracy)}", hint="95% is 0.95")
            if not program.is_scoring:
                hint = "give the labels to --continuation, or their column to --choices"
                raise OptionError("only scored answers have a confidence", hint=hint)
        if len(program.reading.continuation) == 1 and not program.reading.choices:
            raise OptionError("one continuation always wins", hint="give one for each label")
        if gold.column in program.program.parameters:
            warn(f"the program is shown {gold.column}, the column of right answers")
        named = {*program.program.header.options, *program.options, *grid.axes}
        if not program.is_scoring and named.isdisjoint(SAMPLING):
            program = program.with_options(greedy=True)
        super().__init__(program, grid, against)
        self.gold, self.shots, self.target_accuracy = gold, shots, target_accuracy
        self.measure = "F1" if gold.metric == "f1" else "accuracy"

    @property
    def chooses(self) -> bool:
        return bool(self.grid.axes or self.shots or self.target_accuracy)

    def columns(self) -> tuple[list[str], list[str]]:
        wanted, required = super().columns()
        return [*wanted, self.gold.column], [*required, self.gold.column]

    def answer(self, cells: Any, inputs: Inputs) -> object:
        is_fixed = self.gold.metric == "exact" and self.grid.axes.keys().isdisjoint(CONSTRAINTS)
        # A constraint's texts are the only answers, so a gold must be one of them.
        return self.gold.of(cells, inputs.labels or self.program.settings.choices * is_fixed)

    def check_rows(self, rows: StoredRows, numbers: Sequence[int], name: str) -> None:
        """A wrong gold is an error, since leaving such rows out would change the figures."""
        warn_once, labelled = WarnOnce(), self.labelled(rows, numbers)
        if 0 < len(labelled) < len(numbers):
            count = f"{len(numbers) - len(labelled):,} of the {len(numbers):,} rows of {name}"
            notes.info(f"{count} have no {self.gold.column}, and are left for batch")
        for number in labelled or numbers:  # with no gold at all, the first row says so
            try:
                inputs = self.program.reader.read(cells := rows[number])
            except OptionError:
                continue  # it fails alone, as in any run
            try:
                self.answer(cells, inputs)
            except OptionError as error:
                message = f"row {number - numbers[0]} of {name}, counting from 0: {error.message}"
                raise OptionError(message, hint=error.hint) from None
            for column in self.grid.axes.keys() & inputs.own:
                message = f"{column} is being tried, so the column of that name is not used"
                warn_once(BoolangWarning(message))

    def labelled(self, rows: StoredRows, numbers: Sequence[int]) -> Sequence[int]:
        return array("q", (number for number in numbers if not self.gold.is_empty(rows[number])))

    def split(
        self, rows: StoredRows, table: Sequence[int], test: Sequence[int] | None = None
    ) -> Split:
        return super().split(rows, self.labelled(rows, table), self.labelled(rows, test or ()))

    def check_split(self, parts: Split) -> None:
        if (count := len(parts.validation)) < (self.shots or 0):
            raise OptionError(f"{self.shots} shots need as many validation rows, not {count}")

    def tune(self, run: Run, parts: Split) -> Tuning:
        # With the plain prompt, so that all of a row's candidates share its prefix.
        candidates = [self.plain, *map(self.candidate, self.grid.settings)]
        run.write(candidates, parts.validation, "settings")
        return super().tune(run, parts)

    def trials(self, run: Run, parts: Split) -> Trials:
        return Trials(Evaluation(run, self.plain, [self.gold]), parts.validation, has_costs=False)

    def choose(self, trials: Trials) -> Setting:
        trials.measure(self.grid.settings, self.candidate, trials.rows, "settings")
        return trials.ranked(self.grid.settings)[0]

    def rivals(self, run: Run, plain: Outcomes, best: Setting) -> Commands:
        rivals = {}
        if self.shots:
            rival = few_shot(self.plain, run, list(plain), self.gold, self.shots)
            rivals[rival] = command_for(rival, run.worker.model)
        return rivals | super().rivals(run, plain, best)

    def question(self, cells: Any) -> dict[str, Any]:
        gold = self.answer(cells, self.plain.reader.read(cells))
        return super().question(cells) | {"gold": gold}

    def result(self, tuning: Tuning, bans_words: bool = False) -> Tuning:
        outcomes, reading = tuning.comparison.outcomes[PROGRAM], self.program.reading
        texts = () if reading.choices else reading.continuation or self.program.settings.choices
        labels = {folded(text): text.strip() for text in texts}
        counts: Counter[tuple[str, ...]] = Counter()
        for row, outcome in outcomes.items():
            if labels and not outcome["score"]:
                gold = tuning.comparison.questions[row]["gold"]
                pair = gold[0] if isinstance(gold, list) else gold, outcome["answer"]
                counts[tuple(labels.get(folded(str(each)), "(other)") for each in pair)] += 1
        confusions = [(gold, answer, count) for (gold, answer), count in counts.items()]
        return replace(
            super().result(tuning),
            confusions=sorted(confusions, key=lambda each: (-each[2], each)),
            coverage=Confidences(outcomes.values()).curve(),
        )

    def finish(self, tuning: Tuning, trials: Trials) -> Tuning:
        rows: Sequence[int] = trials.rows if self.target_accuracy else []
        return self.with_target(
            tuning, trials.evaluation.outcomes(self.candidate(tuning.best), rows)
        )

    def with_target(self, tuning: Tuning, validation: Outcomes) -> Tuning:
        if not self.target_accuracy:
            return tuning
        threshold = Confidences(validation.values()).threshold_for(self.target_accuracy)
        held_out = Confidences(tuning.comparison.outcomes[PROGRAM].values())
        return replace(tuning, target=None if threshold is None else held_out.at(threshold))

    def saving(self, setting: Setting) -> Saving:
        reading = self.program.reading
        # A header holds one kind or the other.
        kinds = list(filter(None, [reading.choices, reading.continuation]))
        labels = kinds[0] if len(kinds) == 1 else None
        return Saving.of(self.candidate(setting), setting, {"labels": labels})
