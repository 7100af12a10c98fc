from pathlib import Path

import click

from ..bytecode.boolc import check_marks
from ..common.files import write_file
from .common import ProgramSource, program_options, warn_without_running
from .output import check_output_path, report


@click.command("compile")
@click.argument("file", required=False)
@program_options
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Where to write; - is standard output.  [default: FILE with .boolc, else -]",
)
def command(file: str | None, source: ProgramSource, output: Path | None) -> None:
    """Write a program's bytecode, for any model."""
    program = source.load(file)
    warn_without_running(program)
    bytecode = program.dumps()
    check_marks(bytecode, len(program.loads))  # never write what could not be read again
    if output is None and file not in (None, "-"):
        output = Path(str(file)).with_suffix(".boolc")
    if output is None or str(output) == "-":
        click.echo(bytecode.encode(), nl=False)
        return
    check_output_path(output, file)
    write_file(output, bytecode)
    report("note", f"wrote {output}")
