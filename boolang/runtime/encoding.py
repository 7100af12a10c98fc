"""A variant to token ids: the chat template, the start token, and values that stay plain text."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..backends.tokenizer import Tokenizer
from ..bytecode.binding import Segment, Variant
from ..common.errors import BoolangError, BoolangWarning, ModelError, OptionError
from .chat_template import ChatTemplate, joined
from .reasoning import ReasoningSplitter, find_markers

_PLACEHOLDERS = range(0x20000, 0x2A6D6)  # rare ideographs, as `repr` escapes private-use ones
_SURROGATE = re.compile("[\ud800-\udfff]")


def check_unicode(text: str, what: str) -> None:
    if _SURROGATE.search(text):
        raise BoolangError(f"{what} is not UTF-8 text")


class Rendering(NamedTuple):
    """A variant as the model reads it, but for the markers that came from values.

    Each of those has its first character swapped for one that the text does not use. That survives
    any chat template, and neither the template nor the tokenizer takes it for a marker.
    """

    escaped: str
    originals: dict[int, str]
    is_chat: bool
    warnings: Sequence[BoolangWarning] = ()
    opens_reply: bool = False
    """Whether it ends at the start of an assistant message."""

    @property
    def text(self) -> str:
        return self.escaped.translate(self.originals) if self.originals else self.escaped


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self.reasoning_markers = find_markers(tokenizer)

    def encode(self, variant: Variant, chat: bool, start_token: str | None) -> tuple[int, ...]:
        return self.tokens(self.render(variant, chat), start_token)[0]

    def render(
        self,
        variant: Variant,
        chat: bool,
        template_args: Mapping[str, Any] | None = None,
        skips_reasoning: bool = False,
    ) -> Rendering:
        texts = [message.text + (message.details or "") for message in variant]
        texts.append(json.dumps(template_args, ensure_ascii=False))
        for text in texts:
            check_unicode(text, "the prompt")
        escaper = _Escaper(self._markers, texts)
        if not chat:
            return Rendering(escaper.message(variant[0].segments), escaper.originals, False)
        messages: list[dict[str, Any]] = []
        for message in variant:
            role, content = message.role or "user", escaper.message(message.segments)
            is_callers = message.details is not None
            if is_callers and role == "system" and messages and messages[-1]["role"] == role:
                messages[-1]["content"] = joined(messages[-1]["content"], content)
            else:
                details = escaper.value(json.loads(message.details or "{}"))
                messages.append({"role": role, "content": content, **details})
        arguments = escaper.value(dict(template_args or {}))
        warnings = self._template.warnings(messages, arguments)
        is_opened = messages[-1]["role"] != "assistant"
        opens_reply = is_opened or not messages[-1]["content"]
        if skips_reasoning and opens_reply and self.reasoning_markers:
            # The template knows where an answer goes: it is where an assistant's message starts.
            reply = [{"role": "assistant", "content": ""}] if is_opened else []
            text = self._template.render([*messages, *reply], arguments)
            text += self._reasoning_closer(text)
        else:
            text = self._template.render(messages, arguments)
        return Rendering(text, escaper.originals, True, warnings, opens_reply)

    def _reasoning_closer(self, text: str) -> str:
        """What ends the reasoning, where a template opens it before every assistant message."""
        markers = self.reasoning_markers
        assert markers
        turn = self.open_turn(Rendering(text, {}, True))
        is_open = ReasoningSplitter(markers, self._tokenizer, turn).is_reasoning
        return markers.closer + "\n\n" * turn.endswith("\n") if is_open else ""

    def tokens(self, rendering: Rendering, start_token: str | None) -> tuple[tuple[int, ...], int]:
        """The ids, and how many of them at the front are start tokens."""
        tokenizer = self._tokenizer
        ids = self._encode(rendering)
        has_own_start = rendering.is_chat and ids[:1] == [tokenizer.bos_id]
        if start_token is not None:
            start = self._named_start(start_token)
            ids = ids[has_own_start:]  # the template's choice is overridden too
        else:
            start = tuple(ids[:has_own_start]) if rendering.is_chat else self._usual_start()
        if tuple(ids[: len(start)]) != start:
            ids = [*start, *ids]
        if ids:
            return tuple(ids), len(start)
        if tokenizer.eos_id is None:
            hint = "give the empty variant some text, or name a token with --start-token"
            raise ModelError("this model has no token to stand for an empty variant", hint=hint)
        return (tokenizer.eos_id,), 0

    def open_turn(self, rendering: Rendering) -> str:
        """The text from the last opener of reasoning on, unless a turn has ended since."""
        markers = self.reasoning_markers
        if not markers:
            return ""
        _, opener, rest = rendering.escaped.rpartition(markers.opener)
        if opener and set(self._markers.findall(rest)) <= set(markers.spellings):
            return opener + rest
        is_closed = rest.rstrip().endswith(markers.closer) and not markers.header_ends
        return markers.opener + markers.closer if is_closed else ""  # a template turned it off

    @cached_property
    def _added(self) -> list[str]:
        """The markers that the tokenizer would read whole even in plain text."""
        reasoning = self.reasoning_markers.spellings if self.reasoning_markers else []
        added = (text for text in self._tokenizer.added_spellings if len(text.strip()) > 1)
        return [text for text in added if text in reasoning or text in self._template.own_text]

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        """Matches each token's spelling that gives a conversation its structure."""
        return _any_of([*self._tokenizer.special_spellings, *self._added])

    def _usual_start(self) -> tuple[int, ...]:
        tokenizer = self._tokenizer
        if tokenizer.start_ids or tokenizer.bos_id is None or tokenizer.bos_id != tokenizer.eos_id:
            return tokenizer.start_ids
        return (tokenizer.bos_id,)

    def _named_start(self, spelling: str) -> tuple[int, ...]:
        if spelling.lower() in ("", "none"):
            return ()
        check_unicode(spelling, "the start token")
        ids = self._tokenizer.encode(spelling, special=True)
        if len(ids) != 1:
            raise OptionError(f"start-token must be one token, and {spelling!r:.60} is {len(ids)}")
        return tuple(ids)

    def _encode(self, rendering: Rendering) -> list[int]:
        """A tokenizer cuts its text at markers, so cutting there changes nothing."""
        tokenizer = self._tokenizer
        if not rendering.originals:
            return tokenizer.encode(rendering.escaped, special=True)
        ids: list[int] = []
        trusted = ""
        for stretch in self._markers.split(rendering.escaped):
            restored = stretch.translate(rendering.originals)
            if restored == stretch:
                trusted += stretch
                continue
            ids += tokenizer.encode(trusted, special=True)
            cuts = [match.start() + 1 for match in _overlapping(_any_of(self._added), restored)]
            for start, end in pairwise([0, *cuts, len(restored)]):
                ids += tokenizer.encode_after("\n" if ids else "", restored[start:end])
            trusted = ""
        return ids + tokenizer.encode(trusted, special=True)


class _Escaper:
    def __init__(self, markers: re.Pattern[str], texts: Sequence[str]) -> None:
        self._markers = markers
        self._unused = _unused_characters(texts)
        self._placeholders: dict[str, str] = {}

    @property
    def originals(self) -> dict[int, str]:
        return {ord(placeholder): original for original, placeholder in self._placeholders.items()}

    def message(self, segments: Sequence[Segment]) -> str:
        text = "".join(segment.text for segment in segments)
        if not (places := list(self._literal_markers(text, segments))):
            return text
        characters = list(text)
        for place in places:
            if characters[place] not in self._placeholders:
                self._placeholders[characters[place]] = next(self._unused)
            characters[place] = self._placeholders[characters[place]]
        return "".join(characters)

    def value(self, value: Any) -> Any:
        """A JSON value, all of whose text is literal."""
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return self.message([Segment(value, literal=True)]) if isinstance(value, str) else value

    def _literal_markers(self, text: str, segments: Sequence[Segment]) -> Iterator[int]:
        """Where markers start that lie wholly or partly in a value."""
        segments = [segment for segment in segments if segment.text]
        ends = list(accumulate(len(segment.text) for segment in segments))
        first = 0
        for match in _overlapping(self._markers, text):
            while ends[first] <= match.start():
                first += 1
            last = first
            while ends[last] < match.end():
                last += 1
            if any(segment.literal for segment in segments[first : last + 1]):
                yield match.start()


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(None, spellings), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _overlapping(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    position = 0
    while match := pattern.search(text, position):
        yield match
        position = match.start() + 1


def _unused_characters(texts: Sequence[str]) -> Iterator[str]:
    used = set().union(*texts)
    yield from (char for char in map(chr, _PLACEHOLDERS) if char not in used)
    raise BoolangError("the prompt uses every character that could escape a marker")
