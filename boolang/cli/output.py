"""Results go to standard output, and everything else to standard error."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..common.display import printable, to_json
from ..common.errors import BoolangError
from ..common.files import check_not_input
from .inputs import files_read

if TYPE_CHECKING:
    from rich.console import Console
    from tqdm import tqdm

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}


def echo(text: str = "", end: str = "\n") -> None:
    click.echo(printable(text) + end, nl=False)


def echo_json(record: Any) -> None:
    click.echo(to_json(record).encode())  # JSON is UTF-8, whatever the locale


def report(kind: str, message: str) -> None:
    label = click.style(f"{kind}:", fg=_COLOURS[kind], bold=True)
    click.echo(f"{label} {printable(message)}", err=True)


def progress_bar(total: int | None, unit: str, hidden: bool = False, **options: Any) -> "tqdm[Any]":
    """A bar with the rate and the time left, shown only on a terminal."""
    from tqdm import tqdm

    return tqdm(total=total, unit=unit, disable=hidden or None, leave=False, **options)


def console() -> "Console":
    """For tables. Nothing in a cell is read as markup, and a file gets lines of any length."""
    from rich.console import Console

    terminal = Console(markup=False, emoji=False, highlight=False)
    if not terminal.is_terminal:
        terminal.width = 10_000
    return terminal


def echo_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """A table whose first columns are text, and the rest figures."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        justify: Any = "left" if index < text_columns else "right"
        table.add_column(heading, justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def check_output_path(path: Path, *inputs: str | None) -> None:
    """Refuse, before any work is done, a path that cannot be written or that is an input.

    `inputs` are the command's arguments. The files behind its shared flags are known already.
    """
    if not path.parent.is_dir():
        raise BoolangError(f"cannot write {path}: there is no folder {path.parent}")
    check_not_input(path, [*(Path(name) for name in inputs if name), *files_read()])
