"""A client's JSON schema, cut down to what a grammar can enforce.

llguidance is asked what compiles, so nothing here has to know the limits of its regexes or numbers.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from referencing import Registry, Resource, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ..common.errors import BoolangError, BoolangWarning, OptionError
from ..common.grammar import checked_grammar
from ..common.json_grammar import json_rule

Schema = Any  # a table, or true for any value and false for none

DEFINITIONS = "#/$defs/"

_MAX_TRIES = 64  # compilations of one whole schema, in search of the keywords that clash
_GAVE_UP = "the schema is too complex to check each part"
_MAX_NAMED = 40  # keywords in one warning

# Where two of these clash, the later is passed over.
_ASSERTIONS = (
    *("type", "enum", "const", "required", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "format", "pattern", "minItems", "maxItems"),
)
_APPLICATORS: dict[str, type] = {
    "$ref": str,
    "allOf": list,
    "anyOf": list,
    "oneOf": list,
    "properties": dict,
    "patternProperties": dict,
    "prefixItems": list,
    "additionalProperties": object,
    "items": object,
}
_UNSUPPORTED = (
    *("not", "if", "$dynamicRef", "$recursiveRef", "uniqueItems", "contains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    "unevaluatedProperties",
)
# Each applies to what the others leave, so without them it would forbid too much.
_FOR_THE_REST = {
    "additionalProperties": ("properties", "patternProperties"),
    "items": ("prefixItems",),
}
# What `referencing` raises where a part of a schema is not what its keyword calls for.
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


class _Keyword(NamedTuple):
    name: str
    place: str
    node: dict[str, Any]
    value: Any


class _Scope(NamedTuple):
    resolver: Any
    """Looks a reference up from here, under the nearest `$id`."""
    owner: str | None = None
    """The definition whose value this part describes."""


def _json_grammar(schema: Schema) -> str:
    return f"start: {json_rule(schema)}"


def enforceable(
    schema: Mapping[str, Any],
    is_strict: bool,
    label: str,
    grammar: Callable[[Schema], str] = _json_grammar,
) -> tuple[dict[str, Any], list[BoolangWarning]]:
    """A schema of which `grammar` compiles, and a warning of what it passes over.

    It has no annotations and no oneOf, and every reference is to an entry of its own `$defs`.
    """
    pruner = _Pruner(schema, grammar)
    pruned, lost = pruner.prune(), pruner.passed_over
    if lost and is_strict:
        keyword, reason = next(iter(lost.items()))
        hint = "take it out, or leave strict off to have it passed over"
        raise OptionError(f"in {label}, {keyword} cannot be enforced: {reason}", hint=hint)
    more = f", and {len(lost) - _MAX_NAMED:,} more" if len(lost) > _MAX_NAMED else ""
    message = f"in {label}, not enforced: {', '.join([*lost][:_MAX_NAMED])}{more}"
    return pruned, [BoolangWarning(message)] if lost else []


def standalone(schema: Mapping[str, Any], definitions: Mapping[str, Schema]) -> dict[str, Any]:
    """A part of an enforceable schema, with the definitions that it leads to."""
    used: dict[str, Schema] = {}
    unread = [schema]
    while unread:
        for name in re.findall(rf'"{re.escape(DEFINITIONS)}(\d+)"', json.dumps(unread.pop())):
            if name in definitions and name not in used:
                used[name] = definitions[name]
                unread.append(definitions[name])
    return {**schema, "$defs": used} if used else dict(schema)


class _Pruner:
    def __init__(self, root: Mapping[str, Any], grammar: Callable[[Schema], str]) -> None:
        self._root, self._grammar = root, grammar
        self.passed_over: dict[str, str] = {}
        """Each keyword with its place, and why."""
        self._lost: set[tuple[int, str]] = set()
        self._keywords: list[_Keyword] = []  # the outer ones first
        self._one_ofs: list[_Keyword] = []
        self._definitions: dict[str, Schema] = {}
        self._names: dict[int, str] = {}  # by the identity of the client's table
        self._aliases: dict[str, set[str]] = {}  # the definitions that each is, or is one of
        self._unread: deque[tuple[Mapping[str, Any], dict[str, Any], str, _Scope]] = deque()
        self._tries = _MAX_TRIES
        self._copy = self._child(root, "#", _Scope(_resolver(root)))

    def prune(self) -> dict[str, Any]:
        while self._unread:
            self._read(*self._unread.popleft())
        self._keep(self._keywords)
        for index, keyword in enumerate(self._one_ofs):  # each is now an anyOf
            beside = {name: value for name, value in keyword.node.items() if name != "anyOf"}
            exact = beside | {"oneOf": keyword.value}
            if index >= _MAX_TRIES:
                self._pass_over(keyword, _GAVE_UP)
            elif _complaint(_json_grammar, standalone(exact, self._definitions)):
                self._pass_over(keyword, "a value may match more than one of its schemas")
        return standalone(self._copy, self._definitions)

    def _child(self, source: Any, place: str, scope: _Scope) -> Schema:
        """Its copy, to be filled in later."""
        if isinstance(source, bool):
            return source
        if not isinstance(source, Mapping):
            self._pass_over(_Keyword("the schema", place, {}, source), "it is not an object")
            return True
        if source.get("not") in ({}, True) and place != "#":  # zod's way to say "absent"
            return False
        node: dict[str, Any] = {}
        self._unread.append((source, node, place, scope))
        return node

    def _read(
        self, source: Mapping[str, Any], node: dict[str, Any], place: str, scope: _Scope
    ) -> None:
        source = _in_current_draft(source)
        for name in _UNSUPPORTED:
            if name in source and (name, source[name]) != ("uniqueItems", False):
                self._pass_over(_Keyword(name, place, node, None), "no grammar supports it")
        kept: dict[str, Any] = {}
        for name in (name for name in _ASSERTIONS if name in source):
            if reason := _complaint(_json_grammar, kept | {name: source[name]}):
                self._pass_over(_Keyword(name, place, node, None), reason)
            else:
                kept[name] = source[name]
        own = [_Keyword(name, place, node, value) for name, value in kept.items()]
        applicators = (name for name in source if name in _APPLICATORS)
        for name in sorted(applicators, key=lambda name: name in _FOR_THE_REST):
            keyword = _Keyword(name, place, node, source[name])
            try:
                own.append(keyword._replace(value=self._applied(keyword, scope)))
            except LookupError as error:
                self._pass_over(keyword, error.args[0])
        for keyword in own:
            if keyword.name == "oneOf":
                self._one_ofs.append(keyword)
                if "anyOf" in source:
                    self._pass_over(keyword, "it stands beside anyOf")
                    continue
                keyword = keyword._replace(name="anyOf")
            self._keywords.append(keyword)

    def _applied(self, keyword: _Keyword, scope: _Scope) -> Any:
        """The copy of a keyword's value that holds schemas. A LookupError says why it has none."""
        name, value, place = keyword.name, keyword.value, f"{keyword.place}/{keyword.name}"
        if not isinstance(keyword.value, kind := _APPLICATORS[name]):
            raise LookupError("its value has the wrong type")
        if kind is str:
            return DEFINITIONS + self._define(value, scope)
        owner = scope.owner if name in ("allOf", "anyOf", "oneOf") else None

        def child(source: Any, place: str) -> Schema:
            return self._child(source, place, _Scope(_within(scope.resolver, source), owner))

        if kind is dict:
            if name == "patternProperties" and (
                reason := _complaint(_json_grammar, {name: dict.fromkeys(value, True)})
            ):
                raise LookupError(reason)
            return {key: child(each, f"{place}/{key}") for key, each in value.items()}
        if kind is list:
            return [child(each, f"{place}/{i}") for i, each in enumerate(value)]
        return child(value, place)

    def _define(self, reference: str, scope: _Scope) -> str:
        try:
            found = scope.resolver.lookup(reference)
        except (Unresolvable, *_MALFORMED):
            raise LookupError("it names nothing in this schema") from None
        target, owner = found.contents, scope.owner
        name = self._names.setdefault(id(target), str(len(self._names)))
        if owner is not None:
            reached, unread = set(), {name}
            while unread:
                reached.add(each := unread.pop())
                unread |= self._aliases.get(each, set()) - reached
            if owner in reached:
                raise LookupError("it leads back to itself")
            self._aliases.setdefault(owner, set()).add(name)
        if name not in self._definitions:
            self._definitions[name] = self._child(target, reference, _Scope(found.resolver, name))
        return name

    def _keep(self, keywords: Sequence[_Keyword]) -> None:
        """Put as many of them into the copy as compile together, halving where they do not."""
        for name, _, node, value in keywords:
            if not any((id(node), other) in self._lost for other in _FOR_THE_REST.get(name, ())):
                node[name] = value
        self._tries -= 1
        reason = _GAVE_UP
        if self._tries >= 0 and not (reason := self._whole_complaint()):
            return
        for name, _, node, _ in keywords:
            node.pop(name, None)
        if len(keywords) > 1 and self._tries > 0:
            self._keep(keywords[: len(keywords) // 2])
            self._keep(keywords[len(keywords) // 2 :])
        else:
            for keyword in keywords:
                self._pass_over(keyword, reason)

    def _whole_complaint(self) -> str:
        return _complaint(lambda s: self._grammar(standalone(s, self._definitions)), self._copy)

    def _pass_over(self, keyword: _Keyword, reason: str) -> None:
        self._lost.add((id(keyword.node), keyword.name))
        self.passed_over.setdefault(f"{keyword.name} at {keyword.place:.200}", reason)


def _in_current_draft(schema: Mapping[str, Any]) -> dict[str, Any]:
    """With OpenAPI's `nullable`, and the tuples of older drafts, as JSON Schema now has them."""
    current = dict(schema)
    if schema.get("nullable") is True and isinstance(schema.get("type"), str):
        current["type"] = [*dict.fromkeys([schema["type"], "null"])]
    if isinstance(schema.get("items"), list):
        current |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    return current


def _resolver(root: Mapping[str, Any]) -> Any:
    """It knows this schema alone, and fetches nothing."""
    try:
        resource = Resource.from_contents(root, default_specification=DRAFT202012)
        address = resource.id() or ""
        return Registry().with_resource(address, resource).crawl().resolver(address)
    except _MALFORMED:  # its sound parts can still be named by their paths
        return Registry().resolver_with_root(Specification.OPAQUE.create_resource(root))


def _within(resolver: Any, part: Any) -> Any:
    with suppress(*_MALFORMED):
        return resolver.in_subresource(DRAFT202012.create_resource(part))
    return resolver


def _complaint(grammar: Callable[[Schema], str], schema: Schema) -> str:
    """Why its grammar does not compile, or nothing if it does."""
    try:
        lark = grammar(schema)
        return (_checked if len(lark) < 1000 else _checked.__wrapped__)(lark)
    except BoolangError as error:
        return error.message
    except RecursionError:
        return "it is nested too deeply"


@lru_cache(maxsize=4096)  # an agent sends the same tools at every turn
def _checked(lark: str) -> str:
    try:
        checked_grammar(lark, "it")
    except BoolangError as error:
        # A regex's error follows a drawing of the pattern.
        return re.split(r"^it cannot be used: |\nerror: ", error.message)[-1].partition("\n")[0]
    return ""
