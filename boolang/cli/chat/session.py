"""What `chat` does with each line: a message gets a reply, and a slash starts a command."""

import itertools
import os
import re
import signal
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from ...common.display import printable, to_json
from ...common.errors import BoolangError, ContextError, OptionError, did_you_mean
from ...common.files import write_file
from ..inputs import files_read, holds_messages
from ..output import echo_json, report
from ..samples import SamplePrinter, sample_record, shortfall
from . import settings
from .conversation import Conversation

if TYPE_CHECKING:
    from ...vm import Piece

_COMMAND = re.compile(r"/([a-zA-Z]+)(?:\s+(.*))?", re.DOTALL)  # so /etc/hosts is a message
_MAKE_ROOM = "/drop N forgets the N oldest turns, and /retry then answers; /save FILE keeps them"


class Session:
    def __init__(self, conversation: Conversation, as_json: bool, is_typed: bool) -> None:
        self._conversation, self._as_json, self._is_typed = conversation, as_json, is_typed
        self._save_path = ""
        self._was_stopped = self._is_over = self.had_error = False

    def follow(self, lines: Iterable[str]) -> None:
        # A Ctrl-C that comes just after a reply has ended must not lose a typed conversation.
        with _on_ctrl_c(signal.SIG_IGN) if self._is_typed else nullcontext():
            if self._conversation.awaits_reply:
                self._take("/retry")
            for line in lines:
                if line.strip():
                    self._take(line)
                if self._is_over:
                    return

    def _take(self, line: str) -> None:
        """Whatever goes wrong with one line, the conversation is still there to save."""
        try:
            if command := _COMMAND.fullmatch(line.rstrip()):
                self._obey(command[1].lower(), command[2] or "")
            else:
                self._conversation.say(line)
                self._reply()
            return
        except ContextError as error:
            report("error", self._about_full_context(error))
        except BoolangError as error:
            report("error", str(error))
        except click.ClickException as error:
            report("error", error.format_message())
        except Exception as error:
            if not self._is_typed or isinstance(error, BrokenPipeError):
                raise
            report("error", f"{type(error).__name__}: {error}")
        self.had_error = True

    def _about_full_context(self, error: ContextError) -> str:
        if len(self._conversation.turns) < 2:
            return str(error)
        return f"the conversation no longer fits the model's context\n  hint: {_MAKE_ROOM}"

    def _obey(self, name: str, argument: str) -> None:
        name = _SYNONYMS.get(name, name)
        if name not in COMMANDS:
            close = did_you_mean(f"/{name}", (f"/{known}" for known in COMMANDS))
            hint = close or "/help lists them; a space in front makes the line a message"
            raise OptionError(f"there is no command /{name}", hint=hint)
        command = COMMANDS[name]
        if argument and not command.argument:
            raise OptionError(f"/{name} takes nothing after it")
        command.action(self, *([argument] if command.argument else []))

    def _reply(self, plain: bool = False) -> None:
        conversation = self._conversation
        record = sample_record(self._stream(conversation.reply(plain)))
        # A retry that is stopped before its first token leaves the old reply.
        is_kept = not plain and (record["token_ids"] or conversation.awaits_reply)
        if is_kept:
            conversation.keep(record["text"], record["reasoning"])
        reason = record["finish_reason"] = record["finish_reason"] or "interrupted"
        if self._as_json:
            echo_json({**record, "turn": len(conversation.turns), "plain": plain})
        if reason == "interrupted" and self._was_stopped and not self._is_typed:
            raise KeyboardInterrupt  # or nothing could stop a long pipe
        self._was_stopped = reason == "interrupted"

        if lack := shortfall(record, conversation.options):
            report("warning", lack)
        if reason == "interrupted":
            report("note", "stopped; the reply is kept as far as it got" if is_kept else "stopped")
        elif reason == "length":
            limit = conversation.options["max_tokens"]
            report("note", f"stopped at {limit:,} tokens; /set max-tokens=N allows more")
        elif reason == "context":
            report("warning", f"stopped at the end of the model's context\n  hint: {_MAKE_ROOM}")

    def _stream(self, reply: Generator["Piece", None, None]) -> list["Piece"]:
        pieces: list[Piece] = []
        printer, stop = SamplePrinter(), Event()

        def interrupt(*details: Any) -> None:
            """One press waits for the next piece, since a pass cut short may lose the cache."""
            if stop.is_set() or not pieces:
                raise KeyboardInterrupt
            stop.set()

        try:
            with suppress(KeyboardInterrupt), closing(reply), _on_ctrl_c(interrupt):
                for piece in reply:
                    pieces.append(piece)
                    if not self._as_json:
                        printer.add(piece)
                    if stop.is_set():
                        break
        finally:
            if pieces and not self._as_json:
                printer.end()
        return pieces

    def _set(self, assignment: str) -> None:
        name = settings.assign(self._conversation, assignment) if assignment else None
        _tell(settings.shown(self._conversation, name))

    def _unset(self, name: str) -> None:
        _tell(settings.shown(self._conversation, settings.unset(self._conversation, name)))

    def _retry(self) -> None:
        self._conversation.redraw()
        self._reply()

    def _plain(self) -> None:
        if self._conversation.turns:
            _tell("The unsteered reply, which the conversation does not keep:")
        self._reply(plain=True)

    def _undo(self) -> None:
        if not (turns := len(self._conversation.turns)):
            raise BoolangError("there is no message to take back")
        self._conversation.forget(turns - 1, 1)
        _tell("Took back your last message and its reply.")

    def _drop(self, count: str) -> None:
        older = max(0, len(self._conversation.turns) - 1)
        if not re.fullmatch(r"\d{0,9}", count) or not 1 <= int(count or 1) <= older:
            hint = f"give a number from 1 to {older}" if older else "/clear forgets that one too"
            raise OptionError(f"there are {older} turns to drop before the last", hint=hint)
        self._conversation.forget(0, int(count or 1))
        _tell(f"Forgot the oldest {int(count or 1)} of {older + 1} turns.")

    def _clear(self) -> None:
        self._conversation.forget(0, len(self._conversation.turns))
        _tell("Forgot every turn.")

    def _save(self, name: str) -> None:
        name = name.strip("'\"") or self._save_path or _unused_name()
        path, messages = Path(os.path.expanduser(name)), self._conversation.messages
        if not messages:
            raise BoolangError("there is no message to save yet")
        if os.path.isfile(path) and path.stat().st_size and not holds_messages(str(path)):
            problem = f"{name} is not a conversation, so it is not overwritten"
            raise BoolangError(problem, hint="name another file")
        write_file(path, "[\n  " + ",\n  ".join(map(to_json, messages)) + "\n]\n")
        self._save_path = name
        _tell(f"Saved {len(messages):,} messages. --messages {name} carries on from them.")

    def _help(self) -> None:
        usages = {f"/{name} {each.argument}": each.about for name, each in COMMANDS.items()}
        usages["Ctrl-C"] = "Stop a reply."
        usages["Alt-Enter"] = "Start a new line in a message. So does Esc and then Enter."
        _tell("\n".join(f"{usage:17} {about}" for usage, about in usages.items()))

    def _exit(self) -> None:
        self._is_over = True


class _Command(NamedTuple):
    action: Callable[..., None]
    argument: str
    about: str


COMMANDS = {
    "set": _Command(Session._set, "NAME=VALUE", "Change a parameter or an option, or show them."),
    "unset": _Command(Session._unset, "NAME", "Go back to its default."),
    "retry": _Command(Session._retry, "", "Draw the last reply again."),
    "plain": _Command(Session._plain, "", "Show the last reply unsteered."),
    "undo": _Command(Session._undo, "", "Take back the last turn."),
    "drop": _Command(Session._drop, "N", "Forget the N oldest turns, to make room."),
    "clear": _Command(Session._clear, "", "Forget every turn."),
    "save": _Command(Session._save, "FILE", "Write the conversation, for --messages."),
    "help": _Command(Session._help, "", "Show this list."),
    "exit": _Command(Session._exit, "", "Leave, as Ctrl-D does."),
}
_SYNONYMS = {"quit": "exit", "bye": "exit"}


def _unused_name() -> str:
    """So that one conversation does not replace another, unless it carries on from that one."""
    names = (f"conversation{f'-{number}' * (number > 1)}.json" for number in itertools.count(1))
    read = {path.resolve() for path in files_read()}
    return next(name for name in names if not os.path.lexists(name) or Path(name).resolve() in read)


def _tell(text: str) -> None:
    click.secho(printable(text), err=True, dim=True)


@contextmanager
def _on_ctrl_c(handler: Any) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
