"""Lists of bans as people publish them: a ban a line, lines in quotes, or JSON."""

import json
import re
import warnings
from typing import Any

from .display import brief, excerpt
from .errors import BoolangWarning, OptionError, notes
from .json_text import parse_json

_A_BAN_A_LINE = "write a word or phrase a line"
_QUOTED = re.compile(r'"(.*)"\s*,?')
_NUMBER_COLUMN = re.compile(r".*\S[,;\t]\s*[\d.]+")
_STARTS_AS_JSON = re.compile(r'\s*(?:\[\s*["\[\]{]|\{\s*")')
_LONE_BRACKET = re.compile(r"\s*[\[{][ \t]*\n")


def parse_bans(text: str, name: str) -> list[str]:
    """The words and phrases in a file's text."""
    if name.lower().endswith(".json") or _STARTS_AS_JSON.match(text):
        entries = _json_entries(text, name)
    else:
        entries = [_unescaped(line) for line in _lines(text, name)]
        if len(entries) == 1 and re.search("[,;].", entries[0]):
            _warn(f"{name} bans one phrase, {excerpt(entries[0])}", _A_BAN_A_LINE)
        elif entries[1:] and all(map(_NUMBER_COLUMN.fullmatch, entries[1:])):
            _warn(f"each line of {name} is one ban, number and all", _A_BAN_A_LINE)
    return _filled([" ".join(entry.split()) for entry in entries], name, _A_BAN_A_LINE)


def parse_ban_regexes(text: str, name: str) -> list[str]:
    """The patterns in a file's text. Outside JSON, a backslash is the pattern's own."""
    is_json = name.lower().endswith(".json") or _LONE_BRACKET.match(text) or _is_json_list(text)
    entries = _json_entries(text, name) if is_json else _lines(text, name)
    if any("\b" in entry for entry in entries):
        raise OptionError(f"{name} has a backspace in a pattern", hint=r"in JSON, write \b as \\b")
    return _filled(entries, name, "write a pattern a line")


def _is_json_list(text: str) -> bool:
    """A pattern may start with a bracket too."""
    try:
        return bool(_STARTS_AS_JSON.match(text)) and isinstance(json.loads(text), list)
    except (ValueError, RecursionError):
        return False


def _json_entries(text: str, name: str) -> list[str]:
    content = parse_json(text, name)
    hint = 'write ["one ban", "another"], or a list of ["ban", number] pairs'
    if not isinstance(content, list):
        raise OptionError(f"{name} is JSON, but not a list", hint=hint)
    for number, entry in enumerate(content, 1):
        if not (isinstance(entry, str) or _is_pair(entry)):
            raise OptionError(f"entry {number:,} of {name} is {brief(entry)}, not text", hint=hint)
    if any(map(_is_pair, content)):
        notes.info(f"the numbers in {name} are not used: every entry counts alike")
    return [entry if isinstance(entry, str) else entry[0] for entry in content]


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list) and [*map(type, entry)] in ([str, int], [str, float])


def _lines(text: str, name: str) -> list[str]:
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    quoted = [match[1] for match in map(_QUOTED.fullmatch, lines) if match]
    if len(quoted) == len(lines):
        return quoted
    if 2 * len(quoted) > len(lines):
        bare = next(line for line in lines if not _QUOTED.fullmatch(line))
        message = f"the quotes in {name} are part of its bans, since {excerpt(bare)} has none"
        _warn(message, "put every line in double quotes, or none")
    return lines


def _unescaped(line: str) -> str:
    return line.replace('\\"', '"')


def _filled(entries: list[str], name: str, hint: str) -> list[str]:
    if not any(entries):
        raise OptionError(f"{name} is empty", hint=hint)
    return [entry for entry in entries if entry]


def _warn(message: str, hint: str) -> None:
    warnings.warn(BoolangWarning(message, hint=hint), stacklevel=1)
