"""One request's tools: the grammar that holds the reply to them, and the reply read into calls."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...common.errors import BoolangWarning, OptionError
from ...common.grammar import checked_grammar, forced_texts, json_rule
from ...vm import Piece
from .lark import Lark, Schema, quoted
from .notations import JsonNotation, Tool
from .syntax import CallSyntax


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

    def grammar(self) -> tuple[str, list[str]]:
        """The grammar, and the names and the markup that it makes the model write."""
        lark = Lark(self.syntax.tokens)
        grammar = self._grammar(lark)
        keys = (text for tool in self.tools for text in forced_texts(tool.parameters))
        names = (tool.name for tool in self.tools)
        return grammar, list(dict.fromkeys([*lark.texts, self.syntax.marker, *names, *keys]))

    def _grammar(self, lark: Lark) -> str:
        syntax = self.syntax
        if self.answer_schema is not None:
            answer = lark.json(self.answer_schema, is_strict=True)
        else:
            answer = (lark.not_starting if syntax.is_bare else lark.without)(syntax.marker)
        if self.mode == "none":
            return lark.finish(answer)
        call = lark.rule(*(self._call(lark, tool) for tool in self.tools))
        has_more = self.is_parallel and syntax.between is not None
        more = f"({lark.text(syntax.between or '')} {call})*" if has_more else ""
        calls = f"{call} {more} {lark.text(syntax.closing)}"
        if self.follows_prose:
            rest = lark.text(syntax.opening.removeprefix(syntax.marker))
            calls = f"{lark.through(syntax.marker)} {rest} {calls}"
        else:
            calls = f"{lark.text(syntax.opening)} {calls}"
        return lark.finish(calls if self.mode == "required" else f"{answer} | {calls}")

    def warnings(self) -> list[BoolangWarning]:
        is_json = isinstance(self.syntax.notation, JsonNotation)
        if is_json or not any(tool.is_strict for tool in self.tools):
            return []
        message = (
            "this model does not write arguments as JSON, so strict holds their names, types and "
            "enums, but not patterns or lengths"
        )
        return [BoolangWarning(message)]

    @property
    def follows_prose(self) -> bool:
        return self.mode == "auto" and self.answer_schema is None and not self.syntax.is_bare

    def _call(self, lark: Lark, tool: Tool) -> str:
        try:
            checked_grammar(f"start: {json_rule(tool.parameters, tool.is_strict)}", "its schema")
        except OptionError as error:
            raise OptionError(f"the parameters of {tool.name}: {error.message}") from None
        name = f"{quoted(tool.name)} {lark.text(self.syntax.after_name)}"
        return f"{name} {self.syntax.notation.grammar(lark, tool)}"


class CallReader:
    """Passes a sample's prose on as it comes, and keeps its calls until they are whole."""

    def __init__(self, calling: Calling) -> None:
        self._calling = calling
        syntax = calling.syntax
        self._spellings = {token: spelling for spelling, token in syntax.tokens.items()}
        self._marker = syntax.marker
        self._may_call = calling.mode != "none"
        self._is_calling = False
        self._held = ""

    def push(self, piece: Piece) -> str:
        spelling = self._spellings.get(piece.token_id, "") if piece.token_id is not None else ""
        self._held += piece if piece.endswith(spelling) else piece + spelling
        if self._is_calling:
            return ""
        text, marker = self._held, self._marker
        start = len(text)
        if self._may_call and self._calling.follows_prose:
            tails = range(max(0, len(text) - len(marker)), len(text))
            start = next((i for i in tails if marker.startswith(text[i:])), start)
            start = text.index(marker) if marker in text else start
            start = len(text[:start].rstrip())  # the space before a call is the template's
        elif self._may_call:
            self._may_call = marker.startswith(text.lstrip()[: len(marker)])
            start = 0 if self._may_call else start
        self._held = text[start:]
        self._is_calling = self._may_call and self._held.lstrip().startswith(marker)
        return text[:start]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The last of the prose, and the calls. A call that was cut off is left as text."""
        if not self._is_calling:
            return self._held, []
        calls, rest = self._calling.syntax.read(self._held.lstrip(), self._calling.tools)
        # Mistral's template takes back no id but one of nine letters and digits.
        return rest, [ToolCall(secrets.token_hex(5)[:9], *call) for call in calls]
