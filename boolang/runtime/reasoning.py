"""Tells a model's reasoning from its answer, by the markers that it writes around it."""

import re
from enum import Enum, auto
from typing import NamedTuple

from ..backends.tokenizer import Tokenizer

_LONGEST_GAP = 4  # characters of whitespace that a model may put between reasoning and answer


class Markers(NamedTuple):
    opener: str
    closer: str
    label_end: str = ""
    """If the opener is followed by a channel's name: what ends the name."""
    reasoning_label: str = ""
    """If the answer has a channel too: the name of the one for reasoning."""

    @property
    def spellings(self) -> list[str]:
        return [text for text in (self.opener, self.closer, self.label_end) if text.strip()]


# Qwen, DeepSeek, GLM, SmolLM3, OLMo and most others write <think>, or a tag much like it.
_TAG = re.compile(r"</((?:\w+:)?(?:think|thought)(?::\w+)?)>")
_OTHERS = (
    Markers("<|channel|>", "<|end|>", "<|message|>", "analysis"),  # gpt-oss
    Markers("<|channel>", "<channel|>", "\n"),  # Gemma 4
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
)


def find_markers(tokenizer: Tokenizer) -> Markers | None:
    """Those whose opener the model's chat template writes, or else those that it has tokens for."""
    tokens = [*tokenizer.special_spellings, *tokenizer.added_spellings]
    template = tokenizer.chat_template or ""
    tags = dict.fromkeys(["think", *_TAG.findall(" ".join([template, *tokens]))])
    known = [*_OTHERS, *(Markers(f"<{tag}>", f"</{tag}>") for tag in tags)]
    written = (markers for markers in known if markers.opener in template)
    spelled = (markers for markers in known if set(markers.spellings) <= set(tokens))
    return next(written, None) or next(spelled, None)


class _Part(Enum):
    START = auto()  # nothing but whitespace yet, so reasoning may still open
    LABEL = auto()
    REASONING = auto()
    GAP = auto()  # the whitespace after reasoning
    ANSWER = auto()


class ReasoningSplitter:
    """Sorts a sample's text as it comes. Markers, and the whitespace around them, are dropped."""

    def __init__(self, markers: Markers | None, tokenizer: Tokenizer, turn: str) -> None:
        """`turn` is as much of the model's turn as the prompt holds, which may open reasoning."""
        self._markers = markers or Markers("", "")
        self._tokenizer = tokenizer
        special = tokenizer.special_spellings
        self._unseen = {special[text]: text for text in self._markers.spellings if text in special}
        self._part = _Part.START if markers else _Part.ANSWER
        self._held = ""
        self._has_reasoned = False
        self.push(turn)
        if self._part is not _Part.LABEL:
            self._held = ""

    @property
    def is_answering(self) -> bool:
        return self._part is _Part.ANSWER

    @property
    def is_reasoning(self) -> bool:
        return self._part in (_Part.LABEL, _Part.REASONING)

    def precedes_answer(self, token: int) -> bool:
        """Whether this token, written next, would still be no part of the answer."""
        if self.is_reasoning:
            return True
        spelling = self._tokenizer.spell(token)
        if self._part is _Part.GAP:
            return spelling.isspace() and len(self._held) < _LONGEST_GAP
        return self._part is _Part.START and spelling.strip() == self._markers.opener

    def closes(self, token: int) -> bool:
        return self._part is _Part.REASONING and self._unseen.get(token) == self._markers.closer

    def start_answer(self) -> None:
        """All that comes now is the answer, its leading whitespace too."""
        self._part, self._held = _Part.ANSWER, ""

    def push(self, text: str, token: int | None = None) -> tuple[str, str]:
        """The reasoning and the answer that a token's text adds."""
        if self._part is _Part.ANSWER:
            return "", text
        self._held += text + (self._unseen.get(token, "") if token is not None else "")
        reasoning = ""
        while True:
            part = self._part
            reasoning += self._consume()
            if self._part is _Part.ANSWER:
                answer, self._held = self._held, ""
                return reasoning, answer
            if self._part is part:
                return reasoning, ""

    def rest(self) -> tuple[str, str]:
        """The reasoning and the answer that are held back when the sample ends."""
        held = {self._part: self._held}
        return held.get(_Part.REASONING, "").rstrip(), held.get(_Part.START, "")

    def _consume(self) -> str:
        """Take what is settled off the held text, and return it if it is reasoning."""
        markers, bare = self._markers, self._held.lstrip()
        match self._part:
            case _Part.START if bare.startswith(markers.opener):
                self._held = bare.removeprefix(markers.opener)
                self._part = _Part.LABEL if markers.label_end else _Part.REASONING
            case _Part.START if not markers.opener.startswith(bare):
                self._part = _Part.ANSWER
            case _Part.LABEL if markers.label_end in self._held:
                label, _, self._held = self._held.partition(markers.label_end)
                self._part = _Part.REASONING if markers.reasoning_label in label else _Part.ANSWER
            case _Part.REASONING:
                return self._consume_reasoning(self._held if self._has_reasoned else bare)
            case _Part.GAP if bare:
                self._held, self._part = bare, _Part.ANSWER
        return ""

    def _consume_reasoning(self, text: str) -> str:
        closer = self._markers.closer
        if closer in text:
            text, _, self._held = text.partition(closer)
            self._part = _Part.LABEL if self._markers.reasoning_label else _Part.GAP
            return text.rstrip()
        begun = next(n for n in range(len(closer), -1, -1) if text.endswith(closer[:n]))
        settled = text[: len(text) - begun].rstrip()
        self._held = text[len(settled) :]
        self._has_reasoned |= bool(settled)
        return settled
