"""The flags made from the table of options."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import click

from ...common.grammar import check_without_model
from ...common.options import (
    GENERATION_OPTIONS,
    RULES,
    Options,
    checked,
    flag_name,
    resolve_options,
)
from ..inputs import read_ban_regexes, read_bans, read_schema, read_table
from .groups import Decorator, option_group

# The options whose flag is not simply their name and a value of their kind.
_OWN_FLAGS: dict[str, dict[str, Decorator]] = {
    "ban": {
        "ban": click.option(
            "--ban",
            multiple=True,
            metavar="WORD",
            help="Never write this word or phrase; apolog* is a stem. Repeatable.",
        ),
        "ban_files": click.option(
            "--ban-file",
            "ban_files",
            multiple=True,
            metavar="FILE",
            help="Add this file's bans: one a line, or a JSON list. Repeatable.",
        ),
    },
    "ban_regex": {
        "ban_regex": click.option(
            "--ban-regex",
            multiple=True,
            metavar="PATTERN",
            help="Take back each match of this pattern. Repeatable.",
        ),
        "ban_regex_files": click.option(
            "--ban-regex-file",
            "ban_regex_files",
            multiple=True,
            metavar="FILE",
            help="Add this file's patterns: one a line, or a JSON list. Repeatable.",
        ),
    },
    "choices": {
        "choice": click.option(
            "--choice", multiple=True, help="Write one of these texts. Repeatable."
        )
    },
    "json_schema": {
        "json_schema": click.option(
            "--json-schema", metavar="FILE", help="Write JSON that fits this schema."
        )
    },
    "logit_bias": {
        "logit_bias": click.option(
            "--logit-bias",
            multiple=True,
            metavar="ID=BIAS",
            help="Add to a token's score. Repeatable.",
        )
    },
    "template_args": {
        "template_args": click.option(
            "--template-args",
            multiple=True,
            metavar="KEY=VALUE",
            help="A value for the chat template, or a JSON object of them. Repeatable.",
        )
    },
}

_BAN_READERS = {"ban": read_bans, "ban_regex": read_ban_regexes}


def run_options(
    *names: str, without: Sequence[str] = (), shown_defaults: Mapping[str, Any] | None = None
) -> Decorator:
    """Flags for the named options, or for those of generation.

    The command's `options` holds the ones that were given, as the VM takes them.
    """
    flags: dict[str, Decorator] = {}
    for field in dataclasses.fields(Options):
        if field.name in (names or GENERATION_OPTIONS) and field.name not in without:
            default = (shown_defaults or {}).get(field.name, field.default)
            flags |= _OWN_FLAGS.get(field.name) or {field.name: _flag(field, default)}
    return option_group("options", _read_options, flags)


def _flag(field: dataclasses.Field[Any], default: Any) -> Decorator:
    rule, about, flag = RULES[field.name], field.metadata["about"], flag_name(field.name)
    if rule.kind is bool:
        about += "  [default: on]" if default else ""
        return click.option(f"--{flag}/--no-{flag}", default=None, help=about)
    if rule.kind is tuple:
        return click.option(f"--{flag}", multiple=True, help=f"{about} Repeatable.")
    if default:
        about += f"  [default: {default}]"
    kind = click.Choice(rule.words, case_sensitive=False) if rule.words else rule.kind
    return click.option("-n" if flag == "n" else f"--{flag}", type=kind, help=about)


def _read_options(**flags: Any) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    for name, read in _BAN_READERS.items():
        for path in given.pop(f"{name}_files", ()):
            given[name] = (*given.get(name, ()), *read(path))
    if "choice" in given:
        given["choices"] = given.pop("choice")
    if "json_schema" in given:
        given["json_schema"] = read_schema(given["json_schema"])
    for name in given.keys() & {"logit_bias", "template_args"}:
        given[name] = read_table(f"--{flag_name(name)}", given[name])
    options = {name: checked(name, value) for name, value in given.items()}
    check_without_model(resolve_options(options))
    return options
