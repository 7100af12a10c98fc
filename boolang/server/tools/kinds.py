"""An enforceable schema as a choice among kinds: flat schemas, each of one type."""

import itertools
import json
from collections.abc import Callable
from typing import Any

from ..limits import check
from ..schemas import DEFINITIONS, Schema

Kind = dict[str, Any]

_MAX_KINDS = 1024  # each allOf of anyOfs multiplies them
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "number": (int, float),
    "integer": (int,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_FEW_VALUES = {"boolean": [True, False], "null": [None]}
_FOR_OTHER_KEYS = {"additionalProperties", "patternProperties"}


class Kinds:
    """Those of the parts of one tool's parameters."""

    def __init__(self, parameters: Schema, is_banned: Callable[[str], bool] | None = None) -> None:
        """A listed value that `is_banned` is left out, wherever the schema allows another."""
        self._is_banned = is_banned
        self._root = {key: value for key, value in parameters.items() if key != "$defs"}
        self.definitions: dict[str, Schema] = parameters.get("$defs", {})
        self._referred: dict[str, list[Kind]] = {}

    @property
    def arguments(self) -> list[Kind]:
        """A function takes no argument that it does not name, unless it says that it does."""
        return [
            {"additionalProperties": False, **kind} if "properties" in kind else kind
            for kind in self.of({"allOf": [self._root, {"type": "object"}]})
        ]

    def of(self, schema: Schema) -> list[Kind]:
        kinds = self._all_of(schema)
        if self._is_banned is None:
            return kinds
        allowed = [kind for kind in self._unbanned(kinds) if not self._needs_banned(kind)]
        return allowed or self._unbanned(kinds) or kinds

    def _all_of(self, schema: Schema) -> list[Kind]:
        return [kind for flat in self._flattened(schema) for kind in _of_one_type(flat)]

    def _unbanned(self, kinds: list[Kind]) -> list[Kind]:
        def is_kept(value: Any) -> bool:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return not (self._is_banned and self._is_banned(text))

        narrowed = (
            k | {"enum": [*filter(is_kept, k["enum"])]} if "enum" in k else k for k in kinds
        )
        return [kind for kind in narrowed if kind.get("enum") != []]

    def _needs_banned(self, kind: Kind) -> bool:
        """As a branch of a union does, if the key that tells it apart has a banned value."""
        needed = (kind.get("properties", {}).get(key, True) for key in kind.get("required", ()))
        return not all(self._unbanned(self._all_of(schema)) for schema in needed)

    def _flattened(self, schema: Schema) -> list[Kind]:
        if isinstance(schema, bool):
            return [{}] * schema
        own = dict(schema)
        choices = [self._flattened(each) for each in own.pop("allOf", ())]
        if "anyOf" in own:
            choices.append([flat for each in own.pop("anyOf") for flat in self._flattened(each)])
        if name := own.pop("$ref", "").removeprefix(DEFINITIONS):
            if name not in self._referred:
                self._referred[name] = self._flattened(self.definitions[name])
            choices.append(self._referred[name])
        if "const" in own:
            choices.append([{"enum": [own.pop("const")]}])
        if isinstance(own.get("type"), list):
            choices.append([{"type": each} for each in own.pop("type")])
        flats = [own]
        for options in choices:
            check(len(flats) * len(options), _MAX_KINDS, "alternatives in a schema")
            merged = itertools.starmap(_merged, itertools.product(flats, options))
            flats = [flat for flat in merged if flat is not None]
        return flats


def allows(kind: Kind, value: Any) -> bool:
    """Whether the value has the kind's type, and is within its enum and its bounds."""
    if type(value) not in _TYPES[kind["type"]] or value not in kind.get("enum", [value]):
        return False
    if type(value) not in _TYPES["number"]:
        return True
    above, below = kind.get("exclusiveMinimum", False), kind.get("exclusiveMaximum", False)
    return (
        kind.get("minimum", value) <= value <= kind.get("maximum", value)
        and (isinstance(above, bool) or value > above)
        and (isinstance(below, bool) or value < below)
    )


def _merged(a: Kind, b: Kind) -> Kind | None:
    """What both allow, or None if nothing. Where flat keywords cannot say it, allOf does."""
    both = a | b
    shared = {key for key in a.keys() & b.keys() if a[key] != b[key]}
    if "type" in shared:
        if {a["type"], b["type"]} != {"integer", "number"}:
            return None
        both["type"] = "integer"
    if "enum" in shared:
        both["enum"] = [value for value in a["enum"] if value in b["enum"]]
    if "required" in shared:
        both["required"] = [*dict.fromkeys([*a["required"], *b["required"]])]
    if "properties" in shared:
        ours, theirs = a["properties"], b["properties"]
        twice = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
        both["properties"] = ours | theirs | twice
    is_narrower = any(
        (_FOR_OTHER_KEYS & one.keys() and _names_more(other, one))
        or ("items" in one and "prefixItems" in other)
        for one, other in ((a, b), (b, a))
    )
    if is_narrower or shared - {"type", "enum", "required", "properties"}:
        both["allOf"] = [a, b]
    return both


def _names_more(one: Kind, other: Kind) -> bool:
    has_more = one.get("properties", {}).keys() - other.get("properties", {}).keys()
    return bool(has_more) or "patternProperties" in one


def _of_one_type(flat: Kind) -> list[Kind]:
    implied = "object" if "properties" in flat else "array" if "items" in flat else None
    named = flat.get("type", None if "enum" in flat else implied)
    kinds = []
    for name in [named] if named else [name for name in _TYPES if name != "integer"]:
        kind: Kind = {**flat, "type": name}
        if (values := flat.get("enum", _FEW_VALUES.get(name))) is not None:
            kind["enum"] = [value for value in values if allows(kind, value)]
        if name == "object" and "required" in kind and "patternProperties" not in kind:
            listed, other = kind.get("properties", {}), kind.get("additionalProperties", True)
            if unlisted := [key for key in kind["required"] if key not in listed]:
                kind["properties"] = listed | dict.fromkeys(unlisted, other)
        if kind.get("enum") != []:
            kinds.append(kind)
    return kinds
