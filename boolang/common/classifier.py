"""What `tune --classify` fits: from a row's scores and words to each label's probability.

docs/labelling.md describes its file.
"""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import regex

from .display import brief
from .errors import OptionError

FORMAT = "boolang-classifier"
VERSION = 1
FIT_AGAIN = "take the key classifier out of the header, and fit it again with tune --classify"

_FLOOR = 30  # nats below the best label: the score of one that the program rules out
_LARGEST = 1e9  # far beyond any fitted number, and far from overflow
# Scripts with no spaces go by the character, so their pairs stand for words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


def terms_of(text: str) -> list[str]:
    """Its words, and its pairs of words."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return [*words, *map(" ".join, pairwise(words))]


def centred(scores: Sequence[float | None]) -> list[float]:
    """Only their differences say anything."""
    floor = max((score for score in scores if score is not None), default=0) - _FLOOR
    numbers = [floor if score is None else max(score, floor) for score in scores]
    mean = sum(numbers) / len(numbers)
    return [number - mean for number in numbers]


@dataclass(frozen=True)
class Classifier:
    labels: Sequence[str]
    scale: float
    offsets: Sequence[float]
    terms: Mapping[str, Sequence[float]] = field(repr=False)
    """For each, its inverse document frequency and then its weight for each label."""
    threshold: float = 0
    """A row of lower confidence is doubtful."""
    fitted_for: Mapping[str, str] = field(default_factory=dict)
    """Digests of the model and the program."""

    def probabilities(self, scores: Sequence[float | None], text: str) -> list[float]:
        logits = [self.scale * s + b for s, b in zip(centred(scores), self.offsets, strict=True)]
        counts = Counter(term for term in terms_of(text) if term in self.terms)
        found = {term: count * self.terms[term][0] for term, count in counts.items()}
        length = math.hypot(*found.values()) or 1
        for term, size in found.items():
            for index, weight in enumerate(self.terms[term][1:]):
                logits[index] += weight * size / length
        highest = max(logits)
        odds = [math.exp(logit - highest) for logit in logits]
        total = sum(odds)
        return [each / total for each in odds]

    def answer(self, scores: Sequence[float | None], text: str) -> dict[str, Any]:
        """As fields of a row's record."""
        shares = self.probabilities(scores, text)
        winner, confidence = self.labels[shares.index(max(shares))], max(shares)
        return {"winner": winner, "confidence": confidence, "doubtful": confidence < self.threshold}

    def to_table(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **vars(self)}

    @classmethod
    def from_table(cls, table: object) -> "Classifier":
        if not isinstance(table, dict) or table.get("format") != FORMAT:
            raise OptionError("this is not a boolang classifier", hint=FIT_AGAIN)
        if table.get("version") != VERSION:
            message = f"the classifier has version {brief(table.get('version'))}, not {VERSION}"
            raise OptionError(message, hint="upgrade boolang")
        match table:
            case {
                "labels": [*labels],
                "scale": scale,
                "offsets": [*offsets],
                "terms": dict(terms),
                "threshold": threshold,
                "fitted_for": dict(fitted_for),
            } if _are_numbers([scale, threshold, *offsets], len(labels) + 2) and all(
                _are_numbers(each, len(labels) + 1) for each in terms.values()
            ):
                return cls(tuple(labels), scale, offsets, terms, threshold, fitted_for)
        raise OptionError("the classifier is damaged", hint=FIT_AGAIN)


def _are_numbers(values: object, count: int) -> bool:
    if not isinstance(values, list) or len(values) != count:
        return False
    return all(type(each) in (int, float) and abs(each) < _LARGEST for each in values)
