"""Where a reply's sentences start and end."""

import regex

_BREAK = regex.compile(
    r"""
    (?<!\b(?:e\.g|i\.e|vs|Mrs?|Ms|Dr|St|U\.S|U\.K) | (?:^|:)[\ \t]*\d{1,2})  # not these full stops
    (?<![.!?…؟।]) [.!?…؟।]++ ["'”’)\]*_]*+ (?=\s++\P{Ll})
    | [。！？]++ [”」』）]*+
    | \n
    """,
    regex.VERBOSE | regex.MULTILINE,
)
# Models read only so much, and a habit is lost in a long text. Longer sentences come in pieces.
_PIECE = regex.compile(r"\S(?:.{0,398}\S(?!\S)|\S{0,399})")


def sentences(text: str) -> list[tuple[int, int]]:
    """The spans of a text's sentences. A line ends one, and what has no letter is left out."""
    ends = [match.end() for match in _BREAK.finditer(text)]
    return [
        piece.span()
        for start, end in zip([0, *ends], [*ends, len(text)], strict=True)
        for piece in _PIECE.finditer(text, start, end)
        if any(map(str.isalpha, piece[0]))
    ]


def split(text: str) -> list[str]:
    return [text[start:end] for start, end in sentences(text)]
