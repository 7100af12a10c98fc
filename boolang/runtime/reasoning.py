"""Tells a model's reasoning from its answer, by the markers that it writes around it."""

import re
from enum import Enum, auto
from typing import NamedTuple

from ..backends.tokenizer import Tokenizer
from ..common.errors import BoolangWarning

_LONGEST_GAP = 4  # characters of whitespace that a model may put between reasoning and answer


class Markers(NamedTuple):
    opener: str
    closer: str
    header_ends: tuple[str, ...] = ()
    """If the opener starts a header, such as a channel's name: what may end the header."""
    reasoning_header: str = ""
    """If the answer has a header too: a regex that is found in those of reasoning alone."""
    other_closers: tuple[str, ...] = ()

    @property
    def spellings(self) -> list[str]:
        """Of the tokens that they are written with, if they are tokens."""
        texts = (self.opener, self.closer, *self.header_ends, *self.other_closers)
        parts = (re.findall(r"<\|\w+\|>", text) or [text] for text in texts if text.strip())
        return [part for each in parts for part in each]


THINK = Markers("<think>", "</think>")
"""A chat model may write these as plain text, with no sign of it in its template or its tokens."""

# Qwen, DeepSeek, GLM, SmolLM3, OLMo and most others write <think>, or a tag much like it.
_TAG = re.compile(r"</((?:\w+:)?(?:think|thought)(?::\w+)?)>")
_KIMI = ("<|open|>think<|sep|>", "<|open|>response<|sep|>")
_INKLING = ("<|content_thinking|>", "<|content_text|>")
_HORIZON = ("</ifm|think_fast>", "</ifm|think_faster>")
_OTHERS = (
    Markers("<|channel|>", "<|end|>", ("<|message|>",), "analysis|to="),  # gpt-oss
    Markers("<|start|>assistant", "<|eom|>", ("<|message|>",), "to=self"),  # Muse
    Markers("<|begin|>assistant", "<|end|>", ("<|think|>", "<|content|>"), "think"),  # Solar Open
    Markers("<|message_model|>", "<|end_message|>", _INKLING, "thinking"),  # Inkling
    Markers(_KIMI[0], "<|close|>", _KIMI, r"open\|>think"),  # Kimi K3
    Markers("<|channel>", "<channel|>", ("\n",)),  # Gemma 4
    Markers("<ifm|think", "</ifm|think>", (">",), other_closers=_HORIZON),  # K2 Horizon
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Markers("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel
)
_PREAMBLE = "commentary<|message|>"  # gpt-oss's words to the user, before its last message
_REASONING_NAMES = re.compile(r"\b(reasoning_content|reasoning_effort|(enable_)?thinking)\b")


def find_markers(tokenizer: Tokenizer) -> Markers | None:
    """Those that the chat template writes, that it has tokens for, or that it declares."""
    tokens = [*tokenizer.special_spellings, *tokenizer.added_spellings]
    template = tokenizer.chat_template or ""
    tags = dict.fromkeys(["think", *_TAG.findall(" ".join([template, *tokens]))])
    known = [*_OTHERS, *(Markers(f"<{tag}>", f"</{tag}>") for tag in tags)]
    # Several families share a header's opener.
    written = (
        markers
        for markers in known
        if markers.opener in template
        and (markers.closer in template or not markers.reasoning_header)
    )
    spelled = (markers for markers in known if set(markers.spellings) <= set(tokens))
    return next(written, None) or next(spelled, None) or _declared(tokenizer)


def _declared(tokenizer: Tokenizer) -> Markers | None:
    """From the `response_template` that transformers parses replies with, if it has plain texts."""
    template = getattr(getattr(tokenizer, "wrapped", None), "response_template", None) or {}
    for name, field in template.get("fields", {}).items():
        texts = field.get("open"), field.get("close")
        if re.match("reasoning|thinking", name) and all(isinstance(text, str) for text in texts):
            return Markers(*(text.strip() for text in texts))
    return None


def unknown_markers(tokenizer: Tokenizer) -> BoolangWarning | None:
    """A warning for a model whose template deals with reasoning, marked in a way not known here."""
    template = tokenizer.chat_template or ""
    code = " ".join(re.findall(r"{%.*?%}", template, re.DOTALL))
    if THINK.closer in template or not _REASONING_NAMES.search(code) or find_markers(tokenizer):
        return None
    return BoolangWarning(
        "this model's reasoning is not separated from its answer: its markers are not known",
        hint="steering, bans and constraints will apply to the reasoning too",
    )


class _Part(Enum):
    START = auto()  # nothing but whitespace yet, so reasoning may still open
    HEADER = auto()
    REASONING = auto()
    GAP = auto()  # the whitespace after reasoning
    ANSWER = auto()


class ReasoningSplitter:
    """Sorts a sample's text as it comes. Markers, and the whitespace around them, are dropped."""

    def __init__(self, markers: Markers | None, tokenizer: Tokenizer, turn: str) -> None:
        """`turn` is as much of the model's turn as the prompt holds, which may open reasoning."""
        self._markers = markers or Markers("", "")
        self._tokenizer = tokenizer
        special, added = tokenizer.special_spellings, tokenizer.added_spellings
        self._unseen = {special[text]: text for text in self._markers.spellings if text in special}
        opener, closer = self._markers[:2]
        self._closer_id = special.get(closer, added.get(closer, -1))
        self._opens_by_token = opener in special or opener in added
        self._part = _Part.START if markers else _Part.ANSWER
        self._held = ""
        self._has_reasoned = self._has_answered = self._is_preamble = False
        self.push(turn)
        if self._part is not _Part.HEADER:
            self._held = ""

    @property
    def is_answering(self) -> bool:
        """Whether the next token is drawn as the answer's. An opener in plain text starts so."""
        return not self._opens_by_token if self._part is _Part.START else self._part is _Part.ANSWER

    @property
    def is_reasoning(self) -> bool:
        return self._part in (_Part.HEADER, _Part.REASONING)

    @property
    def is_holding(self) -> bool:
        """Whether the text so far may be either the opener's start or the answer's."""
        return self._part is _Part.START and bool(self._held)

    def precedes_answer(self, token: int) -> bool:
        """Whether this token, written next, would still be no part of the answer."""
        if self.is_reasoning:
            return True
        spelling = self._tokenizer.spell(token)
        if self._part is _Part.GAP:
            return spelling.isspace() and len(self._held) < _LONGEST_GAP
        return self._part is _Part.START and spelling.strip() == self._markers.opener

    def closes(self, token: int) -> bool:
        """Whether it ends a part that is not the last."""
        is_open = self._part is _Part.REASONING or (self._is_preamble and self._has_answered)
        return is_open and token == self._closer_id

    def start_answer(self) -> None:
        """All that comes now is the answer, its leading whitespace too."""
        self._part, self._held, self._is_preamble = _Part.ANSWER, "", False

    def push(self, text: str, token: int | None = None) -> tuple[str, str]:
        """The reasoning and the answer that a token's text adds."""
        if self._part is _Part.ANSWER:
            if token == self._closer_id and self._markers.reasoning_header:
                self._part = _Part.HEADER
                return "", ""
            self._has_answered |= bool(text)
            return "", text
        self._held += text + (self._unseen.get(token, "") if token is not None else "")
        reasoning = ""
        while True:
            part = self._part
            reasoning += self._consume()
            if self._part is _Part.ANSWER:
                answer, self._held = "\n\n" * self._has_answered + self._held, ""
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
            case _Part.START if bare.startswith(markers.opener) and markers.header_ends:
                self._held, self._part = bare, _Part.HEADER
            case _Part.START if bare.startswith(markers.opener):
                self._held, self._part = bare.removeprefix(markers.opener), _Part.REASONING
            case _Part.START if not markers.opener.startswith(bare):
                self._part = _Part.ANSWER
            case _Part.HEADER:
                self._consume_header()
            case _Part.REASONING:
                return self._consume_reasoning(self._held if self._has_reasoned else bare)
            case _Part.GAP if bare:
                self._held, self._part = bare, _Part.ANSWER
        return ""

    def _consume_header(self) -> None:
        if end := _first(self._markers.header_ends, self._held):
            header, self._held = self._held[: end.end()], self._held[end.end() :]
            is_reasoning = re.search(self._markers.reasoning_header, header)
            self._part = _Part.REASONING if is_reasoning else _Part.ANSWER
            self._is_preamble = header.endswith(_PREAMBLE)

    def _consume_reasoning(self, text: str) -> str:
        closers = (self._markers.closer, *self._markers.other_closers)
        if closer := _first(closers, text):
            self._held = text[closer.end() :]
            self._part = _Part.HEADER if self._markers.reasoning_header else _Part.GAP
            return text[: closer.start()].rstrip()
        begun = max(n for each in closers for n in range(len(each)) if text.endswith(each[:n]))
        settled = text[: len(text) - begun].rstrip()
        self._held = text[len(settled) :]
        self._has_reasoned |= bool(settled)
        return settled


def _first(markers: tuple[str, ...], text: str) -> re.Match[str] | None:
    return re.search("|".join(map(re.escape, markers)), text)
