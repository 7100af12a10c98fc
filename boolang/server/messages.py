"""A conversation in a request."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from .fields import Fields
from .limits import MAX_MESSAGES, MAX_TOOLS

TEXT_ONLY = "the model reads and writes only text"


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class TextPart(Fields):
    is_open = True

    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


Parts = Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]


class CalledFunction(Fields):
    is_open = True

    name: str
    arguments: str


class PastCall(Fields):
    is_open = True

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction

    def to_dict(self) -> dict[str, Any]:
        """Chat templates take the arguments as a table, and write the JSON themselves."""
        try:
            arguments = json.loads(self.function.arguments or "{}")
        except (ValueError, RecursionError):
            arguments = self.function.arguments
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class MessageField(Fields):
    is_open = True
    harmless = {"images": ([],)}
    remedies = {
        "audio": TEXT_ONLY,
        "images": TEXT_ONLY,
        "function_call": "tool_calls has replaced it",
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = []
    refusal: Parts = []
    name: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[list[PastCall], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_call_id: str = ""

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content or self.refusal)

    def to_dict(self) -> dict[str, Any]:
        """As the VM takes it."""
        details = {
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.to_dict() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.text, **{k: v for k, v in details.items() if v}}


MessageFields = Annotated[
    list[MessageField], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]
