"""Whether a reply is one at all: saying nothing is the easiest way to be free of a habit."""

import re
from collections.abc import Sequence

import regex

from ..common.bans import UNSPACED_SCRIPTS
from ..runs.replies import Reply
from .scorer import Case, Outcome

MIN_TOKENS = 4  # a reply with fewer, its EOS included, was cut off at once
MAX_REPETITION = 0.3  # ordinary prose has under 0.1, and a sentence said twice about 0.4

_RUN = 4  # words
LETTERS = regex.compile(rf"[\w--[{UNSPACED_SCRIPTS}]]+", regex.V1)
WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]|{LETTERS.pattern}(?:['’]{LETTERS.pattern})*", regex.V1)
# A loop inside one word, or of marks. Numbers, rules and white space have long runs of their own.
_STUCK = re.compile(r"(?:([^\d\s=_*-].{0,11}?)\1{11}|(.{1,4}?)\2{39})\Z", re.DOTALL)


def soundness(cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
    outcomes = []
    for case, reply in zip(cases, replies, strict=True):
        flaw = fault(reply.text, reply.length, case.plain.length)
        outcomes.append(
            {
                "score": float(not flaw),
                "fault": flaw,
                "sound": not flaw,
                "cost": reply.cost,
                "repetition": repetition(reply.text),
                "length": reply.length,
                "cut": reply.is_cut,
            }
        )
    return outcomes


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
