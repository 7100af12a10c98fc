"""A run's texts, all from one seed and in shared passes, as events for the page."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...bytecode.request import Request
from ...explanation.markup import Passage
from ...explanation.outline import Outline
from ...explanation.sentence import ending
from ...vm import Job, Piece
from ..catalogue import Catalogue
from ..fields import Json
from ..limits import check
from ..streams import Steps, warnings_of
from .draft import Draft


class Lane(NamedTuple):
    side: str
    request: Request
    passage: Passage


def lanes(draft: Draft, catalogue: Catalogue) -> list[Lane]:
    """The plain and the steered text, or the steered text at each of a strip's values."""
    own = draft.in_conversation(draft.request(catalogue))
    steered = replace(own, explain=True)
    if strip := draft.strip:
        check(len(strip.values), catalogue.limits.max_n, "values under Weights", "--max-n")
        requests = {
            str(index): replace(steered, params={**own.params, strip.param: value})
            for index, value in enumerate(strip.values)
        }
    else:
        plain = own.plain()
        has_bans = bool(plain.options.ban or plain.options.ban_regex)  # records show what they took
        requests = {"plain": replace(plain, explain=has_bans), "steered": steered}
    catalogue.check_size([request for side, request in requests.items() if side != "plain"])
    return [
        Lane(side, request, Passage(Outline.of(request.program, request.params)))
        for side, request in requests.items()
    ]


async def events(
    wanted: Sequence[Lane], jobs: Sequence[Job], steps: Steps
) -> AsyncIterator[list[Json]]:
    steered = (job for lane, job in zip(wanted, jobs, strict=True) if lane.side != "plain")
    yield [{"seed": str(wanted[0].request.options.seed), "warnings": warnings_of(steered)}]
    async for step in steps:
        yield [_event(wanted[index], piece) for index, piece in step]


def _event(lane: Lane, piece: Piece) -> Json:
    event: Json = {"side": lane.side, "text": piece.text, "reasoning": piece.reasoning}
    reason = piece.finish_reason
    if fragment := lane.passage.add(piece.text, piece.record, is_last=reason is not None):
        event |= {"html": fragment.text, "record": fragment.record, "interest": fragment.interest}
    if reason:
        event["ending"] = ending(reason, vars(lane.request.options))
        event["is_cut"] = reason in ("length", "context")
    return event
