"""Finds a model's habits: the openings and phrases that its replies repeat."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..bytecode.binding import Params
from ..bytecode.program import Program, check_program
from ..common.bans import Matcher
from ..common.display import brief
from ..common.errors import BoolangError, OptionError
from ..runs.batching import streamed
from ..runs.candidate import Candidate, read_keywords
from ..runs.inputs import Reading, WarnOnce
from ..runs.replies import Record, samples_in
from ..runs.run import failure_warning
from ..runs.workers import Worker
from ..scoring.soundness import WORD
from ..tables.stored import check_rows

if TYPE_CHECKING:
    from ..vm import VM

DEFAULT_TOP = 20

_LEAST_SHARE = 0.05
_MOST_WORDS = 8
_LONG_WORD = 5  # letters; shorter words are mostly grammar, such as "the" and "with"
_SAME_REPLIES = 0.7  # overlapping phrases that have this share of replies in common are one habit
_BANNED_WORDS, _MOST_BANNED = 3, 10
_STRAY_SHARE = 0.25  # of a banned phrase's uses, those in sentences that are free of the habit

Words = tuple[str, ...]


class Phrase(NamedTuple):
    text: str
    share: float
    """Of the replies: those that have it although their prompt does not."""
    is_opening: bool
    """Whether most of them start with it."""


def habits(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    params: Params | None = None,
    *,
    top: int = DEFAULT_TOP,
    column: Mapping[str, str] | None = None,
    **options: Any,
) -> list[Phrase]:
    """The `top` openings and phrases that the replies repeat most, beyond what their prompts hold.

    `options` are those of `VM.generate`, and the seed is 0 unless given.
    """
    check_rows(rows)
    candidate = habits_candidate(program, params, *read_keywords(options, column), top)
    seeded = candidate.with_options(seed=candidate.settings.seed or 0)
    return repeated_phrases(*replies_of(candidate, streamed(Worker.of(vm), seeded, rows)), top)


def habits_candidate(
    program: Program, params: Params | None, options: Mapping[str, Any], reading: Reading, top: int
) -> Candidate:
    check_program(program)
    if type(top) is not int or top < 1:
        raise OptionError(f"top must be a whole number, 1 or more, not {brief(top)}")
    program = replace(program, header=replace(program.header, labels=()))
    return Candidate.of(program, params, options, reading, name="")


def replies_of(candidate: Candidate, records: Iterable[Record]) -> tuple[list[str], list[str]]:
    """The replies in row order, and the prompt of each."""
    found, failures, total = [], {}, 0
    for record in records:
        total += 1
        if "error" in record:
            failures[record["row"]] = record["error"]
            continue
        messages = candidate.prompt(candidate.reader.read(record["input"]))
        prompt = "\n".join(each.text for each in messages)
        found += [(record["row"], each["text"].strip(), prompt) for each in samples_in(record)]
    failed = failure_warning(failures, total, ", and are not counted") if failures else None
    if len(found) < 2:
        message = f"a habit takes two replies or more, and there are {len(found)}"
        raise BoolangError(message, hint=failed.message if failed else None)
    if failed:
        WarnOnce()(failed)
    _, replies, prompts = map(list, zip(*sorted(found), strict=True))
    return replies, prompts


def telling_phrases(flagged: Sequence[str], passed: Sequence[str]) -> list[str]:
    """A few short phrases that between them are in most flagged sentences, and in few others."""
    found, spellings = _frequent_runs(flagged, 2)
    elsewhere = _frequent_runs(passed, 1)[0]
    telling = {
        words: holders
        for words, holders in found.items()
        if len(words) <= _BANNED_WORDS
        and _says_something(spellings[words])
        and len(elsewhere.get(words, ())) <= _STRAY_SHARE * len(holders)
    }
    chosen: list[Words] = []
    # A model under a ban keeps its sentence and changes a word, so a sentence is covered twice.
    for _ in range(2):
        left = set(range(len(flagged)))
        while telling and len(chosen) < _MOST_BANNED:
            best = min(telling, key=lambda words: (-len(telling[words] & left), len(words), words))
            if len(telling[best] & left) < 2:
                break
            left -= telling[best]
            chosen.append(best)
            telling = {words: each for words, each in telling.items() if not _holds(words, best)}
    return [spellings[words] for words in chosen]


def _says_something(phrase: str) -> bool:
    """Whether it is more than grammar, as "as an AI" is, and "for any" and "don't" are not."""
    words = [word.replace("’", "'").partition("'")[0] for word in WORD.findall(phrase)]
    least = _LONG_WORD - 1 if words[1:] else _LONG_WORD
    return any(len(word) >= least or (word[1:] and word.isupper()) for word in words)


def _holds(words: Words, part: Words) -> bool:
    return any(words[i : i + len(part)] == part for i in range(len(words)))


def repeated_phrases(replies: Sequence[str], prompts: Sequence[str], top: int) -> list[Phrase]:
    least = max(2, math.ceil(_LEAST_SHARE * len(replies)))
    found, spellings = _frequent_runs(replies, least)
    topic = {_folded(word) for prompt in set(prompts) for word in WORD.findall(prompt)}

    def weight(words: Words) -> tuple[float, ...]:
        return len(found[words]) * math.sqrt(len(words)), len(words)

    chosen: list[tuple[Words, Phrase]] = []
    for words in sorted(sorted(found), key=weight, reverse=True):
        if len(chosen) == top:
            break
        if any(_is_same_habit(words, other, found) for other, _ in chosen):
            continue
        # Counted again as a ban would be, so that the share is the one that `--avoid` finds.
        matcher = Matcher([spellings[words]])
        matches = (
            matcher.search(replies[i]) for i in found[words] if not matcher.search(prompts[i])
        )
        starts = [match.start for match in matches if match]
        is_opening = starts.count(0) * 2 > len(starts)
        has_own_word = any(len(word) >= _LONG_WORD and word not in topic for word in words)
        if len(starts) >= least and (len(words) > 2 or has_own_word or (is_opening and words[1:])):
            chosen.append((words, Phrase(spellings[words], len(starts) / len(replies), is_opening)))
    return sorted((phrase for _, phrase in chosen), key=lambda p: (not p.is_opening, -p.share))


def _frequent_runs(
    replies: Sequence[str], least: int
) -> tuple[dict[Words, set[int]], dict[Words, str]]:
    """The runs of words in `least` replies or more, each with those replies, and its spelling.

    A run grows only from a frequent one, so rare runs take no memory.
    """
    found: dict[Words, set[int]] = {}
    spellings: dict[Words, str] = {}
    # A run so far: its reply, its words, and where it starts and ends there.
    runs: list[tuple[int, Words, int, int]] = [
        (index, (_folded(word[0]),), word.start(), word.end())
        for index, reply in enumerate(replies)
        for word in WORD.finditer(reply)
    ]
    for _ in range(_MOST_WORDS):
        holders: dict[Words, set[int]] = defaultdict(set)
        for index, words, _, _ in runs:
            holders[words].add(index)
        found |= {words: each for words, each in holders.items() if len(each) >= least}
        longer = []
        for index, words, start, end in (run for run in runs if run[1] in found):
            reply = replies[index]
            spellings[words] = min(
                spellings.get(words, reply[start:end]), reply[start:end], key=str.swapcase
            )
            after = WORD.search(reply, end)
            if after and reply[end : after.start()] in ("", " ", "-"):  # punctuation ends a phrase
                longer.append((index, (*words, _folded(after[0])), start, after.end()))
        runs = longer
    return found, spellings


def _folded(word: str) -> str:
    return word.casefold().replace("’", "'")


def _is_same_habit(words: Words, other: Words, found: Mapping[Words, set[int]]) -> bool:
    shared = len(found[words] & found[other]) / len(found[words])
    return _holds(words, other) or (shared >= _SAME_REPLIES and not set(words).isdisjoint(other))
