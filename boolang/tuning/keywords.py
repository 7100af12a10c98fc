"""`tune`, which only builds a tuner from its keywords."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bytecode.binding import Params
from ..bytecode.program import Program, check_program
from ..common.errors import OptionError
from ..common.files import FilePath
from ..runs.candidate import Candidate, read_keywords
from ..runs.inputs import Reading
from ..runs.workers import Worker
from ..scoring.goal import Goal
from ..scoring.gold import Gold, Metric
from ..scoring.words import Words
from ..tables.stored import check_rows
from .gold_tuner import GoldTuner
from .grid import Grid
from .habit_tuner import HabitTuner
from .label_tuner import UNREAD_LABELS, LabelTuner
from .pipeline import run_tuning
from .result import Tuning
from .suggester import Suggester
from .tuner import Tuner

if TYPE_CHECKING:
    from ..vm import VM


def tune(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    params: Params | None = None,
    *,
    test: Iterable[Mapping[str, Any]] | None = None,
    output: FilePath | None = None,
    column: Mapping[str, str] | None = None,
    continue_final_message: bool = False,
    grid: Mapping[str, Iterable[Any]] | None = None,
    against: Program | Sequence[Program] | Mapping[str, Program] = (),
    # With right answers:
    gold: str = "gold",
    metric: str | Metric = "exact",
    choices: str | Sequence[str] | None = None,
    continuation: str | Sequence[str] = (),
    classify: bool = False,
    shots: int | None = None,
    target_accuracy: float | None = None,
    # With a habit:
    habit: str | Sequence[str] = (),
    avoid: str | Sequence[str] = (),
    avoid_regex: str | Sequence[str] = (),
    avoid_column: str | None = None,
    want: Mapping[str, str] | str | Sequence[str] | None = None,
    grader: str | None = None,
    grader_url: str | None = None,
    suggest: bool = False,
    instead: str | None = None,
    max_cost: float | None = None,
    **options: Any,
) -> Tuning:
    """Choose the best of `grid` on half of the rows, and test it on the rest, or on `test`.

    A row's answer is the likeliest text in its column `choices`, or of the texts in `continuation`,
    or else what the program generates. `metric(answer, gold)` scores it from 0 to 1. `classify`
    takes the labels from the golds, and fits a classifier to them. With `habit`,
    `avoid` and its kin, or `want`, there is no gold, and `suggest` can write the programs to try.
    `options` are those of `VM.score` or `VM.generate`, and `seed` also divides the rows. `output`
    keeps the replies, and those that it has are not written again.
    """
    for table in rows, () if test is None else test:
        check_rows(table)
    if not isinstance(output, str | os.PathLike | None):
        raise OptionError(f"output must be a path, not {type(output).__name__}")
    options, reading = read_keywords(
        options, column, choices, (), continuation, continues=continue_final_message
    )
    if not isinstance(against, Mapping):
        several: Any = against if isinstance(against, list | tuple) else [against]
        against = {f"rival {number}": each for number, each in enumerate(several, 1)}
    goal = Goal.of(Words.of(avoid, avoid_regex, avoid_column), habit, want, grader, grader_url)
    tuner = tuner_for(
        *(program, params, options, reading, grid, against, Gold(gold, metric), goal),
        classify=classify,
        shots=shots,
        target_accuracy=target_accuracy,
        suggest=suggest,
        instead=instead,
        max_cost=max_cost,
    )
    held_out = None if test is None else ("the test rows", test)
    worker, path = Worker.of(vm, *tuner.programs), None if output is None else Path(output)
    return run_tuning(tuner, worker, ("the table", rows), held_out, path)


def tuner_for(
    program: Program,
    params: Params | None,
    options: Mapping[str, Any],
    reading: Reading,
    tried: Mapping[str, Iterable[Any]] | None,
    against: Mapping[str, Program],
    gold: Gold,
    goal: Goal,
    *,
    classify: bool,
    shots: int | None,
    target_accuracy: float | None,
    suggest: bool,
    instead: str | None,
    max_cost: float | None,
) -> Tuner:
    """The one for this kind of task. What belongs to the other kind is refused."""
    check_program(program)
    # A saved classifier may have seen the held-out rows, so it is fitted again.
    classify = classify or bool(program.header.classifier and not (goal or reading.is_scored))
    program = replace(program, header=program.header.with_classifier(None))
    if classify and not reading.continuation:
        reading = reading._replace(continuation=UNREAD_LABELS)
    grid, has_gold = Grid(program, tried), reading.is_scored or gold != Gold()
    if goal and has_gold:
        message = "a habit is looked for in free replies, which have no gold, choices or metric"
        raise OptionError(message, hint="give one kind of task")
    whole = goal if has_gold else goal.after(program)
    if whole:
        program = replace(program, header=replace(program.header, labels=()))
    # The plain prompt has a wording's first value, unless it is given one.
    first = grid.split(grid.settings[0])[0]
    params = {k: v for k, v in first.items() if k not in program.header.params} | dict(params or {})
    candidate = Candidate.of(program, params, options, reading._replace(words=goal.words.column))
    if not whole:
        hint = "give --habit, --avoid or --want"
        if suggest or instead:
            raise OptionError(f"{'suggest' if suggest else 'instead'} needs a habit", hint=hint)
        if max_cost is not None:
            raise OptionError("only free replies have a cost", hint=hint)
        kind = LabelTuner if classify else GoldTuner
        return kind(candidate, grid, against, gold, shots, target_accuracy)
    if shots is not None:
        raise OptionError("shots are rows with their gold, and these rows have none")
    if target_accuracy is not None:
        raise OptionError("only scored answers have a confidence", hint="give --at-least")
    new = goal.new_to(program)
    if instead is None and not new:
        instead = " ".join((program.header.tuned or {}).get("instead", ())) or None
    if suggest:
        return Suggester(candidate, grid, against, whole, new, instead, max_cost)
    return HabitTuner(candidate, grid, against, whole, instead, max_cost)
