"""A program's own settings: the TOML between two `+++` lines, which the bytecode keeps."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .display import listed
from .errors import CompileError, LimitError, OptionError, Source, Span, did_you_mean
from .instructions import DIALECTS, NAME
from .limits import MAX_NESTING
from .options import RULES, checked, flag_name

OPENING = re.compile(r"\s*+(\+\+\+)[ \t]*+(?:\r?\n|\Z)")
CLOSING = re.compile(r"^[ \t]*+\+\+\+[ \t]*+(?:\r?\n|\Z)", re.MULTILINE)
# The TOML reader takes time and memory in the square of a dotted key's parts.
_DEEP_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
)
_KEYS = ["model", "dialect", "params", *map(flag_name, RULES)]


@dataclass(frozen=True)
class Header:
    model: str | None = None
    dialect: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, str] = field(default_factory=dict)

    def to_table(self) -> dict[str, Any]:
        """The settings under their header keys."""
        options = {flag_name(name): value for name, value in self.options.items()}
        table = {"model": self.model, "dialect": self.dialect, **options}
        table["params"] = dict(self.params) or None
        return {key: value for key, value in table.items() if value is not None}

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "Header":
        settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
        if len(settings) < len(table):
            raise OptionError("the header sets one key twice, in two spellings")
        for name in settings:
            if (key := flag_name(name)) not in _KEYS:
                hint = did_you_mean(key, _KEYS) or f"the keys are {listed(_KEYS)}"
                raise OptionError(f"unknown header key {key}", hint=hint)
        model, dialect = settings.pop("model", None), settings.pop("dialect", None)
        if model is not None and not (isinstance(model, str) and model):
            raise OptionError("model must be a name in quotes")
        if dialect is not None:
            check_dialect(dialect)
        params = _defaults(settings.pop("params", {}))
        options = {name: checked(name, value) for name, value in settings.items()}
        return cls(model, dialect, options, params)


def check_dialect(dialect: object) -> None:
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise OptionError(f"dialect must be {listed(DIALECTS, 'or')}, not {dialect!r:.60}")


def _defaults(params: object) -> dict[str, str]:
    if not isinstance(params, dict):
        raise OptionError("params must be a table: a [params] line, then name = value lines")
    for name, value in params.items():
        if not NAME.fullmatch(name) or type(value) not in (str, int, float):
            raise OptionError(
                f"the default of {name} is not valid",
                hint="a name is letters, digits and _, and a value is text in quotes or a number",
            )
    return {name: str(value) for name, value in params.items()}


def read_header(source: Source) -> tuple[Header, int]:
    """The source's header, and the offset at which the program starts."""
    opening = OPENING.match(source.text)
    if not opening:
        return Header(), 0
    fence = Span(source, *opening.span(1))
    closing = CLOSING.search(source.text, opening.end())
    if not closing:
        hint = "end it with a +++ line, or write {}+++ to start the prompt with these characters"
        raise CompileError("this header is never closed", fence, hint)
    body = Span(source, opening.end(), closing.start())
    if deep := _DEEP_KEY.search(source.text, body.start, body.end):
        message = f"this key is nested deeper than the limit of {MAX_NESTING}"
        raise LimitError(message, Span(source, *deep.span()))
    try:
        # The padding makes the TOML reader count lines as the file does.
        table = tomllib.loads("\n" * fence.line + source.text[body.start : body.end])
    except (ValueError, RecursionError) as error:
        hint = 'a line is key = value, with text in quotes: model = "openai-community/gpt2"'
        raise CompileError(f"the header is not valid TOML: {error}", fence, hint) from None
    place = fence
    try:
        for key, value in table.items():  # one at a time, so that an error can point at its key
            place = _find_key(body, key) or fence
            Header.from_table({key: value})
        return Header.from_table(table), closing.end()
    except OptionError as error:
        raise CompileError(error.message, place, error.hint) from None


def _find_key(body: Span, key: str) -> Span | None:
    pattern = re.compile(rf"^[ \t\[\"']*+({re.escape(key)})\b", re.MULTILINE)
    match = pattern.search(body.source.text, body.start, body.end)
    return Span(body.source, *match.span(1)) if match else None
