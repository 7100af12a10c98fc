"""Source text to tokens. Escapes are decoded here, and comments and line joins dropped."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ply import lex

from .common.errors import CompileError, LimitError, Source, Span, did_you_mean
from .common.limits import MAX_NESTING, MAX_WEIGHT, check_variant_count
from .common.terms import (
    DEFAULT_DIALECT,
    DIALECTS,
    NUMBER,
    PARAM,
    ROLES,
    Op,
    Param,
    Role,
    check_dialect,
    is_weight,
    special_characters,
)
from .syntax.directives import FORMS, read_directive
from .syntax.header_text import OPENING
from .syntax.nodes import WeightMark

TOKENS = ("TEXT", "PARAM", "ROLE", "DIRECTIVE", "WEIGHT", "OPEN", "CLOSE", "OR", "AND", "NOT")
BOM = "\ufeff"
_OPERATOR_TOKENS = {"|": "OR", "^": "OR", "&": "AND", "/": "AND", "~": "NOT"}
_ESCAPE = re.compile(r"\\(.)")


class Token(NamedTuple):
    type: str
    value: Any
    span: Span


def escape(text: str, dialect: str = DEFAULT_DIALECT) -> str:
    """Source that means exactly this text."""
    check_dialect(dialect)
    source = re.sub(f"[{re.escape(special_characters(dialect))}]", r"\\\g<0>", text)
    # An empty group shields what would be read as a header or dropped from a file's ends.
    if text.startswith(BOM) or OPENING.match(text):
        source = "{}" + source
    return source + "{}" if text.endswith("\n") else source


def _span(token: lex.LexToken) -> Span:
    return Span(token.lexer.source, token.lexpos, token.lexer.lexpos)


class _Rules:
    """PLY's token rules. They are tried in the order written."""

    tokens = TOKENS
    t_OPEN = r"\{"
    t_CLOSE = r"\}"

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        special = re.escape(special_characters(dialect))
        self.t_TEXT = rf"(?:[^{special}]++|\\[{special}])++"
        for kind in ("OR", "AND", "NOT"):
            symbols = [symbol for symbol in DIALECTS[dialect] if _OPERATOR_TOKENS[symbol] == kind]
            setattr(self, f"t_{kind}", "|".join(map(re.escape, symbols)))

    @lex.TOKEN(r"\\\#[^\n]*\n?|\\\r?\n")
    def t_comment_or_join(self, token: lex.LexToken) -> None:
        return None

    @lex.TOKEN(PARAM)
    def t_PARAM(self, token: lex.LexToken) -> lex.LexToken:
        token.value = Param(token.value[2:-1])
        return token

    @lex.TOKEN(r"\\@\w*(?:[ ]|\r?\n)?")
    def t_ROLE(self, token: lex.LexToken) -> lex.LexToken:
        name = token.value[2:].rstrip()
        if name not in ROLES:
            hint = did_you_mean(f"\\@{name}", (f"\\@{role}" for role in ROLES))
            hint = hint or r"the roles are \@system, \@user and \@assistant"
            raise CompileError(f"unknown role \\@{name:.40}", _span(token), hint)
        token.value = Role(name)
        return token

    @lex.TOKEN(r"\\\[[^\]\n]*+\]")
    def t_DIRECTIVE(self, token: lex.LexToken) -> lex.LexToken:
        self._check_dialect_has("directive", token)
        token.value = read_directive(_span(token))
        return token

    @lex.TOKEN(rf"\\[:^](?:{NUMBER}|{PARAM})|\\:auto\b")
    def t_WEIGHT(self, token: lex.LexToken) -> lex.LexToken:
        sign, written, span = token.value[1], token.value[2:], _span(token)
        if sign in DIALECTS[self._dialect]:  # where ^ is an operator, this is its escape
            token.type, token.value, token.lexer.lexpos = "TEXT", sign, span.start + 2
            return token
        self._check_dialect_has("weight", token)
        if written == "auto":
            token.value = WeightMark(1.0, span, Op.AUTO)
            return token
        value = Param(written[2:-1]) if written.startswith("\\") else float(written)
        token.value = WeightMark(value, span, Op.DIVIDE if sign == "^" else Op.NOT)
        if isinstance(value, float) and not is_weight(value):
            raise LimitError(f"{token.value.noun} can be at most {MAX_WEIGHT:,}", span)
        return token

    def _check_dialect_has(self, form: str, token: lex.LexToken) -> None:
        if self._dialect != DEFAULT_DIALECT:
            hint = f"remove the {form}, or use the boolang dialect"
            raise CompileError(f"the {self._dialect} dialect has no {form}s", _span(token), hint)

    def t_error(self, token: lex.LexToken) -> None:
        """Only a backslash can start no token."""
        written = token.value[:2]
        span = Span(token.lexer.source, token.lexpos, token.lexpos + 2)
        if written == "\\(":
            hint = r"write \(name), with letters, digits and _, or \\ for a backslash"
            raise CompileError("this parameter is not well formed", span, hint)
        if written == "\\:":
            hint = r"write \:1.5, \:\(name) or \:auto, or \\ for a backslash"
            raise CompileError("a weight must be a number, 0 or more", span, hint)
        if written == "\\^":
            hint = r"write \^0.8 or \^\(name), ^ alone for the character, or \\ for a backslash"
            raise CompileError("an exponent must be a number, 0 or more", span, hint)
        if written == "\\[":
            raise CompileError("this directive is never closed on its line", span, FORMS)
        hint = r"write \\ for a backslash"
        if written == "\\n":
            hint += ", or type a real line break"
        what = f"unknown escape {written}" if written[1:].strip() else "stray backslash"
        raise CompileError(what, span, hint)


@functools.cache
def _master_lexer(dialect: str) -> lex.Lexer:
    return lex.lex(object=_Rules(dialect), reflags=0, errorlog=lex.NullLogger())


def tokenize(source: Source, start: int, dialect: str, max_variants: int) -> Iterator[Token]:
    """The tokens from offset `start` on. Braces are known to balance once the last is read."""
    lexer = _master_lexer(dialect).clone()  # a PLY lexer holds its position, so threads can't share
    lexer.source = source
    lexer.input(source.text)
    lexer.lexpos = start
    unclosed: list[Span] = []
    fewest_variants = 1
    for token in lexer:
        span, value = Span(source, token.lexpos, lexer.lexpos), token.value
        match token.type:
            case "TEXT":
                value = "".join(_ESCAPE.split(value))
            case "OPEN":
                unclosed.append(span)
                if len(unclosed) > MAX_NESTING:
                    raise LimitError(f"braces nest deeper than the limit of {MAX_NESTING}", span)
            case "CLOSE":
                if not unclosed:
                    hint = r"add a { before it, or write \} for the character"
                    raise CompileError("this } closes nothing", span, hint)
                unclosed.pop()
            case "OR" | "AND" | "NOT":
                value = DIALECTS[dialect][value]
                fewest_variants += 1
                check_variant_count(fewest_variants, max_variants, span)
        yield Token(token.type, value, span)
    if unclosed:
        hint = r"add a }, or write \{ for the character"
        raise CompileError("this { is never closed", unclosed[-1], hint)
