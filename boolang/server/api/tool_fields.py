"""`tools` and `tool_choice`. The chat route nests what /v1/responses gives flat."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from ...common.errors import BoolangWarning
from ..fields import Fields, Json
from ..limits import MAX_TOOLS
from ..refusals import Refusal
from ..schemas import Schema, enforceable
from ..tools.lark import Lark
from ..tools.notations import Notation, Tool

Mode = Literal["none", "auto", "required"]

_NO_PARAMETERS = {"type": "object", "properties": {}}


class ToolChoice(NamedTuple):
    mode: Mode
    names: tuple[str, ...] | None = None
    """The tools that may be called, if not all."""
    is_one_call: bool = False


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    def for_template(self, is_flat: bool = False) -> dict[str, Any]:
        """With `is_flat`, each argument has one type, and its schema as its description."""
        parameters = {**_NO_PARAMETERS, **self.parameters}
        if is_flat:
            given, required = parameters["properties"], parameters.get("required")
            flat = {key: _flat(given[key]) for key in given} if isinstance(given, dict) else {}
            needed = [key for key in flat if isinstance(required, list) and key in required]
            parameters = {"type": "object", "properties": flat, "required": needed}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def for_grammar(self, notation: Notation) -> tuple[Tool, list[BoolangWarning]]:
        def grammar(schema: Schema) -> str:
            lark = Lark({})
            return lark.finish(notation.grammar(lark, Tool(self.name, schema)))

        given, label = self.parameters or _NO_PARAMETERS, f"the parameters of {self.name}"
        parameters, warnings = enforceable(given, self.strict, label, grammar)
        return Tool(self.name, parameters), warnings


def _flat(schema: Schema) -> Schema:
    given = schema.get("type") if isinstance(schema, dict) else None
    first = given[0] if isinstance(given, list) and given else given
    description = json.dumps(schema, ensure_ascii=False)
    return {"type": first if isinstance(first, str) else "string", "description": description}


class ChatTool(Fields):
    labels = ("cache_control",)

    type: Literal["function"]
    function: Function


class _OfFunctionType(Fields):
    type: Literal["function"]


class ResponsesTool(Function, _OfFunctionType):
    """Its type is checked first, so that a built-in tool is not told that it needs a name."""

    labels = ("output_schema",)
    harmless = {"allowed_callers": (["direct"],), "async": (False,), "defer_loading": (False,)}


def as_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class Named(Fields):
    labels = ("description", "parameters", "strict")

    type: Literal["function"] = "function"
    name: str = ""
    function: "Named | None" = None

    @property
    def tool(self) -> str:
        return self.function.name if self.function else self.name


Allowed = Annotated[list[Named], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Allowed = []


class ChoiceField(AllowedTools):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str = ""
    function: Named | None = None
    allowed_tools: AllowedTools | None = None

    def settled(self) -> ToolChoice:
        if self.type == "function":
            return ToolChoice(
                "required", (self.function.name if self.function else self.name,), True
            )
        if self.type != "allowed_tools":
            return ToolChoice(self.type)
        allowed = self.allowed_tools or self
        if not allowed.tools:
            raise Refusal("tool_choice allows no tools: for that, it can be none", "tool_choice")
        return ToolChoice(allowed.mode, tuple(named.tool for named in allowed.tools))
