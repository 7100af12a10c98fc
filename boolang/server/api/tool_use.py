"""A request's tools, matched to the way that this model calls them."""

import json
from collections.abc import Sequence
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
from .tool_fields import Function


class ToolUse:
    def __init__(self, vm: VM) -> None:
        self._vm = vm

    @cached_property
    def _syntax(self) -> CallSyntax | str:
        """Or why there is none."""
        try:
            return learn_syntax(self._vm.backend)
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
        tools = {function.name: function for function in body.functions}
        if len(tools) < len(body.functions):
            raise OptionError("two tools have the same name")
        names = dict.fromkeys(choice.names or tools)
        if (unknown := next((name for name in names if name not in tools), None)) is not None:
            message = f"tool_choice names {unknown!r:.60}, and the tools are {listed(tools)}"
            raise Refusal(message, "tool_choice")
        is_parallel = body.parallel_tool_calls and not choice.is_one_call
        fitted = [tools[name].for_grammar(syntax.notation) for name in names]
        allowed, warnings = [tool for tool, _ in fitted], [w for _, own in fitted for w in own]
        return Calling(syntax, allowed, choice.mode, is_parallel, options.json_schema, warnings)

    def for_template(self, functions: Sequence[Function], syntax: CallSyntax) -> Any:
        """The template's `tools`: a list, or a text for the system message if it has none."""
        tools = [function.for_template() for function in functions]
        if syntax.instructions:
            return syntax.instructions.replace("TOOLS", json.dumps(tools, ensure_ascii=False))
        if self._can_render(tools):
            return tools
        # Some templates fail on valid schemas, as Hermes's does on a list of types.
        pairs = zip(functions, tools, strict=True)
        return [each.for_template(is_flat=not self._can_render([tool])) for each, tool in pairs]

    def _can_render(self, tools: list[dict[str, Any]]) -> bool:
        try:
            self._vm.tokenizer.render_chat([{"role": "user", "content": "Hi"}], False, tools=tools)
        except ModelError:
            return False
        return True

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
        syntax = self._syntax
        if name := names.get(turn.get("tool_call_id", "")):
            ending = "" if isinstance(syntax, str) else syntax.after_result
            return {"name": name, **turn, "content": turn["content"] + ending}
        if "tool_calls" not in turn or isinstance(syntax, str) or syntax.template_writes_calls:
            return turn
        functions = (call["function"] for call in turn["tool_calls"])
        calls = [Call(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
        content = "\n".join(filter(None, [turn["content"], syntax.write(calls)]))
        return {"role": turn["role"], "content": content}
