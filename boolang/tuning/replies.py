"""Judging a reply with no gold: is it sound, does it show the habit, and what does it cost."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from ..batching.columns import as_list, as_text
from ..common.bans import Match, matcher_for
from ..common.errors import OptionError
from ..common.options import checked

MIN_TOKENS = 4  # a reply with fewer, its EOS included, was cut off at once
MAX_REPETITION = 0.3  # ordinary prose has under 0.1, and a sentence said twice about 0.4
MAX_COST = 100.0  # stands for a token that the plain prompt rules out, as JSON has no infinity

_RUN = 4  # words
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
WORD = regex.compile(rf"[{_UNSPACED}]|[\w--[{_UNSPACED}]]+(?:['’][\w--[{_UNSPACED}]]+)*", regex.V1)
_STUCK = re.compile(r"(.{1,12}?)\1{11}\Z", re.DOTALL)  # a loop inside one word, or of marks


@dataclass(frozen=True)
class Habit:
    """What a reply should not say, spelled as bans are. `column` holds each row's own words."""

    phrases: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()
    column: str | None = None

    @classmethod
    def of(cls, phrases: Any = (), regexes: Any = (), column: Any = None) -> "Habit":
        """From a caller's arguments, each checked."""
        if not isinstance(column, str | None):
            raise OptionError(f"avoid-column must be the name of a column, not {column!r:.60}")
        habit = cls(_entries("ban", phrases), _entries("ban_regex", regexes), column)
        habit.matches("")  # so a bad pattern is refused before a model loads
        return habit

    def __bool__(self) -> bool:
        return bool(self.phrases or self.regexes or self.column)

    def with_words(self, words: Sequence[str]) -> "Habit":
        """The habit in one row, which has these words in its column."""
        return replace(self, phrases=(*self.phrases, *words), column=None)

    def matches(self, text: str) -> list[Match]:
        if not (self.phrases or self.regexes):
            return []
        return matcher_for(self.phrases, self.regexes).find_all(text)

    def found_in(self, text: str) -> list[str]:
        """Each place where the text shows the habit, as it is written there."""
        return [text[match.start : match.end] for match in self.matches(text)]


def _entries(option: str, value: Any) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(checked(option, () if value is None else value)))
    except OptionError as error:
        raise OptionError(error.message.replace("ban", "avoid", 1), hint=error.hint) from None


def words_in_cell(value: Any, column: str) -> list[str]:
    """A list, or text with commas, semicolons, `|` or line breaks between its words."""
    items = as_list(value)
    if items is None:
        items = re.split(r"[,;|\n]", as_text(value, column))
    if not (words := [word for item in items if (word := as_text(item, column).strip())]):
        raise OptionError(f"no value for {column}")
    return words


def repetition(text: str) -> float:
    """The share of the text's runs of four words that it has said before."""
    words = WORD.findall(text.casefold())
    runs = [tuple(words[start : start + _RUN]) for start in range(len(words) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def fault(text: str, tokens: int, plain_tokens: int = MIN_TOKENS) -> str | None:
    """Why a reply is not sound, or None if it is. It may be as short as the plain prompt's."""
    if not WORD.search(text):
        return "empty"
    if tokens < min(MIN_TOKENS, plain_tokens):
        return "cut off"
    if repetition(text) > MAX_REPETITION or _STUCK.search(text[-200:]):
        return "looping"
    return None


def cost(plain_logprob: float, tokens: int) -> float:
    """Nats a token, from the whole reply's log-probability under the plain prompt."""
    return min(-plain_logprob / max(tokens, 1), MAX_COST)
