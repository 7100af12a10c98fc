import dataclasses
import sys
from typing import Any

import click

from ...bytecode.binding import Params
from ...common.display import printable
from ..common import (
    ModelChoice,
    ProgramSource,
    conversation_options,
    json_option,
    model_options_for,
    param_options,
    program_options,
    run_options,
)
from ..inputs import claim_stdin, read_lines
from ..output import report
from .conversation import MAX_REPLY_TOKENS, Conversation, greeting
from .session import Session
from .settings import FIXED_OPTIONS

DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@click.command("chat")
@click.argument("file", required=False)
@program_options
@param_options
@conversation_options
@model_options_for(DEFAULT_CHAT_MODEL)
@run_options(without=FIXED_OPTIONS, shown_defaults={"max_tokens": MAX_REPLY_TOKENS})
@json_option
def command(
    file: str | None,
    source: ProgramSource,
    params: Params,
    messages: list[dict[str, Any]] | None,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Talk to a chat model that a program steers.

    With no program, the model is plain. From a pipe, each line is a message or a command.
    /help lists the commands.

    \b
    boolang chat -e '\\@system Be {blunt~polite}.'
    """
    claim_stdin("the lines of the conversation")
    program = source.load_or_blank(file)
    if program.header.options.get("n", 1) != 1:
        report("note", "chat draws one reply at a time, whatever the header's n; /retry redraws")
    model = dataclasses.replace(model, model=model.name(program, DEFAULT_CHAT_MODEL))
    vm = model.load(program, params, greeting(messages or []))
    conversation = Conversation(vm, program, params, options, messages or [])
    is_typed = sys.stdin.isatty()
    session = Session(conversation, as_json, is_typed)
    lines = read_lines(sys.stdin.buffer)
    if is_typed:
        # On Windows the editor draws on standard output's console, whichever stream it is given.
        if has_editor := sys.platform != "win32" or sys.stdout.isatty():
            from .editor import typed_lines

            lines = typed_lines(conversation)
        count = len(conversation.messages) if conversation.turns else 0
        earlier = f", after {count:,} earlier messages" if count else ""
        leave = "Ctrl-D" if has_editor else "/exit"
        welcome = f"Talking to {model.model}{earlier}. /help lists the commands; {leave} leaves."
        click.secho(printable(welcome), err=True, dim=True)
    session.follow(lines)
    if session.had_error and not is_typed:
        raise click.exceptions.Exit(2)
