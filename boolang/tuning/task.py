"""What a tuning is asked to do, checked with no model: the program, its rivals and the measure."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..batching.plan import BatchPlan
from ..bytecode.binding import Params
from ..bytecode.program import Program, check_program
from ..common.errors import BoolangWarning, OptionError
from ..common.options import CONSTRAINTS, resolve_options
from .contenders import BAN_OPTIONS, Contender, without_bans
from .grid import Grid, Setting
from .metrics import Metric, check_metric
from .replies import MIN_TOKENS, Goal, Habit
from .wording import as_system_message, is_bare_system_message

SAMPLING = ("greedy", "temperature", "top_k", "top_p", "min_p")

_WAY_OF_SCORING = ("rule", "per")


class Task:
    def __init__(
        self,
        program: Program,
        params: Params | None,
        options: Mapping[str, Any],
        *,
        gold: str = "gold",
        choices: str | None = None,
        continuation: str | Sequence[str] = (),
        metric: str | Metric = "exact",
        grid: Mapping[str, Iterable[Any]] | None = None,
        goal: Goal | None = None,
        against: Mapping[str, Program] | None = None,
        model: str | None = None,
        column: Mapping[str, str] | None = None,
    ) -> None:
        """`model` is the one that runs, if the caller knows its name."""
        check_program(program)
        check_metric(metric)
        if not isinstance(gold, str):
            raise OptionError(f"gold must be the name of a column, not {gold!r:.60}")
        self.goal = goal = goal or Goal(Habit())
        if goal and (choices or continuation or gold != "gold" or metric != "exact"):
            message = "avoid and want judge free replies, which have no gold, choices or metric"
            raise OptionError(message, hint="give one kind of task")
        self.program = program = for_messages(program, options) if goal else program
        if not (goal or choices or continuation):
            labels = program.header.labels
            choices, continuation = (labels, ()) if isinstance(labels, str) else (None, labels)
        self._column = dict(column) if isinstance(column, Mapping) else {}
        self.params, self.gold, self.metric = dict(params or {}), gold, metric
        self.grid = Grid(program, grid)
        first, tried = self.grid.split(self.grid.settings[0])
        settled = resolve_options(program.header.options, options)
        given = {name: v for name, v in options.items() if v is not None and name != "seed"}
        self.options = dict(given)
        """What the program needs, beside its header and a setting, to run as it does here."""

        # The plain prompt is scored in the default way, so the header's way becomes an argument.
        own = dict(program.header.options)
        way = {name: own.pop(name) for name in _WAY_OF_SCORING if name in own}
        if not (choices or continuation):
            way = {}
            if {*own, *self.options, *tried}.isdisjoint(SAMPLING):
                self.options["greedy"] = True
            if settled.n != 1:
                raise OptionError("tune judges one answer a row, so n must be 1", hint="give -n 1")
        if goal and settled.max_tokens < MIN_TOKENS:
            message = f"a reply of fewer than {MIN_TOKENS} tokens counts as cut off"
            raise OptionError(message, hint="raise --max-tokens")
        header = replace(program.header, options=own, labels=())
        header = replace(header, model=model or header.model)
        self.plan = plan = BatchPlan(
            replace(program, header=header),
            {name: v for name, v in first.items() if name not in header.params} | self.params,
            way | self.options,
            continuation=continuation,
            choices=choices,
            column=column,
        )
        plan.seed = settled.seed or 0
        for name in tried:
            plan.check_has_effect(name)
        for values, others in map(self.grid.split, self.grid.settings):
            plan.check(values, resolve_options(own, plan.options, others))
        if len(plan.continuation) == 1 and not choices:
            raise OptionError("one continuation always wins", hint="give one for each label")
        if gold in program.parameters and not goal:
            warn(f"the program is shown {gold}, the column of right answers")

        usual = {name: v for name, v in plan.options.items() if name not in _WAY_OF_SCORING}
        self.plain = (without_bans if goal else Contender)(plan.program.first_variant(), usual)
        self.plans = [plan]
        """The program's, and then one for each file to compare with."""
        self.against = [self._rival(name, each, given) for name, each in (against or {}).items()]
        self.judging = Program(tuple((judge,) for judge in goal.wanted), (), header)
        """Names the judges of `want`, so that they are bound and loaded as a program's are."""

    @property
    def labels(self) -> Sequence[str]:
        """The answers, if every row has the same ones to choose from."""
        plan = self.plan
        return () if self.goal or plan.choices else plan.continuation or plan.settings.choices

    def contender(self, setting: Setting) -> Contender:
        params, options = self.grid.split(setting)
        return Contender(self.plan.program, self.plan.options | options, params)

    def _rival(self, name: str, program: Program, given: Mapping[str, Any]) -> Contender:
        """It samples as the program does, and for as long, unless its own header says how."""
        check_program(program)
        program, plan = for_messages(program, given) if self.goal else program, self.plan
        program = replace(program, header=replace(program.header, labels=()))
        if program.header.model not in (None, plan.program.header.model):
            warn(f"{name} names the model {program.header.model}, but runs on the program's")
        ours, theirs = {**plan.program.header.options, **self.options}, program.header.options
        groups = [SAMPLING, CONSTRAINTS, ("max_tokens",), ("stop",)]
        unset = [each for group in groups if theirs.keys().isdisjoint(group) for each in group]
        options = {each: ours[each] for each in unset if each in ours and not plan.is_scoring}
        options |= {each: value for each, value in given.items() if each not in BAN_OPTIONS}
        params = {key: v for key, v in self.params.items() if key in program.parameters}
        try:
            scored = ((), plan.continuation, plan.choices)
            readable = BatchPlan(program, params, options, *scored).wanted
            column = {key: value for key, value in self._column.items() if key in readable}
            rival = BatchPlan(program, params, options, *scored, column)
        except OptionError as error:
            raise OptionError(f"{name}: {error.message}", hint=error.hint) from None
        self.plans.append(rival)
        command = f"boolang {'batch' if plan.is_scoring else 'run'} {name}"
        return Contender(program, options, table=len(self.plans) - 1, name=name, command=command)


def for_messages(program: Program, options: Mapping[str, Any]) -> Program:
    """Text alone would be the same for every row, so it is taken for a system prompt."""
    if options.get("chat") or not is_bare_system_message(program):
        return program
    hint = "start it with \\@system, and this is not said again"
    warnings.warn(
        BoolangWarning("the program is taken for a system message", hint=hint), stacklevel=3
    )
    return as_system_message(program)


def warn(message: str, hint: str | None = None) -> None:
    warnings.warn(BoolangWarning(message, hint=hint), stacklevel=4)
