"""A sample's text and records as HTML. The page and the playground both show what is made here."""

import functools
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from ..common.display import printable
from .characters import ends_inside_character, labels
from .figures import chance, share, times
from .outline import Outline
from .records import TokenRecord
from .sentence import action, causes, rewording, sentence, sides

STYLESHEET = Path(__file__).with_name("record.css")

_TINTS = 5  # each way; record.css has a class for each
_FULL_TINT = math.log(8)
_MOST_BREAKS = 2  # in a row; more newlines are only marked, or they would push the text from view
_WORD = re.compile(r"[^\W\d]{3}|[\u2e80-\ua4cf]")


@functools.cache
def templates() -> jinja2.Environment:
    def safe_to_show(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(STYLESHEET.parent),
        autoescape=True,
        finalize=safe_to_show,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(chance=chance, share=share, times=times, tint=tint)
    environment.globals.update(
        action=action, causes=causes, rewording=rewording, sentence=sentence, sides=sides
    )
    return environment


def _macro(name: str, *arguments: Any) -> Markup:
    return getattr(templates().get_template("record.html").module, name)(*arguments)


def variant_list(outline: Outline) -> Markup:
    return _macro("variant_list", outline)


def tint(change: float) -> str:
    level = round(min(1, _distance(change) / _FULL_TINT) * _TINTS)
    return f"{'up' if change > 1 else 'down'}{level}" if level else ""


def _distance(change: float) -> float:
    """From no change, either way. It is finite, since JSON must hold it."""
    return abs(math.log(min(max(change, 1e-9), 1e9)))


class Fragment(NamedTuple):
    """A stretch of the text, and the records of the tokens that wrote it."""

    text: Markup
    record: Markup
    interest: float
    """The highest in a sample is the one to show first: the word that the operators moved most."""


class Passage:
    """One sample as it is written. Tokens are held until their text is whole characters."""

    def __init__(self, outline: Outline, prefix: str = "") -> None:
        """With a prefix, each token labels the control whose id is that and its number."""
        self._outline, self._prefix = outline, prefix
        self._count = 0
        self._breaks = _MOST_BREAKS
        self._text = ""
        self._records: list[TokenRecord] = []

    def add(self, text: str, record: TokenRecord | None, is_last: bool) -> Fragment | None:
        self._text += text
        if record and not record.is_reasoning:
            self._records.append(record)
        is_whole = self._text and not ends_inside_character(self._records)
        if not (is_whole or (is_last and (self._text or self._records))):
            return None
        text, records, self._text, self._records = self._text, self._records, "", []
        if not records:
            return Fragment(_macro("marked", self._runs(text)), Markup(), 0)

        change = math.prod(record.change for record in records)
        change = 1 if math.isnan(change) else change
        # A word's space stays outside its tint, which a line break would otherwise cut in two.
        space = " " if re.match(r" \S", text) else ""
        name = self._prefix and f"{self._prefix}{self._count}"
        self._count += 1
        labelled = list(zip(records, labels(records), strict=True))
        main = max(labelled, key=lambda each: _distance(each[0].change))
        return Fragment(
            _macro("taken_back", [each for record in records for each in record.taken_back])
            + space
            + _macro("token", name, self._runs(text[len(space) :]), change),
            _macro("record", self._outline, labelled, main),
            _distance(change) * (1 if _WORD.search(text) else 0.01),
        )

    def _runs(self, text: str) -> list[tuple[str, str]]:
        """The text in runs, each with the class that makes it visible if it is whitespace."""
        runs = []
        for run in re.findall(r"[\n\t]|[^\n\t]+", text):
            if run == "\n":
                self._breaks += 1
                kind = "newline" if self._breaks <= _MOST_BREAKS else "newline unbroken"
            elif run.isspace():
                kind = "tab" if run == "\t" else "blank"
            else:
                kind, self._breaks = "", 0
            runs.append((run, kind))
        return runs
