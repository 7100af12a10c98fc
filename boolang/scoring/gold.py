"""How right an answer is, from 0 to 1."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import regex

from ..common.display import excerpt, listed
from ..common.errors import OptionError
from ..runs.replies import Reply
from ..tables.columns import as_list, as_text, cell, folded, no_value
from .scorer import Case, Outcome

Metric = Callable[[str, Any], float]

# Combining marks are the vowels and tones of Hindi and Thai, so one goes only with its symbol.
_PUNCTUATION = regex.compile(r"[^\p{L}\p{M}\p{N}_\s]\p{M}*")
_ARTICLES = ("a", "an", "the")
_TEXTS = re.compile(r"""\s*\[\s*["']""")  # a list of answers, where [1, 2] is one answer

NO_GOLD = "with no right answers, name a habit with --habit or --avoid"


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


@dataclass(frozen=True)
class Gold:
    column: str = "gold"
    metric: str | Metric = "exact"

    def __post_init__(self) -> None:
        metric = self.metric
        if not callable(metric) and not (isinstance(metric, str) and metric in METRICS):
            raise OptionError(f"metric must be {listed([*METRICS, 'a function'], 'or')}")
        if not isinstance(self.column, str):
            raise OptionError(f"gold must be the name of a column, not {self.column!r:.60}")

    def __call__(self, cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
        return [
            {"score": grade(self.metric, reply.text, self.of(case.cells, case.inputs.labels))}
            | ({} if reply.confidence is None else {"confidence": reply.confidence})
            for case, reply in zip(cases, replies, strict=True)
        ]

    def is_empty(self, cells: object) -> bool:
        """Whether this is a row that no one has labelled yet."""
        with suppress(OptionError):  # `of` says what is wrong
            gold = cell(cells, self.column) if isinstance(cells, Mapping) else "unreadable"
            return gold is None or (isinstance(gold, str) and not gold.strip())
        return False

    def of(self, cells: Mapping[Any, Any], choices: Sequence[str]) -> Any:
        """A row's gold as the metric takes it. It must be among the choices, if there are any."""
        if (gold := cell(cells, self.column)) is None:
            error = no_value(cells, [self.column])
            error.hint = error.hint and f"{error.hint}; {NO_GOLD}"
            raise error
        if callable(self.metric) and not choices:
            return gold
        known = set(map(folded, choices))
        is_one = isinstance(gold, str) and (folded(gold) in known or not _TEXTS.match(gold))
        several = None if is_one else as_list(gold)
        texts = [as_text(each, self.column) for each in ([gold] if several is None else several)]
        if not texts or not all(map(folded, texts)):
            raise OptionError(f"no value for {self.column}")
        if choices and (strays := [text for text in texts if folded(text) not in known]):
            offered = listed([excerpt(choice, 30) for choice in choices[:8]], "or")
            raise OptionError(
                f"the gold {excerpt(strays[0])} is none of the choices",
                hint=f"it must be a choice's text, such as {offered}",
            )
        return gold if callable(self.metric) else texts


def grade(metric: str | Metric, answer: str, gold: Any) -> float:
    """A named metric takes the best of a list of right answers. A function gets the cell itself."""
    if isinstance(metric, str):
        return float(max(METRICS[metric](answer, text) for text in gold))
    result: Any = metric(answer, gold)
    number = result.item() if hasattr(result, "item") else result  # from numpy or torch
    if not isinstance(number, Real) or not 0 <= float(number) <= 1:
        raise OptionError(f"the metric must give a number from 0 to 1, not {result!r:.60}")
    return float(number)
