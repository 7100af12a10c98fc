"""How right an answer is, from 0 to 1."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

import regex

from ..common.display import listed
from ..common.errors import OptionError

Metric = Callable[[str, Any], float]

# Combining marks are the vowels and tones of Hindi and Thai, so one goes only with its symbol.
_PUNCTUATION = regex.compile(r"[^\p{L}\p{M}\p{N}_\s]\p{M}*")
_ARTICLES = ("a", "an", "the")


def folded(text: str) -> str:
    """The same for texts that differ in case, in their spaces, or in how an accent is stored."""
    return " ".join(unicodedata.normalize("NFC", text.casefold()).split())


def _exact(answer: str, gold: str) -> float:
    return folded(answer) == folded(gold)


def _contains(answer: str, gold: str) -> float:
    return folded(gold) in folded(answer)


def _f1(answer: str, gold: str) -> float:
    """The overlap of their words, as in SQuAD (Rajpurkar et al., 2016)."""
    written, wanted = _words(answer), _words(gold)
    if not written or not wanted:
        return _exact(answer, gold)
    return 2 * (written & wanted).total() / (written.total() + wanted.total())


def _words(text: str) -> Counter[str]:
    words = _PUNCTUATION.sub("", folded(text)).split()
    return Counter(word for word in words if word not in _ARTICLES)


METRICS: dict[str, Metric] = {"exact": _exact, "contains": _contains, "f1": _f1}


def check_metric(metric: object) -> None:
    if not callable(metric) and not (isinstance(metric, str) and metric in METRICS):
        raise OptionError(f"metric must be {listed([*METRICS, 'a function'], 'or')}")


def grade(metric: str | Metric, answer: str, gold: Any) -> float:
    """A named metric takes the best of a list of right answers. A function gets the cell itself."""
    if isinstance(metric, str):
        return float(max(METRICS[metric](answer, text) for text in gold))
    result: Any = metric(answer, gold)
    number = result.item() if hasattr(result, "item") else result  # from numpy or torch
    if not isinstance(number, Real) or not 0 <= float(number) <= 1:
        raise OptionError(f"the metric must give a number from 0 to 1, not {result!r:.60}")
    return float(number)
