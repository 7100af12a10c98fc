"""Tuning on rows that have no right answers: a reply is good if it is free of a habit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from ..bytecode.program import Program
from ..common.display import brief
from ..common.errors import OptionError
from ..runs.candidate import BAN_OPTIONS, Candidate
from ..runs.inputs import warn
from ..runs.run import Run
from ..scoring.comparison import PLAIN
from ..scoring.evaluation import Evaluation, Outcomes
from ..scoring.goal import Goal
from ..scoring.soundness import MIN_TOKENS
from ..scoring.split import Split
from .grid import Grid, Setting
from .guards import Guards
from .result import PROGRAM, Tuning
from .rivals import RETRIED, Commands, asked, banned, command_for, retried
from .saving import Saving
from .trials import Trials
from .tuner import Tuner
from .wordings import Wordings

_ONLY_FOR_MEASURING = ("greedy", "max_tokens")


class HabitTuner(Tuner):
    max_cost: float | None

    def __init__(
        self,
        program: Candidate,
        grid: Grid,
        against: Mapping[str, Program],
        goal: Goal,
        instead: str | None = None,
        max_cost: float | None = None,
    ) -> None:
        if max_cost is not None and not (isinstance(max_cost, Real) and 0 <= max_cost <= math.inf):
            raise OptionError(f"max-cost must be a number, 0 or more, not {brief(max_cost)}")
        if instead is not None and not (isinstance(instead, str) and instead.strip()):
            raise OptionError(f"instead must be a sentence, not {brief(instead)}")
        if program.settings.max_tokens < MIN_TOKENS:
            message = f"a reply of fewer than {MIN_TOKENS} tokens counts as cut off"
            raise OptionError(message, hint="raise --max-tokens")
        super().__init__(program, grid, against)
        self.plain = self.plain.without(*BAN_OPTIONS)
        self.goal, self.instead, self.max_cost, self.measure = goal, instead, max_cost, goal.measure

    @property
    def chooses(self) -> bool:
        return bool(self.grid.axes or self.goal.unfitted)

    @property
    def programs(self) -> list[Program]:
        return [*super().programs, self.goal.naming_judges(self.program.program)]

    def check_split(self, parts: Split) -> None:
        if self.goal.habits:
            _ = self.goal.grader  # one that cannot load is refused before any reply is written

    def trials(self, run: Run, parts: Split) -> Trials:
        self.goal.fit(run, self.plain, parts.validation)
        self.on_fitted()
        scorers = self.goal.scorers(run, self.plain, [*parts.validation, *parts.held_out])
        trials = Trials(Evaluation(run, self.plain, scorers), parts.validation, has_costs=True)
        self.guards = Guards(trials, [*parts.validation, *parts.held_out])
        return trials

    def on_fitted(self) -> None:
        if doubt := self.goal.doubt():
            warn(doubt.message, doubt.hint)

    def choose(self, trials: Trials) -> Setting:
        if not self.grid.axes:
            return {}
        trials.measure(self.grid.settings, self.candidate, trials.rows, "settings")
        ranked = trials.ranked(self.grid.settings, self.max_cost)
        allowed = (each for each in ranked if self.guards.allow(each, self.candidate(each)))
        return next(allowed, ranked[0])

    def compare(
        self, trials: Trials, best: Setting, rows: Sequence[int]
    ) -> tuple[dict[str, Outcomes], dict[str, str]]:
        (plain,) = trials.outcomes([self.plain], rows, "plain replies")
        # With no validation rows, a rival may learn from the very rows that it is measured on.
        self._examples = trials.plain or plain
        outcomes, commands = super().compare(trials, best, rows)
        if self.goal.habits or self.goal.words:
            outcomes[RETRIED], commands[RETRIED] = retried(trials, plain), ""
        return outcomes, commands

    _examples: Outcomes = {}

    def rivals(self, run: Run, plain: Outcomes, best: Setting) -> Commands:
        wordings = Wordings(self.goal, plain or self._examples, self.instead, self.plain.reading)
        model, rival = run.worker.model, asked(self.plain, self.instruction(wordings))
        rivals = {rival: command_for(rival, model)}
        if words := wordings.to_ban():
            rival = banned(self.plain, words)
            rivals[rival] = command_for(rival, model, *words.ban_flags)
        return rivals | super().rivals(run, plain, best)

    def instruction(self, wordings: Wordings) -> str:
        """For the rival `asked`."""
        return wordings.instructions()[0]

    def question(self, cells: Any) -> dict[str, Any]:
        words = self.plain.reader.read(cells).words
        return super().question(cells) | ({"avoid": list(words)} if words else {})

    def finish(self, tuning: Tuning, trials: Trials) -> Tuning:
        chosen, words, comparison = self.candidate(tuning.best), self.goal.words, tuning.comparison
        bans = {*chosen.settings.ban, *chosen.settings.ban_regex}
        counted = chosen.bans_words or any(
            ban in words.regexes or words.matches(ban.removesuffix("*")) for ban in bans
        )
        tuning = self.result(tuning, bool(words) and counted)
        declined = self.guards.declined(chosen)
        comparison.notes += self.guards.remarks(tuning.best, declined)
        if RETRIED in comparison.figures:
            comparison.notes.append(f"The tokens of {RETRIED} are those of all its draws.")
        if (comparison.figures[PLAIN].cut or 0) > 0.5:
            comparison.notes.append(
                "Most plain replies were cut short, so a habit at the end of a reply would be "
                "missed: raise --max-tokens."
            )
        self._warn_of_cost(tuning, trials)
        if declined is None:
            return tuning
        return replace(tuning, declined=declined, plain_declined=self.guards.declined(self.plain))

    def _warn_of_cost(self, tuning: Tuning, trials: Trials) -> None:
        limit, added = self.max_cost, tuning.comparison.figures[PROGRAM].added_cost
        if limit is None:
            return
        if added is None:
            warn("the cost is unknown, so max-cost could not be applied")
        elif tuning.best and (trials[tuning.best].added_cost or 0) > limit:
            warn(f"nothing that was tried costs {limit:g} nats or less, so the cheapest is chosen")
        elif added > limit:
            warn(f"on the held-out rows it costs {added:.2f} nats a token, above {limit:g}")

    def saving(self, setting: Setting) -> Saving:
        candidate = self.candidate(setting)
        options = {
            name: value
            for name, value in candidate.options.items()
            if name in setting or name not in _ONLY_FOR_MEASURING
        }
        is_own = not candidate.program.header.is_suggested
        tuned = self.goal.as_table() | ({"handwritten": True} if is_own else {})
        tuned |= {"instead": [self.instead]} if self.instead else {}
        return Saving.of(replace(candidate, options=options), setting, {"tuned": tuned})
