"""What the page sends: a source, and the fields that the user changed, as they were typed."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import tomlkit
from pydantic import Field

from ...bytecode.conversation import INPUT, with_messages
from ...bytecode.request import Request
from ...common.display import printable
from ...common.errors import BoolangWarning, Source
from ...common.header import Header
from ...common.options import checked, flag_name
from ...common.terms import NAME
from ...lexer import BOM
from ...syntax.header_text import CLOSING, OPENING, read_header
from ..catalogue import Catalogue, kinds_in
from ..fields import Fields, ParamValues
from ..limits import MAX_MESSAGES, Limits

OPTIONS = ("temperature", "top_p", "top_k", "max_tokens", "seed")
"""Those that have a field."""

_MAX_TOKENS, _SEED = 60, 1
_MAX_REASONED_TOKENS = 1024  # or the text would end before its answer began
_RETRY_STEP = MAX_MESSAGES  # so that no retry has the seed of a later turn
_COMMAND = "# To repeat this run: boolang run program.bool"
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
        fields = {name: self.option(name, catalogue.limits) for name in OPTIONS}
        # The page keeps a value while its parameter is gone from the source, in case it returns.
        kinds = parameter_kinds(self.text.text[read_header(self.text)[1] :])
        params = {
            name: self.params.get(name, own_value(header, name, kinds.get(name, "text")))
            for name in program.parameters
        }
        if header.options.get("n", 1) != 1:
            warnings.append(BoolangWarning("the header's n has no effect: each text is one sample"))
        defaults = self.page_options(catalogue, header)
        request = Request.of(program, params, None, fields | {"n": 1}, defaults)
        # Here the header is the user's own, so a line of it that has no effect gets a warning.
        return replace(request, given={*request.given, *header.options}, warnings=warnings)

    def page_options(self, catalogue: Catalogue, header: Header) -> dict[str, Any]:
        """The options below the header's. There is always a seed, since the texts share it."""
        is_chat = self.messages or header.options.get("chat") or "\\@" in self.source
        length = _MAX_REASONED_TOKENS if is_chat and catalogue.reasons else _MAX_TOKENS
        length = min(length, catalogue.limits.max_output_tokens)
        return {**catalogue.model_options, "max_tokens": length, "seed": _SEED}

    def in_conversation(self, request: Request) -> Request:
        """The request with the messages, if any. Each turn and each retry has its own seed."""
        if not self.messages:
            return request
        program, values = with_messages(request.program, self.messages, params=request.params)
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
        text, start = self.text.text, read_header(self.text)[1]
        written = CLOSING.split(OPENING.sub("", text[:start], 1))[0]
        header = tomlkit.parse(re.sub(rf"(?m)^{_COMMAND}.*\n", "", written))
        changed = [name for name in OPTIONS if getattr(self, name) is not None]
        settings = {"model": catalogue.model}
        for name in dict.fromkeys([*changed, "max_tokens", "seed"]):
            settings[flag_name(name)] = getattr(request.options, name)
        # In one header, greedy would win over a sampling option.
        for name in request.program.header.options.keys() & {"greedy", "n"}:
            settings[name] = getattr(request.options, name)
        spellings = {flag_name(key.lower()): key for key in header}
        header.update({spellings.get(key, key): value for key, value in settings.items()})
        names = kinds_in(request.program)
        models = {name: model for name, model in catalogue.bound.items() if name in names}
        for key, table in {"models": models, "params": request.params}.items():
            if table:
                header.setdefault(spellings.get(key, key), {}).update(table)
        flags = " ".join(filter(None, map(catalogue.run_flags.get, ["", *names])))
        command = f"{_COMMAND} {printable(flags)}\n" if flags else ""
        source = text[start:].removesuffix("\n")
        return f"+++\n{command}{header.as_string().strip()}\n+++\n{source}\n"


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
