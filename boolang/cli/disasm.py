import click

from .common import ProgramSource, program_options, warn_without_running
from .output import echo


@click.command("disasm")
@click.argument("file", required=False)
@program_options
def command(file: str | None, source: ProgramSource) -> None:
    """List a program's variants and ops."""
    program = source.load(file)
    warn_without_running(program)
    echo(program.disassemble())
