"""The reply of /v1/responses: items that are opened, filled and closed, each step an event."""

import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import count

from ..fields import Json
from ..refusals import Refusal
from ..tools.calling import ToolCall
from .logprobs import chat_logprobs
from .output import Delta, Output
from .responses_body import ResponsesBody


@dataclass
class _Text:
    """The item that is being written: reasoning, or the message."""

    kind: str  # reasoning_text or output_text, which its events are named after
    id: str
    text: str = ""
    logprobs: list[Json] = field(default_factory=list)

    @property
    def is_message(self) -> bool:
        return self.kind == "output_text"

    def part(self) -> Json:
        more = {"annotations": [], "logprobs": list(self.logprobs)} if self.is_message else {}
        return {"type": self.kind, "text": self.text, **more}

    def item(self, status: str) -> Json:
        own = {"type": "reasoning", "summary": []}
        own = {"type": "message", "role": "assistant"} if self.is_message else own
        content = [] if status == "in_progress" else [self.part()]
        return {"id": self.id, **own, "status": status, "content": content}


class ResponsesReply:
    def __init__(self, output: Output, body: ResponsesBody) -> None:
        self._output = output
        self._numbers = count()
        self._items: list[Json] = []
        self._open: _Text | None = None
        self._logprobs: list[Json] = []  # of tokens whose text has not come yet
        self._is_cut = False
        choice = body.tool_choice
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": output.model,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "store": False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "text": {"format": _format(body)},
            "tool_choice": choice.model_dump(exclude_unset=True)
            if body.choice.names
            else choice.type,
            "tools": [tool.model_dump() for tool in body.tools],
            **({"warnings": output.warnings} if output.warnings else {}),
        }

    async def whole(self) -> Json:
        async for deltas in self._output.deltas():
            for delta in deltas:
                self._take(delta)
        return self._ended()

    async def events(self) -> AsyncIterator[list[Json]]:
        opened = self._response("in_progress")
        yield [self._event(name, response=opened) for name in ("created", "in_progress")]
        try:
            async for deltas in self._output.deltas():
                yield [event for delta in deltas for event in self._take(delta)]
        except Refusal as refusal:
            body = refusal.body()
            error = {**body["error"], **body, "type": "error"}  # clients look in either place
            failed = self._response("failed", error={**body["error"], "code": "server_error"})
            number = next(self._numbers)
            yield [{**error, "sequence_number": number}, self._event("failed", response=failed)]
        else:
            response = self._ended()
            yield [self._event(response["status"], response=response)]

    def _take(self, delta: Delta) -> list[Json]:
        events = []
        self._logprobs += chat_logprobs(delta.pieces, self._output.tokenizer)
        if delta.reasoning:
            events += self._write("reasoning_text", delta.reasoning)
        is_bare_end = delta.finish_reason and not (delta.calls or self._items or self._open)
        if delta.text or is_bare_end:
            events += self._write("output_text", delta.text)
        if delta.finish_reason:
            self._is_cut = delta.finish_reason == "length"
            events += self._close()
        return events + [event for call in delta.calls for event in self._call(call)]

    def _write(self, kind: str, text: str) -> list[Json]:
        events = []
        if self._open is None or self._open.kind != kind:
            events += self._close()
            self._open = new = _Text(kind, _new_id("msg" if kind == "output_text" else "rs"))
            events.append(self._item_event("added", new.item("in_progress")))
            events.append(self._event("content_part.added", **self._place(new), part=new.part()))
        item, logprobs, self._logprobs = self._open, self._logprobs, []
        item.text += text
        item.logprobs += logprobs
        more = {"logprobs": logprobs} if item.is_message else {}
        return [*events, self._event(f"{kind}.delta", **self._place(item), delta=text, **more)]

    def _close(self) -> list[Json]:
        if (item := self._open) is None:
            return []
        self._open, place = None, self._place(item)
        more = {"logprobs": item.logprobs} if item.is_message else {}
        return [
            self._event(f"{item.kind}.done", **place, text=item.text, **more),
            self._event("content_part.done", **place, part=item.part()),
            self._item_event("done", item.item("incomplete" if self._is_cut else "completed")),
        ]

    def _call(self, call: ToolCall) -> list[Json]:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        whole = {"name": call.name, "arguments": call.arguments}
        return [
            self._item_event("added", {**item, "arguments": "", "status": "in_progress"}),
            self._event("function_call_arguments.delta", **place, delta=call.arguments),
            self._event("function_call_arguments.done", **place, **whole),
            self._item_event("done", {**item, **whole, "status": "completed"}),
        ]

    def _place(self, item: _Text) -> Json:
        return {"item_id": item.id, "output_index": len(self._items), "content_index": 0}

    def _item_event(self, stage: str, item: Json) -> Json:
        event = self._event(f"output_item.{stage}", output_index=len(self._items), item=item)
        if stage == "done":
            self._items.append(item)
        return event

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _ended(self) -> Json:
        output = self._output
        usage = {
            "input_tokens": output.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output.output_tokens,
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens},
            "total_tokens": output.prompt_tokens + output.output_tokens,
        }
        if self._is_cut:
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete", usage=usage, incomplete_details=details)
        return self._response("completed", usage=usage)

    def _response(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(["error", "incomplete_details", "usage"])
        return {**self._head, "status": status, "output": list(self._items), **unset, **fields}


def _format(body: ResponsesBody) -> Json:
    wanted = body.text.format
    named = {"name": wanted.name, "schema": wanted.definition}
    return {"type": wanted.type, **(named if wanted.type == "json_schema" else {})}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
