"""The values of flags that are more than a word: assignments, tables and files."""

import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import click

from ..bytecode.conversation import check_messages
from ..common.ban_files import parse_ban_regexes, parse_bans
from ..common.display import listed
from ..common.errors import BoolangError, BoolangWarning, OptionError
from ..common.files import FilePath, decode_text, open_file, read_bytes
from ..common.json_text import parse_json
from ..common.limits import MAX_SOURCE_BYTES, check_source_size
from ..common.terms import NAME

_MODEL_FILES = ["*config.json", "*model*.safetensors*", "*model*.bin", "chat_template.*"]
_TOKENIZER_FILES = ["tokenizer.*", "vocab.*", "merges.txt"]
_PYTHON_WORDS = {"true": True, "false": False, "none": None}


def assignments(flag: str, texts: Sequence[str], what: str = "a value") -> list[tuple[str, str]]:
    """The name and the value of each NAME=VALUE."""
    pairs = []
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not NAME.fullmatch(name):
            raise OptionError(f"{flag} takes a name, = and {what}, not {text!r:.60}")
        pairs.append((name, value))
    return pairs


def read_table(flag: str, entries: Sequence[str]) -> dict[str, Any]:
    """One table from entries that are each a JSON object or KEY=VALUE."""
    table: dict[str, Any] = {}
    for entry in entries:
        key, equals, value = entry.partition("=")
        if entry.lstrip().startswith("{"):
            table |= parse_json(entry, flag)
        elif equals and key.strip():
            table[key.strip()] = _table_value(value, flag)
        else:
            raise OptionError(f"{flag} takes KEY=VALUE or a JSON object, not {entry!r:.60}")
    return table


def _table_value(text: str, flag: str) -> Any:
    if (word := text.strip().lower()) in _PYTHON_WORDS:  # as text, False would count as true
        return _PYTHON_WORDS[word]
    try:
        return parse_json(text, flag)
    except OptionError:
        if text.lstrip().startswith(("{", "[")):
            raise
        return text


def read_schema(value: str) -> Any:
    """The schema in a file, or written in place of the file's name."""
    if value.lstrip().startswith("{") and not os.path.exists(value):
        return parse_json(value, "--json-schema")
    return parse_json(_read(value, "the schema"), value)


def read_bans(path: str) -> list[str]:
    return parse_bans(_read(path, "the bans"), "<stdin>" if path == "-" else path)


def read_ban_regexes(path: str) -> list[str]:
    return parse_ban_regexes(_read(path, "the regexes"), "<stdin>" if path == "-" else path)


def read_messages(path: str) -> list[dict[str, Any]]:
    """A list of messages in OpenAI's shape, alone or as the `messages` of an object."""
    name = "<stdin>" if path == "-" else path
    content = parse_json(_read(path, "the messages"), name)
    if isinstance(content, dict) and "messages" in content:
        if others := [key for key in content if key != "messages"]:
            message = f"only the messages of {name} are read, and not its {listed(others)}"
            warnings.warn(BoolangWarning(message, hint="give settings as flags"), stacklevel=1)
        content = content["messages"]
    if content == []:
        raise OptionError(f"{name} has no messages")
    try:
        return check_messages(content)
    except OptionError as error:
        raise OptionError(f"{name}: {error.message}", hint=error.hint) from None


def read_system(path: str) -> str:
    """A system prompt, as it is but for the newlines at its end."""
    return _read(path, "the system prompt").rstrip("\n")


def holds_messages(path: str) -> bool:
    """Whether the file is a list of messages and nothing more."""
    try:
        check_messages(parse_json(_read(path, "the messages"), path))
    except BoolangError:
        return False
    return True


def read_lines(stream: BinaryIO) -> Iterator[str]:
    """Each line as it comes."""
    for number in itertools.count(1):
        if not (line := stream.readline(MAX_SOURCE_BYTES + 1)):
            return
        name = f"line {number} of the input"
        check_source_size(len(line), name)
        try:
            text = decode_text(line, name)
        except BoolangError as error:
            raise BoolangError(f"{name} is not UTF-8 text", hint=error.hint) from None
        yield from text.split("\n")


def claim_stdin(purpose: str) -> BinaryIO:
    """Standard input, which only one thing can read."""
    claimed = click.get_current_context().meta.setdefault("stdin", purpose)
    if claimed != purpose:
        raise click.UsageError(f"Standard input cannot hold both {claimed} and {purpose}.")
    note_read("/dev/stdin")  # the shell may have opened a file as it
    return sys.stdin.buffer


def files_read() -> list[Path]:
    """The files that this command's flags and its program's header have named so far."""
    context = click.get_current_context(silent=True)
    return context.meta.setdefault("files read", []) if context else []


def model_files(name: str | None) -> list[Path]:
    """The files that loading this model would read, if it is a path."""
    if not name or not os.path.isdir(name):
        return [Path(name)] if name else []
    return [
        path for pattern in _MODEL_FILES + _TOKENIZER_FILES for path in Path(name).glob(pattern)
    ]


def note_read(*paths: FilePath) -> None:
    files_read().extend(map(Path, paths))


def _read(path: str, purpose: str) -> str:
    if path == "-":
        return decode_text(read_bytes(claim_stdin(purpose), "<stdin>", MAX_SOURCE_BYTES), "<stdin>")
    note_read(expanded := os.path.expanduser(path))
    with open_file(expanded) as stream:
        return decode_text(read_bytes(stream, path, MAX_SOURCE_BYTES), path)
