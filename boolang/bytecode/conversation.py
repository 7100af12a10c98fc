"""A caller's messages or prompt in every variant of a program. They go in as parameters' values.

The new holes have a space in their names, so no source can name one.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..common.display import listed
from ..common.errors import OptionError
from ..common.terms import ROLES, Judge, Param, Role
from .binding import SYSTEM, Params, system_hole
from .instructions import Load, has_roles, split_directives
from .program import Program

Messages = Sequence[Mapping[str, Any]]
Filled = tuple[Program, dict[str, str]]

INPUT = Param("input")
BLANK = Program(((),), ())
"""The plain model: a program that adds nothing to the messages."""

_ROLES = (*ROLES, "tool")
_DETAILS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_SHAPE = 'a message looks like {"role": "user", "content": "Hi"}'


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Messages in OpenAI's shape, each with a known role and with text as its content."""
    if not isinstance(messages, list | tuple):
        raise OptionError(f"messages must be a list, not {type(messages).__name__}", hint=_SHAPE)
    return [_checked(message, f"message {index + 1}") for index, message in enumerate(messages)]


def _checked(message: object, label: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise OptionError(f"{label} has no role", hint=_SHAPE)
    role = message["role"].strip().lower()
    role = "system" if role == "developer" else role
    if role not in _ROLES:
        raise OptionError(f"{label} has the role {role!r:.40}, not {listed(_ROLES, 'or')}")
    details = {key: message[key] for key in _DETAILS if message.get(key)}
    if "content" not in message and "tool_calls" not in details:
        raise OptionError(f"{label} has no content", hint=_SHAPE)
    try:
        json.dumps(details)
    except (TypeError, ValueError, RecursionError):
        raise OptionError(f"{label} holds values that are not JSON") from None
    return {"role": role, "content": _text(message.get("content"), label), **details}


def _text(content: object, label: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise OptionError(f"the content of {label} must be text, or a list of text parts")


def takes_input(program: Program) -> bool:
    return any(INPUT in load for load in program.loads)


def takes_system(program: Program) -> bool:
    return any(SYSTEM in load for load in program.loads)


def with_prompt(program: Program, text: str, side: str = "prompt") -> Filled:
    """The text fills `\\(input)`, or else follows the program. `side` names the new hole."""
    is_chat = program.header.options.get("chat") or any(map(has_roles, program.loads))
    if is_chat and not takes_input(program):
        return with_messages(program, [{"role": "user", "content": text}], side)
    hole = Param(f"{side} text")
    ending = () if takes_input(program) else (hole,)

    def filled(load: Load) -> Load:
        return _swapped(load, INPUT, hole) + (() if _is_judged(load) else ending)

    return _with_each_load(program, filled), {hole.name: text}


def with_system(messages: Messages | None, system: str | None) -> list[dict[str, Any]] | None:
    """The messages, with this text in place of any system message that they have."""
    if system is None:
        return None if messages is None else check_messages(messages)
    others = [each for each in check_messages(messages or []) if each["role"] != "system"]
    return [{"role": "system", "content": system}, *others]


def with_messages(
    program: Program, messages: Messages, side: str = "message", *, params: Params | None = None
) -> Filled:
    """The last user message fills `\\(input)`, after the history. Or else all follow the program.

    The caller's opening system messages fill `\\(system)`, unless `params` does. Otherwise they go
    straight after the program's, to be joined to it.
    """
    checked = check_messages(messages)
    if not checked:
        return program, {}
    holes = [Param(f"{side} {index + 1}") for index in range(len(checked))]
    values = {hole.name: message["content"] for hole, message in zip(holes, checked, strict=True)}
    turns = tuple(
        part
        for message, hole in zip(checked, holes, strict=True)
        for part in (_role_of(message), hole)
    )
    system_end = _after_system(turns)
    system, turns = turns[:system_end], turns[system_end:]
    system_filler = SYSTEM
    if system and takes_system(program) and (params or {}).get(SYSTEM.name) is None:
        texts = [values.pop(hole.name) for hole in holes[: system_end // 2]]
        system, system_filler = (), system_hole(side)
        values[system_filler.name] = "\n\n".join(filter(None, texts))
    question = _last_user(turns) if takes_input(program) else None

    def steered(load: Load) -> Load:
        load = _swapped(load, SYSTEM, system_filler)
        if question is not None:
            load = _swapped(load, INPUT, holes[(system_end + question) // 2])
        if _is_judged(load):
            return load
        directives, load = split_directives(load)
        if load and not has_roles(load):
            load = (Role("user"), *load)
        if question is None:
            load += turns
        else:  # the program's last user message stands for the caller's
            place = len(load) if (own := _last_user(load)) is None else own
            load = load[:place] + turns[:question] + load[place:] + turns[question + 2 :]
        place = _after_system(load)
        return directives + (load[:place] + system + load[place:] or (Role("user"),))

    return _with_each_load(program, steered), values


def _with_each_load(program: Program, change: Callable[[Load], Load]) -> Program:
    plain = None if program.plain_load is None else change(program.plain_load)
    return replace(program, loads=tuple(map(change, program.loads)), plain_load=plain)


def _role_of(message: Mapping[str, Any]) -> Role:
    details = {key: message[key] for key in _DETAILS if key in message}
    return Role(message["role"], json.dumps(details, ensure_ascii=False))


def _is_judged(load: Load) -> bool:
    """A judge reads its own text and the output, and not the conversation."""
    return any(isinstance(part, Judge) for part in load)


def _roles(load: Load) -> list[tuple[int, str]]:
    return [(place, part.name) for place, part in enumerate(load) if isinstance(part, Role)]


def _after_system(load: Load) -> int:
    return next((place for place, role in _roles(load) if role != "system"), len(load))


def _last_user(load: Load) -> int | None:
    return max((place for place, role in _roles(load) if role == "user"), default=None)


def _swapped(load: Load, old: Param, new: Param) -> Load:
    return tuple(new if part == old else part for part in load)
