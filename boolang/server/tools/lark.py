"""A grammar in llguidance's Lark, put together from text in which special tokens may stand."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...common.json_grammar import json_rule
from ..limits import MAX_TOOL_GRAMMAR, check
from ..schemas import Schema

CALL_ID = "callid000"
"""In a syntax's text, the place of an id that the model makes up. Mistral's have this shape."""
CALL_ID_PATTERN = "[a-zA-Z0-9]{9}"

_ANY_TEXT = "/(?s:.*)/"
_BITS = 64  # in a rule's parameter


class Marks(NamedTuple):
    """The grammar of what stands before, between and after members, and in place of none."""

    first: str
    next: str
    last: str
    empty: str


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}  # by the body, since tools have many parts in common
        self._count = self._size = 0
        self.texts: list[str] = []
        """All that `text` has been given."""
        self.ignored: set[str] = set()
        """The keywords of schemas that this grammar has no way to enforce."""

    def finish(self, start: str) -> str:
        rules = {"start": start, **self._rules}
        return "".join(f"{name}: {body}\n" for name, body in rules.items())

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def rule(self, *alternatives: str, name: str | None = None) -> str:
        body = " | ".join(alternatives)
        name = name or self._names.setdefault(body, self.name())
        if name not in self._rules:
            self._rules[name] = body
            self._size += len(name) + len(body) + len(": \n")
            check(self._size, MAX_TOOL_GRAMMAR, "characters in the tools' grammar")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(self.rule(body, name=self._names.setdefault(body, self.name().upper())))

    def text(self, text: str) -> str:
        """The template's own text, where a token's spelling is that token."""
        self.texts.append(text)
        return " ".join(map(self._atom, self._split(text))) or '""'

    def json(self, schema: Schema) -> str:
        return self.rule(json_rule(schema, is_compact=True))

    def without(self, marker: str) -> str:
        """Any text that does not hold the marker."""
        return self.terminal(f"{_ANY_TEXT} & ~({_ANY_TEXT} {quoted(marker)} {_ANY_TEXT})")

    def not_starting(self, pattern: str) -> str:
        return self.terminal(f"{_ANY_TEXT} & ~(/{pattern}/ {_ANY_TEXT})")

    def other_than(self, pattern: str, texts: Collection[str]) -> str:
        listed = " | ".join(map(quoted, texts))
        return self.terminal(f"/{pattern}/ & ~({listed})" if texts else f"/{pattern}/")

    def through(self, marker: str) -> str:
        """Any text, up to and including the first marker."""
        head, *rest = self._split(marker)
        if head in self._tokens:
            return f"{self.without(head)} {self.text(marker)}"
        body = f"{_ANY_TEXT} {quoted(head)}"
        self.rule(body, name=f"{(name := self._names.setdefault(body, self.name()))}[lazy]")
        return f"{name} {self.text(''.join(rest))}"

    def members(
        self, required: Sequence[str], optional: Sequence[str], other: str | None, marks: Marks
    ) -> str:
        """Each of these once, in any order, and `other` any number of times.

        A bit of the rule's parameter stands for each. Past the last bit, required members come in
        order at the end, and optional ones may repeat.
        """
        name = self.name()
        members = [*required[:_BITS], *optional]
        counted, repeated = members[:_BITS], members[_BITS:] + ([other] if other else [])
        if not (counted or repeated):
            return marks.empty
        starts = [f"{member} {name}::{1 << bit:#x}" for bit, member in enumerate(counted)]
        starts += [f"{member} {name}::0x0" for member in repeated]
        end = "".join(f"{marks.next} {member} " for member in required[_BITS:]) + marks.last
        self.rule(
            *(
                f"{marks.next} {member} {name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(counted)
            ),
            *(f"{marks.next} {member} {name}::_" for member in repeated),
            f"{end} %if is_ones([0:{min(len(required), _BITS)}])" if required else end,
            name=f"{name}::_",
        )
        some = f"{marks.first} {self.rule(*starts)}"
        return self.rule(some) if required else self.rule(some, marks.empty)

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
