"""A running request's pieces, sorted into each choice's reasoning, text and tool calls."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...bytecode.request import Request
from ...vm import Backend, Piece, Tokenizer
from ..streams import Steps
from ..tools.calling import Calling, CallReader, ToolCall

_FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class Echo(NamedTuple):
    text: str
    pieces: Sequence[Piece]

    @classmethod
    def of(
        cls, text: str, pieces: Sequence[Piece], ids: Sequence[int] | None, tokenizer: Tokenizer
    ) -> "Echo":
        """Without a start token that the client did not send."""
        own = len(tokenizer.encode(text) if ids is None else ids)
        return cls(text, pieces[max(0, len(pieces) - own) :])


@dataclass
class Delta:
    """What a choice gains."""

    index: int
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    """Those whose log-probabilities are listed."""
    finish_reason: str | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.reasoning or self.text or self.pieces or self.finish_reason)


class Output:
    def __init__(
        self,
        *,
        model: str,
        backend: Backend,
        requests: Sequence[Request],
        calling: Calling | None,
        echoes: Sequence[Echo],
        prompt_tokens: int,
        warnings: list[str],
        steps: Steps,
    ) -> None:
        self.model, self.tokenizer, self._eos_ids = model, backend.tokenizer, backend.eos_ids
        self.prompt_tokens, self.warnings = prompt_tokens, warnings
        self.output_tokens = self.reasoning_tokens = 0
        self.has_logprobs = requests[0].logprobs is not None
        self._n, self._steps = requests[0].options.n, steps
        self.choices = self._n * len(requests)
        self.echoes = [echo for echo in echoes for _ in range(self._n)]
        self._readers = [CallReader(calling) for _ in range(self.choices)] if calling else []

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        async for pieces in self._steps:
            deltas = (self._delta(*tagged) for tagged in pieces)
            yield [delta for delta in deltas if not delta.is_empty]

    async def whole(self) -> list[Delta]:
        choices = [Delta(index) for index in range(self.choices)]
        async for deltas in self.deltas():
            for delta in deltas:
                choice = choices[delta.index]
                choice.reasoning += delta.reasoning
                choice.text += delta.text
                choice.pieces += delta.pieces
                choice.calls, choice.finish_reason = delta.calls, delta.finish_reason
        return choices

    def _delta(self, prompt: int, piece: Piece) -> Delta:
        self.output_tokens += piece.token_id is not None
        self.reasoning_tokens += piece._is_reasoning
        delta = Delta(prompt * self._n + piece.sample, piece.reasoning, piece.text)
        delta.finish_reason = _FINISH_REASONS.get(piece.finish_reason or "")
        if piece.logprob is not None and not (
            piece._is_reasoning or piece.token_id in self._eos_ids
        ):
            delta.pieces = [piece]
        if self._readers:
            reader = self._readers[delta.index]
            delta.text = reader.push(piece)
            if delta.finish_reason:
                rest, delta.calls = reader.finish()
                delta.text += rest
            if delta.calls and delta.finish_reason == "stop":
                delta.finish_reason = "tool_calls"
        return delta
