"""A sample as a page, with no script and no outside file."""

import secrets
from collections.abc import Sequence
from typing import Any

import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from ..common.display import printable
from ..syntax.highlight import BoolangLexer
from .markup import STYLESHEET, Passage, templates, variant_list
from .outline import Outline
from .records import TokenRecord


def render(
    outline: Outline, tokens: Sequence[tuple[str, TokenRecord]], source: str | None, **facts: Any
) -> str:
    """`tokens` has each token's text and record. The other arguments are page.html's."""
    prefix = f"token-{secrets.token_hex(4)}-"  # a notebook may hold several pages
    passage = Passage(outline, prefix)
    added = (passage.add(*token, is_last=n == len(tokens)) for n, token in enumerate(tokens, 1))
    fragments = [fragment for fragment in added if fragment]
    return (
        templates()
        .get_template("page.html")
        .render(
            stylesheet=Markup(STYLESHEET.read_text("utf-8")),
            source=source and _highlighted(source),
            variants=variant_list(outline),
            fragments=fragments,
            prefix=prefix,
            **facts,
        )
    )


def _highlighted(source: str) -> Markup:
    text = printable(source.replace("\r\n", "\n"))
    formatter = HtmlFormatter(nowrap=True, classprefix="source-")
    return Markup(pygments.highlight(text, BoolangLexer(), formatter).rstrip("\n"))
