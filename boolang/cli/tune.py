import csv
import dataclasses
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import click

from ..batching.identity import digest_of, identify
from ..batching.results import Results, open_results
from ..batching.tables import read_table
from ..bytecode.binding import Params
from ..common.errors import OptionError
from ..common.files import replacing, writing
from ..common.options import RULES
from ..experiments.words_plot import check_plot_path
from ..tuning.examples import NO_GOLD, Examples
from ..tuning.grid import Setting
from ..tuning.metrics import METRICS
from ..tuning.plot import plot_costs, plot_tuning
from ..tuning.replies import Goal, Habit
from ..tuning.saving import as_source, with_changes
from ..tuning.study import Study, Table, answers_in
from ..tuning.suggestions import DEFAULT_MAX_COST
from ..tuning.task import Task
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    model_options,
    param_options,
    program_options,
    run_options,
    with_header_bans,
)
from .output import progress_bar, report
from .table_common import (
    OUTPUT,
    Layout,
    avoid_options,
    check_outputs,
    open_table,
    overwrite_option,
    program_and_table,
    settled,
    table_name,
    table_options,
    warn_if_named_as_a_table,
)
from .tune_report import measure_name, print_json, print_report


@click.command("tune")
@click.argument("arguments", nargs=-1, metavar="[FILE] ROWS")
@click.option(
    "--try",
    "tries",
    multiple=True,
    metavar="NAME=A,B...",
    help='Values of a parameter or an option; put "quotes" around one with a comma. Repeatable.',
)
@click.option(
    "--gold", default="gold", show_default=True, metavar="COLUMN", help="The right answers."
)
@click.option("--choices", metavar="COLUMN", help="Answer with the best of this column's list.")
@click.option("--continuation", multiple=True, help="Answer with the best of these. Repeatable.")
@click.option(
    "--metric",
    type=click.Choice(list(METRICS), case_sensitive=False),
    default="exact",
    show_default=True,
    help="How an answer is judged. With no choices, answers are generated.",
)
@avoid_options
@click.option(
    "--want", multiple=True, metavar="NAME=LABEL", help="Score replies by this judge of --with."
)
@click.option("--suggest", is_flag=True, help="Write the programs to try, from the plain prompt.")
@click.option(
    "--max-cost",
    type=float,
    metavar="NATS",
    help=f"The fluency that a setting may give up.  [default: {DEFAULT_MAX_COST} with --suggest]",
)
@click.option("--against", multiple=True, metavar="FILE", help="A rival program. Repeatable.")
@click.option("--shots", type=int, metavar="K", help="Compare with a prompt of K examples.")
@click.option(
    "--target-accuracy",
    type=float,
    metavar="SHARE",
    help="Find the confidence above which answers are this accurate.",
)
@click.option(
    "--at-least",
    type=float,
    metavar="SHARE",
    help="Exit with status 1 if the held-out result is lower.",
)
@click.option("--test", metavar="TABLE", help="The held-out rows.  [default: half of ROWS]")
@click.option("--save", type=OUTPUT, help="Write the program with the best values in its header.")
@click.option("--plot", type=OUTPUT, help="Draw the result into this .png, .svg or .pdf.")
@click.option("-o", "--output", type=OUTPUT, help="Keep each row's result here, or carry on.")
@overwrite_option
@table_options
@program_options
@param_options
@model_options
@run_options(*RULES)
@json_option
def command(
    arguments: tuple[str, ...],
    tries: tuple[str, ...],
    gold: str,
    choices: str | None,
    continuation: tuple[str, ...],
    metric: str,
    habit: Habit,
    want: tuple[str, ...],
    suggest: bool,
    max_cost: float | None,
    against: tuple[str, ...],
    shots: int | None,
    target_accuracy: float | None,
    at_least: float | None,
    test: str | None,
    save: Path | None,
    plot: Path | None,
    output: Path | None,
    overwrite: bool,
    layout: Layout,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Remove a habit or choose settings, and test the gain on held-out rows.

    ROWS is read as by batch. The best setting is compared with the plain prompt, which is the
    program's first variant alone. --seed divides the rows, and is 0 unless given.

    \b
    boolang tune bot.bool messages.csv --avoid sorry --avoid 'apolog*' --suggest --save bot.bool
    boolang tune prompt.bool table.jsonl --choices choices --try w=0,0.5,1,2 --try rule=token,whole
    """
    if test == "-" and "-" in arguments:
        raise click.UsageError("Only one file can come from standard input.")
    if str(output) == "-":
        raise click.UsageError("Standard output holds the report, so -o needs a file.")
    if at_least is not None and not 0 <= at_least <= 1:
        raise OptionError(
            f"--at-least takes a share from 0 to 1, not {at_least:g}", hint="80% is 0.8"
        )
    program, rows = program_and_table(source, arguments)
    options = with_header_bans(program, options)
    rivals = dataclasses.replace(source, expressions=()).load_each(against)
    task = Task(
        program,
        params,
        options,
        gold=gold,
        choices=choices,
        continuation=continuation,
        metric=metric,
        grid=_grid(tries),
        goal=Goal.of(habit, want),
        against=rivals,
        model=model.name(program),
        column=layout.column,
    )
    study = Study(task, suggest, max_cost, shots, target_accuracy)
    loaded = settled(model, program, *rivals.values(), task.judging)
    check_outputs([output, plot], arguments)
    check_outputs([output, plot, save], [rows, test])  # --save may rewrite the program itself
    if plot:
        check_plot_path(plot)
    if output:
        warn_if_named_as_a_table(output, f"name it {output.stem}.jsonl")

    def program_with(setting: Setting) -> str:
        chosen = study.saved(setting, model.model, model.models)
        is_bytecode = save and save.suffix.lower() == ".boolc"
        return with_changes(*chosen).dumps() if is_bytecode else as_source(*chosen)

    if save:
        program_with(study.search.example)  # what cannot be saved is refused before the work

    with ExitStack() as stack:

        def table(path: str) -> Table:
            stream, name = stack.enter_context(open_table(path)), table_name(path)
            own = [gold] if not task.goal else [habit.column] if habit.column else []
            wanted = dict.fromkeys([*(c for plan in task.plans for c in plan.wanted), *own])
            required = [*(column for plan in task.plans for column in plan.required), *own]
            remedy = f"give --gold COLUMN for the right answers; {NO_GOLD}"
            remedies = dict.fromkeys(own, "correct --avoid-column" if task.goal else remedy)
            return name, read_table(stream, name, list(wanted), required, remedies, layout.sheet)

        examples = stack.enter_context(study.reading(table(rows), table(test) if test else None))
        results, done = None, 0
        if output:
            more: list[Any] = [suggest, max_cost, shots]
            more += ["split"] if target_accuracy and not study.search.needs_rows else []
            results = stack.enter_context(_results(output, task, more, examples, loaded, overwrite))
            if done := results.tally.rows:
                report("note", f"carrying on: {output} has {done:,} of {len(examples):,} rows")
        load = functools.cache(loaded.load)
        if done < len(examples):
            load()  # before the bar starts its clock
        answered = sum(map(answers_in, results.in_order())) if results else 0
        total = study.answer_count(examples)
        with progress_bar(total, "answer", initial=answered, smoothing=0) as bar:
            tuning = study.run(load, examples, results, bar.update)

    (print_json if as_json else print_report)(study, tuning)
    if save:
        with replacing(save) as file:
            file.write(program_with(tuning.best))
        report("note", f"{save} has the program with these settings")
        if choices and continuation:
            report("note", "a header cannot hold both kinds of labels, so give them to batch again")
        if suggest and tuning.best["bans"] and habit.column:
            report("note", "a file cannot hold each row's bans: give them with --ban, or as `ban`")
    if plot:
        with writing(plot):
            if task.goal:
                plot_costs(study, tuning, measure_name(task), plot)
            else:
                plot_tuning(task.grid, tuning, measure_name(task), plot)
    # A row that the model refused is no success.
    result = tuning.accuracy * tuning.rows / len(examples.rows[True])
    if at_least is not None and result < at_least - 1e-9:
        report("error", f"the held-out result, {result:.4g}, is below {at_least:g}")
        raise click.exceptions.Exit(1)


def _results(
    path: Path,
    task: Task,
    search: list[Any],
    examples: Examples,
    loaded: ModelChoice,
    overwrite: bool,
) -> AbstractContextManager[Results]:
    plan, habit = task.plan, task.goal.habit
    job = identify(plan, digest_of(examples.digests), loaded.name(), loaded.dtype, loaded.models)
    # What is not used is left out, so that an earlier release's output keeps its digest.
    more = [habit.phrases, habit.regexes, habit.column, list(map(str, task.goal.wanted)), *search]
    more += [[each.name, each.program.dumps()] for each in task.against]
    is_used = task.goal or any(more)
    job["tuning"] = digest_of([list(task.grid.axes.items()), task.metric, *[more] * bool(is_used)])
    return open_results(path, len(examples), job, plan.seed, keeps_seed=True, overwrite=overwrite)


def _grid(tries: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for text in tries:
        name, equals, values = text.partition("=")
        if not equals:
            raise OptionError(f"--try takes a name, = and values with commas, not {text!r:.60}")
        try:  # a wording may hold a line break, which csv takes for the end of a row
            (cells,) = csv.reader([values.replace("\n", "\0")], strict=True)
        except csv.Error:
            hint = 'put the whole value in quotes, and write a quote inside it as ""'
            raise OptionError(f"--try has a stray quote: {text!r:.60}", hint=hint) from None
        grid.setdefault(name.strip(), []).extend(each.replace("\0", "\n") for each in cells or [""])
    return grid
