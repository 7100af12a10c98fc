"""The fields of OpenAI's two completion routes, and those that /v1/responses shares."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from ...common.display import listed
from ...common.errors import BoolangError, BoolangWarning
from ...common.limits import MAX_WEIGHT
from ...common.options import CONSTRAINTS, SERVED_OPTIONS, flag_name
from ..fields import Fields, Json, OptionFields, ParamValues, Texts
from ..limits import MAX_TOOLS, MAX_TOP_LOGPROBS
from ..messages import TEXT_ONLY, MessageFields
from ..refusals import Refusal, blaming
from ..schemas import enforceable
from .tool_fields import ChatTool, ChoiceField, Function, ToolChoice, as_choice

_LENGTHS = ("max_completion_tokens", "max_output_tokens")

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Annotated[str, Field(pattern=r"^[a-z]{1,20}$")]
Verbosity = Literal["low", "medium", "high"]

NO_VERBOSITY = "verbosity has no effect: ask for the length that you want in the prompt"


class StreamOptions(Fields):
    labels = ("include_obfuscation",)

    include_usage: bool = False


class NamedSchema(Fields):
    labels = ("description",)

    name: str = ""
    strict: bool = False
    definition: Json = Field(default={}, alias="schema")


ANY_OBJECT = NamedSchema(schema={"type": "object"})


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def wanted_schema(self) -> NamedSchema | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        if self.json_schema is None:
            name = "response_format.json_schema"
            raise Refusal(f"{name} is required", name)
        return self.json_schema


class GenerationBody(OptionFields):
    """What all three routes share."""

    labels: ClassVar[tuple[str, ...]] = (
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    )
    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (False, True),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
    }
    remedies: ClassVar[dict[str, str]] = {"moderation": "the server has no moderation model"}
    prompt_field: ClassVar[str]
    format_field: ClassVar[str] = "response_format"

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    store: bool = False
    verbosity: Verbosity = "medium"
    response_format: ResponseFormat | None = None
    banned_strings: Texts = []

    boolang: bool = False
    params: ParamValues = {}
    negative_prompt: str | None = None
    guidance_scale: Annotated[float, Field(ge=0, le=MAX_WEIGHT)] | None = None
    chat_template_kwargs: Json = {}

    @field_validator("stop", "ban", "ban_regex", "banned_strings")
    @classmethod
    def _without_empty(cls, texts: list[str]) -> list[str]:
        return [text for text in texts if text]

    def options(self) -> dict[str, Any]:
        """Those that were given, with other servers' special values in boolang's terms."""
        values = {name: getattr(self, self._field_of(name), None) for name in SERVED_OPTIONS}
        values["json_schema"] = self.json_schema
        values["ban"] = [*(self.ban or ()), *self.banned_strings]
        # An empty logit_bias leaves a file's own in place.
        values["logit_bias"] = self.logit_bias or None
        options = {name: value for name, value in values.items() if value not in (None, [])}
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:  # which leaves the likeliest token alone
            options |= {"top_p": 1.0, "top_k": 1}
        if self.seed == -1:  # not None, or a file's own seed would apply
            options["seed"] = secrets.randbits(63)
        given = [name for name in CONSTRAINTS if name in options]
        if self.wanted_schema is not None:
            given.append(self.format_field)
            options["json_schema"] = self.answer_schema[0]
        if len(given) > 1:
            raise Refusal(f"give one constraint at a time, not {listed(given)}", given[-1])
        return options

    def without_effect(self) -> Iterator[str]:
        """A warning for each field that is taken, and asks for what the server does not do."""
        if self.store:
            yield "store has no effect: the server keeps nothing"
        if self.verbosity != "medium":
            yield NO_VERBOSITY

    @contextmanager
    def blaming_options(self) -> Iterator[None]:
        """An error about an option names the field that set it."""
        try:
            yield
        except BoolangError as error:
            if (option := error._option) is None:
                raise
            field = self._field_of(option)
            if field != self.format_field and getattr(self, field, None) is None:
                raise Refusal.of(error, self.prompt_field) from None  # a header set it
            error.message = error.message.replace(flag_name(option), field, 1)
            raise Refusal.of(error, field) from None

    def _field_of(self, option: str) -> str:
        if option == "max_tokens":
            return next((n for n in _LENGTHS if getattr(self, n, None) is not None), option)
        if option == "json_schema" and self.wanted_schema is not None:
            return self.format_field
        if option == "ban" and self.banned_strings and not self.ban:
            return "banned_strings"
        return "chat_template_kwargs" if option == "template_args" else option

    @property
    def wanted_schema(self) -> NamedSchema | None:
        return self.response_format.wanted_schema if self.response_format else None

    @cached_property
    def answer_schema(self) -> tuple[Json | None, list[BoolangWarning]]:
        """As much of the wanted schema as can be enforced, and a warning of the rest."""
        if (wanted := self.wanted_schema) is None:
            return None, []
        with blaming(self.format_field):
            return enforceable(wanted.definition, wanted.strict, self.format_field)

    @property
    def top_count(self) -> int | None:
        """How many likely tokens to list, or None for no log-probabilities at all."""
        raise NotImplementedError


def _as_prompts(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int)
    return [value] if is_one else value


class CompletionBody(GenerationBody):
    prompt_field = "prompt"

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def top_count(self) -> int | None:
        return self.logprobs


class ConversationBody(GenerationBody):
    """What the chat route and /v1/responses share."""

    negative_system_prompt: str | None = None
    negative_messages: MessageFields | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    top_logprobs: TopCount = 0
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def ended(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The turns with the ending that was asked for. The VM continues a last assistant turn."""
        continues, opens = self.continue_final_message, self.add_generation_prompt
        if continues == opens and opens is not None:
            message = "exactly one of continue_final_message and add_generation_prompt must be true"
            raise Refusal(message, "continue_final_message")
        if turns[-1]["role"] == "assistant":
            is_finished = opens or continues is False
            return [*turns, {"role": "assistant", "content": ""}] if is_finished else turns
        if continues or opens is False:
            field = "continue_final_message" if continues else "add_generation_prompt"
            message = f"with {field} {str(bool(continues)).lower()}, the last message must be"
            raise Refusal(f"{message} the assistant's, since the model writes no other", field)
        return turns

    @property
    def turns(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    @property
    def functions(self) -> Sequence[Function]:
        raise NotImplementedError

    @property
    def choice(self) -> ToolChoice:
        raise NotImplementedError

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort


class ChatBody(ConversationBody):
    remedies: ClassVar[dict[str, str]] = {
        **ConversationBody.remedies,
        "audio": TEXT_ONLY,
        "functions": "tools has replaced it",
        "function_call": "tool_choice has replaced it",
        "web_search_options": "the server has no built-in tools",
    }
    prompt_field = "messages"

    messages: MessageFields
    max_completion_tokens: int | None = None
    logprobs: bool = False
    tools: Annotated[list[ChatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[ChoiceField, BeforeValidator(as_choice)] = ChoiceField(type="auto")

    @property
    def turns(self) -> list[dict[str, Any]]:
        for index, message in enumerate(self.messages):
            if "content" not in message.model_fields_set and message.role != "assistant":
                name = f"messages[{index}].content"
                raise Refusal(f"{name} is required", name)
        return [message.to_dict() for message in self.messages]

    @property
    def functions(self) -> Sequence[Function]:
        return [tool.function for tool in self.tools]

    @property
    def choice(self) -> ToolChoice:
        return self.tool_choice.settled()

    @property
    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        return self.top_logprobs if self.logprobs else None
