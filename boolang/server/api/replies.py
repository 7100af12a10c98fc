"""The replies of the two completion routes, whole or streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from fastapi.concurrency import run_in_threadpool

from ..fields import Json
from .logprobs import TextLogprobs, chat_logprobs
from .output import Delta, Output


class ChoicesReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, output: Output) -> None:
        self._output = output
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": output.model,
        }
        self._warnings = {"warnings": output.warnings} if output.warnings else {}

    async def whole(self) -> Json:
        deltas = await self._output.whole()
        choices = await run_in_threadpool(lambda: [self._whole_choice(delta) for delta in deltas])
        rest = {"choices": choices, "usage": self._usage(), **self._warnings}
        return {**self._head, "object": self.whole_object, **rest}

    async def chunks(self, include_usage: bool) -> AsyncIterator[list[Json]]:
        usage = {"usage": None} if include_usage else {}
        yield [self._chunk([choice]) | usage for choice in await run_in_threadpool(self._openings)]
        async for deltas in self._output.deltas():
            yield [self._chunk([self._chunk_choice(delta)]) | usage for delta in deltas]
        if include_usage:
            yield [{**self._chunk([]), "usage": self._usage()}]

    def _chunk(self, choices: list[Json]) -> Json:
        warnings, self._warnings = self._warnings, {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **warnings}

    def _usage(self) -> Json:
        output = self._output
        details = {"completion_tokens_details": {"reasoning_tokens": output.reasoning_tokens}}
        return {
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": output.output_tokens,
            "total_tokens": output.prompt_tokens + output.output_tokens,
            **(details if output.reasoning_tokens else {}),
        }

    @abstractmethod
    def _openings(self) -> list[Json]:
        """The choices that a stream sends before any token."""

    @abstractmethod
    def _chunk_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Json: ...


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        count = output.choices if output.has_logprobs else 0
        self._logprobs = [TextLogprobs(output.tokenizer) for _ in range(count)]

    def _openings(self) -> list[Json]:
        return [self._echo(index) for index in range(len(self._output.echoes))]

    def _echo(self, index: int) -> Json:
        text, pieces = self._output.echoes[index]
        logprobs = self._logprobs[index].push(text, pieces, True) if self._logprobs else None
        if logprobs and pieces:  # as at OpenAI, whatever start token came before it
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return _choice(Delta(index), {"text": text}, logprobs)

    def _chunk_choice(self, delta: Delta) -> Json:
        is_last, logprobs = delta.finish_reason is not None, None
        if self._logprobs:
            logprobs = self._logprobs[delta.index].push(delta.text, delta.pieces, is_last)
        return _choice(delta, {"text": delta.text, **_reasoning(delta)}, logprobs)

    def _whole_choice(self, delta: Delta) -> Json:
        if not self._output.echoes:
            return self._chunk_choice(delta)
        echo, choice = self._echo(delta.index), self._chunk_choice(delta)
        choice["text"] = echo["text"] + choice["text"]
        for name, values in (echo["logprobs"] or {}).items():
            choice["logprobs"][name][:0] = values
        return choice


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [_choice(Delta(index), opening, None) for index in range(self._output.choices)]

    def _chunk_choice(self, delta: Delta) -> Json:
        message = self._message(delta)
        for index, call in enumerate(message.get("tool_calls", ())):
            call["index"] = index
        return _choice(delta, {"delta": message}, self._logprobs(delta))

    def _whole_choice(self, delta: Delta) -> Json:
        message = {"role": "assistant", **self._message(delta), "refusal": None}
        return _choice(delta, {"message": message}, self._logprobs(delta))

    def _message(self, delta: Delta) -> Json:
        message = {"content": delta.text, **_reasoning(delta)}
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in delta.calls
        ]
        return message | {"content": delta.text or None, "tool_calls": calls} if calls else message

    def _logprobs(self, delta: Delta) -> Json | None:
        if not self._output.has_logprobs:
            return None
        return {"content": chat_logprobs(delta.pieces, self._output.tokenizer), "refusal": None}


def _choice(delta: Delta, content: Json, logprobs: Json | None) -> Json:
    ending = {"logprobs": logprobs, "finish_reason": delta.finish_reason}
    return {"index": delta.index, **content, **ending}


def _reasoning(delta: Delta) -> Json:
    return {"reasoning_content": delta.reasoning} if delta.reasoning else {}
