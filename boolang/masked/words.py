"""What a whole word is, in a text and in a vocabulary."""

from collections.abc import Sequence

import regex
import torch
from torch import Tensor

from ..common.bans import UNSPACED_SCRIPTS, Matcher
from .reader import MaskReader

WORD = regex.compile(r"(\w+(?:['’]\w+)*)")

# Scripts that put no space between words are left out: a run of them is a whole clause.
_LETTER = rf"[\p{{L}}--[{UNSPACED_SCRIPTS}\p{{Lm}}]]"
_LETTERS = regex.compile(rf"{_LETTER}(?:{_LETTER}|\p{{M}})*", regex.VERSION1)
_SPACES = regex.compile(r"[^\S\n]+")


def is_plain(word: str) -> bool:
    """Letters alone. Replacing `don't` or `1865` would lose what is not a letter."""
    return _LETTERS.fullmatch(word) is not None


def as_read(text: str) -> str:
    """The text for the model. To RoBERTa a no-break space or a stray one is a token of its own."""
    return _SPACES.sub(" ", text).replace(" \n", "\n")


def with_capitals(word: str, pattern: str) -> str:
    if len(pattern) > 1 and pattern.isupper():
        return word.upper()
    return word.capitalize() if pattern[0].isupper() else word.lower()


class Vocabulary:
    """The tokens that may stand where a word stood."""

    def __init__(self, model: MaskReader, bans: Sequence[str] = ()) -> None:
        self._tokenizer = model.tokenizer
        self._spellings = spellings = model.spellings
        words = {text[1:] for text in spellings if text[:1] == " " and is_plain(text[1:])}
        if bans:
            banned = Matcher(bans)
            words = {word for word in words if not banned.search(word)}
        # RoBERTa spells a word at the start of a line as it does the middle of one. Such a token
        # counts as a word if the vocabulary also has it after a space.
        self._allowed = {
            True: torch.tensor([text[:1] == " " and text[1:] in words for text in spellings]),
            False: torch.tensor([text in words for text in spellings]),
        }
        self._ids = {key: each.nonzero()[:, 0].tolist() for key, each in self._allowed.items()}
        self._spaced: dict[str, bool] = {}

    def is_spaced_after(self, character: str) -> bool:
        """Whether a word that follows this character has the token of one that follows a space."""
        if character not in self._spaced:
            token = self._tokenizer.encode(character + "a")[-1]
            self._spaced[character] = self._spellings[token].startswith(" ")
        return self._spaced[character]

    def allowed(self, spaced: bool) -> Tensor:
        return self._allowed[spaced]

    def ids(self, spaced: bool) -> list[int]:
        return self._ids[spaced]

    def tokens_of(self, word: str, spaced: bool) -> list[int]:
        if spaced:
            return self._tokenizer.encode(" " + word)
        return self._tokenizer.encode_after("\n", word)

    def word(self, token: int, original: str) -> str:
        """The token's word with the original's capitals, or the original if it is that word.

        An uncased model reads `Café` as `cafe`, and predicting that is no change.
        """
        word = with_capitals(self._spellings[token].lstrip(" "), original)
        readings = [self.tokens_of(each.lower(), spaced=True) for each in (word, original)]
        return original if readings[0] == readings[1] else word
