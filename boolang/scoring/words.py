"""Counts words that a reply should not have, spelled as bans are."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..common.bans import Match, matcher_for
from ..common.errors import OptionError
from ..common.options import checked
from ..runs.replies import Reply
from .scorer import Case, Outcome
from .soundness import LETTERS


@dataclass(frozen=True)
class Words:
    phrases: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()
    column: str | None = None
    """It holds each row's own words."""
    flags: tuple[str, ...] = ()
    """The phrases as flags of `run`, where some came from files."""

    @classmethod
    def of(cls, phrases: Any = (), regexes: Any = (), column: Any = None) -> "Words":
        """From a caller's arguments, each checked."""
        if not isinstance(column, str | None):
            raise OptionError(f"avoid-column must be the name of a column, not {column!r:.60}")
        words = cls(_entries("ban", phrases), _entries("ban_regex", regexes), column)
        words.matches("")  # so a bad pattern is refused before a model loads
        return words

    def __bool__(self) -> bool:
        return bool(self.phrases or self.regexes or self.column)

    def __call__(self, cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
        outcomes = []
        for case, reply in zip(cases, replies, strict=True):
            spans = replace(self, phrases=(*self.phrases, *case.inputs.words)).spans(reply.text)
            found = [reply.text[start:end] for start, end in spans]
            outcome = {"score": float(not found), "found": found, "has_words": bool(found)}
            outcomes.append(outcome | {"marked": spans})
        return outcomes

    def matches(self, text: str) -> list[Match]:
        if not (self.phrases or self.regexes):
            return []
        return matcher_for(self.phrases, self.regexes).find_all(text)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where the text has the words. A stem stands for its whole word."""
        return [(match.start, _word_end(text, match)) for match in self.matches(text)]

    @property
    def ban_flags(self) -> list[str]:
        phrases = self.flags or [word for each in self.phrases for word in ("--ban", each)]
        patterns = [word for each in self.regexes for word in ("--ban-regex", each)]
        return [*phrases, *patterns, *["--ban", "WORD"] * bool(self.column)]

    def spelled(self, replies: Sequence[str], most: int) -> list[str]:
        """For a prompt: as the replies have them, the commonest first, and then the rest."""
        seen: Counter[str] = Counter()
        for text in replies:
            seen.update({" ".join(text[a:b].lower().split()) for a, b in self.spans(text)})
        words = sorted(seen, key=lambda word: (-seen[word], word))
        met = {match.ban for word in words for match in self.matches(word)}
        unseen = [each for each in self.phrases if each not in met]
        return [*words, *(re.sub(r"(?<=\w)\*$", "...", each) for each in unseen)][:most]


def _word_end(text: str, match: Match) -> int:
    is_stem = not match.is_regex and match.ban.endswith("*")
    rest = LETTERS.match(text, match.end) if is_stem else None
    return rest.end() if rest else match.end


def _entries(option: str, value: Any) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(checked(option, () if value is None else value)))
    except OptionError as error:
        raise OptionError(error.message.replace("ban", "avoid", 1), hint=error.hint) from None
