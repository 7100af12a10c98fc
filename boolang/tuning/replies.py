"""Judging a reply with no gold: is it sound, does it show the habit, and what does it cost."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import regex

from ..batching.columns import as_list, as_text, column_key
from ..common.bans import UNSPACED_SCRIPTS, Match, matcher_for
from ..common.display import brief, listed
from ..common.errors import OptionError
from ..common.options import checked
from ..common.terms import NAME, Judge, is_label

if TYPE_CHECKING:
    from ..vm import Completion

MIN_TOKENS = 4  # a reply with fewer, its EOS included, was cut off at once
MAX_REPETITION = 0.3  # ordinary prose has under 0.1, and a sentence said twice about 0.4
MAX_COST = 100.0  # stands for a token that the plain prompt rules out, as JSON has no infinity

_OPENING = 30  # characters
_RUN = 4  # words
_LETTERS = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]+", regex.V1)
WORD = regex.compile(
    rf"[{UNSPACED_SCRIPTS}]|{_LETTERS.pattern}(?:['’]{_LETTERS.pattern})*", regex.V1
)
# A loop inside one word, or of marks. Numbers, rules and white space have long runs of their own.
_STUCK = re.compile(r"(?:([^\d\s=_*-].{0,11}?)\1{11}|(.{1,4}?)\2{39})\Z", re.DOTALL)


@dataclass(frozen=True)
class Habit:
    """What a reply should not say, spelled as bans are. `column` holds each row's own words."""

    phrases: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()
    column: str | None = None
    typed: tuple[str, ...] = ()
    """The phrases as flags of `run`, where some came from files."""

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
        return [text[match.start : _word_end(text, match)] for match in self.matches(text)]

    def opening(self, text: str) -> list[str]:
        """The text's first words, up to the end of the habit, if that comes so early."""
        ends = [_word_end(text, match) for match in self.matches(text)[:1]]
        return [" ".join(text[:end].split()) for end in ends if end <= _OPENING]

    @property
    def parameter(self) -> str:
        """The one that holds a row's words, in a prompt that names them."""
        name = column_key(self.column)
        return name if NAME.fullmatch(name) else "words"

    @property
    def ban_flags(self) -> list[str]:
        phrases = self.typed or [word for each in self.phrases for word in ("--ban", each)]
        return [*phrases, *(word for each in self.regexes for word in ("--ban-regex", each))]

    def spelled(self, seen: Counter[str], most: int) -> list[str]:
        """The habit in words for a prompt: those `seen` in replies, and then the rest."""
        words = sorted(seen, key=lambda word: (-seen[word], word))
        met = {match.ban for word in words for match in self.matches(word)}
        unseen = [each for each in self.phrases if each not in met]
        words += [re.sub(r"(?<=\w)\*$", "...", each) for each in unseen]
        return (words or list(self.regexes))[:most]


def _word_end(text: str, match: Match) -> int:
    is_stem = not match.is_regex and match.ban.endswith("*")
    rest = _LETTERS.match(text, match.end) if is_stem else None
    return rest.end() if rest else match.end


@dataclass(frozen=True)
class Goal:
    """What makes a reply good: it is free of the habit, and judges give it the wanted labels."""

    habit: Habit
    wanted: tuple[Judge, ...] = ()

    @classmethod
    def of(cls, habit: Habit, want: Any) -> "Goal":
        """`want` maps judges' names to labels, or is one or more `NAME=LABEL`."""
        texts = [want] if isinstance(want, str) else want or ()
        if not isinstance(texts, Mapping | Sequence):
            raise OptionError(f"want must map a judge's name to a label, not {brief(want)}")
        pairs = texts.items() if isinstance(texts, Mapping) else [_pair(each) for each in texts]
        for name, label in pairs:
            if not (NAME.fullmatch(str(name)) and isinstance(label, str) and is_label(label)):
                given = f"{name}={label}".removesuffix("=")
                raise OptionError(f"want takes a judge's name, = and a label, not {given!r:.60}")
        return cls(habit, tuple(Judge(name, label) for name, label in pairs))

    def __bool__(self) -> bool:
        return bool(self.habit or self.wanted)

    @property
    def qualities(self) -> str:
        return listed(judge.label.lower().replace("_", " ") for judge in self.wanted)

    def grade(
        self,
        replies: Sequence["Completion"],
        plain_logprobs: Sequence[float],
        words: Sequence[str],
        judges: Mapping[str, Callable[[list[str], str], Any]],
    ) -> list[dict[str, Any]]:
        """The outcome of each reply to one row. The first is the plain prompt's."""
        habit, texts = self.habit.with_words(words), [reply.text for reply in replies]
        chances = [_judged(judges[each.name], each, texts) for each in self.wanted]
        outcomes = []
        for reply, logprob, *wanted in zip(replies, plain_logprobs, *chances, strict=True):
            length, found = len(reply.token_ids), habit.found_in(reply.text)
            flaw = fault(reply.text, length, len(replies[0].token_ids))
            outcomes.append(
                {
                    "answer": reply.text,
                    "score": 0.0 if found or flaw else float(math.prod(wanted)),
                    "found": found,
                    "fault": flaw,
                    "cost": cost(logprob, length),
                    "repetition": repetition(reply.text),
                    "length": length,
                }
            )
        return outcomes


def _judged(
    function: Callable[[list[str], str], Any], judge: Judge, texts: list[str]
) -> list[float]:
    from ..vm import judge_probabilities

    return judge_probabilities(function, judge, texts).clamp(max=1).tolist()


def _pair(text: object) -> tuple[str, str]:
    name, _, label = str(text).partition("=")
    return name.strip(), label.strip()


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
