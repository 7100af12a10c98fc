"""One plain sentence for a token: what raised or lowered it, and by how much."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..common.options import CONSTRAINTS
from .characters import Label
from .figures import NO_CHANGE, chance, multiple, size
from .outline import Outline
from .records import OpRecord, TokenRecord, ratio

_NOTICEABLE = 1.05
_MOST_CAUSES = 2
_MOST_TAKEN_BACK = 3
_VERBS = {"|": "mixing in", "&": "agreeing with"}
_NEGATING_VERB = "pushing away from"
_ENDINGS = {
    "eos": "The model ended its text.",
    "stop": "A stop string ended the text.",
    "length": "Cut at max tokens.",
    "context": "The model's context is full.",
}


class Cause(NamedTuple):
    number: int
    op: OpRecord
    factor: float | None
    """None for an op that only builds the right side of a later one."""


def causes(record: TokenRecord) -> list[Cause]:
    """The factors, with that of `rewording`, multiply to the record's `change`."""
    found, probability = [], record.variants[0]
    for index, op in enumerate(record.ops):
        found.append(Cause(index, op, None if op.left else ratio(probability, op.calibrated)))
        probability = probability if op.left else op.calibrated
    return found


def rewording(record: TokenRecord) -> float:
    """What a tuned program's first variant does to the plain prompt, before any op."""
    return ratio(record.plain, record.variants[0])


def action(outline: Outline, cause: Cause) -> str:
    return f"{_VERBS.get(cause.op.symbol, _NEGATING_VERB)} {outline.operand(cause.number)}"


def sentence(outline: Outline, record: TokenRecord, label: Label) -> str:
    text = _steering_sentence(outline, record, label)
    return f"{text} Taken back here: {taken_back(record)}." if record.taken_back else text


def taken_back(record: TokenRecord) -> str:
    shown, rest = record.taken_back[:_MOST_TAKEN_BACK], record.taken_back[_MOST_TAKEN_BACK:]
    return "; ".join([*map(str, shown), *[f"and {len(rest):,} more"] * bool(rest)])


def _steering_sentence(outline: Outline, record: TokenRecord, label: Label) -> str:
    subject = str(label)[0].upper() + str(label)[1:]
    plain, steered = chance(record.plain), chance(record.after)
    if record.is_reasoning:
        return f"{subject} had {plain} under the plain prompt, and reasoning is not steered."
    if record.allowed == 1:
        return f"{subject} is the only token that the constraint allowed."
    if record.allowed:
        subject = f"Among the {record.allowed:,} tokens that the constraint allowed, {label}"
    effects = [
        f"{action(outline, cause)} {_effect(factor)}" for factor, cause in _strongest(record)
    ]
    factors = [factor for factor, _ in _strongest(record)]
    if size(reworded := rewording(record)) >= _NOTICEABLE:
        effects.insert(0, f"the wording of variant 0 {_effect(reworded)}")
    if plain == steered and all(size(factor) < _NOTICEABLE for factor in [reworded, *factors]):
        return f"{subject} has {plain}, as it does under the plain prompt."
    start = f"{subject} went from {plain} under the plain prompt to {steered}"
    return f"{start}: {', and '.join(effects)}." if effects else f"{start}."


def ending(finish_reason: str, options: Mapping[str, Any]) -> str:
    """Why a sample ended."""
    if not any(map(options.get, CONSTRAINTS)):
        return _ENDINGS.get(finish_reason, "")
    if finish_reason == "eos":
        return "The constraint is met."
    return f"{_ENDINGS[finish_reason]} The text does not meet its constraint yet."


def _strongest(record: TokenRecord) -> list[tuple[float, Cause]]:
    """The ops that matter most, led by one that went the way that the token went."""
    found = [(cause.factor, cause) for cause in causes(record) if cause.factor is not None]
    found.sort(key=lambda each: -size(each[0]))
    lead = [each for each in found if (each[0] > 1) == (record.change > 1)][:1]
    others = [each for each in found if each not in lead and size(each[0]) >= _NOTICEABLE]
    return [each for each in lead + others if size(each[0]) >= NO_CHANGE][:_MOST_CAUSES]


def _effect(factor: float) -> str:
    verb = "raised it" if factor > 1 else "lowered it"
    return f"{verb} {multiple(factor)}×" if size(factor) < math.inf else verb
