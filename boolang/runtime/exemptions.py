"""Which matches of a ban are a schema's or a tool call's wording, and not the model's."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..bytecode.request import Request
from ..common.bans import Match, Matcher
from ..common.grammar import forced_texts

_JSON_MARK = re.compile(r'"(?:[^"\\\n]|\\.)*+(?:"|(?P<open>\\?\Z))|[\[\]{}]')
_BARE_VALUE = re.compile(r"[^>:,\[\n]*")  # read backwards: a number, or a tagged argument
_NAMES_A_TOOL = re.compile(r'name"\s*:\Z')


class JsonPosition(NamedTuple):
    """The key or the value that a text ends in, and where it starts."""

    start: int
    is_quoted: bool
    is_value: bool


class Exemptions:
    def __init__(self, request: Request, matcher: Matcher) -> None:
        schema, self._has_tools = request.options.json_schema, bool(request.forced_texts)
        self.has_structure = schema is not None or self._has_tools
        forced = [*request.forced_texts, *(() if schema is None else forced_texts(schema))]
        self.in_forced_text = {ban for text in forced for ban in matcher.bans_met_in(text)}
        """The bans that the constraint's own keys, names and markup would meet."""
        self._in_markup = [
            (match, text)
            for text in request.forced_texts
            for match in matcher.find_all(text)
            if text[: match.start].strip() and not text[0].isalnum()
        ]

    def is_structure(self, match: Match, text: str, start: int, is_free: Sequence[bool]) -> bool:
        """Whether the match, which is at `start` in the text, lies in a key, a name or markup.

        `is_free` is for before and after its last token.
        """
        if match.ban not in self.in_forced_text:
            return False
        # A quote or a comma is markup at the edge of free text too, where it opens or closes it.
        is_word = any(map(str.isalnum, match.ban))
        if not (any if is_word else all)(is_free):
            place = self.place(text[:start])
            if not place.is_quoted:
                return self._has_tools or not is_word
            return not place.is_value or text.startswith('"', start)
        # A tag such as <tool_call> begins where the model could still write anything.
        return any(
            markup.startswith(text[start - inner.start :][: len(markup)])
            for inner, markup in self._in_markup
            if inner.ban == match.ban and inner.start <= start
        )

    def place(self, text: str) -> JsonPosition:
        brackets: list[str] = []
        for mark in _JSON_MARK.finditer(text):
            if mark["open"] is not None:
                before = text[: mark.start()].rstrip()
                is_item = before.endswith(",") and brackets[-1:] == ["["]
                is_tool = self._has_tools and _NAMES_A_TOOL.search(before[-30:])
                is_value = is_item or (before[-1:] in ":[" and not is_tool)
                return JsonPosition(mark.start(), True, is_value)
            if mark[0] in "[{":
                brackets.append(mark[0])
            elif mark[0] in "]}":
                del brackets[-1:]
        bare = _BARE_VALUE.findall(text[::-1])[0].rstrip()
        return JsonPosition(len(text) - len(bare), False, True)
