"""Patterns that anyone may give: compiled in bounded memory, and searched in bounded time."""

import re
import time
from functools import lru_cache
from typing import Any

import regex

from .display import excerpt
from .errors import LimitError, OptionError
from .limits import MAX_REGEX_MATCH, MAX_REGEX_SECONDS, MAX_REGEX_SIZE

# None of these goes back over what it has read, so a pattern is checked in linear time.
_PART = re.compile(
    r"\\.|\[\^?+\]?+(?:\\.|[^\]\\])*+\]?|(?P<flags>\(\?[\w-]*+\))|\{(?P<least>\d++)[\d,]*+\}|.",
    re.DOTALL,
)
# Each would hide from `_expanded_size` how large the pattern is.
_UNSUPPORTED = {
    "calls itself": re.compile(r"\(\?(?:R|[-+]?\d|&|P[>&])"),
    "has a comment": re.compile(r"\(\?#"),
    "sets the flag x, f or V1": re.compile(r"\(\?(?=[\w-]*+[:)])[\w-]*?(?:[xf]|V1)"),
    "has a POSIX class": re.compile(r"(?:\A|\])(?>[^\]]*?\[:)[^\]]++(?<=:)\]"),
}
# A match that more text could undo waits for this many characters. `$` matches before a last \n.
_WAITS = (
    (32, re.compile(r"\(\?[!>(*]|[+*?}]\+")),
    (2, re.compile(r"\$")),
    (1, re.compile(r"\\[bBMXZz]")),
)
_SECONDS_A_TOKEN, _SECONDS_A_SEARCH = 0.005, 0.00005  # what the regexes may take on average


class RegexBudget:
    """The time left for one job's searches, so that neither one slow search nor many stall it."""

    def __init__(self) -> None:
        self._seconds = MAX_REGEX_SECONDS

    def refill(self) -> None:
        self._seconds = min(self._seconds + _SECONDS_A_TOKEN, MAX_REGEX_SECONDS)

    def search(self, pattern: Any, text: str, start: int, partial: bool = False) -> Any:
        began = time.thread_time()
        try:
            found = pattern.search(text, start, partial=partial, timeout=MAX_REGEX_SECONDS)
            self._seconds += _SECONDS_A_SEARCH - (time.thread_time() - began)
            if self._seconds >= 0:
                return found
        except (TimeoutError, MemoryError):
            pass
        hint = r"avoid a repetition inside a repetition, as in (\w+\s*)+"
        raise LimitError(
            f"the regex {excerpt(pattern.pattern)} takes too long to search", hint=hint
        )

    def search_text(self, pattern: Any, text: str, start: int, partial: bool = False) -> Any:
        """The first match that is not empty."""
        while start < len(text) and (found := self.search(pattern, text, start, partial)):
            if found.end() > found.start():
                return found
            start = found.end() + 1
        return None


@lru_cache(maxsize=32)
def compile_regex(pattern: str) -> Any:
    name = f"the regex {excerpt(pattern)}"
    if len(pattern) > MAX_REGEX_SIZE:
        message = f"{name} is longer than the limit of {MAX_REGEX_SIZE:,} characters"
        raise LimitError(message, hint="split it into several patterns")
    for fault, mark in _UNSUPPORTED.items():
        if mark.search(pattern):
            raise OptionError(f"{name} {fault}, which is not supported in a ban")
    if _expanded_size(pattern) > MAX_REGEX_SIZE:
        message = f"{name} is longer than {MAX_REGEX_SIZE:,} characters with its counts written out"
        raise LimitError(message, hint="use lower counts, and fewer repeats inside repeats")
    try:
        compiled = regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, ValueError, OverflowError, KeyError) as error:
        raise OptionError(f"{name} is not valid: {error}") from None
    if compiled.flags & regex.REVERSE:
        raise OptionError(f"{name} searches backwards, which is not supported in a ban")
    if RegexBudget().search(compiled, "", 0):
        raise OptionError(f"{name} matches an empty text, so nothing could be written")
    return compiled


def _expanded_size(pattern: str) -> float:
    """The regex library writes `x{n}` out n + 1 times and `x+` twice, which nesting multiplies."""
    groups: list[list[float]] = [[]]
    for part in _PART.finditer(pattern):
        if part[0] == "(":
            groups.append([])
        elif part[0] == ")" and len(groups) > 1:
            size = sum(groups.pop())
            groups[-1].append(size)
        elif (part["least"] or part[0] == "+") and groups[-1]:
            groups[-1][-1] *= float(part["least"] or 1) + 1
        elif not part["flags"]:
            groups[-1].append(10 if part[0] in (r"\X", r"\R") else 1)  # each is a short pattern
    return sum(map(sum, groups))


@lru_cache(maxsize=4096)
def _wait(pattern: str) -> int:
    return next((count for count, mark in _WAITS if mark.search(pattern)), 0)


def certain_matches(
    pattern: Any, text: str, start: int, is_last: bool, budget: RegexBudget
) -> tuple[list[tuple[int, int]], int]:
    """The spans of the matches that more text cannot undo, and where the next search starts."""
    spans: list[tuple[int, int]] = []
    certain_end = len(text) - _wait(pattern.pattern)
    while found := budget.search_text(pattern, text, start, partial=not is_last):
        is_at_limit = len(text) - found.start() > MAX_REGEX_MATCH
        if found.partial and not is_at_limit:
            return spans, found.start()
        if not found.partial:
            if not (is_last or is_at_limit or found.end() <= certain_end):
                return spans, start  # a match that starts earlier may still complete
            spans.append(found.span())
        start = found.start() + 1 if found.partial else found.end()
    return spans, len(text)
