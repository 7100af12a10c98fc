"""The ways in which models write a call's arguments. Each has a grammar, and is read into JSON."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.errors import OptionError
from ...common.grammar import forced_texts
from ..schemas import Schema, standalone
from .kinds import Kind, Kinds, allows
from .lark import Lark, Marks, quoted

_DECODER = json.JSONDecoder()
_BARE_KEY = r"[A-Za-z0-9_.$-]+"
_JSON_KEY = r'"([^"\\\x00-\x1f]|\\["\\nrt])*"'  # one spelling each, so that none is named twice
# Templates that print a value, and do not turn it into JSON, have taught their models these.
_PYTHON = {"True": True, "False": False, "None": None}

_FOR_TYPE = {
    "string": {"pattern", "format", "minLength", "maxLength", "allOf"},
    "array": {"prefixItems", "allOf"},
    "object": {"patternProperties", "minProperties", "maxProperties", "allOf"},
}
"""The keywords that only llguidance's own grammar for JSON enforces."""


class Tool(NamedTuple):
    name: str
    parameters: Schema
    """As `enforceable` gives it."""
    is_banned: Callable[[str], bool] | None = None
    """Tells the values that its grammar should go without."""


@dataclass(frozen=True)
class JsonNotation:
    def grammar(self, lark: Lark, tool: Tool) -> str:
        values = _JsonValues(lark, Kinds(tool.parameters, tool.is_banned))
        return values.any_of(values.kinds.arguments)

    def read(self, text: str, start: int, tool: Tool) -> tuple[str, int]:
        """The arguments as JSON, and where they end. A ValueError means that they are cut off."""
        _, end = _DECODER.raw_decode(text, start)
        return text[start:end], end


@dataclass(frozen=True)
class TaggedNotation:
    """As Qwen3.5's `<parameter=city>Paris</parameter>`: a string is bare, and all else is JSON."""

    first: str
    equals: str
    close: str
    next: str
    last: str
    empty: str
    has_cdata: bool = False
    """Whether a string may be wrapped as in XML, as MiniCPM5's are."""

    def grammar(self, lark: Lark, tool: Tool) -> str:
        values = _JsonValues(lark, Kinds(tool.parameters, tool.is_banned))
        marks = Marks(*map(lark.text, (self.first, self.next, self.last, self.empty)))

        def member(key: str, schema: Schema) -> str:
            return f"{key} {lark.text(self.equals)} {self._value(values, schema)}"

        kinds = values.kinds.arguments
        return _choice(lark, (values.members(kind, member, marks, is_bare=True) for kind in kinds))

    def _value(self, values: "_JsonValues", schema: Schema) -> str:
        lark, kinds = values.lark, values.kinds.of(schema)
        if texts := [kind for kind in kinds if kind["type"] == "string" and "enum" not in kind]:
            lark.ignored.update(*map(_special_keywords, texts))
            return lark.through(self.close.lstrip())
        words = (
            word
            for kind in kinds
            for value in kind.get("enum", ())
            for word in ([quoted(value)] if isinstance(value, str) else _spellings(lark, value))
        )
        others = (values.one(kind) for kind in kinds if "enum" not in kind)
        return f"{_choice(lark, [*words, *others])} {lark.text(self.close)}"

    def read(self, text: str, start: int, tool: Tool) -> tuple[str, int]:
        kinds = Kinds(tool.parameters)
        objects = kinds.arguments
        keys = _any_key(key for kind in objects for key in kind.get("properties", ()))
        arguments: dict[str, Any] = {}
        before, end, position = self.first, self.empty, start
        while pair := re.compile(f"{re.escape(before)}({keys}){re.escape(self.equals)}").match(
            text, position
        ):
            schemas = (kind.get("properties", {}).get(pair[1], _other(kind)) for kind in objects)
            wanted = [kind for schema in schemas for kind in kinds.of(schema)]
            arguments[pair[1]], position = self._read_value(text, pair.end(), wanted)
            before, end = self.next, self.last
        return json.dumps(arguments, ensure_ascii=False), _past(end, text, position)

    def _read_value(self, text: str, start: int, kinds: list[Kind]) -> tuple[Any, int]:
        """Text that spells a value of another type which the schema allows is that value."""
        may_be_text = any(kind["type"] == "string" for kind in kinds)
        try:
            value, end = _read_literal(text, start)
            if not may_be_text or (
                not isinstance(value, str) and any(allows(kind, value) for kind in kinds)
            ):
                return value, _past(self.close, text, end)
        except ValueError:
            if not may_be_text:
                raise
        marker = self.close.lstrip()
        end = text.index(marker, start)
        value = text[start:end].removesuffix(self.close.removesuffix(marker))
        wrapped = self.has_cdata and re.fullmatch(r"<!\[CDATA\[(.*)]]>", value, re.DOTALL)
        return wrapped[1] if wrapped else value, end + len(marker)


@dataclass(frozen=True)
class QuotedNotation:
    """As Gemma 4's `{city:<|"|>Paris<|"|>}`: JSON with bare keys, and a token for a quote."""

    quote: str

    def grammar(self, lark: Lark, tool: Tool) -> str:
        values = _QuotedValues(lark, Kinds(tool.parameters, tool.is_banned), self.quote)
        return values.any_of(values.kinds.arguments)

    def read(self, text: str, start: int, tool: Tool) -> tuple[str, int]:
        key = re.compile(f"({_any_key(forced_texts(tool.parameters))}): ?")
        comma = re.compile(", ?")

        def read(at: int) -> tuple[Any, int]:
            if text.startswith(self.quote, at):
                end = text.index(self.quote, at := at + len(self.quote))
                return text[at:end], end + len(self.quote)
            if not (closer := {"[": "]", "{": "}"}.get(text[at : at + 1])):
                return _read_literal(text, at)
            items: list[Any] = []
            keys, at = [], at + 1
            while not text.startswith(closer, at):
                at = _matched(comma, text, at).end() if items else at
                if closer == "}":
                    keys.append((name := _matched(key, text, at))[1])
                    at = name.end()
                item, at = read(at)
                items.append(item)
            return (dict(zip(keys, items, strict=True)) if closer == "}" else items), at + 1

        arguments, end = read(start)
        return json.dumps(arguments, ensure_ascii=False), end


Notation = JsonNotation | TaggedNotation | QuotedNotation


class _JsonValues:
    """The grammar of JSON values. llguidance's own would hold keys to the schema's order."""

    _is_bare = False

    def __init__(self, lark: Lark, kinds: Kinds) -> None:
        self.lark, self.kinds = lark, kinds
        self._rules: dict[str, str] = {}  # named before they are made: a schema may hold itself

    def of(self, schema: Schema) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = name = self.lark.name()
            self.lark.rule(self.any_of(self.kinds.of(schema)), name=name)
        return self._rules[key]

    def any_of(self, kinds: Iterable[Kind]) -> str:
        return _choice(self.lark, map(self.one, kinds))

    def one(self, kind: Kind) -> str:
        has_parts = {"object": "properties", "array": "items"}.get(kind["type"]) in kind
        if has_parts and "enum" not in kind and not _special_keywords(kind):
            return self._container(kind)
        return self.lark.json(standalone(kind, self.kinds.definitions))

    def members(
        self, kind: Kind, member: Callable[[str, Schema], str], marks: Marks, is_bare: bool
    ) -> str:
        """`member` gives the grammar of a key, which is already in Lark, with its value."""
        lark, listed, required = self.lark, kind.get("properties", {}), kind.get("required", [])
        lark.ignored.update(_special_keywords(kind))
        keys = {key: key if is_bare else quoted(key) for key in listed}
        rules = {
            key: lark.rule(member(quoted(keys[key]), schema))
            for key, schema in listed.items()
            if key in required or self.kinds.of(schema)
        }
        other = None
        if self.kinds.of(schema := _other(kind)):
            pattern = _BARE_KEY if is_bare else _JSON_KEY
            other = member(lark.other_than(pattern, keys.values()), schema)
        needed = [rules.pop(key) for key in listed if key in required]
        return lark.members(needed, [*rules.values()], other, marks)

    def _container(self, kind: Kind) -> str:
        if kind["type"] == "object":
            marks = Marks('"{"', "/, ?/", '"}"', '"{" "}"')
            return self.members(kind, self._member, marks, self._is_bare)
        self.lark.ignored.update(_special_keywords(kind))
        schema = True if "prefixItems" in kind else kind.get("items", True)
        least, most = kind.get("minItems", 0), kind.get("maxItems")
        if not least and (most == 0 or not self.kinds.of(schema)):
            return '"[" "]"'
        item, bound = self.of(schema), "" if most is None else most - 1
        items = item if most == 1 else f"{item} (/, ?/ {item}){{{max(least - 1, 0)},{bound}}}"
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _member(self, key: str, schema: Schema) -> str:
        return f"{key} /: ?/ {self.of(schema)}"


class _QuotedValues(_JsonValues):
    _is_bare = True

    def __init__(self, lark: Lark, kinds: Kinds, quote: str) -> None:
        super().__init__(lark, kinds)
        self._quote = quote

    def one(self, kind: Kind) -> str:
        if "enum" in kind:
            return _choice(self.lark, map(self._constant, kind["enum"]))
        if kind["type"] == "string":
            self.lark.ignored.update(_special_keywords(kind))
            return f"{self.lark.text(self._quote)} {self.lark.through(self._quote)}"
        return self._container(kind) if kind["type"] in ("object", "array") else super().one(kind)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self.lark.text(self._quote)
            return f"{quote} {quoted(value)} {quote}"
        if isinstance(value, list):
            return f'"[" {" /, ?/ ".join(map(self._constant, value))} "]"'
        if isinstance(value, dict):
            fixed = {key: {"const": each} for key, each in value.items()}
            kind = {"properties": fixed, "required": [*value], "additionalProperties": False}
            return self._container({"type": "object", **kind})
        return _choice(self.lark, _spellings(self.lark, value))


def _choice(lark: Lark, alternatives: Iterable[str]) -> str:
    if not (distinct := dict.fromkeys(alternatives)):
        raise OptionError("no value can meet it")
    return lark.rule(*distinct)


def _special_keywords(kind: Kind) -> set[str]:
    return _FOR_TYPE.get(kind["type"], set()) & kind.keys()


def _other(kind: Kind) -> Schema:
    """The schema for the value of a key that an object does not list."""
    return "patternProperties" in kind or kind.get("additionalProperties", True)


def _spellings(lark: Lark, value: Any) -> list[str]:
    python = [lark.text(word) for word, each in _PYTHON.items() if each is value]
    return [quoted(json.dumps(value, ensure_ascii=False)), *python]


def _any_key(listed: Iterable[str]) -> str:
    return "|".join([*map(re.escape, sorted(set(listed), key=len, reverse=True)), _BARE_KEY])


def _read_literal(text: str, start: int) -> tuple[Any, int]:
    for word, value in _PYTHON.items():
        if text.startswith(word, start):
            return value, start + len(word)
    value, end = _DECODER.raw_decode(text, start)
    json.dumps(value, allow_nan=False)  # Python reads NaN, and 1e999 as infinity
    return value, end


def _matched(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    if not (match := pattern.match(text, position)):
        raise ValueError("the arguments are cut off")
    return match


def _past(expected: str, text: str, position: int) -> int:
    return _matched(re.compile(re.escape(expected)), text, position).end()
