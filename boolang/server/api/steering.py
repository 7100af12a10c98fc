"""The program that a request runs: a served file or its own source, against its negative."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...bytecode.conversation import BLANK, INPUT, takes_input, with_messages, with_prompt
from ...bytecode.request import Request
from ...common.errors import BoolangWarning, OptionError
from ...common.terms import ROLES, Role
from ...compiler import blend, contrast
from ...lexer import BOM
from ...syntax.header_text import OPENING
from ..catalogue import Catalogue, ServedModel
from ..limits import check_sources
from ..refusals import Refusal, blaming
from .bodies import ConversationBody, GenerationBody

Turns = list[dict[str, Any]]

_DEFAULT_SCALE = 2.0  # a plain ~
_NEGATIVES = ("negative_prompt", "negative_system_prompt", "negative_messages")


def guidance_scale(body: GenerationBody) -> float:
    if body.guidance_scale is not None:
        return body.guidance_scale
    return _DEFAULT_SCALE if _given_negative(body) else 1


def from_text(
    served: ServedModel, prompts: Sequence[str | Turns], body: GenerationBody
) -> list[Request]:
    requests = [_filled(served, prompt, "client") for prompt in prompts]
    if (scale := guidance_scale(body)) == 1:
        return [replace(request, warnings=_negative_is_off(body)) for request in requests]
    if dialect := served.program.header.dialect:
        message = f"{served.name} is in the {dialect} dialect, which has no weights"
        raise Refusal(message, _given_negative(body) or "guidance_scale")
    negative = _filled(served, _negative(prompts[0], body), "negative")
    # Guidance is scale·A + (1 − scale)·B in log space: a division above 1, and a product below.
    join, weight = (contrast, scale - 1) if scale > 1 else (blend, scale)
    return [
        Request(
            join(request.program, negative.program, weight), {**request.params, **negative.params}
        )
        for request in requests
    ]


def from_source(
    catalogue: Catalogue, served: ServedModel, prompts: Sequence[str | Turns], body: GenerationBody
) -> Request:
    if served.program is not BLANK:
        message = f"{served.name} takes plain text: send source to the model {catalogue.model}"
        raise Refusal(message, "boolang")
    if guidance_scale(body) != 1:
        message = "negative_prompt and guidance_scale are for plain text: in source, write A~B"
        raise Refusal(message, _given_negative(body) or "negative_prompt")
    if len(prompts) > 1:
        raise OptionError("with boolang, a request takes one prompt")
    if isinstance(prompts[0], str):
        program, warnings = catalogue.compile(prompts[0], "prompt")
        request = Request(program, warnings=warnings)
    else:
        request = _from_source_messages(catalogue, prompts[0])
    return replace(request, warnings=[*request.warnings, *_negative_is_off(body)])


def _from_source_messages(catalogue: Catalogue, turns: Turns) -> Request:
    """Each message is a group of its own, so an operator reaches no further than its text."""
    check_sources([turn["content"] for turn in turns])
    warnings = []
    for index, turn in enumerate(turns):  # alone first, so that errors point into the message
        if turn["role"] not in ROLES or turn.keys() - {"role", "content", "reasoning_content"}:
            message = "source has no way to write a name, a tool call or a tool's result"
            raise Refusal(f"{message}: serve the program as a file", f"messages[{index}]")
        if "reasoning_content" in turn:
            warnings.append(BoolangWarning("source leaves out a message's reasoning_content"))
        with blaming(name := f"messages[{index}].content"):
            if OPENING.match(turn["content"].removeprefix(BOM)):
                raise OptionError("a message cannot have a header", hint="use the body's fields")
            warnings += catalogue.compile(turn["content"], name).warnings
    # The line join ends a comment that would swallow the brace.
    source = "".join(f"{Role(turn['role'])} {{{turn['content']}\\\n}}" for turn in turns)
    return Request(catalogue.compile_joined(source), warnings=warnings)


def _filled(served: ServedModel, prompt: str | Turns, side: str) -> Request:
    if isinstance(prompt, str):
        return Request(*with_prompt(served.program, prompt, side))
    if takes_input(served.program) and all(turn["role"] != "user" for turn in prompt):
        raise OptionError(f"{served.name} needs a user message to fill {INPUT}")
    return Request(*with_messages(served.program, prompt, side, params=served.params))


def _given_negative(body: GenerationBody) -> str | None:
    return next((name for name in _NEGATIVES if getattr(body, name, None)), None)


def _negative_is_off(body: GenerationBody) -> list[BoolangWarning]:
    if not (name := _given_negative(body)):
        return []
    hint = f"raise the scale, or leave it out for {_DEFAULT_SCALE:g}"
    return [BoolangWarning(f"{name} is off at a guidance_scale of 1", hint=hint)]


def _negative(prompt: str | Turns, body: GenerationBody) -> str | Turns:
    if isinstance(prompt, str) or not isinstance(body, ConversationBody):
        return body.negative_prompt or ""
    if body.negative_messages:
        if (other := _given_negative(body)) != "negative_messages":
            raise Refusal(f"give {other} or negative_messages, not both", other)
        turns = [message.to_dict() for message in body.negative_messages]
        return body.ended(turns) if turns[-1]["role"] == "assistant" else turns
    turns, system = list(prompt), body.negative_system_prompt
    if body.negative_prompt or system is None:
        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        if not questions:
            message = "negative_prompt stands in for the last user message, and there is none"
            raise Refusal(message, "negative_prompt")
        turns[questions[-1]] = {**turns[questions[-1]], "content": body.negative_prompt or ""}
    if system is None:
        return turns
    others = [turn for turn in turns if turn["role"] != "system"]
    return others if others and not system else [{"role": "system", "content": system}, *others]
