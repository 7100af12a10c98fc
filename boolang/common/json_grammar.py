"""A JSON schema as a Lark rule.

llguidance compiles schemas, but reads their numbers as floats, which round an integer past 2**53.
So the way from the root to such an integer is spelled out here, and llguidance gets the rest.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from .errors import OptionError

# Chat models write worse JSON if they may not break lines. With no bound on whitespace, a strong
# negative can have them write nothing else.
_INDENTED = {"whitespace_flexible": True, "whitespace_pattern": r"\n?[ \t]{1,16}|\n"}
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_COMMA, _COLON = "/, ?/", "/: ?/"

_EXACT = 2**53  # a float holds every integer up to here
_MOST_DIGITS = 30  # that an integer with no bound on one side may have beyond its other bound's
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_DEFINITIONS = ("$defs", "definitions")
_REMARKS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_REMARKS |= {"discriminator", "format", "type", *_DEFINITIONS}
_MOST_PARTS = 10_000  # references can double a schema at each level


def json_rule(schema: Mapping[str, Any], is_compact: bool = False) -> str:
    """A schema as the right side of a Lark rule."""
    style = _COMPACT if is_compact else _INDENTED
    try:
        try:
            return _Speller(schema, style).rule(schema)
        except (OptionError, RecursionError):  # a bound such as int64's is no reason to refuse
            return _Speller(narrowed := _narrowed(schema), style).rule(narrowed)
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
        raise _unsupported("a schema that is malformed, or that holds itself") from None


def _narrowed(part: Any, key: str = "") -> Any:
    """With its bounds drawn in to the integers that a float holds."""
    if isinstance(part, Mapping) and key not in ("const", "enum"):
        return {name: _narrowed(value, name) for name, value in part.items()}
    if isinstance(part, list) and key not in ("const", "enum"):
        return [_narrowed(each) for each in part]
    if key in _BOUNDS and isinstance(part, int):
        return min(part, _EXACT) if key.lower().endswith("maximum") else max(part, -_EXACT)
    return part


class _Speller:
    def __init__(self, root: Mapping[str, Any], style: Mapping[str, Any]) -> None:
        self._root, self._style = root, style
        self._definitions = {key: root[key] for key in _DEFINITIONS if key in root}
        self._parts = 0

    def rule(self, schema: Any) -> str:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise _unsupported("a schema so large")
        if not self._is_rounded(schema):
            return self._native(schema if schema is not True else {})
        keys, kind = schema.keys() - _REMARKS, schema.get("type")
        if keys in ({"const"}, {"enum"}, {"const", "enum"}):
            values = [schema["const"]] if "const" in keys else schema["enum"]
            return _any_of(_literal(value) for value in values if _has_type(value, kind))
        if keys in ({"anyOf"}, {"oneOf"}) or (keys == {"allOf"} and len(schema["allOf"]) == 1):
            shared = {"type": kind} if kind else {}
            return _any_of(self.rule(shared | each) for each in schema[keys.pop()])
        if keys == {"$ref"}:
            return self.rule(self._target(schema["$ref"]))
        if isinstance(kind, list):
            return _any_of(self.rule({**schema, "type": each}) for each in kind)
        if kind in ("integer", "number") and keys <= {*_BOUNDS}:
            return _integers(schema)
        if kind in (None, "object") and keys <= {"properties", "required", "additionalProperties"}:
            return self._object(schema)
        if kind in (None, "array") and keys <= {"items", "minItems", "maxItems"}:
            return self._array(schema)
        if kind in ("null", "boolean") and keys.isdisjoint({"const", "enum"}):
            return self._native({"type": kind})
        raise _unsupported(f"a schema with {', '.join(sorted(keys))}")

    def _native(self, schema: Mapping[str, Any]) -> str:
        return f"%json {json.dumps({**schema, **self._definitions, 'x-guidance': self._style})}"

    def _object(self, schema: Mapping[str, Any]) -> str:
        """Its listed keys, in order. It needs no others."""
        required = schema.get("required", [])
        listed = dict(schema.get("properties", {}))
        listed |= {k: schema.get("additionalProperties", True) for k in required if k not in listed}
        members = [
            (f"{_literal(key)} {_COLON} ({self.rule(value)})", key in required)
            for key, value in listed.items()
            if value is not False
        ]
        later = [f"({_COMMA} {member}){'' if needed else '?'}" for member, needed in members]
        bodies = []
        for index, (member, is_needed) in enumerate(members):  # each that may come first
            bodies.append(" ".join([member, *later[index + 1 :]]))
            if is_needed:
                break
        return f'"{{" {_any_of(bodies)}{"" if required else "?"} "}}"' if bodies else '"{}"'

    def _array(self, schema: Mapping[str, Any]) -> str:
        item, least = self.rule(schema["items"]), schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[]"'
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f"({_COMMA} ({item})){counts}"
        return f'"[" (({item}) {rest}){"" if least else "?"} "]"'

    def _target(self, reference: str) -> Any:
        address, *steps = reference.split("/")
        target = {"#": self._root}[address]
        for step in steps:
            target = target[step.replace("~1", "/").replace("~0", "~")]
        return target

    def _is_rounded(self, schema: Any) -> bool:
        """Whether llguidance would round an integer that this schema, or one in it, depends on."""
        unread, followed = [(schema, False)], set()
        while unread:
            part, counts = unread.pop()
            if isinstance(part, list):
                unread += [(each, counts) for each in part]
            elif isinstance(part, Mapping):
                for key, value in part.items():
                    if key == "$ref" and isinstance(value, str) and value not in followed:
                        followed.add(value)
                        unread += [(each, False) for each in self._found(value)]
                    elif key not in _DEFINITIONS:
                        unread.append((value, counts or key in ("const", "enum", *_BOUNDS)))
            elif counts and isinstance(part, int) and abs(part) > _EXACT:
                return True
        return False

    def _found(self, reference: str) -> list[Any]:
        """Any other kind of reference could lead to any definition."""
        try:
            return [self._target(reference)]
        except (LookupError, TypeError):
            return list(self._definitions.values())


def _unsupported(place: str) -> OptionError:
    return OptionError(
        f"json-schema cannot be used: an integer past 2**53 cannot be kept exact in {place}",
        hint="make it a string, or leave that bound out",
    )


def _any_of(rules: Iterator[str] | list[str]) -> str:
    if not (distinct := dict.fromkeys(rules)):
        raise OptionError("json-schema cannot be used: no value can meet it")
    return f"({' | '.join(distinct)})"


def _literal(value: Any) -> str:
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)


def _has_type(value: Any, kind: str | list[str] | None) -> bool:
    names = {int: "integer number", float: "number", str: "string", bool: "boolean"}
    names |= {list: "array", dict: "object", type(None): "null"}
    wanted = [kind] if isinstance(kind, str) else kind
    return wanted is None or not set(names[type(value)].split()).isdisjoint(wanted)


def _integers(schema: Mapping[str, Any]) -> str:
    lows = [math.ceil(schema[key]) for key in ["minimum"] if key in schema]
    lows += [math.floor(schema[key]) + 1 for key in ["exclusiveMinimum"] if key in schema]
    highs = [math.floor(schema[key]) for key in ["maximum"] if key in schema]
    highs += [math.ceil(schema[key]) - 1 for key in ["exclusiveMaximum"] if key in schema]
    far = max(map(abs, lows + highs)) * 10**_MOST_DIGITS
    low, high = max(lows, default=-far), min(highs, default=far)
    patterns = [*_digits(max(low, 0), high), *map("-{}".format, _digits(max(-high, 1), -low))]
    if schema["type"] == "number":  # a fraction leads away from 0, so each bound is left out
        wholes = [
            *_digits(max(low, 0), high - 1),
            *map("-{}".format, _digits(max(-high, 0), -low - 1)),
        ]
        patterns += [rf"{whole}\.[0-9]+" for whole in wholes]
    return _any_of([f"/{'|'.join(patterns)}/"] if patterns else [])


def _digits(low: int, high: int) -> Iterator[str]:
    """Patterns for the whole numbers from `low`, which is 0 or more, to `high`."""
    while low <= high:
        free = 0  # last digits that may be anything
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        head, digit = divmod(low // 10**free, 10)
        count = min(10 - digit, (high - low + 1) // 10**free)
        yield f"{head or ''}[{digit}-{digit + count - 1}][0-9]{{{free}}}"
        low += count * 10**free
