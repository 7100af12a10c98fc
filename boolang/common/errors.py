"""Errors and warnings, and how they point at the source."""

import difflib
import importlib
import logging
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

from .display import printable

notes = logging.getLogger("boolang.notes")
"""What is worth knowing, though nothing is wrong. The command line shows each once."""

_EXCERPT_REACH = 60  # characters of a long line shown on each side of the caret


class Source(NamedTuple):
    text: str
    name: str


class Span(NamedTuple):
    """Characters `start` to `end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def underlined(self) -> str:
        """The span's first line, with carets under the span."""
        from rich.cells import cell_len  # only an error pays for the import

        text = self.source.text
        before = text[self.start - self.column + 1 : self.start]
        if len(before) > _EXCERPT_REACH:
            before = "…" + before[-_EXCERPT_REACH:]
        after = text[self.start : self.start + _EXCERPT_REACH + 1].partition("\n")[0].rstrip("\r")
        if len(after) > _EXCERPT_REACH:
            after = after[:_EXCERPT_REACH] + "…"
        carets = "^" * max(1, cell_len(_shown(after[: self.end - self.start])))
        return f"  {_shown(before + after)}\n  {' ' * cell_len(_shown(before))}{carets}"


def _shown(text: str) -> str:
    return printable(text).replace("\t", " ")


class _Diagnostic(Exception):
    """What is wrong (`message`), where (`span`), and how to mend it (`hint`)."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span
        self.hint = hint

    def __str__(self) -> str:
        text = self.message
        if span := self.span:
            text = f"{span.source.name}:{span.line}:{span.column}: {text}\n{span.underlined()}"
        return f"{text}\n  hint: {self.hint}" if self.hint else text


class BoolangError(_Diagnostic):
    """The base of every error that a user can cause."""

    _option: str | None = None  # the option at fault, if it is one


class CompileError(BoolangError):
    """The source is not a valid program."""


class BytecodeError(BoolangError):
    """The bytecode is damaged, or newer than this release."""


class LimitError(BoolangError):
    """The job is past one of the stated limits."""


class ContextError(LimitError):
    """A text does not fit the model's context."""


class OptionError(BoolangError):
    """An option or a parameter is unknown, missing or has a bad value."""


class ModelError(BoolangError):
    """The model cannot be loaded, or cannot do what was asked of it."""


class WriteError(BoolangError):
    """Writing failed midway, as on a full disk. The input is not at fault."""


class BoolangWarning(_Diagnostic, UserWarning):
    """The program runs, but probably not as its author meant."""


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"did you mean {close[0]}?" if close else None


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BoolangError(
            f"this needs {module.partition('.')[0]}, which cannot be imported ({error})",
            hint=f'in the boolang folder, run: pip install ".[{extra}]"',
        ) from error
