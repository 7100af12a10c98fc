"""One request's tools: the grammar that holds the reply to them, and the reply read into calls."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from ...common.bans import Matcher
from ...common.errors import BoolangWarning
from ...common.grammar import forced_texts
from ...vm import Piece
from ..schemas import Schema
from .lark import Lark, quoted
from .notations import Tool
from .syntax import BARE_INDENT, CallSyntax


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Calling:
    syntax: CallSyntax
    tools: Sequence[Tool]
    """Those that may be called."""
    mode: Literal["none", "auto", "required"]
    is_parallel: bool
    answer_schema: Schema | None = None
    passed_over: Sequence[BoolangWarning] = ()
    """What `enforceable` took out of the tools' parameters."""

    def grammar(self, bans: Matcher | None = None) -> tuple[str, list[str], list[BoolangWarning]]:
        """The grammar, the names and markup that it forces, and what it does not enforce."""
        lark, syntax = Lark(self.syntax.tokens), self.syntax
        grammar = self._grammar(lark, self.tools)
        keys = (text for tool in self.tools for text in forced_texts(tool.parameters))
        names = (tool.name for tool in self.tools)
        # Up to its arguments, a bare call could still be an answer.
        heads = (syntax.opening + t.name + syntax.after_name for t in self.tools if syntax.is_bare)
        forced = [*lark.texts, syntax.marker, *names, *heads, *keys]
        # The runtime lets a key or a name through, and cannot tell one from a value with no quotes.
        if bans and any(map(bans.bans_met_in, dict.fromkeys(forced))):
            is_banned = cache(lambda text: bool(bans.find_all(text)))
            tools = [tool._replace(is_banned=is_banned) for tool in self.tools]
            grammar = self._grammar(Lark(syntax.tokens), tools)
        warnings = [*self.passed_over]
        if lark.ignored:
            message = "this model does not write arguments as JSON, so these are not enforced"
            warnings.append(BoolangWarning(f"{message}: {', '.join(sorted(lark.ignored))}"))
        return grammar, list(dict.fromkeys(forced)), warnings

    def _grammar(self, lark: Lark, tools: Sequence[Tool]) -> str:
        syntax = self.syntax
        if self.answer_schema is not None:
            answer = lark.json(self.answer_schema)
        elif syntax.is_bare:
            answer = lark.not_starting("|".join(map(self._bare_head, tools)))
        else:
            answer = lark.without(syntax.marker)
        if self.mode == "none":
            return lark.finish(answer)
        arguments = [(tool, syntax.notation.grammar(lark, tool)) for tool in tools]
        after_name = lark.text(syntax.after_name)
        call = lark.rule(*(f"{quoted(tool.name)} {after_name} {rule}" for tool, rule in arguments))
        if syntax.is_bare:
            bare = lark.rule(*(f"{self._bare_rule(lark, tool)} {rule}" for tool, rule in arguments))
            first = f"({lark.text(syntax.tag)})? {bare}"
        elif self.follows_prose:
            rest = lark.text(syntax.opening.removeprefix(syntax.marker))
            first = f"{lark.through(syntax.marker)} {rest} {call}"
        else:
            first = f"{lark.text(syntax.opening)} {call}"
        has_more = self.is_parallel and syntax.between is not None
        more = f"({lark.text(syntax.between or '')} {call})*" if has_more else ""
        calls = f"{first} {more} {lark.text(syntax.closing)}"
        return lark.finish(calls if self.mode == "required" else f"{answer} | {calls}")

    @property
    def follows_prose(self) -> bool:
        return self.mode == "auto" and self.answer_schema is None and not self.syntax.is_bare

    def _bare_head(self, tool: Tool) -> str:
        heads = self.syntax.bare_heads(re.escape(tool.name))
        return f"{BARE_INDENT}({'|'.join(map(''.join, heads))})"

    def _bare_rule(self, lark: Lark, tool: Tool) -> str:
        """The lexer never goes back, so a head is cut into lexemes where the answer would be."""
        if self.answer_schema is None:
            return f"/{self._bare_head(tool)}/"
        heads = self.syntax.bare_heads(re.escape(tool.name))
        return lark.rule(*(" ".join(f"/{token}/" for token in head) for head in heads))


class CallReader:
    """Passes a sample's prose on as it comes, and keeps its calls until they are whole."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        syntax = calling.syntax
        self._spellings: dict[int | None, str] = {i: text for text, i in syntax.tokens.items()}
        self._start = syntax.start(calling.tools)
        self._may_call = calling.mode != "none"
        self._is_calling = False
        self._held = ""

    def push(self, piece: Piece) -> str:
        """A special token has no text in a piece, so its spelling is put back."""
        spelling = "" if piece._is_reasoning else self._spellings.get(piece.token_id, "")
        self._held += piece if piece.endswith(spelling) else piece + spelling
        if self._is_calling:
            return ""
        follows_prose, text = self._calling.follows_prose, self._held
        find = self._start.search if follows_prose else self._start.match
        match = find(text, partial=True) if self._may_call else None
        self._may_call &= follows_prose or match is not None
        self._is_calling = match is not None and not match.partial
        start = match.start() if match else len(text)
        self._held = text[start:]
        return text[:start]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The last of the prose, and the calls. A call that was cut off is left as text."""
        if not self._is_calling:
            return self._held, []
        calls, rest = self._calling.syntax.read(self._held.lstrip(), self._calling.tools)
        # Mistral's template takes back no id but one of nine letters and digits.
        return rest, [ToolCall(secrets.token_hex(5)[:9], *call) for call in calls]
