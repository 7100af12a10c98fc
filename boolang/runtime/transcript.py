"""A sample's text as its tokens come: the reasoning, and the answer up to a stop string."""

import codecs
import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..backends.tokenizer import Tokenizer
from .reasoning import ReasoningSplitter

_CONTEXT_TOKENS = 4  # how a token is spelled can depend on those before it
_BROKEN = "\ufffd"
_SURROGATES = range(0xD800, 0xE000)  # no decoded text holds one


class Added(NamedTuple):
    answer: str = ""
    reasoning: str = ""


class Transcript:
    def __init__(
        self, detokenizer: "Detokenizer", splitter: ReasoningSplitter, stops: "StopFilter"
    ) -> None:
        self._detokenizer, self.splitter, self._stops = detokenizer, splitter, stops
        self.answer = self.reasoning = ""
        self._is_closed = False

    def copy(self) -> "Transcript":
        other = copy.copy(self)
        other._detokenizer = copy.copy(self._detokenizer)
        other.splitter, other._stops = copy.copy(self.splitter), copy.copy(self._stops)
        return other

    def peek(self, token: int) -> str:
        return self._detokenizer.peek(token)

    @property
    def is_inside_character(self) -> bool:
        """Whether the answer's next character may have begun in an earlier token."""
        return self._detokenizer.is_inside_character or self.splitter.is_holding

    @property
    def is_holding(self) -> bool:
        """Whether the answer ends in what may be the start of a stop string."""
        return bool(self._stops.held)

    @property
    def is_stopped(self) -> bool:
        return self._stops.stopped

    @property
    def written(self) -> str:
        """The answer, with what is held back."""
        return self.answer if self._is_closed else self.answer + self._stops.held

    def push(self, token: int) -> Added:
        reasoning, answer = self.splitter.push(self._detokenizer.push(token), token)
        is_reasoning = self.splitter.is_reasoning
        return self._add(self._stops.push(answer, None if is_reasoning else token), reasoning)

    def close(self, is_cut: bool) -> Added:
        """What was held back. A character that a limit has cut in two is left out."""
        self._is_closed = True
        if self.is_stopped:
            return Added()
        reasoning, answer = self.splitter.push("" if is_cut else self._detokenizer.rest())
        held_reasoning, held_answer = self.splitter.rest()
        return self._add(self._stops.held + answer + held_answer, reasoning + held_reasoning)

    def _add(self, answer: str, reasoning: str) -> Added:
        self.answer += answer
        self.reasoning += reasoning
        return Added(answer, reasoning)


class Detokenizer:
    """Gives the text that each token adds to the tokenizer's decoding of the whole output."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []  # the tokens since the last whole character
        self._given = 0  # characters of the pending tokens that are already handed out
        self.is_inside_character = False
        self._set_context(list(prompt))

    def peek(self, token: int) -> str:
        """The whole characters that this token would add."""
        return self._read([*self._pending, token])[0][self._given :]

    def push(self, token: int) -> str:
        self._pending = [*self._pending, token]  # a new list, since copies share the old one
        decoded, is_whole = self._read(self._pending)
        text = decoded[self._given :]
        self._given += len(text)
        self.is_inside_character = not is_whole and self._is_unfinished(self._pending)
        if is_whole:
            self._set_context(self._context + self._pending)
            self._pending, self._given = [], 0
        return text

    def rest(self) -> str:
        """What the tokenizer makes of a last character that was never finished."""
        return self._decode(self._pending)[self._given :] if self._pending else ""

    def _read(self, tokens: list[int]) -> tuple[str, bool]:
        """The tokens' text up to an unfinished character, and whether they end in a whole one."""
        decoded = self._decode(tokens)
        if decoded.endswith(_BROKEN) and self._is_unfinished(tokens):
            return decoded.rstrip(_BROKEN), False
        return decoded, bool(decoded)

    def _is_unfinished(self, tokens: list[int]) -> bool:
        tokenizer = self._tokenizer
        if type(tokenizer).token_bytes is Tokenizer.token_bytes:  # it hides the true bytes
            real = tokenizer.encode_after("\n", _BROKEN)
            return tokens[-len(real) :] != real
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(
            b"".join(tokenizer.token_bytes(t) for t in tokens if not self._adds_no_text(t))
        )
        return bool(decoder.getstate()[0])

    def _adds_no_text(self, token: int) -> bool:
        return not self._tokenizer.decode([token])

    def _set_context(self, tokens: list[int]) -> None:
        self._context = tokens[-_CONTEXT_TOKENS:]
        decoded = self._tokenizer.decode(self._context)
        # Some tokenizers decode a run of byte tokens as a whole, so a cut run garbles what follows.
        if _BROKEN in decoded:
            self._context = self._tokenizer.encode("a")
            decoded = self._tokenizer.decode(self._context)
        self._context_length = len(decoded)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(self._context + tokens)[self._context_length :]


class StopFilter:
    """Passes text on, except for a stop string and whatever may be the start of one.

    A special token adds no text. Where a stop spells one, a placeholder character takes its place.
    """

    def __init__(self, stops: Sequence[str], special_spellings: Mapping[str, int]) -> None:
        spelled = [text for text in special_spellings if any(text in stop for stop in stops)]
        placeholders = dict(
            zip(sorted(spelled, key=len)[::-1], map(chr, _SURROGATES), strict=False)
        )
        self._placeholders = {special_spellings[text]: char for text, char in placeholders.items()}
        self._unseen = dict.fromkeys(map(ord, placeholders.values()))
        with_tokens = list(stops)
        for text, char in placeholders.items():
            with_tokens = [stop.replace(text, char) for stop in with_tokens]
        self._stops = {*stops, *with_tokens}
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.stopped = False

    @property
    def held(self) -> str:
        return self._held.translate(self._unseen)

    def push(self, text: str, token: int | None = None) -> str:
        text = self._held + text + (self._placeholders.get(token, "") if token is not None else "")
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)].translate(self._unseen)
        tails = range(max(0, len(text) - self._longest), len(text))
        starts = (i for i in tails if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(starts, len(text))
        self._held = text[safe:]
        return text[:safe].translate(self._unseen)
