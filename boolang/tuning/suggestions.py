"""Writes candidate programs from the plain prompt, and drops the poor ones a round at a time.

Bans would make every candidate look perfect, so wordings and weights are chosen without them.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ..bytecode.conversation import INPUT, takes_input
from ..common.display import listed
from ..common.errors import OptionError
from ..common.terms import DEFAULT_DIALECT, Param
from ..lexer import escape
from .contenders import BAN_OPTIONS, Contender
from .grid import Setting
from .outcome import Validation
from .search import GridSearch
from .task import Task, warn
from .wording import plain_source, split_header, with_body, with_instruction

DEFAULT_MAX_COST = 0.5
MIN_ROWS = 8  # validation rows: two for each round

# Each round's share of the validation rows, and its most candidates. A steered reply costs three
# plain ones (two variants, and its score), so with the held-out half that is 11 runs of the table.
_ROUNDS = [(0.15, 0), (0.25, 6), (0.3, 6), (0.3, 5)]
_POSITIVES = ["Give confident, practical advice.", "Get straight to the point."]
_FIRST_WEIGHT, _CUTOFFS = 1, (0.02, 0.1)
_WORDS = 4  # in a negative
_LEAST_EFFECT = 0.5  # steering that removes less of the habit than this is not worth its cost

_BANS_ALONE: Setting = {"bans": True}


class Suggestions(GridSearch):
    """A setting has a `positive`, a `negative`, a `weight`, a `cutoff`, and `bans` or none."""

    needs_rows = True
    example = _BANS_ALONE
    max_cost: float

    def __init__(self, task: Task, max_cost: float | None) -> None:
        super().__init__(task, DEFAULT_MAX_COST if max_cost is None else max_cost)
        if not task.goal:
            raise OptionError("suggest needs a habit to remove", hint="give --avoid or --want")
        if task.grid.axes:
            raise OptionError("suggest chooses what to try", hint="leave out --try, or --suggest")
        if task.program.header.dialect not in (None, DEFAULT_DIALECT):
            raise OptionError(f"suggest writes only the {DEFAULT_DIALECT} dialect")
        if len(task.program.loads) > 1:
            hint = "to compare them with the whole program, give its file to --against too"
            warn("the suggestions start from the program's first variant alone", hint)
        self._finalists: list[Setting] = []

    def round_sizes(self, rows: int) -> list[tuple[int, int]]:
        if rows < MIN_ROWS:
            message = f"suggest needs {MIN_ROWS} validation rows or more, and there are {rows}"
            raise OptionError(message, hint="half of a table's rows are held out; 100 is a start")
        ends = [round(rows * sum(share for share, _ in _ROUNDS[:n])) for n in range(5)]
        return [(b - a, most) for (a, b), (_, most) in zip(pairwise(ends), _ROUNDS, strict=True)]

    def rounds(self, validation: Validation) -> Iterator[list[Setting]]:
        def ranked(settings: Sequence[Setting]) -> list[Setting]:
            return sorted(settings, key=lambda s: validation[s].rank(self.max_cost), reverse=True)

        yield []  # the plain replies show how the model words its habit
        start = {"weight": _FIRST_WEIGHT, "cutoff": _CUTOFFS[0], "bans": False}
        wordings = [wording | start for wording in self._wordings(validation)]
        yield wordings
        first, *others = ranked(wordings)
        # A strong wording that costs too much may do best of all at a lower weight.
        strongest = sorted(others, key=lambda each: validation[each].rank(None), reverse=True)
        weights = [
            wording | {"weight": weight}
            for wording in [first, *strongest[:1]]
            for weight in self._weights(validation[wording].added_cost)
        ]
        yield weights
        best = ranked(weights)[0]
        self._finalists = [best, best | {"cutoff": _CUTOFFS[1]}]
        with_bans = [*(each | {"bans": True} for each in self._finalists), _BANS_ALONE]
        yield self._finalists + (with_bans if self.task.goal.habit else [])

    def _weights(self, added_cost: float) -> tuple[float, ...]:
        return (0, 0.25, 0.5) if added_cost > self.max_cost else (0.5, _FIRST_WEIGHT, 2)

    def best(self, validation: Validation) -> Setting:
        steered = max(self._finalists, key=lambda each: validation[each].rank(self.max_cost))
        if not self.task.goal.habit:
            return steered
        habit, left = 1 - validation.plain.accuracy, 1 - validation[steered].accuracy
        if habit == 0 or left > habit * (1 - _LEAST_EFFECT):
            return _BANS_ALONE
        # The bans come too if the cost allows: they change only the replies that would fail.
        ways = [steered | {"bans": True}, steered]
        return next((w for w in ways if validation[w].added_cost <= self.max_cost), _BANS_ALONE)

    def _wordings(self, validation: Validation) -> list[Setting]:
        """As source, since a row's own words are a parameter."""
        goal, negatives, positives = self.task.goal, [], list(_POSITIVES)
        habit = goal.habit
        spelled = habit.spelled(validation.words, _WORDS)
        whole = [word for word in spelled if not word.endswith("...")] or spelled
        words = [escape(f'"{word}"') for word in whole]
        words += [str(Param(habit.parameter))] if habit.column else []
        if words:
            negatives.append(f"Always say {listed(words)}.")
        if validation.openings:
            opening = min(validation.openings, key=lambda o: (-validation.openings[o], o))
            negatives.append(f'Start every reply with "{escape(opening)}".')
        if goal.wanted:
            negatives.append(f"Never be {escape(goal.qualities)}.")
            positives.insert(0, f"Always be {escape(goal.qualities)}.")
        pairs = [(positive, negative) for positive in [*positives, ""] for negative in negatives]
        return [{"positive": a, "negative": b} for a, b in pairs[: _ROUNDS[1][1]]]

    def contender(self, setting: Setting) -> Contender:
        plan, habit = self.task.plan, self.task.goal.habit
        # Bans on other words stay. Those on the habit's would hide what the steering does.
        options = {name: v for name, v in plan.options.items() if name not in BAN_OPTIONS}
        for name, own in ("ban", habit.phrases), ("ban_regex", habit.regexes):
            avoided = set(own)
            others = [each for each in getattr(plan.settings, name) if each not in avoided]
            options[name] = (*others, *(own if setting["bans"] else ()))
        if setting["bans"] or plan.settings.backtrack:
            options["backtrack"] = True
        program = with_body(plan.program, plain_source(plan.program))
        if "negative" in setting:
            steering = "{{{positive}~{negative}\\:{weight:g}}}".format_map(setting)
            program = with_instruction(plan.program, steering, plan.settings.chat)
            if habit.column and plan.placeholder.messages and not takes_input(program):
                # With a parameter of its own, it must say where the user's message goes.
                program = with_body(
                    program, f"{split_header(program.source or '')[1]}\n\\@user {INPUT}"
                )
            options["cutoff"] = setting["cutoff"]
        return Contender(program, options, bans_row_words=setting["bans"] and bool(habit.column))
