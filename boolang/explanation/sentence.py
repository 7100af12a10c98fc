"""One plain sentence for a token: what raised or lowered it, and by how much."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..common.display import listed
from ..common.options import CONSTRAINTS
from .characters import Label
from .figures import NO_CHANGE, chance, multiple, share, size
from .outline import Outline
from .records import OpRecord, TokenRecord, ratio

_NOTICEABLE = 1.05
_MOST_CAUSES = 2
_MOST_TAKEN_BACK = 3
_MOST_NAMED = 4  # operands, or sides of a mix
_VERBS = {"|": "mixing in", "&": "agreeing with"}
_NEGATING_VERB = "pushing away from"
_ENDINGS = {
    "eos": "The model ended its text.",
    "stop": "A stop string ended the text.",
    "length": "Cut at max tokens.",
    "context": "The model's context is full.",
}


class Cause(NamedTuple):
    """An op, or a run of `|` or of `&`: there, each op's own factor is an accident of the order."""

    numbers: list[int]
    op: OpRecord
    """The last of them."""
    factor: float | None
    """None for ops that only build the right side of a later one."""


class Side(NamedTuple):
    name: str
    share: float
    """Of the chosen token's probability in the mix."""
    mass: float
    """Its share of the mix over all tokens."""


def causes(record: TokenRecord) -> list[Cause]:
    """The factors, with that of `rewording`, multiply to the record's `change`."""
    found, probability = [], record.variants[0]
    for run in sorted(_runs(record.ops), key=max):
        op = record.ops[run[-1]]
        found.append(Cause(run, op, None if op.left else ratio(probability, op.calibrated)))
        probability = probability if op.left else op.calibrated
    return found


def _runs(ops: Sequence[OpRecord]) -> list[list[int]]:
    runs: list[list[int]] = []
    last_into: dict[int, list[int]] = {}
    for index, op in enumerate(ops):
        run = last_into.get(op.left)
        if not (run and op.symbol in _VERBS and ops[run[0]].symbol == op.symbol):
            runs.append(run := [])
        run.append(index)
        last_into[op.left] = run
    return runs


def sides(outline: Outline, record: TokenRecord, cause: Cause) -> list[Side]:
    """What a mix is made of, with any mix inside it taken apart."""
    if cause.op.shares is None:
        return []
    # From the last op back, each `|` splits its register's part in two.
    parts, groups = {cause.op.left: (1.0, 1.0)}, set()
    for op in record.ops[cause.numbers[-1] :: -1]:
        if op.left not in parts or op.left in groups:
            continue
        if op.shares is None or op.mass is None:
            groups.add(op.left)
            continue
        token, mass = parts[op.left]
        for register, own_share, own_mass in zip(
            (op.left, op.right), op.shares, op.mass, strict=True
        ):
            parts[register] = token * own_share, mass * own_mass
    return [
        Side("the group of " * (register in groups) + outline.name(register), *parts[register])
        for register in sorted(parts)
    ]


def rewording(record: TokenRecord) -> float:
    """What a tuned program's first variant does to the plain prompt, before any op."""
    return ratio(record.plain, record.variants[0])


def action(outline: Outline, cause: Cause) -> str:
    count = len(cause.numbers)
    named = listed(map(outline.operand, cause.numbers)) if count <= _MOST_NAMED else None
    return f"{_VERBS.get(cause.op.symbol, _NEGATING_VERB)} {named or f'{count:,} others'}"


def sentence(outline: Outline, record: TokenRecord, label: Label) -> str:
    parts = [_steering_sentence(outline, record, label), *_mix_sentence(outline, record)]
    if record.taken_back:
        parts.append(f"Taken back here: {taken_back(record)}.")
    return " ".join(parts)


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


def _mix_sentence(outline: Outline, record: TokenRecord) -> Iterator[str]:
    """Where the token came from, in the last mix that the plain prompt is part of."""
    mixes = [cause for cause in causes(record) if cause.op.shares and cause.factor is not None]
    if not mixes or record.allowed == 1:
        return
    found = sorted(sides(outline, record, mixes[-1]), key=lambda side: -side.share)
    named = found if len(found) <= _MOST_NAMED else found[: _MOST_NAMED - 1]
    shares = [f"{share(side.share)} from {side.name}" for side in named]
    if rest := found[len(named) :]:
        shares.append(f"{share(sum(side.share for side in rest))} from {len(rest):,} others")
    yield f"In the mix, it came {listed(shares)}."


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
