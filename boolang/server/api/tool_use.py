"""A request's tools, matched to the way that this model calls them."""

import json
from functools import cached_property
from typing import Any

from ...common.display import listed
from ...common.errors import ModelError, OptionError
from ...common.options import Options
from ...vm import VM
from ..refusals import Refusal
from ..tools.calling import Calling
from ..tools.syntax import Call, CallSyntax, learn_syntax
from .bodies import ConversationBody


class ToolUse:
    def __init__(self, vm: VM) -> None:
        self._vm = vm

    @cached_property
    def _syntax(self) -> CallSyntax | str:
        """Or why there is none."""
        try:
            return learn_syntax(self._vm.tokenizer, self._vm.backend.eos_ids)
        except ModelError as error:
            return str(error)

    def calling(self, body: ConversationBody, options: Options) -> Calling | None:
        """None where the tools cannot be called and need not be."""
        choice = body.choice
        if not body.functions:
            if choice.mode == "required":
                raise Refusal("tool_choice asks for a call, and there are no tools", "tool_choice")
            return None
        syntax = self._syntax
        has_other_constraint = options.choices or options.regex is not None
        if choice.mode == "none" and (isinstance(syntax, str) or has_other_constraint):
            return None
        if isinstance(syntax, str):
            raise Refusal(syntax, "tools", code="unsupported_parameter")
        if has_other_constraint:
            raise OptionError("tools can go with a JSON schema, but not with choices or a regex")
        tools = {function.name: function.for_grammar() for function in body.functions}
        if len(tools) < len(body.functions):
            raise OptionError("two tools have the same name")
        names = dict.fromkeys(choice.names or tools)
        if (unknown := next((name for name in names if name not in tools), None)) is not None:
            message = f"tool_choice names {unknown!r:.60}, and the tools are {listed(tools)}"
            raise Refusal(message, "tool_choice")
        is_parallel = body.parallel_tool_calls and not choice.is_one_call
        allowed = [tools[name] for name in names]
        return Calling(syntax, allowed, choice.mode, is_parallel, options.json_schema)

    def history(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """With what templates need: a result names its tool, and past calls are not left out."""
        names = {
            call["id"]: call["function"]["name"]
            for turn in turns
            for call in turn.get("tool_calls", ())
        }
        if not names:
            return turns
        return [self._turn(turn, names) for turn in turns]

    def _turn(self, turn: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
        if name := names.get(turn.get("tool_call_id", "")):
            return {"name": name, **turn}
        syntax = self._syntax
        if "tool_calls" not in turn or isinstance(syntax, str) or syntax.template_writes_calls:
            return turn
        functions = (call["function"] for call in turn["tool_calls"])
        calls = [Call(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
        content = "\n".join(filter(None, [turn["content"], syntax.write(calls)]))
        return {"role": turn["role"], "content": content}
