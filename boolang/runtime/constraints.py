"""Holds a sample to a grammar: at each step, the tokens that can still lead to a match."""

import string
from collections.abc import Collection, Sequence

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from torch import Tensor

from ..backends.tokenizer import Tokenizer
from ..common.errors import LimitError
from ..common.grammar import refusal, whole_grammar

_LIMITS = LLParserLimits(verbose_errors=False)


class ByteVocabulary:
    """A tokenizer in the shape that llguidance reads. Making one takes a second or so."""

    def __init__(self, tokenizer: Tokenizer, token_bytes: list[bytes]) -> None:
        self._tokenizer = tokenizer
        # A token that adds no text, or whose bytes are not known, can be no part of a match.
        special = set(tokenizer.special_spellings.values())
        is_exact = type(tokenizer).token_bytes is not Tokenizer.token_bytes
        self.special_token_ids = [
            token
            for token, data in enumerate(token_bytes)
            if token in special or not data or (not is_exact and "\ufffd".encode() in data)
        ]
        # The end is a token of its own, since a model may have several or none.
        self.tokens = [data or b"<empty>" for data in token_bytes] + [b"<end>"]
        self.bos_token_id, self.eos_token_id = None, len(token_bytes)
        self.special_token_ids.append(self.eos_token_id)
        self.starts_with_space = np.array([data[:1] == b" " for data in self.tokens])
        ids = {data: token for token, data in enumerate(token_bytes)}
        self.alphabets = [
            [ids[letter.encode()] for letter in letters if letter.encode() in ids]
            for letters in (string.ascii_lowercase, string.ascii_uppercase)
        ]
        self.compiled = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode_after("\n", text)


class Constraint:
    """One sample's place in the grammar."""

    def __init__(
        self, matchers: Sequence[LLMatcher], vocabulary: ByteVocabulary, eos_ids: Collection[int]
    ) -> None:
        """A second matcher takes over if the first token starts with a space."""
        self._matchers, self._vocabulary, self._eos_ids = matchers, vocabulary, eos_ids
        self._allowed: np.ndarray | None = None

    @classmethod
    def compile(
        cls, lark: str, vocabulary: ByteVocabulary, eos_ids: Collection[int], leads: Sequence[bool]
    ) -> "Constraint":
        """`leads` says, for each matcher, whether a space comes first that is not in the text."""
        matchers = [
            LLMatcher(vocabulary.compiled, whole_grammar(lark, lead), log_level=0, limits=_LIMITS)
            for lead in leads
        ]
        if matchers[0].is_error():
            raise refusal("the constraint", matchers[0].get_error())
        return cls(matchers, vocabulary, eos_ids)

    def copy(self) -> "Constraint":
        copies = [matcher.deep_copy() for matcher in self._matchers]
        other = Constraint(copies, self._vocabulary, self._eos_ids)
        other._allowed = self._allowed
        return other

    @property
    def _matcher(self) -> LLMatcher:
        return self._matchers[0]

    @property
    def is_complete(self) -> bool:
        """Whether the output is a match to which nothing can be added."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    @property
    def is_free(self) -> bool:
        """Whether any word may come next, as in a string and not in a key or an enum."""
        if self._matcher.is_stopped():
            return False
        allowed = self.allowed().numpy()
        return any(letters and allowed[letters].all() for letters in self._vocabulary.alphabets)

    def forces(self, before: str, text: str, ends_word: bool) -> bool:
        """Whether, after `before`, nothing can come but white space and then this text.

        With `ends_word`, there must be no way to go on with its last word either.
        """
        ahead, rest = self.copy(), before.encode()
        while rest:
            if not (count := ahead._push_start_of(rest)):
                return False
            rest = rest[count:]
        rest = whole = text.encode()
        while not ahead._matcher.is_stopped():
            for token in np.flatnonzero(ahead.allowed().numpy()[:-1]):
                data = self._vocabulary.tokens[token]
                data = data.lstrip() if rest == whole else data
                is_longer = ends_word and data[len(rest) :][:1].isalnum()
                if is_longer or not (rest.startswith(data) or data.startswith(rest)):
                    return False
            if not (count := ahead._push_start_of(rest)):
                break
            rest = rest[count:]
        return True

    def _push_start_of(self, data: bytes) -> int:
        """Push an allowed token that these bytes start with. Returns its length, or 0 for none."""
        for token in np.flatnonzero(self.allowed().numpy()[:-1]):
            if data.startswith(self._vocabulary.tokens[token]):
                self.push(int(token))
                return len(self._vocabulary.tokens[token])
        return 0

    def allowed(self) -> Tensor:
        """Whether each token may come next: [vocabulary], boolean."""
        if self._allowed is None:
            self._allowed = self._compute_allowed()
        return torch.from_numpy(self._allowed)

    def _compute_allowed(self) -> np.ndarray:
        has_space = self._vocabulary.starts_with_space
        allowed, *after_space = (
            np.unpackbits(
                np.frombuffer(matcher.compute_bitmask(), np.uint8),
                count=len(has_space),
                bitorder="little",
            ).view(bool)
            for matcher in self._matchers
        )
        self._check()
        if after_space:
            allowed = np.where(has_space, after_space[0], allowed)
        allowed[[i for i in self._eos_ids if i < len(allowed)]] = self._matcher.is_accepting()
        return allowed

    def push(self, token: int) -> None:
        self._matchers = [self._matchers[-1 if self._vocabulary.starts_with_space[token] else 0]]
        self._matcher.consume_token(token)
        self._allowed = None
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            hint = "simplify it, or ask for nothing that this model's tokens cannot spell"
            raise LimitError(f"the constraint cannot be followed further: {cause}", hint=hint)
