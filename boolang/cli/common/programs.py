"""The flags that give a program, and the values and messages that fill it."""

import dataclasses
import os
import warnings
from collections.abc import Sequence

import click

from ...bytecode.conversation import BLANK, with_system
from ...bytecode.program import Program, bind
from ...common.errors import BoolangError, OptionError
from ...common.files import read_text
from ...common.limits import MAX_VARIANTS
from ...common.options import resolve_options
from ...common.terms import DEFAULT_DIALECT, DIALECTS
from ...compiler import Compiled, compile_source
from ...loader import load_program, read_program
from ...tables.reading import TABLE_SUFFIXES
from ..inputs import assignments, claim_stdin, model_files, note_read, read_messages, read_system
from .groups import option_group


@dataclasses.dataclass(frozen=True)
class ProgramSource:
    expressions: Sequence[str]
    dialect: str | None
    max_variants: int

    @property
    def expression(self) -> str | None:
        return self.expressions[0] if self.expressions else None

    def load(self, file: str | None) -> Program:
        """The program in the file, or on standard input for `-`, or after -e."""
        settings = (self.dialect, self.max_variants)
        if len(self.expressions) + (file is not None) != 1:
            raise click.UsageError("Give one program: a file, - for standard input, or -e EXPR.")
        if self.expression is not None:
            compiled = compile_source(self.expression, *settings, name="<expression>")
        elif file == "-":
            compiled = read_program(claim_stdin("the program"), "<stdin>", *settings)
        else:
            compiled = load_file(str(file), *settings)
        for warning in compiled.warnings:
            warnings.warn(warning, stacklevel=1)
        return compiled.program

    def load_or_blank(self, file: str | None) -> Program:
        """For a conversation, which needs no program."""
        return BLANK if file is None and not self.expressions else self.load(file)

    def load_each(self, files: Sequence[str]) -> dict[str, Program]:
        """Several programs by name: the files, and then each one after -e."""
        for_files = dataclasses.replace(self, expressions=())
        programs = {file: for_files.load(file) for file in files}
        for text in self.expressions:
            programs[text] = dataclasses.replace(self, expressions=[text]).load(None)
        return programs

    def load_first(self, arguments: Sequence[str]) -> tuple[Program, Sequence[str]]:
        """The program and the other arguments, for a command whose first is FILE unless -e is."""
        if self.expression is not None or not arguments:
            return self.load(None), arguments
        return self.load(arguments[0]), arguments[1:]


def load_file(file: str, dialect: str | None, max_variants: int) -> Compiled:
    if not os.path.exists(file) and any(
        char in file for char in [" ", "{", *DIALECTS[DEFAULT_DIALECT]]
    ):
        raise BoolangError(f"there is no file {file!r:.80}", hint="an expression goes after -e")
    if os.path.splitext(file)[1].lower() in TABLE_SUFFIXES:
        raise BoolangError(
            f"{file} is a table, and a program goes here",
            hint="a table follows the program in batch, habits, tune and bake; "
            "to put its text in a prompt, give --set-file NAME=PATH",
        )
    compiled = load_program(file, dialect, max_variants)
    header = compiled.program.header
    note_read(*header.files)
    for name in (header.model, *header.models.values()):
        note_read(*model_files(name))
    return compiled


program_options = option_group(
    "source",
    ProgramSource,
    {
        "expressions": click.option(
            "-e", "expressions", multiple=True, metavar="EXPR", help="The program itself."
        ),
        "dialect": click.option(
            "--dialect", type=click.Choice(list(DIALECTS)), help="The operators' dialect."
        ),
        "max_variants": click.option(
            "--max-variants",
            type=int,
            default=MAX_VARIANTS,
            show_default=True,
            help="The limit on variants.",
        ),
    },
)


def _read_params(set_texts: Sequence[str], set_files: Sequence[str]) -> dict[str, str]:
    params: dict[str, str] = {}
    for flag, texts in (("--set", set_texts), ("--set-file", set_files)):
        for name, value in assignments(flag, texts):
            if name in params:
                raise OptionError(f"the parameter {name} is set twice")
            if flag == "--set-file":
                note_read(path := os.path.expanduser(value))
                value = read_text(path)
            params[name] = value
    return params


param_options = option_group(
    "params",
    _read_params,
    {
        "set_texts": click.option(
            "--set", "set_texts", multiple=True, metavar="NAME=VALUE", help="Fill a parameter."
        ),
        "set_files": click.option(
            "--set-file",
            "set_files",
            multiple=True,
            metavar="NAME=PATH",
            help="Fill one from a file.",
        ),
    },
)


messages_option = click.option(
    "--messages",
    metavar="FILE",
    callback=lambda context, flag, path: None if path is None else read_messages(path),
    help="A conversation for the program to steer, as JSON in OpenAI's shape.",
)


system_option = click.option(
    "--system",
    metavar="FILE",
    callback=lambda context, flag, path: None if path is None else read_system(path),
    help="A system prompt, taken literally. It replaces any that the messages have.",
)

conversation_options = option_group(
    "messages", with_system, {"messages": messages_option, "system": system_option}
)


def warn_without_running(program: Program) -> None:
    """Give the warnings that a run would, if the program needs no more values to tell."""
    if set(program.parameters) <= set(program.header.params):
        options = resolve_options(program.header.options)
        binding = bind(program, balance=options.balance)
        samples = options.rule == "calibrated" or "rule" not in program.header.options
        for warning in binding.warnings(options.chat, samples=samples, balance=options.balance):
            warnings.warn(warning, stacklevel=1)
