"""Banned words, found in text so that no way of splitting one into tokens gets through."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

_APOSTROPHES, _QUOTES = "'’‘‚‛ʼʻ′＇", '"“”„‟″«»＂'
_SPELLINGS = str.maketrans(
    dict.fromkeys(_APOSTROPHES, "'") | dict.fromkeys(_QUOTES, '"') | dict.fromkeys("İı", "i")
)
_ACCENT_FOR_APOSTROPHE = re.compile(r"(?<=\w)[`´](?=\w)")


class _Edges(NamedTuple):
    """Whether an entry must have no letter or digit before it, and after it."""

    left: bool
    right: bool


class BanList:
    """Words, phrases and stems. A check takes the same time however many there are."""

    def __init__(self, words: Sequence[str]) -> None:
        self._entries: dict[str, set[_Edges]] = {}
        for word in words:
            word = _ACCENT_FOR_APOSTROPHE.sub(
                "'", _folded(unicodedata.normalize("NFC", word.strip()))
            )
            is_stem = word.endswith("*") and word[-2:-1].isalnum()
            word = word[:-1] if is_stem else word
            edges = _Edges(_has_edge(word[0]), _has_edge(word[-1]) and not is_stem)
            self._entries.setdefault(word, set()).add(edges)
        self._lengths = sorted(set(map(len, self._entries)))

    def forbids(self, before: str, added: str) -> bool:
        """Whether adding this text would complete a banned word."""
        before = _folded(before[-self._lengths[-1] - 1 :])
        text = before + _folded(added)
        return any(
            self._ends_at(spelling, end)
            for spelling in {text, _ACCENT_FOR_APOSTROPHE.sub("'", text)}
            for end in range(len(before) + 1, len(text) + 1)
        )

    def _ends_at(self, text: str, end: int) -> bool:
        for start in (end - length for length in self._lengths if length <= end):
            for edges in self._entries.get(text[start:end], ()):
                is_inside_word = (edges.left and text[start - 1 : start].isalnum()) or (
                    edges.right and text[end : end + 1].isalnum()
                )
                if not is_inside_word:
                    return True
        return False


@lru_cache(maxsize=8)
def ban_list(words: tuple[str, ...]) -> BanList:
    """One for all the jobs of a table or a conversation."""
    return BanList(words)


def whole_word(word: str) -> str:
    """A pattern that matches the word or phrase, but not as part of a longer word."""
    word = word.translate(_SPELLINGS)
    left = r"(?<![^\W_])" if _has_edge(word[0]) else ""
    right = r"(?![^\W_])" if _has_edge(word[-1]) else ""
    body = re.escape(word).replace("'", f"[{_APOSTROPHES}]").replace('"', f"[{_QUOTES}]")
    return left + body + right


def _folded(text: str) -> str:
    return text.translate(_SPELLINGS).casefold()


def _has_edge(char: str) -> bool:
    """Chinese and Japanese put no space between words."""
    return char.isalnum() and unicodedata.east_asian_width(char) != "W"
