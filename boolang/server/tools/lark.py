"""A grammar in llguidance's Lark, put together from text in which special tokens may stand."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.grammar import json_rule
from ..limits import MAX_TOOL_GRAMMAR, check

Schema = Any  # a table, or true for any value

CALL_ID = "callid000"
"""In a syntax's text, the place of an id that the model makes up. Mistral's have this shape."""
CALL_ID_PATTERN = "[a-zA-Z0-9]{9}"

_ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._rules: dict[str, str] = {}
        self._count = self._size = 0
        self.texts: list[str] = []
        """All that `text` has been given."""

    def finish(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def rule(self, *alternatives: str, name: str | None = None) -> str:
        name = name or self.name()
        self._rules[name] = " | ".join(alternatives)
        self._size += len(self._rules[name])
        check(self._size, MAX_TOOL_GRAMMAR, "characters in the tools' grammar")
        return name

    def text(self, text: str) -> str:
        """The template's own text, where a token's spelling is that token."""
        self.texts.append(text)
        return " ".join(map(self._atom, self._split(text))) or '""'

    def json(self, schema: Schema, is_strict: bool) -> str:
        return self.rule(json_rule(schema, is_strict, is_compact=True))

    def without(self, marker: str) -> str:
        """Any text that does not hold the marker."""
        terminal = self.rule(f"{_ANY_TEXT} & ~{_holding(marker)}", name=self.name().upper())
        return self.rule(terminal)

    def not_starting(self, marker: str) -> str:
        body = f"{_ANY_TEXT} & ~(/\\s*/ {quoted(marker)} {_ANY_TEXT})"
        return self.rule(self.rule(body, name=self.name().upper()))

    def through(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        head, *rest = self._split(marker)
        if head in self._tokens:
            return f"{self.without(head)} {self.text(marker)}"
        self.rule(f"{_ANY_TEXT} {quoted(head)}", name=f"{(name := self.name())}[lazy]")
        return f"{name} {self.text(''.join(rest))}"

    def members(
        self, pairs: Sequence[tuple[str, bool]], first: str, next: str, last: str, empty: str
    ) -> str:
        """Each (rule, is required) in order, with `first` before the first one that is there."""
        start, more = self.text(empty), self.text(last)
        for pair, is_required in reversed(pairs):
            skip = [] if is_required else [start]
            start = self.rule(f"{self.text(first)} {pair} {more}", *skip)
            more = self.rule(f"({self.text(next)} {pair}){'' if is_required else '?'} {more}")
        return start

    def _split(self, text: str) -> list[str]:
        return split_at(text, [CALL_ID, *self._tokens])

    def _atom(self, atom: str) -> str:
        if atom in self._tokens:
            return f"<[{self._tokens[atom]}]>"
        return f"/{CALL_ID_PATTERN}/" if atom == CALL_ID else quoted(atom)


def quoted(text: str) -> str:
    """A client's text, which is never a token."""
    return json.dumps(text, ensure_ascii=False)


def split_at(text: str, spellings: Sequence[str]) -> list[str]:
    present = sorted((s for s in spellings if s and s in text), key=len, reverse=True)
    pattern = "|".join(map(re.escape, present)) or "(?!)"
    return list(filter(None, re.split(f"({pattern})", text)))


def _holding(marker: str) -> str:
    return f"({_ANY_TEXT} {quoted(marker)} {_ANY_TEXT})"
