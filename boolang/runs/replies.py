"""A reply as a run's record holds it, and as scorers and spreadsheets read it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Record = dict[str, Any]

_SCORE_FIELDS = ("continuation", "logprob")


class Reply(NamedTuple):
    """What one candidate wrote, or how it scored the choices, for one row."""

    text: str
    length: int = 0
    """In tokens."""
    is_cut: bool = False
    """Whether it ran out of tokens."""
    confidence: float | None = None
    cost: float | None = None
    """Nats a token under the plain prompt, if that is known."""
    logprobs: Sequence[float | None] = ()
    """Of each choice."""


def samples_in(record: Record) -> list[Record]:
    return record.get("samples", [record])


def replies_in(record: Record, costs: Record | None = None) -> list[Reply]:
    """`costs` is the record in which the plain prompt scored them."""
    if "winner" in record:
        logprobs = [each["logprob"] for each in record["scores"]]
        return [Reply(record["winner"] or "", confidence=record["confidence"], logprobs=logprobs)]
    replies = []
    for index, sample in enumerate(samples_in(record)):
        length = len(sample["token_ids"]) if "token_ids" in sample else sample["length"]
        logprob = costs["logprobs"][index] if costs else None
        cost = None if logprob is None else -logprob / max(length, 1)
        is_cut = sample.get("finish_reason") in ("length", "context")
        replies.append(Reply(sample["text"], length, is_cut, cost=cost))
    return replies


def winner(texts: Sequence[str], scores: Sequence[float | None]) -> str | None:
    """The first text with the highest score, or None if all are ruled out."""
    numbers = [-math.inf if score is None else score for score in scores]
    return texts[numbers.index(max(numbers))] if max(numbers) > -math.inf else None


def confidence(scores: Sequence[float | None]) -> float | None:
    """The winner's share among the choices, or None if all are ruled out."""
    numbers = [score for score in scores if score is not None]
    return 1 / sum(math.exp(score - max(numbers)) for score in numbers) if numbers else None


def as_cells(record: Record) -> dict[str, Any]:
    """Its results, for an export."""
    cells: dict[str, Any] = {}
    if "error" in record:
        cells["error"] = record["error"]
    elif "doubtful" in record:
        cells = {field: record[field] for field in ("winner", "confidence", "doubtful")}
    elif "scores" in record:
        texts, logprobs = ([each[field] for each in record["scores"]] for field in _SCORE_FIELDS)
        cells["winner"] = record.get("winner") or winner(texts, logprobs)  # 0.1 named none
        for place, score in enumerate(record["scores"], 1):
            cells |= {f"{field}_{place}": score[field] for field in _SCORE_FIELDS}
        cells["confidence"] = confidence(logprobs)
    else:
        for place, sample in enumerate(samples_in(record), 1):
            suffix = f"_{place}" if "samples" in record else ""
            fields = (field for field in ("text", "reasoning", "finish_reason") if field in sample)
            cells |= {field + suffix: sample[field] for field in fields}
        cells |= {"seed": record["seed"]} if "seed" in record else {}
    return cells
