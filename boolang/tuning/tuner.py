"""What every tuning does: divide the rows, choose on some, and compare on the others."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..bytecode.program import Program
from ..common.errors import OptionError, notes
from ..runs.candidate import Candidate
from ..runs.inputs import Inputs
from ..runs.run import Run, check_some_ran, failure_warning
from ..scoring.comparison import PLAIN, Comparison
from ..scoring.evaluation import Outcomes
from ..scoring.split import Split, split
from ..scoring.verdict import against_plain, against_rival
from ..tables.stored import StoredRows
from .grid import Grid, Setting, describe
from .result import PROGRAM, Tuning
from .rivals import Commands, from_file
from .saving import Saving
from .trials import Trials


class Tuner(ABC):
    """Making one checks all that can be checked with no model and no rows."""

    measure: str
    """What the score is called."""

    def __init__(self, program: Candidate, grid: Grid, against: Mapping[str, Program]) -> None:
        if program.settings.n != 1 and not program.is_scoring:
            raise OptionError("tune judges one answer a row, so n must be 1", hint="give -n 1")
        if taken := {PLAIN, PROGRAM, "asked", "banned", "retried", "trained"} & against.keys():
            raise OptionError(f"a rival cannot be called {taken.pop()}", hint="rename it")
        self.program, self.grid, self.plain = program, grid, program.plain()
        self.seed = program.settings.seed or 0
        for setting in grid.settings:
            grid.candidate(program, setting).check()
        self.against = [from_file(name, each, program) for name, each in against.items()]

    @property
    def chooses(self) -> bool:
        """Whether anything is chosen or fitted, which takes rows that are not held out."""
        return bool(self.grid.axes)

    @property
    def programs(self) -> list[Program]:
        """Those that may name models. The user's own is first."""
        return [each.program for each in (self.program, *self.against)]

    def columns(self) -> tuple[list[str], list[str]]:
        """Those that a table may have, and those that it must."""
        readers = [each.reader for each in (self.program, *self.against)]
        wanted = dict.fromkeys(name for reader in readers for name in reader.wanted)
        return list(wanted), [name for reader in readers for name in reader.required]

    def split(
        self, rows: StoredRows, table: Sequence[int], test: Sequence[int] | None = None
    ) -> Split:
        numbers = {"validation": table, "held_out": test} if test else {"divided": table}
        numbers = numbers if self.chooses else {"held_out": table}
        parts = split(rows, self.plain, self.seed, answer=self.answer, **numbers)
        if parts.copies:
            copy, first = next(iter(parts.copies.items()))
            count = f"{len(parts.copies):,} of the rows repeat another, and count once"
            notes.info(f"{count}: row {copy} is the same as row {first}")
        if self.chooses and not (parts.validation and parts.held_out):
            hint = "each needs rows that the other lacks; copies of a row count as one"
            raise OptionError("the rows cannot be split into validation and held-out", hint=hint)
        self.check_split(parts)
        return parts

    def tune(self, run: Run, parts: Split) -> Tuning:
        run.write([self.plain], parts.validation, "plain replies")
        check_some_ran(run.failures([self.plain], parts.validation), parts.validation)
        trials = self.trials(run, parts)
        failures = trials.evaluation.failures
        check_some_ran(failures, parts.validation)
        best = self.choose(trials) if self.chooses else {}
        outcomes, commands = self.compare(trials, best, parts.held_out)
        check_some_ran(failures, parts.held_out, "held-out row")
        if failures:
            total = len(parts.validation) + len(parts.held_out)
            run.warn(failure_warning(failures, total, ", and count for neither side"))
        for warning in self.grid.edge_warnings(best):
            warnings.warn(warning, stacklevel=4)
        questions = {row: self.question(run.rows[row]) for row in outcomes[PLAIN]}
        comparison = Comparison(outcomes, questions, self.measure)
        plain = trials.plain_figures
        tuning = self.result(Tuning.of(best, comparison, commands, trials.tried, plain))
        return self.finish(replace(tuning, failed=len(parts.held_out) - tuning.rows), trials)

    def candidate(self, setting: Setting) -> Candidate:
        return self.grid.candidate(self.program, setting)

    def compare(
        self, trials: Trials, best: Setting, rows: Sequence[int]
    ) -> tuple[dict[str, Outcomes], dict[str, str]]:
        """Each candidate's outcomes on the held-out rows, and each rival's command."""
        rivals = self.rivals(trials.run, trials.plain, best)
        candidates = [self.plain, self.candidate(best), *rivals]
        names = [PLAIN, PROGRAM, *(each.name for each in rivals)]
        outcomes = dict(zip(names, trials.outcomes(candidates, rows, "held-out rows"), strict=True))
        return outcomes, {each.name: command for each, command in rivals.items()}

    def rivals(self, run: Run, plain: Outcomes, best: Setting) -> Commands:
        """`plain` has the plain prompt's outcomes on rows that a rival may learn from."""
        command = "batch" if self.program.is_scoring else "run"
        return {each: f"boolang {command} {each.name}" for each in self.against}

    def question(self, cells: Any) -> dict[str, Any]:
        """What a report shows of a row."""
        return {"input": self.plain.reader.read(cells).given}

    def result(self, tuning: Tuning, bans_words: bool = False) -> Tuning:
        """With its verdict, its program, and the names that a report gives the candidates."""
        comparison, reader = tuning.comparison, self.plain.reader
        wordings = {name: v for name, v in reader.defaults.items() if name in self.grid.axes}
        comparison.titles[PLAIN] = f"{PLAIN} {describe(wordings)}".strip()
        if self.grid.axes:
            comparison.titles[PROGRAM] = describe(tuning.best)
        lines = [against_plain(comparison, PROGRAM, bans_words)]
        lines += [against_rival(comparison, PROGRAM, r.name, r.command) for r in tuning.rivals]
        return replace(tuning, verdict="\n".join(lines), program=self.saving(tuning.best).program())

    def with_target(self, tuning: Tuning, validation: Outcomes) -> Tuning:
        """`validation` has the chosen setting's outcomes."""
        return tuning

    def answer(self, cells: Any, inputs: Inputs) -> object:
        """What a row's reply is scored against."""
        return inputs.words

    def check_rows(self, rows: StoredRows, numbers: Sequence[int], name: str) -> None:  # noqa: B027
        """Look at a table before any model loads."""

    def check_split(self, parts: Split) -> None:  # noqa: B027
        """Refuse too few rows."""

    @abstractmethod
    def trials(self, run: Run, parts: Split) -> Trials: ...

    @abstractmethod
    def choose(self, trials: Trials) -> Setting: ...

    @abstractmethod
    def finish(self, tuning: Tuning, trials: Trials) -> Tuning:
        """With the figures that only this kind of task has."""

    @abstractmethod
    def saving(self, setting: Setting) -> Saving:
        """The program of a setting, as it is to be saved."""
