"""Finds banned words, phrases, stems and patterns in a text, whole or as it is written.

Phrases are walked through a trie, so a check takes the same time however many there are.
"""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import regex

from .ban_regexes import RegexBudget, certain_matches, compile_regex

_APOSTROPHES, _QUOTES = "'’‘‚‛ʼʻ′＇", '"“”„‟″«»＂'
_SPELLINGS = str.maketrans(
    dict.fromkeys(_APOSTROPHES, "'") | dict.fromkeys(_QUOTES, '"') | dict.fromkeys("İı", "i")
)
# Inside a word, an accent is often typed for an apostrophe. The trie has a key that takes either.
_INNER_APOSTROPHE = re.compile(r"(?<=\w)['`´](?=\w)")
_ANY_APOSTROPHE = "\ud800"

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD_CHARACTER = regex.compile(
    rf"(?![{UNSPACED_SCRIPTS}\p{{EA=W}}\p{{VS}}])[\p{{L}}\p{{N}}\p{{M}}]"
)
_OTHER, _WORD, _SPACE = range(3)

_HEX, _HIGH = "[0-9a-fA-F]", "[dD][89abAB]"
_ESCAPE = re.compile(
    rf'\\["\\/bfnrt]|\\u{_HIGH}{_HEX}{{2}}\\u{_HEX}{{4}}|\\u(?!{_HIGH}){_HEX}{{4}}'
)
_PART_OF_ESCAPE = re.compile(rf"(?:\\u{_HIGH}{_HEX}{{2}})?(?:\\(?:u{_HEX}{{0,3}})?)?")


class Match(NamedTuple):
    start: int
    end: int
    ban: str
    is_regex: bool = False


class _Node:
    __slots__ = ("children", "stem", "word")

    def __init__(self) -> None:
        self.children: dict[str, _Node] = {}
        self.word: str | None = None  # the ban that ends here if the word does
        self.stem: str | None = None  # the ban that ends here whatever follows


class Scan(NamedTuple):
    """How far a text has been read. Offsets count an escape as one character."""

    length: int = 0
    partial: tuple[tuple[_Node, int], ...] = ()
    """The phrases that have begun, each with its start."""
    previous: int = _OTHER
    in_string: bool = False
    escape: str = ""
    """An escape that has begun."""
    text: str = ""
    """All that was read, if there are regexes."""
    regex_starts: tuple[int, ...] = ()
    """For each regex, the first offset at which a match may still start."""

    @property
    def unfinished_words(self) -> list[Match]:
        """The words that match if the text ends here."""
        return [Match(start, self.length, node.word) for node, start in self.partial if node.word]


class Matcher:
    def __init__(self, phrases: Sequence[str], regexes: Sequence[str] = ()) -> None:
        self._root = _Node()
        for phrase in phrases:
            for form in dict.fromkeys(unicodedata.normalize(f, phrase) for f in ("NFC", "NFD")):
                self._add(form, phrase)
        self._regexes = [compile_regex(pattern) for pattern in regexes]
        self._completes = lru_cache(maxsize=1 << 15)(self._find_completion)

    def search(self, text: str) -> Match | None:
        return next(iter(self.find_all(text)), None)

    def find_all(self, text: str) -> list[Match]:
        """The matches in a whole text, in order."""
        scan, decoded = _unescape(Scan(), text, is_last=True)
        scan, matches = self._read_phrases(scan, decoded)
        matches += scan.unfinished_words
        for pattern in self._regexes:
            start, budget = 0, RegexBudget()
            while found := budget.search_text(pattern, decoded, start):
                matches.append(Match(found.start(), found.end(), pattern.pattern, True))
                start = found.end()
        if decoded != text:
            offsets = _source_offsets(text)
            matches = [m._replace(start=offsets[m.start], end=offsets[m.end]) for m in matches]
        return sorted(matches)

    def bans_met_in(self, text: str) -> set[str]:
        """Those that the text holds, or would if a token ended early: `search` in `searches`."""
        scan, bans = Scan(), {match.ban for match in self.find_all(text)}
        for char in text:
            scan, _ = self._read_phrases(scan, char)
            bans.update(match.ban for match in scan.unfinished_words)
        return bans

    def read(
        self, scan: Scan, text: str, is_last: bool, budget: RegexBudget
    ) -> tuple[Scan, list[Match]]:
        """Go on through more text. Returns the matches that are now certain."""
        scan, text = _unescape(scan, text, is_last)
        scan, matches = self._read_phrases(scan, text)
        matches += scan.unfinished_words if is_last else ()
        if self._regexes and (text or is_last):
            budget.refill()
            text, starts = scan.text + text, []
            before = scan.regex_starts or (0,) * len(self._regexes)
            for pattern, start in zip(self._regexes, before, strict=True):
                spans, start = certain_matches(pattern, text, start, is_last, budget)
                matches += [Match(*span, pattern.pattern, True) for span in spans]
                starts.append(start)
            scan = scan._replace(text=text, regex_starts=tuple(starts))
        return scan, sorted(matches)

    def completed_by(self, scan: Scan, text: str) -> list[Match]:
        """The phrases that end in this text, taking its end for the end of a word."""
        after, matches = self._read_phrases(*_unescape(scan, text))
        return [match for match in matches + after.unfinished_words if match.end > scan.length]

    def completes(self, scan: Scan, text: str) -> bool:
        """Whether `completed_by` finds any. It is asked of every likely token, so it remembers."""
        nodes = tuple(node for node, _ in scan.partial)
        return self._completes(nodes, scan.previous, scan.in_string, scan.escape, text)

    def _find_completion(
        self, nodes: tuple[_Node, ...], previous: int, in_string: bool, escape: str, text: str
    ) -> bool:
        partial = tuple((node, 0) for node in nodes)
        return bool(self.completed_by(Scan(0, partial, previous, in_string, escape), text))

    def _add(self, phrase: str, ban: str) -> None:
        phrase = " ".join(phrase.split())
        is_stem = phrase.endswith("*") and len(phrase) > 1 and _is_letter(phrase[-2])
        phrase = phrase[:-1] if is_stem else phrase
        node = self._root
        for key in _INNER_APOSTROPHE.sub(_ANY_APOSTROPHE, phrase.translate(_SPELLINGS).casefold()):
            node = node.children.get(key) or node.children.setdefault(key, _Node())
        if phrase and not is_stem and _classify(phrase[-1])[1] == _WORD:
            node.word = node.word or ban
        else:
            node.stem = node.stem or ban

    def _read_phrases(self, scan: Scan, text: str) -> tuple[Scan, list[Match]]:
        partial, previous, matches = scan.partial, scan.previous, []
        for offset, char in enumerate(text, scan.length):
            folded, kind = _classify(char)
            if previous == _WORD != kind:
                matches += [Match(start, offset, node.word) for node, start in partial if node.word]
            if not previous == kind == _SPACE:
                if not previous == kind == _WORD:
                    partial += ((self._root, offset),)
                for keys in folded if partial else ():
                    partial = tuple(
                        (node.children[key], start)
                        for node, start in partial
                        for key in keys
                        if key in node.children
                    )
                matches += [Match(start, offset + 1, n.stem) for n, start in partial if n.stem]
            previous = kind
        length = scan.length + len(text)
        return scan._replace(length=length, partial=partial, previous=previous), matches


@lru_cache(maxsize=8)
def matcher_for(phrases: tuple[str, ...], regexes: tuple[str, ...] = ()) -> Matcher:
    """One for all the jobs of a table or a conversation."""
    return Matcher(phrases, regexes)


def _is_letter(char: str) -> bool:
    return char.isalnum() or unicodedata.category(char).startswith("M")


@lru_cache(maxsize=4096)
def _classify(char: str) -> tuple[tuple[str, ...], int]:
    """The trie's keys for each character that this one folds to, and its kind."""
    if char.isspace():
        return (" ",), _SPACE
    folded = char.translate(_SPELLINGS).casefold()
    keys = tuple(key + _ANY_APOSTROPHE * (key in "'`´") for key in folded)
    return keys, _WORD if _WORD_CHARACTER.match(folded) else _OTHER


def _unescape(scan: Scan, text: str, is_last: bool = False) -> tuple[Scan, str]:
    """The text with each escape inside double quotes as the character that JSON means by it."""
    in_string, escape, decoded = scan.in_string, scan.escape, []
    if not (in_string or '"' in text):
        return scan, text
    for char in text:
        if escape and _ESCAPE.fullmatch(escape + char):
            decoded.append(json.loads(f'"{escape}{char}"'))
            escape = ""
        elif escape and _PART_OF_ESCAPE.fullmatch(escape + char):
            escape += char
        else:
            decoded.append(escape)
            escape = char if in_string and char == "\\" else ""
            decoded.append("" if escape else char)
            in_string = char != "\n" and in_string != (char == '"')
    return scan._replace(in_string=in_string, escape=escape), "".join(decoded) + escape * is_last


def _source_offsets(text: str) -> list[int]:
    """For each offset in the unescaped text, the one in the text itself."""
    offsets: list[int] = []
    scan, start = Scan(), 0
    for index, char in enumerate(text, 1):
        scan, decoded = _unescape(scan, char, is_last=index == len(text))
        if decoded:
            offsets += accumulate([start, *[1] * (len(decoded) - 1)])
            start = index - len(scan.escape)
    return [*offsets, len(text)]
