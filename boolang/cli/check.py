import click

from ..checking import check_file, program_files
from ..common.errors import BoolangError
from ..common.limits import MAX_VARIANTS
from ..common.terms import DIALECTS
from . import BAD_INPUT
from .common import json_option
from .output import echo, echo_json, report
from .windows import expand_patterns


@click.command("check")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", callback=expand_patterns)
@click.option("--strict", is_flag=True, help="Fail on a warning too.")
@click.option("--dialect", type=click.Choice(list(DIALECTS)), help="The operators' dialect.")
@click.option("--max-variants", default=MAX_VARIANTS, show_default=True, help="The limit on them.")
@json_option
def command(
    paths: tuple[str, ...], strict: bool, dialect: str | None, max_variants: int, as_json: bool
) -> None:
    """Report programs' errors and warnings, with no model.

    A PATH is a file, or a folder to search for .bool and .boolc files. The exit status is 2 if
    there is an error.
    """
    files = list(dict.fromkeys(program_files(paths)))
    if not files:
        raise BoolangError(f"there is no .bool or .boolc file under {', '.join(paths)}")
    errors = warnings = 0
    for finding in (each for file in files for each in check_file(file, dialect, max_variants)):
        errors, warnings = errors + finding.is_error, warnings + (not finding.is_error)
        if as_json:
            echo_json(finding._asdict())
            continue
        place = f"{finding.file}:{finding.line}:{finding.column}"
        hint = f" ({finding.hint})" if finding.hint else ""
        echo(f"{place}: {'error' if finding.is_error else 'warning'}: {finding.message}{hint}")
    counts = [(len(files), "file"), (errors, "error"), (warnings, "warning")]
    report("note", ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts))
    if errors or (strict and warnings):
        raise click.exceptions.Exit(BAD_INPUT)
