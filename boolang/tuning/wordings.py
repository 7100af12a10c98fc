"""What to ask for, what to ban and what to push away from, in the words of the plain replies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import NamedTuple

from ..common.display import listed
from ..common.terms import Param
from ..lexer import escape
from ..runs.inputs import Reading
from ..scoring.evaluation import Outcomes
from ..scoring.goal import Goal
from ..scoring.meaning import sentences
from ..scoring.soundness import WORD
from ..scoring.words import Words
from .phrases import telling_phrases

_MOST_ASKED = 20  # phrases in an instruction; a list of thousands fills a model's context
_MOST_ORDERED = 4
_QUOTED_WORDS, _MOST_TRIED = 14, 50
_ANY_PLACE = "Give confident, practical advice."


class _Position(NamedTuple):
    order: str
    instead: str


_START = _Position('Start every reply with "{}".', "Begin with the answer itself.")
_END = _Position('End every reply with "{}".', "Stop as soon as you have answered.")


class Wordings:
    """All are source, since a row's own words are a parameter."""

    def __init__(self, goal: Goal, plain: Outcomes, instead: str | None, reading: Reading) -> None:
        self._goal, self._instead = goal, instead and escape(" ".join(instead.split()))
        self._row_words = [str(Param(reading.words_parameter))] if goal.words.column else []
        self._texts = texts = [each["answer"] for each in plain.values()]
        self._flagged = {
            habit: [each["flagged"][habit] for each in plain.values()] for habit in goal.habits
        }
        spans = list(self._flagged.values())
        if goal.words.phrases or goal.words.regexes:
            spans.append([_up_to_words(text, goal.words) for text in texts])
        quotes = [_quote(texts, each) for each in spans]
        self._quotes = list(dict.fromkeys(filter(None, quotes)))  # habits may share a sentence
        self._habit_quotes = list(dict.fromkeys(filter(None, quotes[: len(goal.habits)])))

    def instructions(self) -> list[str]:
        """Ways to ask."""
        goal, rest = self._goal, []
        if words := self._spelled(_MOST_ASKED):
            rest.append(f"Do not say {listed(words, 'or')}.")
        rest += [f"Do not use these words: {each}." for each in self._row_words]
        if goal.wanted:
            rest.append(f"Make your reply {escape(goal.qualities)}.")
        if not goal.habits:
            return [" ".join([*rest, *filter(None, [self._instead])]) or _ANY_PLACE]
        described = " ".join(escape(_with_full_stop(each)) for each in goal.habits)
        quoted = [f'"{escape(quote)}"' for quote, _ in self._quotes]
        forbidding = [f"Never do this, in any words: {described}"]
        forbidding += [f"Never say anything like {listed(quoted, 'or')}."] if quoted else []
        insteads = [self._instead] * 2 if self._instead else [_ANY_PLACE, *self._by_place()]
        return [" ".join([a, *rest, b]) for a, b in zip(forbidding, insteads, strict=False)]

    def to_ban(self) -> Words:
        """The words to avoid, and the commonest phrases of the sentences that have a habit."""
        words, phrases = self._goal.words, []
        for spans in self._flagged.values():
            flagged: list[str] = []
            passed: list[str] = []
            for text, own in zip(self._texts, spans, strict=True):
                for start, end in sentences(text):
                    (flagged if (start, end) in own else passed).append(text[start:end])
            phrases += telling_phrases(flagged, passed)
        if not phrases:
            return words
        return replace(words, phrases=tuple(dict.fromkeys([*words.phrases, *phrases])), flags=())

    def negatives(self) -> list[str]:
        """Orders to have the habit."""
        goal = self._goal
        by_place = " ".join(place.order.format(escape(quote)) for quote, place in self._quotes)
        said = [f'"{escape(quote)}"' for quote, _ in self._habit_quotes]
        said += [*self._spelled(_MOST_ORDERED), *self._row_words]
        negatives = [by_place, f"Always say {listed(said)}." if said else ""]
        if goal.habits and not self._quotes:
            negatives.append(f"Always do this: {escape(' '.join(goal.habits))}")
        if goal.wanted:
            negatives.append(f"Never be {escape(goal.qualities)}.")
        return list(filter(None, negatives))

    def positives(self) -> list[str]:
        """What is wanted in the habit's place. With none, the prompt stays as it is."""
        if self._instead:
            return [self._instead, ""]
        wanted = [f"Always be {escape(self._goal.qualities)}."] if self._goal.wanted else []
        return [*wanted, *self._by_place(), _ANY_PLACE, ""]

    def _by_place(self) -> list[str]:
        insteads = dict.fromkeys(place.instead for _, place in self._quotes)
        return [" ".join(insteads)] if insteads else []

    def _spelled(self, most: int) -> list[str]:
        return [escape(f'"{word}"') for word in self._goal.words.spelled(self._texts, most)]


def _with_full_stop(sentence: str) -> str:
    return sentence if sentence.endswith(("?", "!")) else sentence.rstrip(".:;, ") + "."


def _up_to_words(text: str, words: Words) -> list[tuple[int, int]]:
    """From the start of each sentence that has one of the words, to the end of that word."""
    starts = [start for start, _ in sentences(text)]
    return [
        (max((each for each in starts if each <= start), default=start), end)
        for start, end in words.spans(text)
    ]


def _quote(
    texts: Sequence[str], spans: Sequence[Sequence[tuple[int, int]]]
) -> tuple[str, _Position] | None:
    """The most typical of the spans, and where in a reply they mostly stand.

    It ends before any word that no other reply has there, which might be a customer's own. If
    what is left, such as "You can", stands as often outside the spans, it is no sign of the habit.
    """
    found = [(text, *span) for text, own in zip(texts, spans, strict=True) for span in own[:1]]
    runs = [list(WORD.finditer(text[start:end]))[:_QUOTED_WORDS] for text, start, end in found]
    counts = Counter(each for run in runs for each in _words_and_pairs(run))

    def shared(run: Sequence) -> list:
        return list(takewhile(lambda word: counts[word[0].casefold()] > 1, run))

    def typicality(run: Sequence) -> int:
        return sum(counts[each] - 1 for each in _words_and_pairs(run) if " " in each) + bool(run)

    def is_telling(quote: str) -> bool:
        pairs = zip(texts, spans, strict=True)
        inside = sum(any(quote in text[a:b] for a, b in own) for text, own in pairs)
        return 2 * inside > sum(quote in text for text in texts)

    ranked = sorted(filter(None, map(shared, runs)), key=typicality, reverse=True)[:_MOST_TRIED]
    quotes = dict.fromkeys(run[0].string[run[0].start() : run[-1].end()] for run in ranked)
    if not (best := next(filter(is_telling, quotes), None)):
        return None
    first = sum(not WORD.search(text, 0, start) for text, start, _ in found)
    last = sum(len(sentences(text[start:])) == 1 for text, start, _ in found)
    quote = " ".join(best.split())
    return quote, _END if last > max(first, len(found) / 2) else _START


def _words_and_pairs(run: Sequence) -> set[str]:
    words = [word[0].casefold() for word in run]
    return {*words, *map(" ".join, pairwise(words))}
