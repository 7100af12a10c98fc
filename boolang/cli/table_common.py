"""What the commands on tables share: their arguments, their models and their output file."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, combinations
from pathlib import Path
from typing import IO, NamedTuple

import click

from ..batching.tables import TABLE_SUFFIXES
from ..bytecode.program import Program
from ..bytecode.request import check_bound
from ..common.errors import OptionError
from ..common.files import open_file
from ..tuning.replies import Habit
from .common import ModelChoice, ProgramSource, option_group
from .inputs import assignments, read_bans
from .output import check_output_path, report

OUTPUT = click.Path(dir_okay=False, path_type=Path)

overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace the output instead of carrying on."
)


class Layout(NamedTuple):
    """Where in a file the values are."""

    sheet: str | None
    column: dict[str, str]


table_options = option_group(
    "layout",
    lambda sheet, column: Layout(sheet, dict(assignments("--column", column, "a column's name"))),
    {
        "column": click.option(
            "--column",
            multiple=True,
            metavar="NAME=COLUMN",
            help="Fill a parameter from a column of another name. Repeatable.",
        ),
        "sheet": click.option(
            "--sheet", help="The sheet of an .xlsx.  [default: the one with the columns]"
        ),
    },
)


def _read_habit(
    avoid: Sequence[str],
    avoid_regex: Sequence[str],
    avoid_file: Sequence[str],
    avoid_column: str | None,
) -> Habit:
    from_files = [entry for path in avoid_file for entry in read_bans(path)]
    habit = Habit.of([*avoid, *from_files], avoid_regex, avoid_column)
    flags = [*(("--ban", each) for each in avoid), *(("--ban-file", each) for each in avoid_file)]
    return dataclasses.replace(habit, typed=tuple(chain.from_iterable(flags)))


avoid_options = option_group(
    "habit",
    _read_habit,
    {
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
    },
)


def program_and_table(source: ProgramSource, arguments: Sequence[str]) -> tuple[Program, str]:
    if len(arguments) != (2 if source.expression is None else 1):
        raise click.UsageError("Give one program (a file or -e EXPR), and then one table of rows.")
    if list(arguments) == ["-", "-"]:
        raise click.UsageError("The program and the rows cannot both come from standard input.")
    if len(arguments) == 2 and _is_program(arguments[1]) and not _is_program(arguments[0]):
        raise click.UsageError("The program comes first, and then the table.")
    if _is_program(arguments[-1]):
        raise click.UsageError(f"{arguments[-1]} is a program, and a table of rows goes there.")
    program, (table,) = source.load_first(arguments)
    return program, table


def _is_program(path: str) -> bool:
    return path.lower().endswith((".bool", ".boolc"))


def open_table(table: str) -> AbstractContextManager[IO[bytes]]:
    return nullcontext(sys.stdin.buffer) if table == "-" else open_file(table)


def table_name(table: str) -> str:
    return "<stdin>" if table == "-" else table


def settled(model: ModelChoice, program: Program, *others: Program) -> ModelChoice:
    """The choice with every model that the programs use, under a name that holds in any folder."""
    bound: dict[str, str] = {}
    used: list[str] = []
    for each in *others, program:
        check_bound(each, model.models)
        bound |= {**each.header.models, **model.models}
        used += [*each.model_names, *each.judge_names]
    for name in sorted(model.models.keys() - used):
        report("warning", f"the program does not use the model {name} of --with")
    return dataclasses.replace(
        model,
        model=_absolute(model.name(program)),
        models={name: _absolute(bound[name]) for name in used},
        draft=model.draft and _absolute(model.draft),
    )


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | None]) -> None:
    paths = [path for path in outputs if path]
    for path in paths:
        check_output_path(path, *inputs)
    for a, b in combinations(paths, 2):
        if a.resolve() == b.resolve() or (a.exists() and b.exists() and a.samefile(b)):
            raise OptionError(f"two outputs are both {b}", hint="give each a file of its own")


def warn_if_named_as_a_table(output: Path, remedy: str) -> None:
    if output.suffix.lower() in set(TABLE_SUFFIXES) - {".jsonl", ".ndjson"}:
        report("warning", f"{output} will hold JSON lines, whatever its name\n  hint: {remedy}")
