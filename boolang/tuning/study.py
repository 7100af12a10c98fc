"""A tuning from end to end: check the rows, try each setting, and test the best on other rows."""

import functools
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..batching.plan import BatchPlan
from ..batching.results import Results, Tally
from ..batching.runner import Record, check_rows, split_choices
from ..batching.writing import scratch_file
from ..bytecode.binding import Params
from ..bytecode.program import Program, check_program
from ..common.errors import BoolangError, BoolangWarning, OptionError
from ..common.options import resolve_options
from .examples import Examples
from .grid import Grid, Setting
from .metrics import Metric, check_metric
from .outcome import Choice, Comparison, Tuning
from .trials import Trials

if TYPE_CHECKING:
    from ..vm import VM

Table = tuple[str, Iterable[object]]  # its name, and its rows

_SAMPLING = {"greedy", "temperature", "top_k", "top_p", "min_p"}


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
    **options: Any,
) -> Tuning:
    """Choose the best of `grid` on half of the rows, and test it on the rest, or on `test`.

    A row's answer is the likeliest text in its column `choices`, or of the texts in `continuation`,
    or else what the program generates. `metric(answer, gold)` scores it from 0 to 1. `options` are
    those of `VM.score` or `VM.generate`, and `seed` also divides the rows.
    """
    for table in rows, () if test is None else test:
        check_rows(table)
    column, options = split_choices(choices, options)
    study = Study(program, params, options, gold, column, continuation, metric, grid)
    held_out = None if test is None else ("the test rows", test)
    with study.reading(("the rows", rows), held_out) as examples:
        return study.run(lambda: vm, examples)


class Study:
    def __init__(
        self,
        program: Program,
        params: Params | None,
        options: Mapping[str, Any],
        gold: str,
        choices: str | None,
        continuation: str | Sequence[str],
        metric: str | Metric,
        grid: Mapping[str, Iterable[Any]] | None,
    ) -> None:
        check_program(program)
        check_metric(metric)
        if not isinstance(gold, str):
            raise OptionError(f"gold must be the name of a column, not {gold!r:.60}")
        self.gold, self.metric, self.grid = gold, metric, Grid(program, grid)
        first, tried = self.grid.split(self.grid.settings[0])
        settled = resolve_options(program.header.options, options)
        self.options = {name: v for name, v in options.items() if v is not None and name != "seed"}
        """What the program needs, beside its header and a setting, to run as it does here."""

        # The plain prompt is scored in the default way, so the header's way becomes an argument.
        own = dict(program.header.options)
        way = {name: own.pop(name) for name in ("rule", "per") if name in own}
        if not (choices or continuation):
            way = {}
            if not _SAMPLING & {*own, *self.options, *tried}:
                self.options["greedy"] = True
            if settled.n != 1:
                raise OptionError("tune judges one answer a row, so n must be 1", hint="give -n 1")
        self.plan = plan = BatchPlan(
            replace(program, header=replace(program.header, options=own)),
            {name: v for name, v in first.items() if name not in program.header.params}
            | dict(params or {}),
            way | self.options,
            continuation=continuation,
            choices=choices,
        )
        plan.seed = settled.seed or 0
        for name in tried:
            plan.check_has_effect(name)
        for values, others in map(self.grid.split, self.grid.settings):
            plan.check(values, resolve_options(own, plan.options, others))
        if len(plan.continuation) == 1 and not choices:
            raise OptionError("one continuation always wins", hint="give one for each label")
        if gold in program.parameters:
            _warn(f"the program is shown {gold}, the column of right answers")

    @contextmanager
    def reading(self, table: Table, test: Table | None) -> Iterator[Examples]:
        with scratch_file() as file:
            examples = Examples(self.plan, self.grid.axes, self.gold, self.metric, file)
            add = functools.partial(examples.add, seed=self.plan.seed or 0)
            if self.grid.axes:
                add(table[1], table[0], False if test else None)
            elif test:
                _warn(f"with nothing to try, only {test[0]} is used")
            if test or not self.grid.axes:
                name, rows = test or table
                add(rows, name, True)
            if len(examples) == 1 and self.grid.axes:
                raise OptionError("one row cannot be split into validation rows and held-out rows")
            if len(set(examples.digests)) < len(examples.digests):
                _warn("the held-out rows are the validation rows, so the gain will look too large")
            yield examples

    def run(
        self,
        load: Callable[[], "VM"],
        examples: Examples,
        results: Results | None = None,
        advance: Callable[[], object] = lambda: None,
    ) -> Tuning:
        """`results` has the rows that are done, and gets the rest. `advance` hears of each."""
        load, tally = functools.cache(load), Tally()

        def records(held_out: bool, settings: Sequence[Setting]) -> Iterator[Record]:
            done = 0
            for record in results.in_order() if results else ():
                if record.get("held_out") == held_out:
                    done += 1
                    yield _checked(record, settings)
            if done == examples.counts[held_out]:
                return
            trials = Trials(load(), self.plan, self.grid, settings, self.metric)
            todo = (each for each in examples.part(held_out) if each.row not in (results or ()))
            with closing(trials.records(todo)) as new:
                for record in new:
                    if results:
                        results.append(record)
                    advance()
                    yield record

        def count(totals: Choice | Comparison, held_out: bool, settings: Sequence[Setting]) -> None:
            for record in records(held_out, settings):
                tally.count(record)
                if "error" not in record:
                    totals.count(record)
            if tally.first_error and examples.counts[held_out] and not totals.rows:
                rows = "held-out row" if held_out else "row"
                raise BoolangError("no {} can run; in row {}, {}".format(rows, *tally.first_error))

        choice, comparison = Choice(self.grid.settings), Comparison()
        count(choice, False, self.grid.settings)
        count(comparison, True, [choice.best])
        if tally.first_error:
            lost = f"{tally.errors:,} of {tally.rows:,} rows failed, and count for neither side"
            _warn("{}; the first is row {}: {}".format(lost, *tally.first_error))
        for warning in self.grid.edge_warnings(choice.best):
            warnings.warn(warning, stacklevel=3)
        return comparison.outcome(choice)


def _checked(record: Record, settings: Sequence[Setting]) -> Record:
    stored = [each.get("setting") for each in record.get("tried", ())]
    if "error" not in record and stored != json.loads(json.dumps(settings)):
        message = f"the saved result of row {record['row']} is for another setting"
        raise BoolangError(message, hint="add --overwrite to start again")
    return {field: value for field, value in record.items() if field != "job"}


def _warn(message: str) -> None:
    warnings.warn(BoolangWarning(message), stacklevel=4)
