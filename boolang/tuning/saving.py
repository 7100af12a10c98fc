"""A program's text with other values in its header. Comments and all else stay as they are."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tomlkit

from ..bytecode.program import Program
from ..common.errors import OptionError
from ..common.header import BAN_FILE, Header
from ..common.options import CONSTRAINTS, flag_name, resolve_options
from ..compiler import compile_source
from .wording import split_header

_ONE_LINE = 8  # items of a list


def header_changes(
    program: Program,
    params: Mapping[str, Any],
    options: Mapping[str, Any],
    model: str | None,
    models: Mapping[str, str],
) -> dict[str, Any]:
    """The header keys to set. A value of None takes its key away."""
    given = {name: value for name, value in options.items() if value is not None}
    settled = resolve_options(program.header.options, given)
    changes: dict[str, Any] = {"model": model} if model else {}
    if program.header.dialect:
        changes["dialect"] = program.header.dialect
    if given.keys() & CONSTRAINTS:
        changes |= dict.fromkeys(map(flag_name, CONSTRAINTS))
    for name in options:
        is_set = name in given and getattr(settled, name) != ()
        changes[flag_name(name)] = getattr(settled, name) if is_set else None
    used = {name: value for name, value in params.items() if name in program.parameters}
    return changes | {
        key: dict(table) for key, table in (("models", models), ("params", used)) if table
    }


def with_changes(program: Program, changes: Mapping[str, Any]) -> Program:
    table, source = program.header.to_table(), None
    _apply(table, changes)
    with suppress(OptionError):  # bytecode has no source, and some values have no TOML
        source = as_source(program, changes)
    return replace(program, header=Header.from_table(table), source=source)


def as_source(program: Program, changes: Mapping[str, Any]) -> str:
    if program.source is None:
        raise OptionError("bytecode has no source to save", hint="save it as a .boolc")
    header, body = split_header(program.source)
    document = tomlkit.parse(header)
    if any(flag_name(key.lower()) == BAN_FILE for key in document):  # it may be saved elsewhere
        changes = {"ban": program.header.options["ban"], **changes, BAN_FILE: None}
    try:
        _apply(document, {name: _laid_out(value) for name, value in changes.items()})
    except tomlkit.exceptions.ConvertError:
        hint = "TOML has no null; save it as a .boolc"
        raise OptionError("an option's value cannot stand in a header", hint=hint) from None
    start = f"+++\n{tomlkit.dumps(document).strip()}\n+++\n"
    # A file drops the newlines at its end, and a prompt from -e may need them.
    text = start + body.rstrip("\n") + "\n"
    saved = compile_source(text, max_variants=len(program.loads), is_file=True).program
    return text if saved.loads == program.loads else start + body + "{}\n"


def _laid_out(value: Any) -> Any:
    is_long = isinstance(value, tuple) and len(value) > _ONE_LINE
    return tomlkit.item(list(value)).multiline(True) if is_long else value


def _apply(table: Any, changes: Mapping[str, Any]) -> None:
    spellings = {flag_name(key.lower()): key for key in table}
    for name, value in changes.items():
        key = spellings.get(name, name)
        if value is None:
            table.pop(key, None)
        elif name in ("models", "params") and key in table:
            table[key].update(value)
        else:
            table[key] = value
