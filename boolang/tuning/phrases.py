"""Finds a model's habits: the openings and phrases that its replies repeat."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..batching.plan import BatchPlan
from ..batching.runner import Record, Runner, check_rows
from ..bytecode.binding import Params
from ..bytecode.conversation import with_messages
from ..bytecode.program import Program, bind, check_program
from ..common.bans import Matcher
from ..common.display import brief
from ..common.errors import BoolangError, OptionError
from .replies import WORD
from .task import SAMPLING, for_messages, warn

if TYPE_CHECKING:
    from ..vm import VM

DEFAULT_TOP = 20

_LEAST_SHARE = 0.05
_MOST_WORDS = 8
_LONG_WORD = 5  # letters; shorter words are mostly grammar, such as "the" and "with"
_SAME_REPLIES = 0.7  # overlapping phrases that have this share of replies in common are one habit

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

    `options` are those of `VM.generate`. Replies are greedy unless one of them says otherwise.
    """
    check_rows(rows)
    plan = plan_for(program, params, options, top, column)
    return repeated_phrases(plan, Runner(vm, plan).records(enumerate(rows)), top)


def plan_for(
    program: Program,
    params: Params | None,
    options: Mapping[str, Any],
    top: int,
    column: Mapping[str, str] | None,
) -> BatchPlan:
    """Samples as `tune` does, so that it finds the habits that `tune` will count."""
    check_program(program)
    if type(top) is not int or top < 1:
        raise OptionError(f"top must be a whole number, 1 or more, not {brief(top)}")
    given = {name: value for name, value in options.items() if value is not None}
    is_greedy = {*given, *program.header.options}.isdisjoint(SAMPLING)
    program = for_messages(replace(program, header=replace(program.header, labels=())), given)
    given |= {"greedy": True} if is_greedy else {}
    return BatchPlan(program, params, given, column=column)


def repeated_phrases(plan: BatchPlan, records: Iterable[Record], top: int) -> list[Phrase]:
    replies: list[str] = []
    prompts: list[str] = []
    failed: list[Record] = []
    for record in records:
        if "error" in record:
            failed.append({"row": record["row"], "error": record["error"]})
            continue
        filling = plan.read(record["input"])
        program, said = with_messages(plan.program.first_variant(), filling.messages or [])
        prompt = "\n".join(each.text for each in bind(program, filling.params | said).variants[0])
        for sample in record.get("samples", [record]):
            replies.append(sample["text"].strip())
            prompts.append(prompt)
    first = "the first is row {row}: {error}".format_map(failed[0]) if failed else ""
    if len(replies) < 2:
        raise BoolangError(
            f"a habit takes two replies or more, and there are {len(replies)}", hint=first or None
        )
    if failed:
        warn(f"{len(failed):,} of the rows failed, and are not counted; {first}")
    return _most_repeated(replies, prompts, top)


def _most_repeated(replies: Sequence[str], prompts: Sequence[str], top: int) -> list[Phrase]:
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
    is_longer = any(words[i : i + len(other)] == other for i in range(len(words)))
    return is_longer or (shared >= _SAME_REPLIES and not set(words).isdisjoint(other))
