"""What the page sends: a source, and the fields that the user changed, as they were typed."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from ...bytecode.conversation import INPUT, with_messages
from ...bytecode.request import Request
from ...common.display import to_json
from ...common.errors import BoolangWarning, Source
from ...common.header import Header
from ...common.options import checked
from ...common.terms import NAME
from ...lexer import BOM
from ...syntax.header_text import read_header
from ..catalogue import Catalogue
from ..fields import Fields, ParamValues
from ..limits import MAX_MESSAGES, Limits

OPTIONS = ("temperature", "top_p", "top_k", "max_tokens", "seed")
"""Those that have a field."""

_MAX_TOKENS, _SEED = 60, 1
_RETRY_STEP = MAX_MESSAGES  # so that no retry has the seed of a later turn
_BLANKS = {"text": "", "weight": "1", "exponent": "0.5", "count": "8"}
# Comments and other escapes match too, so that no parameter is found inside one.
_PARAMETER = re.compile(
    rf"\\(?:(?P<weight>:\\)|(?P<exponent>\^\\)|(?P<count>\[ *+last ++\\))?"
    rf"\((?P<name>{NAME.pattern})\)|\\#.*|\\."
)

Typed = int | float | Annotated[str, Field(max_length=100)] | None


class Strip(Fields):
    param: Annotated[str, Field(max_length=100)]
    values: Annotated[list[str], Field(min_length=1, fail_fast=True)]


class Draft(Fields):
    source: str
    params: ParamValues = {}
    temperature: Typed = None
    top_p: Typed = None
    top_k: Typed = None
    max_tokens: Typed = None
    seed: Typed = None
    messages: Annotated[list[dict[str, str]], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []
    retries: Annotated[int, Field(ge=0)] = 0
    strip: Strip | None = None

    def option(self, name: str, limits: Limits) -> Any:
        """A field's value, if the user changed it."""
        value = getattr(self, name)
        if value is None:
            return None
        limits.check_option(name, value := checked(name, _as_number(value)))
        return value

    def request(self, catalogue: Catalogue) -> Request:
        program, warnings = catalogue.compile(self.source, "program", is_file=True)
        header = program.header
        given = {name: self.option(name, catalogue.limits) for name in OPTIONS}
        options = own_options(header, catalogue.limits)
        options |= {name: value for name, value in given.items() if value is not None}
        if self.temperature is not None:
            options["greedy"] = False  # or a header's `greedy` would silence the field
        # The page keeps a value while its parameter is gone from the source, in case it returns.
        kinds = parameter_kinds(self.text.text[read_header(self.text)[1] :])
        params = {
            name: self.params.get(name, own_value(header, name, kinds.get(name, "text")))
            for name in program.parameters
        }
        if options.get("n", 1) != 1:
            warnings.append(BoolangWarning("the header's n has no effect: each text is one sample"))
        return Request.of(program, params, None, options | {"n": 1}, warnings=warnings)

    def in_conversation(self, request: Request) -> Request:
        """The request with the messages, if any. Each turn and each retry has its own seed."""
        if not self.messages:
            return request
        program, values = with_messages(request.program, self.messages)
        params = {name: value for name, value in request.params.items() if name != INPUT.name}
        replies = sum(message["role"] == "assistant" for message in self.messages)
        seed = (request.options.seed or 0) + replies + self.retries * _RETRY_STEP
        options = replace(request.options, seed=seed)
        return replace(request, program=program, params=params | values, options=options)

    @property
    def text(self) -> Source:
        return Source(self.source.removeprefix(BOM), "program")

    def as_file(self, catalogue: Catalogue) -> str:
        """The source under a header that holds the model and the settings, so `run` repeats it."""
        request = self.request(catalogue)
        header, start = read_header(self.text)
        options = given_options(request)
        for name, usual in (("n", 1), ("greedy", False)):
            if options.get(name) == usual:
                del options[name]
        header = replace(header, model=catalogue.model, options=options, params={})
        lines = _toml_lines(header.to_table())
        if request.params:
            lines += ["", "[params]", *_toml_lines(dict(request.params))]
        return "\n".join(["+++", *lines, "+++", self.text.text[start:].removesuffix("\n"), ""])


def given_options(request: Request) -> dict[str, Any]:
    return {name: getattr(request.options, name) for name in request.given}


def own_options(header: Header, limits: Limits) -> dict[str, Any]:
    """The options before any field is changed. There is always a seed, since the texts share it."""
    length = min(_MAX_TOKENS, limits.max_output_tokens)
    return {"max_tokens": length, "seed": _SEED, **header.options}


def own_value(header: Header, name: str, kind: str) -> str:
    return header.params.get(name, _BLANKS[kind])


def parameter_kinds(text: str) -> dict[str, str]:
    """What each parameter stands for, found even in a program that does not compile."""
    kinds: dict[str, str] = {}
    for match in _PARAMETER.finditer(text):
        if name := match["name"]:
            kind = next((kind for kind in ("weight", "exponent", "count") if match[kind]), None)
            kinds[name] = kind or kinds.get(name, "text")
    return kinds


def _as_number(value: str | float) -> str | float:
    """Text is read here and not in the browser, which would round a long seed."""
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _toml_lines(table: dict[str, Any]) -> list[str]:
    keys = (key if re.fullmatch(r"[\w-]+", key, re.ASCII) else to_json(key) for key in table)
    return [f"{key} = {_toml(value)}" for key, value in zip(keys, table.values(), strict=True)]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_toml_lines(value)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return to_json(value)
