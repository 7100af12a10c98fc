"""What the commands on tables share: their arguments, their models and their output files."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, combinations
from pathlib import Path
from typing import Any, NamedTuple

import click

from ..bytecode.program import Program
from ..bytecode.request import check_bound
from ..common.errors import OptionError
from ..common.files import open_file
from ..compiler import compile_source
from ..runs.cluster import LOCAL, check_address
from ..runs.distributed import RayWorkers
from ..runs.inputs import Reading
from ..runs.workers import Worker, lasting_name
from ..scoring.goal import Goal
from ..scoring.words import Words
from ..tables.reading import TABLE_SUFFIXES, TableReader, read_table
from .common import ModelChoice, ProgramSource, option_group
from .inputs import assignments, claim_stdin, note_read, read_bans, read_system
from .output import check_output_path, progress_bar, report

OUTPUT = click.Path(dir_okay=False, path_type=Path)

_NO_PROGRAM = "+++\n[params]\nsystem = ''\n+++\n\\@system \\(system)"

overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace the output instead of carrying on."
)
report_option = click.option(
    "--report", "page", type=OUTPUT, help="Write the verdict and every held-out reply as .html."
)


class TableFlags(NamedTuple):
    reading: Reading
    sheet: str | None

    def open(
        self,
        stack: ExitStack,
        path: str,
        columns: tuple[Sequence[str], Sequence[str]],
        remedies: Mapping[str, str] | None = None,
    ) -> tuple[str, TableReader]:
        """Its name and its rows. `columns` are those that it may have, and those that it must."""
        is_piped = path == "-"
        stream = claim_stdin("a table") if is_piped else stack.enter_context(open_file(path))
        name, (wanted, required) = "<stdin>" if is_piped else path, columns
        wanted = list(dict.fromkeys(wanted))
        return name, read_table(stream, name, wanted, required, remedies, self.sheet)


def _read_table_flags(
    column: Sequence[str], sheet: str | None, system: str | None, continue_final_message: bool
) -> TableFlags:
    reading = Reading(
        dict(assignments("--column", column, "a column's name")),
        system=None if system is None else read_system(system),
        system_file=None if system == "-" else system,
        continues=continue_final_message,
    )
    return TableFlags(reading, sheet)


table_options = option_group(
    "table",
    _read_table_flags,
    {
        "system": click.option(
            "--system",
            metavar="FILE",
            help="A system prompt, taken literally. It replaces any that the rows have.",
        ),
        "column": click.option(
            "--column",
            multiple=True,
            metavar="NAME=COLUMN",
            help="Fill a parameter from a column of another name. Repeatable.",
        ),
        "sheet": click.option(
            "--sheet", help="The sheet of an .xlsx.  [default: the one with the columns]"
        ),
        "continue_final_message": click.option(
            "--continue-final-message",
            is_flag=True,
            help="Continue a conversation's last assistant message, instead of answering afresh.",
        ),
    },
)


def _read_goal(
    habit: Sequence[str],
    avoid: Sequence[str],
    avoid_regex: Sequence[str],
    avoid_file: Sequence[str],
    avoid_column: str | None,
    grader: str | None,
    grader_url: str | None,
) -> Goal:
    from_files = [entry for path in avoid_file for entry in read_bans(path)]
    words = Words.of([*avoid, *from_files], avoid_regex, avoid_column)
    flags = [*(("--ban", each) for each in avoid), *(("--ban-file", each) for each in avoid_file)]
    words = dataclasses.replace(words, flags=tuple(chain.from_iterable(flags)))
    return Goal.of(words, habit, None, grader, grader_url)


goal_options = option_group(
    "goal",
    _read_goal,
    {
        "habit": click.option(
            "--habit",
            multiple=True,
            metavar="SENTENCE",
            help="A description or an example of a habit, found by meaning. Repeatable.",
        ),
        "avoid": click.option(
            "--avoid",
            multiple=True,
            metavar="WORD",
            help="A word or phrase that replies should not have; apolog* is a stem. Repeatable.",
        ),
        "avoid_regex": click.option(
            "--avoid-regex", multiple=True, metavar="PATTERN", help="A pattern of them. Repeatable."
        ),
        "avoid_file": click.option(
            "--avoid-file", multiple=True, metavar="FILE", help="A ban file of them. Repeatable."
        ),
        "avoid_column": click.option(
            "--avoid-column", metavar="COLUMN", help="The column of each row's own words to avoid."
        ),
        "grader": click.option(
            "--grader",
            metavar="MODEL",
            help="An entailment or chat model that finds --habit.  [default: a small local one]",
        ),
        "grader_url": click.option(
            "--grader-url",
            metavar="URL",
            help="Send the replies to --grader on this OpenAI-compatible server.",
        ),
    },
)


class RayFlags(NamedTuple):
    ray: str | None = None
    workers: int | None = None


ray_options = option_group(
    "cluster",
    RayFlags,
    {
        "ray": click.option(
            "--ray",
            is_flag=False,
            flag_value=LOCAL,
            metavar="[ADDRESS]",
            help="Run on the Ray cluster at this address, or on a new local one.",
        ),
        "workers": click.option(
            "--workers",
            type=click.IntRange(min=1),
            help="With --ray: copies of the model.  [default: one a GPU, or else one a node]",
        ),
    },
)


def program_and_table(source: ProgramSource, arguments: Sequence[str]) -> tuple[Program, str]:
    """With no program, each row's conversation is answered as it is."""
    if not 1 <= len(arguments) <= (2 if source.expression is None else 1):
        raise click.UsageError("Give a program (a file or -e EXPR) or none, and then one table.")
    if list(arguments) == ["-", "-"]:
        raise click.UsageError("The program and the rows cannot both come from standard input.")
    if len(arguments) == 2 and _is_program(arguments[1]) and not _is_program(arguments[0]):
        raise click.UsageError("The program comes first, and then the table.")
    if _is_program(table := arguments[-1]):
        raise click.UsageError(f"{table} is a program, and a table of rows goes there.")
    note_read(table)
    if len(arguments) == 1 and source.expression is None:
        return compile_source(_NO_PROGRAM).program, table
    return source.load_first(arguments)[0], table


def _is_program(path: str) -> bool:
    return path.lower().endswith((".bool", ".boolc"))


def worker_for(
    stack: ExitStack,
    model: ModelChoice,
    programs: Sequence[Program],
    cluster: RayFlags | None = None,
) -> Worker:
    """It has every model that the programs use, under a name that holds in any folder."""
    bound: dict[str, str] = {}
    used: list[str] = []
    for each in reversed(programs):
        check_bound(each, model.models)
        bound |= {**each.header.models, **model.models}
        used += [*each.model_names, *each.judge_names]
    for name in sorted(model.models.keys() - used):
        report("warning", f"the program does not use the model {name} of --with")
    model = dataclasses.replace(
        model,
        model=lasting_name(model.name(programs[0])),
        models={name: lasting_name(bound[name]) for name in used},
        draft=model.draft and lasting_name(model.draft),
    )
    worker = Worker(model.load, model.name(), model.dtype, model.models)
    address, count = cluster or RayFlags()
    if address is None:
        if count:
            raise click.UsageError("--workers needs --ray.")
        return worker
    check_address(address)
    return RayWorkers(worker, stack, address, count, use_gpus=model.device != "cpu")


@contextmanager
def progress(
    stage: str, unit: str, total: int | None, done: int, hidden: bool = False, logs: bool = False
) -> Iterator[Callable[[], Any]]:
    """A bar on a terminal. Elsewhere, `logs` gives each stage a line."""
    # Rows finish in bursts, so only the mean rate of the whole stage tells the time left.
    with progress_bar(total, unit, hidden, initial=done, smoothing=0, desc=stage) as bar:
        if bar.disable and logs:
            report("note", f"{stage}: {(total or 0) - done:,} to go")
        yield bar.update


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | None]) -> None:
    paths = [path for path in outputs if path]
    for path in paths:
        check_output_path(path, *inputs)
    for a, b in combinations(paths, 2):
        if a.resolve() == b.resolve() or is_same_file(a, b):
            raise OptionError(f"two outputs are both {b}", hint="give each a file of its own")


def is_same_file(a: str | Path, b: str | Path) -> bool:
    return os.path.exists(a) and os.path.exists(b) and os.path.samefile(a, b)


def warn_if_named_as_a_table(output: Path, remedy: str) -> None:
    if output.suffix.lower() in set(TABLE_SUFFIXES) - {".jsonl", ".ndjson"}:
        report("warning", f"{output} will hold JSON lines, whatever its name\n  hint: {remedy}")
