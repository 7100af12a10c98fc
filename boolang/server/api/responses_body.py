"""The fields of /v1/responses, read as a chat."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from ..fields import Fields, Texts
from ..limits import MAX_MESSAGES, MAX_TOOLS
from ..messages import CalledFunction, MessageField, Parts, PastCall
from ..refusals import Refusal
from .bodies import ANY_OBJECT, NO_VERBOSITY, ConversationBody, Effort, NamedSchema, Verbosity
from .tool_fields import ChoiceField, Function, ResponsesTool, ToolChoice, as_choice

_STATELESS = "the server keeps nothing between requests: send the whole conversation as input"


class Item(Fields):
    is_open = True

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Parts = []

    @model_validator(mode="before")
    @classmethod
    def _refuse_reference(cls, given: Any) -> Any:
        """A reference may leave out its type."""
        kept = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
        if kept.get("type") == "item_reference" or kept.keys() == {"id"}:
            raise ValueError("is an item_reference, and nothing is stored: send the item itself")
        return given

    @property
    def lacking(self) -> str | None:
        """What a message needs and was not given, perhaps under a key that was passed over."""
        needed = ["role"] if self.role == "assistant" else ["role", "content"]
        missing = (name for name in needed if name not in self.model_fields_set)
        return next(missing, None) if self.type == "message" else None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextSettings(Fields):
    format: TextFormat = TextFormat()
    verbosity: Verbosity = "medium"


class ReasoningSettings(Fields):
    labels = ("summary", "generate_summary", "context")  # the reasoning comes back whole
    harmless = {"mode": ("standard",)}
    remedies = {"experimental": "it is for OpenAI's own models"}

    effort: Effort | None = None


class ResponsesBody(ConversationBody):
    labels = (*ConversationBody.labels, "access_programs", "image", "storage_routing")
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {
        **ConversationBody.harmless,
        "background": (False,),
        "context_management": ([],),
    }
    remedies: ClassVar[dict[str, str]] = {
        **ConversationBody.remedies,
        "background_options": "the server runs nothing in the background",
        "context_management": "the server shortens no conversation",
        "prompt": "the server stores no prompts: send the text as instructions",
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
    }
    prompt_field, format_field = "input", "text.format"

    input: Annotated[
        list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    n: Literal[1] = 1
    include: Texts = []
    metadata: dict[str, str] = {}
    reasoning: ReasoningSettings = ReasoningSettings()
    text: TextSettings = TextSettings()
    tools: Annotated[list[ResponsesTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[ChoiceField, BeforeValidator(as_choice)] = ChoiceField(type="auto")

    def without_effect(self) -> Iterator[str]:
        yield from super().without_effect()
        if self.text.verbosity != "medium":
            yield NO_VERBOSITY
        if self.max_tool_calls is not None:
            yield "max_tool_calls has no effect: it limits built-in tools, and the server has none"
        if self.truncation == "auto":
            yield "truncation has no effect: a prompt that does not fit is refused"

    @property
    def turns(self) -> list[dict[str, Any]]:
        """A reply's reasoning, text and calls are items of their own, and one message."""
        instructions = [{"role": "system", "content": self.instructions}]
        messages = [MessageField.model_validate(each) for each in instructions if self.instructions]
        for index, item in enumerate(self.input):
            if item.type == "function_call_output":
                messages.append(
                    MessageField(role="tool", content=item.output, tool_call_id=item.call_id)
                )
            elif item.lacking:
                name = f"input[{index}].{item.lacking}"
                raise Refusal(f"{name} is required", name)
            elif item.type == "message" and item.role and item.role != "assistant":
                messages.append(MessageField(role=item.role, content=item.content))
            else:
                if not messages or messages[-1].role != "assistant":
                    messages.append(MessageField(role="assistant"))
                _add_to_reply(messages[-1], item)
        if not messages:
            raise Refusal("input is empty", "input")
        return [message.to_dict() for message in messages]

    @property
    def functions(self) -> Sequence[Function]:
        return self.tools

    @property
    def choice(self) -> ToolChoice:
        return self.tool_choice.settled()

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort or self.reasoning_effort

    @property
    def wanted_schema(self) -> NamedSchema | None:
        wanted = self.text.format
        schemas = {"json_object": ANY_OBJECT, "json_schema": wanted}
        return schemas.get(wanted.type, super().wanted_schema)

    @property
    def top_count(self) -> int | None:
        is_wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_wanted else None


def _add_to_reply(reply: MessageField, item: Item) -> None:
    if item.type == "reasoning":
        reply.reasoning_content += "\n".join(part.text for part in item.content)
    elif item.type == "function_call":
        function = CalledFunction(name=item.name, arguments=item.arguments)
        reply.tool_calls.append(PastCall(id=item.call_id, function=function))
    else:
        reply.content += item.content
