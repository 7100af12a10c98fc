"""`/set` and `/unset`: a program's parameters, and the options under their flags' names."""

from typing import Any

import click

from ...bytecode.binding import SYSTEM
from ...common.display import excerpt, to_json
from ...common.errors import OptionError, did_you_mean
from ...common.options import GENERATION_OPTIONS, RULES, flag_name
from ..common import run_options
from .conversation import Conversation

FIXED_OPTIONS = ("n", "chat")
_OPTIONS = [name for name in GENERATION_OPTIONS if name not in FIXED_OPTIONS]
_FLAGS = {flag_name(name): name for name in _OPTIONS}
_FLAGS |= {"choice": "choices", "ban-file": "ban", "ban-regex-file": "ban_regex"}
_LONGEST_SHOWN = 200  # characters of a value


def setting_names(conversation: Conversation) -> list[str]:
    return [*_parameters(conversation), *_FLAGS]


def assign(conversation: Conversation, assignment: str) -> str:
    """Carry out NAME=VALUE, and return the name of what changed. A parameter comes first."""
    name, equals, value = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise OptionError(f"/set takes a name, = and a value, not {assignment!r:.60}")
    if len(value) > 1 and value[0] == value[-1] in "'\"":
        value = value[1:-1]
    if name in _parameters(conversation):
        conversation.set_param(name, value)
        return name
    flag = _flag(conversation, name)
    conversation.set_option(_FLAGS[flag], _read_option(flag, value))
    return _FLAGS[flag]


def unset(conversation: Conversation, name: str) -> str:
    if name not in _parameters(conversation):
        name = _FLAGS[_flag(conversation, name)]
    conversation.unset(name)
    return name


def shown(conversation: Conversation, only: str | None) -> str:
    """A line for one setting, or for each that is set."""
    values = {**conversation.program.header.params, **conversation.params}
    if (system := conversation.system) is not None and SYSTEM.name not in conversation.params:
        values[SYSTEM.name] = system
    params = {name: values[name] for name in _parameters(conversation)}
    settled = conversation.settings
    lines = []
    for name in [only] if only else [*params, *conversation.options]:
        if name in params:
            lines.append(f"{name} = {excerpt(str(params[name]), _LONGEST_SHOWN)[1:-1]}")
        else:
            value = to_json(getattr(settled, name))
            ending = "…" if len(value) > _LONGEST_SHOWN else ""
            lines.append(f"{flag_name(name)} = {value[:_LONGEST_SHOWN]}{ending}")
    return "\n".join(lines)


def _parameters(conversation: Conversation) -> list[str]:
    return [name for name in conversation.program.parameters if name != "input"]


def _flag(conversation: Conversation, name: str) -> str:
    if (flag := flag_name(name.lower().removeprefix("--"))) in _FLAGS:
        return flag
    hint = did_you_mean(name, setting_names(conversation)) or "/set shows those in use"
    raise OptionError(f"{name!r:.60} is no parameter or option that chat can change", hint=hint)


@click.command(add_help_option=False)
@run_options(*_OPTIONS)
def _option_parser(options: dict[str, Any]) -> dict[str, Any]:
    return options


def _read_option(flag: str, value: str) -> Any:
    """The value as the command line would read it."""
    if RULES[_FLAGS[flag]].kind is bool:
        return click.BOOL(value)
    arguments = [f"--{'choice' if flag == 'choices' else flag}={value}"]
    with _option_parser.make_context("set", arguments, click.get_current_context()) as context:
        return _option_parser.invoke(context)[_FLAGS[flag]]
