"""Finds the TOML between two `+++` lines at the top of a source, and reads it."""

import json
import os
import re
import tomllib
from dataclasses import replace
from itertools import chain
from pathlib import Path

from ..common.ban_files import parse_bans
from ..common.classifier import Classifier
from ..common.errors import BoolangError, CompileError, LimitError, OptionError, Source, Span
from ..common.files import decode_text, open_file, read_bytes
from ..common.header import BAN_FILE, CLASSIFIER, Header
from ..common.limits import MAX_HEADER_MARKS, MAX_NESTING, MAX_SOURCE_BYTES
from ..common.options import flag_name

_BESIDE = "keep the file beside the program, or in a folder below it"
_FILE_KEYS = (BAN_FILE, CLASSIFIER)
OPENING = re.compile(r"\s*+(\+\+\+)[ \t]*+(?:\r?\n|\Z)")
CLOSING = re.compile(r"^[ \t]*+\+\+\+[ \t]*+(?:\r?\n|\Z)", re.MULTILINE)
_QUOTED = "|".join(
    [
        r'"""(?:[^"\\]++|\\.|"(?!""))*+"{3,5}',
        r"'{3}(?:[^']++|'(?!''))*+'{3,5}",
        r'"(?:[^"\\\n]++|\\.)*+"',
        r"'[^'\n]*+'",
    ]
)
# The next mark outside quotes and comments. The comma after a text in a list is no mark.
_NEXT_MARK = re.compile(
    rf"""(?:[^"'#=.,\[{{]++|(?:{_QUOTED})\s*+,?|#[^\n]*+)*+([=.,\[{{])""", re.DOTALL
)
_WINDOWS_PATH = re.compile(r'"(?:[A-Za-z]:|\.\.?)\\')


def read_header(source: Source, folder: Path | None = None) -> tuple[Header, int]:
    """The source's header, and the offset at which the program starts.

    `folder` is where the source's own file lies. Any other source can name no file.
    """
    opening = OPENING.match(source.text)
    if not opening:
        return Header(), 0
    fence = Span(source, *opening.span(1))
    closing = CLOSING.search(source.text, opening.end())
    if not closing:
        hint = "end it with a +++ line, or write {}+++ to start the prompt with these characters"
        raise CompileError("this header is never closed", fence, hint)
    body = Span(source, opening.end(), closing.start())
    _check_structure(body)
    try:
        # The padding makes the TOML reader count lines as the file does.
        table = tomllib.loads("\n" * fence.line + source.text[body.start : body.end])
    except (ValueError, RecursionError) as error:
        hint = 'a line is key = value, with text in quotes: model = "openai-community/gpt2"'
        if _WINDOWS_PATH.search(source.text, body.start, body.end):
            hint = r"a path with backslashes goes in single quotes: model = 'C:\models\mine'"
        place = _toml_fault(str(error), body) or fence
        raise CompileError(f"the header is not valid TOML: {error}", place, hint) from None
    files = {key: table.pop(key) for key in list(table) if flag_name(key.lower()) in _FILE_KEYS}
    try:
        header = Header.from_table(table)
    except OptionError:
        raise _first_fault(table, body, fence) from None
    for key, names in files.items():
        try:
            add = _with_classifier if key.lower() == CLASSIFIER else _with_bans
            header = add(header, names, folder)
        except BoolangError as error:
            place = error.span or _find_key(body, key) or fence
            raise CompileError(error.message, place, error.hint) from None
    return header, closing.end()


def _toml_fault(message: str, body: Span) -> Span | None:
    """Before Python 3.14, only the message says where."""
    found = re.search(r"\(at (?:line (\d+), column (\d+)|end of document)\)$", message)
    if not found:
        return None
    lines = body.source.text[: body.end].split("\n")[: int(found[1] or 0) - 1]
    start = sum(map(len, lines)) + len(lines) + int(found[2]) - 1 if found[1] else body.end
    return Span(body.source, start, start + 1)


def place_in_header(source: Source, key: str | None, table: str | None = None) -> Span:
    """Where the header sets this key, or else where the program starts after it."""
    opening = OPENING.match(source.text)
    closing = opening and CLOSING.search(source.text, opening.end())
    if not (opening and closing):
        return Span(source, 0, 0)
    body = Span(source, opening.end(), closing.start())
    heading = _find_key(body, table) if table else None
    found = key and (
        _find_key(body._replace(start=heading.end) if heading else body, key) or heading
    )
    return found or Span(source, closing.end(), closing.end())


def _with_bans(header: Header, names: object, folder: Path | None) -> Header:
    instead = 'list the bans here, as ban = ["one", "another"]'
    several = names if isinstance(names, list) else [names]
    paths = [_path(BAN_FILE, name, folder, instead) for name in several]
    bans = chain(header.options.get("ban", ()), *(parse_bans(_read(p), str(p)) for p in paths))
    options = {**header.options, "ban": tuple(bans)}
    return replace(header, options=options, files=(*header.files, *paths))


def _with_classifier(header: Header, name: object, folder: Path | None) -> Header:
    path = _path(CLASSIFIER, name, folder, "compile the program: its bytecode needs no other file")
    try:
        table = json.loads(_read(path))
    except (ValueError, RecursionError):
        table = None
    header = header.with_classifier(Classifier.from_table(table))
    return replace(header, files=(*header.files, path))


def _path(key: str, name: object, folder: Path | None, instead: str) -> Path:
    if folder is None:
        message = f"{key} is read only for a program that is itself loaded from a file"
        raise OptionError(message, hint=instead)
    if not isinstance(name, str):
        raise OptionError(
            f"{key} must be a path in quotes{', or a list of them' * (key == BAN_FILE)}"
        )
    path = os.path.join(folder, name)
    if not os.path.isfile(path):  # a pipe or a device could keep the load waiting
        raise OptionError(f"there is no file {path:.200}", hint=_BESIDE)
    # What is read goes into bytecode and explanations, so a stranger's program could leak a file.
    if not Path(path).resolve().is_relative_to(folder.resolve()):
        raise OptionError(f"{name:.200} is outside the program's folder", hint=_BESIDE)
    return Path(path)


def _read(path: Path) -> str:
    with open_file(path) as stream:
        return decode_text(read_bytes(stream, str(path), MAX_SOURCE_BYTES), str(path))


def _first_fault(table: dict[str, object], body: Span, fence: Span) -> CompileError:
    """The error of a faulty table, pointing at the key that brings it."""
    keys: dict[str, object] = {}
    for key, value in table.items():
        keys[key] = value
        try:
            Header.from_table(keys)
        except OptionError as error:
            return CompileError(error.message, _find_key(body, key) or fence, error.hint)
    raise AssertionError("the table has no fault")


def _check_structure(body: Span) -> None:
    """The TOML reader spends memory on each mark, and on a key in the square of its dots."""
    position, marks, dots = body.start, 0, 0
    while mark := _NEXT_MARK.match(body.source.text, position, body.end):
        position, marks, dots = mark.end(), marks + 1, dots + 1 if mark[1] == "." else 0
        if dots >= MAX_NESTING:
            message = f"this key is nested deeper than the limit of {MAX_NESTING}"
            raise LimitError(message, Span(body.source, *mark.span(1)))
        if marks > MAX_HEADER_MARKS:
            raise LimitError(
                f"the header has more keys and values than the limit of {MAX_HEADER_MARKS:,}",
                Span(body.source, *mark.span(1)),
                "text in quotes does not count, however long it is",
            )


def _find_key(body: Span, key: str) -> Span | None:
    spelled = "[-_]".join(map(re.escape, re.split("[-_]", key[:60])))
    pattern = re.compile(rf"^[ \t\[\"']*+({spelled})(?![\w-])", re.MULTILINE | re.IGNORECASE)
    match = pattern.search(body.source.text, body.start, body.end)
    return Span(body.source, *match.span(1)) if match else None
