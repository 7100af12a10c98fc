"""Server-sent events."""

import json
from collections.abc import AsyncIterator

from fastapi.sse import EventSourceResponse, format_sse_event

from .fields import Json
from .refusals import Refusal

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def event_stream(events: AsyncIterator[list[Json]]) -> EventSourceResponse:
    """A write for each list. An error on the way is the last event."""

    async def writes() -> AsyncIterator[bytes]:
        try:
            async for batch in events:
                if batch:
                    yield b"".join(map(_encoded, batch))
        except Refusal as refusal:
            yield _encoded(refusal.body())
        yield format_sse_event(data_str="[DONE]")

    return EventSourceResponse(writes(), headers=_UNBUFFERED)


def named_event_stream(events: AsyncIterator[list[Json]]) -> EventSourceResponse:
    """For events that each have a `type`, and that tell of the end and of errors themselves."""
    writes = (
        b"".join(_encoded(event, event["type"]) for event in batch)
        async for batch in events
        if batch
    )
    return EventSourceResponse(writes, headers=_UNBUFFERED)


def _encoded(event: Json, name: str | None = None) -> bytes:
    return format_sse_event(data_str=json.dumps(event), event=name)
