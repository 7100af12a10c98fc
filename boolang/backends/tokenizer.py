"""What the VM needs of a tokenizer, and the adapter for those of transformers."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from ..common.errors import ModelError

_ANCHOR_LENGTH = 64  # characters of context that settle how the text after them is split
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Whether a spelling is read as a special token is a switch on the tokenizer, not on the call.
_ENCODING = threading.Lock()


class Tokenizer(ABC):
    size: int
    """The number of token ids. Logits past it are padding, and the VM drops them."""

    bos_id: int | None = None
    eos_id: int | None = None

    start_ids: tuple[int, ...] = ()
    """The tokens that the tokenizer itself would put before a text."""

    special_spellings: Mapping[str, int] = MappingProxyType({})
    """Each special token's id, by its spelling."""

    added_spellings: Mapping[str, int] = MappingProxyType({})
    """The same for the tokens that are read whole wherever they stand, but are not special."""

    chat_template: str | None = None
    """The template's source, which shows the markers and the arguments that it uses."""

    @abstractmethod
    def encode(self, text: str, special: bool = False) -> list[int]:
        """The text's tokens, with none added. `special` reads spellings as special tokens."""

    @abstractmethod
    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """The tokens' text, with U+FFFD for a broken character. `special` keeps special tokens."""

    def render_chat(
        self, messages: list[dict[str, Any]], continue_last: bool, **template_args: Any
    ) -> str:
        """The messages in the chat template, with the last continued or a reply opened."""
        raise ModelError(
            "this model has no chat template",
            hint="use a chat model such as HuggingFaceTB/SmolLM2-135M-Instruct, "
            "or a program with no roles and no --chat",
        )

    def spell(self, token: int) -> str:
        """One token's text, with the leading space that some tokenizers drop at a text's start."""
        before = self.decode(self._word)
        return self.decode([*self._word, token], special=True)[len(before) :]

    def token_bytes(self, token: int) -> bytes:
        """`spell` in UTF-8. Override it to give the true bytes of a part of a character."""
        return self.spell(token).encode()

    @cached_property
    def _word(self) -> list[int]:
        return self.encode("a")

    def encode_after(self, context: str, text: str) -> list[int]:
        """The tokens that plain text has when it follows the context."""
        # If the two merge into one token, use a newline instead: it keeps a tokenizer from adding
        # the space that it puts before a text of its own.
        for anchor in (context[-_ANCHOR_LENGTH:], "\n"):
            before, together = self.encode(anchor), self.encode(anchor + text)
            if together[: len(before)] == before:
                return together[len(before) :]
        return self.encode(text)


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self.wrapped = tokenizer
        vocabulary = tokenizer.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.bos_id = tokenizer.bos_token_id
        self.eos_id = tokenizer.eos_token_id
        added = tokenizer.added_tokens_decoder
        self.special_spellings = {
            **dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False)),
            **{token.content: id for id, token in added.items() if token.special},
        }
        self.added_spellings = {
            token.content: id
            for id, token in added.items()
            if token.content not in self.special_spellings
        }
        plain, wrapped = self.encode("a"), tokenizer.encode("a")
        starts = (i for i in range(len(wrapped)) if wrapped[i : i + len(plain)] == plain)
        start = next(starts, None)
        self.start_ids = tuple(wrapped[: start or 0])
        self.end_ids = () if start is None else tuple(wrapped[start + len(plain) :])
        # CTRL marks a word that goes on, and decoding removes the mark only when the rest comes.
        has_marks = any(piece.endswith("@@") for piece in vocabulary)
        joins_words = has_marks and tokenizer.convert_tokens_to_string(["a@@", "b"]) == "ab"
        self._open_word = "@@" if joins_words else ""

    def encode(self, text: str, special: bool = False) -> list[int]:
        with _ENCODING:
            return self.wrapped.encode(
                text, add_special_tokens=False, split_special_tokens=not special, verbose=False
            )

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.wrapped.decode(
            list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        ).removesuffix(self._open_word)

    def token_bytes(self, token: int) -> bytes:
        piece = self.wrapped.convert_ids_to_tokens(token) or ""
        if piece in self.special_spellings or piece in self.added_spellings:
            return self.spell(token).encode()
        if (alphabet := self._alphabet) and all(char in alphabet for char in piece):
            return bytes(alphabet[char] for char in piece)
        spelling = self.spell(token)
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte and piece not in spelling else spelling.encode()

    @cached_property
    def _alphabet(self) -> dict[str, int]:
        """The byte that each character of the vocabulary stands for, if they stand for bytes."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        sample, vocabulary = "é a", self.wrapped.get_vocab()
        for characters in (bytes_to_unicode(), {byte: chr(byte) for byte in range(256)}):
            pieces = [characters[byte] for byte in sample.encode()]
            if self.decode([vocabulary[each] for each in pieces if each in vocabulary]) == sample:
                return {char: byte for byte, char in characters.items()}
        return {}

    @property
    def chat_template(self) -> str | None:  # type: ignore[override]
        template = self.wrapped.chat_template
        return "\n".join(template.values()) if isinstance(template, dict) else template

    def render_chat(
        self, messages: list[dict[str, Any]], continue_last: bool, **template_args: Any
    ) -> str:
        if not self.wrapped.chat_template:
            return super().render_chat(messages, continue_last)
        try:
            return self.wrapped.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not continue_last,
                continue_final_message=continue_last,
                **template_args,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"the model's chat template refuses these messages: {error}") from None
