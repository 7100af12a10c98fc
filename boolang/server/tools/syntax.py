"""How a model writes tool calls, learned by having its chat template write some."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import regex

from ...common.errors import BoolangError, ModelError
from ...vm import Backend, Tokenizer
from .lark import CALL_ID, CALL_ID_PATTERN, split_at
from .notations import JsonNotation, Notation, QuotedNotation, TaggedNotation, Tool

BARE_INDENT = r"[ \n]{0,4}"
"""The whitespace that may come before a bare call."""

_QUESTION, _ANSWER = "probe_question", "probe_answer"
_NAME, _KEY, _VALUE = "probe_tool", "probe_key", "probe_value"
_TWO = {f"{_KEY}1": _VALUE, f"{_KEY}2": _VALUE}
_PARAMETERS = {
    "type": "object",
    "properties": {
        f"{_KEY}1": {"type": "string", "description": "A key."},
        f"{_KEY}2": {"type": "string", "description": "A key."},
        f"{_KEY}3": {"type": "integer", "description": "A key."},
    },
    "required": [],
}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}

# Llama 3's template writes neither, and the model often opens a call with one or both.
_PYTHON_TAG = "<|python_tag|>"
_TYPED = '{"type": "function", '


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass(frozen=True)
class CallSyntax:
    """opening NAME after_name ARGUMENTS between NAME after_name ARGUMENTS closing"""

    opening: str
    after_name: str
    notation: Notation
    between: str | None
    """None for a model that makes one call at a time."""
    closing: str
    tokens: Mapping[str, int]
    """The special and added tokens that it is written with."""
    template_writes_calls: bool = True
    instructions: str = ""
    """For the system message, where the template has no tools. TOOLS is the place of their list."""
    after_result: str = ""
    """For the end of a tool's result, where the model would otherwise repeat its call."""
    tag: str = ""
    """A token that may come before a bare call."""

    @property
    def marker(self) -> str:
        """What tells a call from prose, unless it is bare."""
        return split_at(self.opening, [CALL_ID, *self.tokens])[0].split()[0]

    @property
    def is_bare(self) -> bool:
        """Whether a call is just JSON, as Llama's is. It can then only be the whole reply."""
        return self.opening.startswith("{")

    def bare_heads(self, name: str) -> list[list[str]]:
        """The ways to write a bare call up to its arguments, as a regex for each JSON token.

        `name` is a regex too. All of a head is needed to tell a call from an answer in JSON.
        """
        head = f"{self.opening}{_NAME}{self.after_name}"
        return [
            [
                f"{token[0]} ?" if token[0] in ",:" else _pattern(token).replace(_NAME, name)
                for token in re.findall(r'"[^"]*"|[,:] ?|.', text, re.DOTALL)
            ]
            for text in (head, _TYPED + head[1:])
        ]

    def start(self, tools: Sequence[Tool]) -> regex.Pattern[str]:
        """Matches the start of the calls, with the whitespace before it."""
        if not self.is_bare:
            return regex.compile(rf"\s*{_pattern(self.marker)}")
        heads = "|".join(map("".join, self.bare_heads(_names(tools))))
        return regex.compile(rf"(?:{_pattern(self.tag)})?{BARE_INDENT}(?:{heads})")

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[Call], str]:
        """The whole calls in a text that starts with one, and the text that is left."""
        by_name = {tool.name: tool for tool in tools}
        calls: list[Call] = []
        before: str | None = self.opening
        position = 0
        while before is not None:
            pattern = regex.compile(f"{_pattern(before)}{_names(tools)}{_pattern(self.after_name)}")
            if self.is_bare and not calls:
                pattern = self.start(tools)
            if not (head := pattern.match(text, position)):
                break
            try:
                arguments, position = self.notation.read(text, head.end(), by_name[head["name"]])
            except (ValueError, RecursionError):
                break
            calls.append(Call(head["name"], arguments))
            before = self.between
        rest = text[position:]
        is_closed = calls and re.fullmatch(rf"{_pattern(self.closing)}\s*", rest)
        return calls, "" if is_closed else rest

    def write(self, calls: Sequence[Call]) -> str:
        """For the history, where the template does not. Only JSON syntaxes are of that kind."""
        written = (f"{name}{self.after_name}{arguments}" for name, arguments in calls)
        return f"{self.opening}{(self.between or '').join(written)}{self.closing}"


_HERMES = CallSyntax(
    opening='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    notation=JsonNotation(),
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
    tokens={},
    template_writes_calls=False,
)


# SmolLM2-1.7B-Instruct was trained on this notation, which its model card gives. Its template has
# no tools, and is the same as that of the smaller models, which were not.
_SMOLLM2 = replace(
    _HERMES,
    opening='<tool_call>[{"name": "',
    between='}, {"name": "',
    closing="}]</tool_call>",
    instructions=(
        "You can call these functions:\n<tools>TOOLS</tools>\n\n"
        "To call them, reply with a list in this format and nothing else:\n"
        '<tool_call>[{"name": "function_name", "arguments": {"key": "value"}}]</tool_call>\n\n'
        "Once you have a function's result, or if you need none, answer the user in plain words."
    ),
    after_result="\n\nUse this result to answer the user.",
)


def _is_large_smollm2(backend: Backend) -> bool:
    """The first SmolLM-1.7B, which knows no tools, differs only in its short context."""
    has_its_shape = backend._shape == (24, 2048) and backend.tokenizer.size == 49152
    return has_its_shape and (backend.context_length or 0) >= 8192


def learn_syntax(backend: Backend) -> CallSyntax:
    """A ModelError says why this model cannot call tools."""
    probe = _Probe(backend.tokenizer, backend.eos_ids)
    prompt = probe.render([])
    if prompt is None or _NAME not in prompt:
        if _is_large_smollm2(backend):
            return _SMOLLM2
        raise ModelError(
            "this model's chat template has no tools",
            hint="use a model that was trained for them, or response_format for JSON of a schema",
        )
    syntax = probe.syntax()
    if syntax is None and _NAME not in probe.reply(_TWO) and "<tool_call>" in prompt:
        syntax = _HERMES  # the template only describes it to the model
    if syntax is None:
        raise ModelError("this model writes tool calls in a form that the server cannot enforce")
    if syntax.is_bare and _PYTHON_TAG in probe.tokens:
        syntax = replace(syntax, tag=_PYTHON_TAG)
    texts = [*vars(syntax).values(), *vars(syntax.notation).values()]
    atoms = {a for text in texts if isinstance(text, str) for a in split_at(text, [*probe.tokens])}
    return replace(syntax, tokens={a: probe.tokens[a] for a in atoms & probe.tokens.keys()})


class _Probe:
    def __init__(self, tokenizer: Tokenizer, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = {**tokenizer.added_spellings, **tokenizer.special_spellings}
        self._ends = [spelling for spelling, token in self.tokens.items() if token in eos_ids]
        plain = self.render([{"role": "assistant", "content": _ANSWER}]) or ""
        self._before, _, self._after = plain.rpartition(_QUESTION)[2].partition(_ANSWER)

    def render(self, replies: list[dict[str, Any]]) -> str | None:
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        tools = [{"type": "function", "function": _TOOL}]
        try:
            return self._tokenizer.render_chat(messages, False, tools=tools)
        except (BoolangError, TypeError):
            return None

    def reply(self, *arguments: Mapping[str, Any]) -> str:
        """What the model would write in place of an answer, to make these calls."""
        calls = [
            {"id": CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": each}}
            for each in arguments
        ]
        turn, with_no_text = (
            (
                self.render([{"role": "assistant", "content": text, "tool_calls": calls}]) or ""
            ).rpartition(_QUESTION)[2]
            for text in ("", None)
        )
        if not all(each.startswith(self._before.rstrip()) for each in (turn, with_no_text or turn)):
            return ""  # a call has a channel of its own
        turn = turn.removeprefix(self._before.rstrip())
        text = turn.removesuffix(self._after)
        for end in self._ends:
            text = text.partition(end)[0]
        return "" if self._after and text == turn else text.strip()  # its end was not found

    def syntax(self) -> CallSyntax | None:
        opening, found, rest = self.reply(_TWO).partition(_NAME)
        parts = found and opening and (self._json(rest) or self._quoted(rest) or self._tagged(rest))
        if not parts:
            return None
        after_name, notation, closing = parts
        syntax = CallSyntax(opening, after_name, notation, None, closing, self.tokens)
        # Whatever was made of the template's text must read it back.
        if not all(self._reads(syntax, each) for each in (_TWO, {f"{_KEY}3": 7})):
            return None
        _, between = syntax.read(self.reply(_TWO, _TWO), [Tool(_NAME, _PARAMETERS)])
        parallel = replace(syntax, between=between.partition(_NAME)[0])
        return parallel if self._reads(parallel, _TWO, _TWO) else syntax

    def _reads(self, syntax: CallSyntax, *arguments: Mapping[str, Any]) -> bool:
        calls, rest = syntax.read(self.reply(*arguments), [Tool(_NAME, _PARAMETERS)])
        return not rest and [json.loads(call.arguments) for call in calls] == list(arguments)

    def _json(self, text: str) -> tuple[str, Notation, str] | None:
        pairs = r",\s*".join(rf'"{key}":\s*"{_VALUE}"' for key in _TWO)
        match = re.fullmatch(rf"(.*)\{{\s*{pairs}\s*\}}(.*)", text, re.DOTALL)
        return (match[1], JsonNotation(), match[2]) if match else None

    def _quoted(self, text: str) -> tuple[str, Notation, str] | None:
        pattern = rf"(.*)\{{{_KEY}1:(.+){_VALUE}\2,{_KEY}2:\2{_VALUE}\2\}}(.*)"
        match = re.fullmatch(pattern, text, re.DOTALL)
        return (match[1], QuotedNotation(match[2]), match[3]) if match else None

    def _tagged(self, text: str) -> tuple[str, Notation, str] | None:
        pattern = rf"(.*){_KEY}1(.+){_VALUE}(.+){_KEY}2\2{_VALUE}(.+)"
        if not (match := re.fullmatch(pattern, text, re.DOTALL)):
            return None
        first, equals, inner, outer = match.groups()
        close = "".join(os.path.commonprefix([self._atoms(inner), self._atoms(outer)]))
        last, empty = outer.removeprefix(close), self.reply({}).partition(_NAME)[2]
        backwards = [self._atoms(ending)[::-1] for ending in (last, empty)]
        closing = "".join(os.path.commonprefix(backwards)[::-1])
        last, empty = last.removesuffix(closing), empty.removesuffix(closing)
        between, has_cdata = inner.removeprefix(close), "CDATA" in self.reply({f"{_KEY}1": "<"})
        notation = TaggedNotation(first, equals, close, between, last, empty, has_cdata)
        return ("", notation, closing) if close.strip() else None

    def _atoms(self, text: str) -> list[str]:
        """Characters and whole tokens, so that no cut falls inside a token."""
        parts = split_at(text, [*self.tokens])
        return [atom for part in parts for atom in ([part] if part in self.tokens else part)]


def _pattern(text: str) -> str:
    """A regex for this text, in Python and in Lark alike."""
    escaped = re.sub(r"(?a)[^\w\x80-\U0010ffff]", lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.replace(CALL_ID, CALL_ID_PATTERN)


def _names(tools: Sequence[Tool]) -> str:
    names = sorted((tool.name for tool in tools), key=len, reverse=True)
    return f"(?P<name>{'|'.join(map(re.escape, names))})"
