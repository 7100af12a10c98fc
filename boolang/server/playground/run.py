"""A run's texts, all from one seed and in shared passes, as events for the page."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...bytecode.request import Order
from ...explanation.markup import Passage
from ...explanation.outline import Outline
from ...explanation.sentence import ending
from ...runtime.generation import Piece
from ..catalogue import Catalogue
from ..events import Json
from ..limits import check
from ..streams import Receipt, TaggedPiece
from .draft import Draft


class Lane(NamedTuple):
    side: str
    order: Order
    passage: Passage


def lanes(draft: Draft, catalogue: Catalogue) -> list[Lane]:
    """The plain and the steered text, or the steered text at each of a strip's values."""
    own = draft.in_conversation(draft.order(catalogue))
    steered = replace(own, options={**own.options, "explain": True})
    if strip := draft.strip:
        check(len(strip.values), catalogue.limits.max_n, "values in a strip", "--max-n")
        orders = {
            str(index): replace(steered, params={**own.params, strip.param: value})
            for index, value in enumerate(strip.values)
        }
    else:
        first = own.program.first_variant()
        params = {name: own.params[name] for name in first.parameters}
        plain = Order(first, params, own.options, is_baseline=True)
        orders = {"plain": plain, "steered": steered}
    catalogue.check_size([order for side, order in orders.items() if side != "plain"])
    return [
        Lane(side, order, Passage(Outline.of(order.program, order.params)))
        for side, order in orders.items()
    ]


async def events(
    wanted: Sequence[Lane], receipt: Receipt, steps: AsyncIterator[list[TaggedPiece]]
) -> AsyncIterator[list[Json]]:
    yield [{"seed": str(wanted[0].order.options["seed"]), "warnings": receipt.warnings}]
    async for step in steps:
        yield [_event(wanted[tagged.order], tagged.piece) for tagged in step]


def _event(lane: Lane, piece: Piece) -> Json:
    event: Json = {"side": lane.side, "text": piece.text, "reasoning": piece.reasoning}
    reason = piece.finish_reason
    if fragment := lane.passage.add(piece.text, piece.record, is_last=reason is not None):
        event |= {"html": fragment.text, "record": fragment.record, "interest": fragment.interest}
    if reason:
        event["ending"] = ending(reason, lane.order.options)
    return event
