"""The `boolang` command: options and printing, one module a command."""

import functools
import importlib
import io
import os
import sys
import warnings
from typing import Any

import click

from .. import __version__
from ..common.errors import BoolangError, BoolangWarning, WriteError
from .notes import showing_notes
from .output import report
from .windows import mend_streams

BAD_INPUT, FAILURE, INTERRUPTED = 2, 1, 130

# In the order that --help lists them. Each is `command` in the module of its name.
COMMANDS = [
    "run",
    "chat",
    "score",
    "explain",
    "check",
    "disasm",
    "compile",
    "batch",
    "habits",
    "tune",
    "bake",
    "eval",
    "fill",
    "rewrite",
    "senses",
    "serve",
]


class _LazyGroup(click.Group):
    """Imports only the command that is run, so that `disasm` starts at once."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        if sys.platform == "win32":
            mend_streams()
        # There click would expand ~, *, %NAME% and $NAME in programs and bans too.
        return super().main(*arguments, **{"windows_expand_args": False, **options})

    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f".{name}", __name__).command if name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings(), showing_notes():
                _show_only_our_warnings()
                return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except BoolangError as error:
            report("error", str(error))
            ctx.exit(FAILURE if isinstance(error, WriteError) else BAD_INPUT)
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            # The reader has all it wants. Without this, the flush at exit would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except Exception as error:
            if os.environ.get("BOOLANG_DEBUG"):
                raise
            report("error", f"{type(error).__name__}: {error}\n  BOOLANG_DEBUG=1 shows where")
            ctx.exit(FAILURE)


def _show_only_our_warnings() -> None:
    # Python forgets what it has shown whenever a library touches its filters.
    show_once = functools.lru_cache(1024)(functools.partial(report, "warning"))

    def show(message: Warning | str, *location: Any, **more: Any) -> None:
        if isinstance(message, BoolangWarning):
            show_once(str(message))

    warnings.simplefilter("default", BoolangWarning)
    warnings.showwarning = show


def _show_version(ctx: click.Context, flag: click.Parameter, is_given: bool) -> None:
    if not is_given:
        return
    from ..backends.hf.native import describe

    click.echo(f"boolang {__version__}")
    try:
        click.echo(describe())
    except BoolangError as error:
        report("error", str(error))
        ctx.exit(BAD_INPUT)
    ctx.exit()


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, and whether the native kernel is in use.",
)
def main() -> None:
    """Steer a language model with | (or), & (and) and ~ (but not).

    \b
    boolang run -e 'They found a new species of {snake~mammal}. It has'
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
