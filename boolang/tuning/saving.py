"""A program's text with other values in its header. Comments and all else stay as they are."""

import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from ..bytecode.program import Program
from ..common.classifier import Classifier
from ..common.display import to_json
from ..common.errors import OptionError
from ..common.header import BAN_FILE, CLASSIFIER, Header
from ..common.options import CONSTRAINTS, flag_name
from ..compiler import compile_source
from ..runs.candidate import Candidate, split_header
from .grid import Setting

_ONE_LINE = 8  # items of a list
_TABLES = ("models", "params")


class Saving(NamedTuple):
    original: Program
    changes: dict[str, Any]
    """The header keys to set. A value of None takes its key away."""
    classifier: Classifier | None = None

    @classmethod
    def of(cls, candidate: Candidate, setting: Setting, more: Mapping[str, Any]) -> "Saving":
        """So that the file runs as the candidate did."""
        program, header = candidate.program, candidate.program.header
        changes: dict[str, Any] = {"dialect": header.dialect} if header.dialect else {}
        if candidate.options.keys() & CONSTRAINTS:
            changes |= dict.fromkeys(map(flag_name, CONSTRAINTS))
        changes |= {flag_name(name): None for name, value in setting.items() if value is None}
        for name in [*candidate.options, *header.options]:
            value = getattr(candidate.settings, name)
            if name != "seed" and (name in candidate.options or value != header.options[name]):
                changes[flag_name(name)] = None if value == () else value
        typed = {**candidate.params, **candidate.fixed}
        if candidate.reading.system is not None:
            typed["system"] = candidate.reading.system
        params = {
            name: value if type(value) in (str, int, float) else candidate.reader.defaults[name]
            for name, value in {**header.params, **typed}.items()
            if name in program.parameters and (name in typed or name == "system")
        }
        return cls(program, changes | dict(more) | ({"params": params} if params else {}))

    def on(self, model: str | None, models: Mapping[str, str]) -> "Saving":
        """With the models that flags named."""
        wanted = (each.partition("=")[0] for each in self.changes.get("tuned", {}).get("want", ()))
        used = {*self.original.model_names, *self.original.judge_names, *wanted}
        named = {"model": model, "models": {k: v for k, v in models.items() if k in used}}
        return self._replace(changes={k: v for k, v in named.items() if v} | self.changes)

    def files(self, path: Path) -> dict[Path, str]:
        """What to write, with the program last."""
        if path.suffix.lower() == ".boolc":
            return {path: self.program().dumps()}
        if not self.classifier:
            return {path: self.source()}
        beside = classifier_path(path)
        return {beside: to_json(self.classifier.to_table()) + "\n", path: self.source(beside.name)}

    def program(self) -> Program:
        if not self.classifier:  # source could only name its file
            with suppress(OptionError):  # bytecode has no source, and some values have no TOML
                return self._compiled(self.source())
        table = self.original.header.to_table()
        _apply(table, self.changes)
        header = Header.from_table(table).with_classifier(self.classifier)
        return replace(self.original, header=header, source=None)

    def source(self, classifier_file: str | None = None) -> str:
        program, changes = self.original, self.changes | {CLASSIFIER: None}
        if program.source is None:
            raise OptionError("bytecode has no source to save", hint="save it as a .boolc")
        header, body = split_header(program.source)
        document = tomlkit.parse(header)
        if any(flag_name(key.lower()) == BAN_FILE for key in document):  # it may be saved elsewhere
            changes = {"ban": program.header.options.get("ban"), **changes, BAN_FILE: None}
        try:
            _apply(document, {name: _laid_out(value) for name, value in changes.items()})
        except tomlkit.exceptions.ConvertError:
            hint = "TOML has no null; save it as a .boolc"
            raise OptionError("an option's value cannot stand in a header", hint=hint) from None
        # A file drops the newlines at its end, and a prompt from -e may need them.
        ending = body.rstrip("\n") + "\n"
        if self._compiled(_fenced(document) + ending).loads != program.loads:
            ending = body + "{}\n"
        _apply(document, {CLASSIFIER: classifier_file})  # only now, as it is not there to be read
        return _fenced(document) + ending

    def _compiled(self, source: str) -> Program:
        return compile_source(source, max_variants=len(self.original.loads), is_file=True).program


def classifier_path(program: Path) -> Path:
    return program.with_suffix(".classifier.json")


def _fenced(document: tomlkit.TOMLDocument) -> str:
    return f"+++\n{tomlkit.dumps(document).strip()}\n+++\n"


def _laid_out(value: Any) -> Any:
    """So that a person can read and edit it."""
    if isinstance(value, dict):
        return {name: _laid_out(each) for name, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        tables = tomlkit.array()
        for each in value:
            tables.append(table := tomlkit.inline_table())
            table.update(each)
        return tables
    if isinstance(value, list | tuple) and len(value) > _ONE_LINE:
        return tomlkit.item(list(value)).multiline(True)
    # A line of +++ would end the header, and a file's reader changes carriage returns.
    if isinstance(value, str) and "\n" in value[1:] and not ("+++" in value or "\r" in value):
        with suppress(ValueError):
            text = tomlkit.string(value, literal=True, multiline=True)
            if tomllib.loads(f"text = {text.as_string()}") == {"text": value}:
                return text
    return value


def _apply(table: Any, changes: Mapping[str, Any]) -> None:
    spellings = {flag_name(key.lower()): key for key in table}
    for name, value in changes.items():
        key = spellings.get(name, name)
        if value is None:
            table.pop(key, None)
        elif name in _TABLES and key in table:
            table[key].update(value)
        else:
            table[key] = value
