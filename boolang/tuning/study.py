"""A tuning from end to end: check the rows, try each setting, and test the best on other rows."""

import functools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from ..batching.results import Results, Tally
from ..batching.runner import Record, check_rows, split_choices
from ..batching.writing import scratch_file
from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.display import brief
from ..common.errors import BoolangError, OptionError
from .contenders import Contender, asked, banned, few_shot
from .examples import Examples
from .grid import Setting
from .metrics import Metric
from .outcome import Comparison, Tuning, Validation
from .replies import Goal, Habit
from .saving import header_changes, with_changes
from .search import GridSearch
from .suggestions import Suggestions
from .task import Task, warn
from .trials import Trials

if TYPE_CHECKING:
    from ..vm import VM

Table = tuple[str, Iterable[object]]  # its name, and its rows


def tune(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    params: Params | None = None,
    *,
    gold: str = "gold",
    choices: str | Sequence[str] | None = None,
    continuation: str | Sequence[str] = (),
    metric: str | Metric = "exact",
    grid: Mapping[str, Iterable[Any]] | None = None,
    test: Iterable[Mapping[str, Any]] | None = None,
    avoid: str | Sequence[str] = (),
    avoid_regex: str | Sequence[str] = (),
    avoid_column: str | None = None,
    want: Mapping[str, str] | str | Sequence[str] | None = None,
    suggest: bool = False,
    max_cost: float | None = None,
    against: Program | Sequence[Program] | Mapping[str, Program] = (),
    shots: int | None = None,
    target_accuracy: float | None = None,
    column: Mapping[str, str] | None = None,
    **options: Any,
) -> Tuning:
    """Choose the best of `grid` on half of the rows, and test it on the rest, or on `test`.

    A row's answer is the likeliest text in its column `choices`, or of the texts in `continuation`,
    or else what the program generates. `metric(answer, gold)` scores it from 0 to 1. With `avoid`
    and its kin, or `want`, there is no gold, and `suggest` can write the programs to try. `options`
    are those of `VM.score` or `VM.generate`, and `seed` also divides the rows.
    """
    for table in rows, () if test is None else test:
        check_rows(table)
    scored, options = split_choices(choices, options)
    task = Task(
        program,
        params,
        options,
        gold=gold,
        choices=scored,
        column=column,
        continuation=continuation,
        metric=metric,
        grid=grid,
        goal=Goal.of(Habit.of(avoid, avoid_regex, avoid_column), want),
        against=_named(against),
    )
    study = Study(task, suggest, max_cost, shots, target_accuracy)
    held_out = None if test is None else ("the test rows", test)
    with study.reading(("the rows", rows), held_out) as examples:
        return study.run(lambda: vm, examples)


def _named(programs: Any) -> Mapping[str, Program]:
    if isinstance(programs, Mapping):
        return programs
    several = programs if isinstance(programs, list | tuple) else [programs]
    return {f"rival {number}": program for number, program in enumerate(several, 1)}


class Study:
    def __init__(
        self,
        task: Task,
        suggest: bool = False,
        max_cost: float | None = None,
        shots: int | None = None,
        target_accuracy: float | None = None,
    ) -> None:
        if max_cost is not None:
            if not (isinstance(max_cost, Real) and 0 <= max_cost <= math.inf):
                raise OptionError(f"max-cost must be a number, 0 or more, not {brief(max_cost)}")
            if not task.goal:
                raise OptionError("only free replies have a cost", hint="give --avoid or --want")
        if shots is not None:
            if type(shots) is not int or shots < 1:
                raise OptionError(f"shots must be a whole number, 1 or more, not {brief(shots)}")
            if task.goal:
                raise OptionError("shots are rows with their gold, and these rows have none")
        if target_accuracy is not None:
            if not (isinstance(target_accuracy, Real) and 0 < float(target_accuracy) <= 1):
                message = "target-accuracy must be a share above 0, up to 1"
                raise OptionError(f"{message}, not {brief(target_accuracy)}", hint="95% is 0.95")
            if not task.plan.is_scoring:
                hint = "give the labels to --continuation, or their column to --choices"
                raise OptionError("only scored answers have a confidence", hint=hint)
        self.task, self._shots, self.target_accuracy = task, shots or 0, target_accuracy
        self.search = (Suggestions if suggest else GridSearch)(task, max_cost)
        self.validation = Validation(task.goal.habit, keeps_confidences=bool(target_accuracy))
        self.comparison = Comparison([])

    @contextmanager
    def reading(self, table: Table, test: Table | None) -> Iterator[Examples]:
        task, splits = (
            self.task,
            bool(self.search.needs_rows or self._shots or self.target_accuracy),
        )
        with scratch_file() as file:
            examples = Examples(task.plans, task.grid.axes, task.gold, task.metric, task.goal, file)
            add = functools.partial(examples.add, seed=task.plan.seed or 0)
            if splits:
                add(table[1], table[0], False if test else None)
            elif test:
                warn(f"with nothing to try, only {test[0]} is used")
            if test or not splits:
                name, rows = test or table
                add(rows, name, True)
            if len(examples) == 1 and splits:
                raise OptionError("one row cannot be split into validation rows and held-out rows")
            if (count := len(examples.rows[False])) < self._shots:
                raise OptionError(f"{self._shots} shots need as many validation rows, not {count}")
            if len(set(examples.digests)) < len(examples.digests):
                warn("the held-out rows are the validation rows, so the gain will look too large")
            self.search.round_sizes(count)  # refuses too few
            yield examples

    def answer_count(self, examples: Examples) -> int:
        """The most answers that the tuning will ask for."""
        sizes = self.search.round_sizes(len(examples.rows[False]))
        goal = self.task.goal
        rivals = bool(goal) + bool(goal.habit) + bool(self._shots) + len(self.task.against)
        sizes.append((len(examples.rows[True]), 1 + rivals))
        return sum(rows * (1 + settings) for rows, settings in sizes)

    def run(
        self,
        load: Callable[[], "VM"],
        examples: Examples,
        results: Results | None = None,
        advance: Callable[[int], object] = lambda answers: None,
    ) -> Tuning:
        """`results` has the rows that are done, and gets the rest. `advance` hears of each."""
        runs = _Runs(self, functools.cache(load), examples, results, advance)
        validation, numbers, start = self.validation, examples.rows[False], 0
        sizes = self.search.round_sizes(len(numbers))
        for (size, _), settings in zip(sizes, self.search.rounds(validation), strict=True):
            for record in runs.records(False, numbers[start : start + size], settings):
                validation.count(record, settings)
            start += size
        runs.check_some_ran(numbers, validation.plain.rows, "row")

        best, rivals = self.search.best(validation), self._rivals(examples)
        self.comparison = comparison = Comparison(rivals, self.task.labels)
        for record in runs.records(True, examples.rows[True], [best], rivals):
            comparison.count(record)
        runs.check_some_ran(examples.rows[True], comparison.figures[0].rows, "held-out row")
        if runs.tally.first_error:
            lost = f"{runs.tally.errors:,} of {runs.tally.rows:,} rows failed"
            row, reason = runs.tally.first_error
            warn(f"{lost}, and count for neither side; the first is row {row}: {reason}")
        for warning in self.task.grid.edge_warnings(best):
            warnings.warn(warning, stacklevel=3)
        tuning = comparison.outcome(best, validation, with_changes(*self.saved(best)))
        self._warn_of_cost(tuning)
        if self.target_accuracy:
            threshold = validation[best].confidences.threshold_for(self.target_accuracy)
            if threshold is not None:
                tuning = replace(tuning, target=comparison.figures[1].confidences.at(threshold))
        return tuning

    def saved(
        self, setting: Setting, model: str | None = None, models: Mapping[str, str] | None = None
    ) -> tuple[Program, dict[str, Any]]:
        """The program of a setting, and the header keys that make it run as it was measured."""
        task, contender = self.task, self.search.contender(setting)
        program = replace(contender.program, header=task.program.header)
        tried = {
            name: value
            for name, value in contender.options.items()
            if name in setting or name not in task.plan.options or task.plan.options[name] != value
        }
        used = {*program.model_names, *program.judge_names}
        models = {name: each for name, each in (models or {}).items() if name in used}
        params = {
            name: value if type(value) in (str, int, float) else task.plan.defaults.get(name)
            for name, value in {**task.params, **contender.params}.items()
        }
        changes = header_changes(program, params, task.options | tried, model, models)
        if task.plan.choices and task.plan.continuation:  # a header holds one kind or the other
            return program, changes | {"labels": None}
        return program, changes | {"labels": task.plan.choices or task.plan.continuation or None}

    def _rivals(self, examples: Examples) -> list[Contender]:
        task = self.task
        rivals = [asked(task.plan, task.goal, self.validation.words)] if task.goal else []
        if task.goal.habit:
            rivals.append(banned(task.plan, task.goal))
        if self._shots:
            rivals.append(few_shot(task.plan, task.plain, examples.part(False), self._shots))
        return rivals + task.against

    def _warn_of_cost(self, tuning: Tuning) -> None:
        limit, added = self.search.max_cost, self.comparison.figures[1].added_cost
        if limit is None:
            return
        if self.validation[tuning.best].added_cost > limit:
            warn(f"nothing that was tried costs {limit:g} nats or less, so the cheapest is chosen")
        elif added > limit:
            warn(f"on the held-out rows it costs {added:.2f} nats a token, above {limit:g}")


class _Runs:
    """Rows' records: from the results file where it has them, and else from the model."""

    def __init__(
        self,
        study: Study,
        load: Callable[[], "VM"],
        examples: Examples,
        results: Results | None,
        advance: Callable[[int], object],
    ) -> None:
        self._study, self._load, self._examples = study, load, examples
        self._results, self._advance = results, advance
        self.tally = Tally()

    def records(
        self,
        held_out: bool,
        numbers: Sequence[int],
        settings: Sequence[Setting],
        rivals: Sequence[Contender] = (),
    ) -> Iterator[Record]:
        """Those of these rows that did not fail."""
        for record in self._all(held_out, numbers, settings, rivals) if numbers else ():
            self.tally.count(record)
            if "error" not in record:
                yield record

    def _all(
        self,
        held_out: bool,
        numbers: Sequence[int],
        settings: Sequence[Setting],
        rivals: Sequence[Contender],
    ) -> Iterator[Record]:
        results, span, done = self._results, range(numbers[0], numbers[-1] + 1), 0
        for record in results.in_order() if results else ():
            if record.get("held_out") == held_out and record["row"] in span:
                done += 1
                yield _checked(record, settings)
        if done == len(numbers):
            return
        tried = [self._study.search.contender(setting) for setting in settings]
        trials = Trials(self._load(), self._study.task, settings, tried, rivals)
        part = (each for each in self._examples.part(held_out) if each.row in span)
        with closing(trials.records(e for e in part if e.row not in (results or ()))) as new:
            for record in new:
                if results:
                    results.append(record)
                self._advance(1 + len(settings) + len(rivals))
                yield record

    def check_some_ran(self, numbers: Sequence[int], ran: int, noun: str) -> None:
        if self.tally.first_error and numbers and not ran:
            raise BoolangError("no {} can run; in row {}, {}".format(noun, *self.tally.first_error))


def answers_in(record: Record) -> int:
    return 1 + len(record.get("tried", ())) + len(record.get("rivals", ()))


def _checked(record: Record, settings: Sequence[Setting]) -> Record:
    stored = [each.get("setting") for each in record.get("tried", ())]
    if "error" not in record and stored != json.loads(json.dumps(settings)):
        message = f"the saved result of row {record['row']} is for another setting"
        raise BoolangError(message, hint="add --overwrite to start again")
    return {field: value for field, value in record.items() if field != "job"}
