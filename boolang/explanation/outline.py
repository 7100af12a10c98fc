"""A program's variants and ops, each named by the text that sets it apart.

Every variant but the first is the right side of one op, and differs from that op's left side in
one stretch of text. So stretches are found without a diff, however far apart they lie.
"""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from ..bytecode.binding import Directives, Params
from ..bytecode.program import Program, bind
from ..common.terms import Last, UseModel

_MOST_STRETCHES = 16  # of a variant; twelve groups already make 4,096 variants
_LONGEST_WORD = 20
_LONGEST_OPERAND = 40  # characters
_MOST_NAMED = 3  # variants in an operand
_SHORTEST_GAP = 6  # characters that are worth an ellipsis
# Chinese and Japanese put no space between words, so there a character counts as one.
_INSIDE_WORD = re.compile(r"(?<=[^\W\u2e80-\ua4cf])(?=[^\W\u2e80-\ua4cf])")


class Join(NamedTuple):
    left: int
    symbol: str
    right: int


class Stretch(NamedTuple):
    start: int
    end: int

    def holds(self, other: "Stretch") -> bool:
        return self.start <= other.start and other.end <= self.end


class Excerpt(NamedTuple):
    text: str
    is_own: bool


class Outline:
    def __init__(
        self, texts: Sequence[str], directives: Sequence[str], joins: Sequence[Join]
    ) -> None:
        self.texts, self.directives, self.joins = texts, directives, joins
        self._sides = [_difference(texts[left], texts[right]) for left, _, right in joins]
        self._stretches: list[list[Stretch]] = [[] for _ in texts]
        for (left, _, right), (old, new) in zip(joins[::-1], self._sides[::-1], strict=True):
            if old.start == old.end == new.end or self._is_bare_directive(right):
                continue
            kept = _outside(self._stretches[left], old, moved_by=new.end - old.end)
            self._stretches[right] = [*kept, new][-_MOST_STRETCHES:]
            if old not in self._stretches[left]:
                self._stretches[left] = [*self._stretches[left], old][-_MOST_STRETCHES:]
        self._joins_into: dict[int, list[int]] = {}
        for index, join in enumerate(joins):
            self._joins_into.setdefault(join.left, []).append(index)
        # Every token's record asks for the same ones.
        self.parts, self.operand = functools.cache(self._parts), functools.cache(self._operand)
        self.name = functools.cache(self._name)

    @classmethod
    def of(cls, program: Program, params: Params | None) -> Self:
        directives = list(map(_written, bind(program, params).directives))
        joins = [Join(each.left, each.op.symbol, each.right) for each in program.combines]
        return cls(program.variants(params), directives, joins)

    def _parts(self, register: int, context: int) -> list[Excerpt]:
        """A variant's text, cut down to this many characters around each place that differs."""
        text, stretches = self.texts[register], self._stretches[register]
        edges = [edge for stretch in stretches for edge in stretch] or [0, len(text)]
        own = _innermost(stretches)
        parts, shown = [], 0
        for start, end in _merged((_around(text, edge, context) for edge in edges), _SHORTEST_GAP):
            parts += [Excerpt("…", False)] * (start > shown)
            cuts = sorted({start, end, *(e for each in own for e in each if start < e < end)})
            for piece in map(Stretch, cuts, cuts[1:]):
                parts.append(Excerpt(text[slice(*piece)], any(each.holds(piece) for each in own)))
            shown = end
        return parts + [Excerpt("…", False)] * (shown < len(text))

    def _name(self, register: int) -> str:
        """A variant, by the text that sets it apart."""
        own = (self.texts[register][slice(*each)] for each in _innermost(self._stretches[register]))
        text = " … ".join(filter(None, map(str.strip, own)))
        name = " ".join(filter(None, [self.directives[register], text and _quoted(text)]))
        return name or f"variant {register}"

    def _operand(self, index: int) -> str:
        """An op's right side, as a phrase."""
        inner = self._inner(index)
        if len(inner) >= _MOST_NAMED:
            registers = [self.joins[each].right for each in (index, *inner)]
            return f"variants {min(registers)} to {max(registers)}"
        others = (f" {self.joins[each].symbol} {self.operand(each)}" for each in self._next(index))
        return f"{{{self._lead(index)}{''.join(others)}}}" if inner else self._lead(index)

    def _next(self, index: int) -> list[int]:
        """The ops into an op's right side that are written in its operand, not beside it."""
        stretch = self._sides[index][1]
        return [
            each
            for each in self._joins_into.get(self.joins[index].right, ())
            if self._overlaps(self._sides[each], stretch)
        ]

    def _inner(self, index: int) -> list[int]:
        found = self._next(index)
        for each in found:
            found += self._next(each)
        return found

    @staticmethod
    def _overlaps(sides: tuple[Stretch, Stretch], stretch: Stretch) -> bool:
        old, new = sides
        has_same_text = old.start == old.end == new.end
        return has_same_text or (old.start <= stretch.end and stretch.start <= old.end)

    def _lead(self, index: int) -> str:
        """The first variant of an op's right side, by what it has in place of the left's."""
        (left, _, right), (old, new) = self.joins[index], self._sides[index]
        own = self.texts[right][slice(*new)]
        directives = self.directives[right] * (self.directives[right] != self.directives[left])
        if own or directives:
            return " ".join(filter(None, [directives, own and _quoted(own)]))
        if old.start == old.end:
            return f"variant {right}"
        if not self.texts[right]:
            return "the empty prompt"
        return f"the text without {_quoted(self.texts[left][slice(*old)])}"

    def _is_bare_directive(self, register: int) -> bool:
        return bool(self.directives[register]) and not self.texts[register]


def _written(directives: Directives) -> str:
    model, last, judge = directives
    return "".join(map(str, filter(None, [model and UseModel(model), last and Last(last), judge])))


def _difference(a: str, b: str) -> tuple[Stretch, Stretch]:
    """The stretch of each text, in whole words, outside which the two are equal."""
    head = 0 if a.endswith(b) != b.endswith(a) else len(os.path.commonprefix([a, b]))
    tail = len(os.path.commonprefix([a[head:][::-1], b[head:][::-1]]))
    for _ in range(_LONGEST_WORD):
        head -= any(_INSIDE_WORD.match(text, head) for text in (a, b))
        tail -= any(_INSIDE_WORD.match(text, len(text) - tail) for text in (a, b))
    return Stretch(head, len(a) - tail), Stretch(head, len(b) - tail)


def _outside(stretches: Iterable[Stretch], replaced: Stretch, moved_by: int) -> list[Stretch]:
    """Where these stretches lie once another is replaced. Those that it touches are gone."""
    return [
        Stretch(start, end) if end <= replaced.start else Stretch(start + moved_by, end + moved_by)
        for start, end in stretches
        if (start, end) != replaced and (end <= replaced.start or start >= replaced.end)
    ]


def _innermost(stretches: Sequence[Stretch]) -> list[Stretch]:
    return _merged(a for a in stretches if not any(a != b and a.holds(b) for b in stretches))


def _around(text: str, place: int, context: int) -> Stretch:
    start, end = place - context, place + context
    start = 0 if start < _SHORTEST_GAP else start
    end = len(text) if end > len(text) - _SHORTEST_GAP else end
    for _ in range(_LONGEST_WORD):
        start -= bool(_INSIDE_WORD.match(text, start))
        end += bool(_INSIDE_WORD.match(text, end))
    return Stretch(start, end)


def _merged(stretches: Iterable[Stretch], gap: int = 0) -> list[Stretch]:
    merged: list[Stretch] = []
    for start, end in sorted(stretches):
        if merged and start <= merged[-1].end + gap:
            merged[-1] = Stretch(merged[-1].start, max(end, merged[-1].end))
        else:
            merged.append(Stretch(start, end))
    return merged


def _quoted(text: str) -> str:
    text = text.strip() or text
    if len(text) > _LONGEST_OPERAND:
        text = f"{text[: _LONGEST_OPERAND // 2]}…{text[-_LONGEST_OPERAND // 2 :]}"
    return "“" + text.replace("\n", "↵") + "”"
