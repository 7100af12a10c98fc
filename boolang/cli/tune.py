import csv
import dataclasses
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.errors import OptionError
from ..common.files import check_not_input, write_file, writing
from ..common.options import RULES
from ..experiments.words_plot import check_plot_path
from ..runs.candidate import split_header
from ..scoring.goal import Goal
from ..scoring.gold import METRICS, NO_GOLD, Gold
from ..scoring.page import write_page
from ..scoring.wanted import wanted_labels
from ..tuning.grid import Grid, Setting
from ..tuning.habit_tuner import HabitTuner
from ..tuning.keywords import tuner_for
from ..tuning.label_tuner import LabelTuner
from ..tuning.pipeline import run_tuning
from ..tuning.plot import plot_costs, plot_tuning
from ..tuning.result import PROGRAM, Tuning
from ..tuning.saving import classifier_path
from ..tuning.suggester import DEFAULT_MAX_COST
from ..tuning.tuner import Tuner
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import report
from .table_common import (
    OUTPUT,
    RayFlags,
    TableFlags,
    check_outputs,
    goal_options,
    is_same_file,
    overwrite_option,
    program_and_table,
    progress,
    ray_options,
    report_option,
    table_options,
    warn_if_named_as_a_table,
    worker_for,
)
from .tune_report import print_json, print_report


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
@click.option(
    "--classify",
    is_flag=True,
    help="Take the labels from the gold column, and learn from its rows.",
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
@goal_options
@click.option(
    "--want", multiple=True, metavar="NAME=LABEL", help="Score replies by this judge of --with."
)
@click.option("--suggest", is_flag=True, help="Write the programs to try, from the plain prompt.")
@click.option("--instead", metavar="SENTENCE", help="What is wanted in the habit's place.")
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
@click.option("-o", "--output", type=OUTPUT, help="Keep the replies here, and write only new ones.")
@overwrite_option
@report_option
@ray_options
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
    classify: bool,
    choices: str | None,
    continuation: tuple[str, ...],
    metric: str,
    goal: Goal,
    want: tuple[str, ...],
    suggest: bool,
    instead: str | None,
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
    page: Path | None,
    cluster: RayFlags,
    table: TableFlags,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Remove a habit or choose settings, and test the gain on held-out rows.

    ROWS is read as by batch. The best setting is compared with the plain prompt, and with simpler
    ways. --seed divides the rows, and is 0 unless given.

    \b
    boolang tune --system prompt.txt chats.jsonl -m MODEL --habit Apologizes --suggest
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
    program, path = program_and_table(source, arguments)
    rivals = dataclasses.replace(source, expressions=()).load_each(against)
    tried, goal.wanted = _grid(tries), wanted_labels(want)
    # --save may rewrite the program itself, but no other file that is read.
    check_outputs([output, plot, page], [*arguments, test, *against])
    check_outputs([output, plot, page, save], [test, *against])
    replaced = arguments[0] if save and is_same_file(save, arguments[0]) else None
    if replaced and (suggest or tried) and _can_run(program, tried, params):
        rivals[replaced] = program
    if model.model:
        header = dataclasses.replace(program.header, model=model.model)
        program = dataclasses.replace(program, header=header)
    reading = table.reading._replace(choices=choices, continuation=continuation)
    tuner = tuner_for(
        *(program, params, options, reading, tried, rivals, Gold(gold, metric), goal),
        classify=classify,
        shots=shots,
        target_accuracy=target_accuracy,
        suggest=suggest,
        instead=instead,
        max_cost=max_cost,
    )
    if plot:
        check_plot_path(plot)
    if output:
        warn_if_named_as_a_table(output, f"name it {output.stem}.jsonl")

    def files_of(setting: Setting, save: Path) -> dict[Path, str]:
        return tuner.saving(setting).on(model.model, model.models).files(save)

    if save and isinstance(tuner, LabelTuner):
        check_not_input(classifier_path(save), map(Path, filter(None, [path, test, output])))
    if save:
        files_of(tuner.grid.settings[0], save)  # what cannot be saved is refused before the work
    remedies = {gold: f"give --gold COLUMN for the right answers; {NO_GOLD}"}
    remedies |= {goal.words.column: "correct --avoid-column"} if goal.words.column else {}
    with ExitStack() as stack:
        worker = worker_for(stack, model, tuner.programs, cluster)
        rows = table.open(stack, path, tuner.columns(), remedies)
        held_out = table.open(stack, test, tuner.columns(), remedies) if test else None
        tuning = run_tuning(tuner, worker, rows, held_out, output, overwrite, progress)

    (print_json if as_json else print_report)(tuner, tuning)
    # A row that the model refused is no success.
    result = tuning.accuracy * tuning.rows / (tuning.rows + tuning.failed)
    is_short = at_least is not None and result < at_least - 1e-9
    if replaced and (reason := _reason_to_keep(tuning, replaced, is_short)):
        report("note", f"{save} stays as it is, since {reason}")
    elif save:
        for file, text in files_of(tuning.best, save).items():
            write_file(file, text)
        _note_saved(save, tuner, tuning)
        if isinstance(tuner, HabitTuner) and tuning.best and tuner.plain.is_chat and path != "-":
            report("note", _next_steps(save, path, table, goal, options))
    if page:
        body = split_header(tuning.program.source or "")[1] if tuning.program else None
        write_page(page, tuning.comparison, PROGRAM, tuning.verdict, body)
        report("note", f"{page} has the verdict and every held-out reply")
    if plot:
        with writing(plot):
            if isinstance(tuner, HabitTuner):
                plot_costs(tuner.max_cost, tuning, plot)
            else:
                plot_tuning(tuner.grid, tuning, plot)
    if is_short:
        report("error", f"the held-out result, {result:.4g}, is below {at_least:g}")
        raise click.exceptions.Exit(1)


def _can_run(program: Program, tried: dict[str, list[str]], params: Params) -> bool:
    """As it stands, with no value from --try."""
    needed = Grid(program, tried).axes.keys() & program.parameters
    return needed <= {*program.header.params, *params}


def _reason_to_keep(tuning: Tuning, name: str, is_short: bool) -> str | None:
    """Why the program's own file is not replaced."""
    if is_short:
        return "the result is below --at-least"
    own = next((each.accuracy for each in tuning.rivals if each.name == name), 0)
    if tuning.accuracy < own:
        return (
            f"it has {own:.1%} on the held-out rows, and the chosen setting {tuning.accuracy:.1%}"
        )
    return None


def _note_saved(save: Path, tuner: Tuner, tuning: Tuning) -> None:
    report("note", f"{save} has the program with these settings")
    if isinstance(tuner, LabelTuner) and save.suffix.lower() != ".boolc":
        report("note", f"{classifier_path(save)} has its classifier; keep the two together")
    if tuner.program.reading.choices and tuner.program.reading.continuation:
        report("note", "a header cannot hold both kinds of labels, so give them to batch again")
    if tuner.candidate(tuning.best).bans_words:
        report("note", "a file cannot hold each row's bans: give them with --ban, or as `ban`")


def _next_steps(
    save: Path, path: str, table: TableFlags, goal: Goal, options: dict[str, Any]
) -> str:
    """With the flags that `bake` needs and the file does not keep."""
    given: list[tuple[str, object]] = [
        *(("--column", f"{name}={each}") for name, each in table.reading.column.items()),
        ("--sheet", table.sheet),
        ("--grader-url", goal.grader_url),
        ("--seed", options.get("seed")),
        ("--max-tokens", options.get("max_tokens")),
    ]
    flags = [str(word) for pair in given if pair[1] is not None for word in pair]
    flags += ["--continue-final-message"] * table.reading.continues
    bake = ["boolang", "bake", str(save), path, "-o", f"{save.with_suffix('')}/", *flags]
    return (
        "serve it, or bake it into a model for Ollama and other engines\n"
        f"  {shlex.join(['boolang', 'serve', str(save)])}\n  {shlex.join(bake)}"
    )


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
