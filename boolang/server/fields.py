"""How a request's body is read. A field that the server cannot honour is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from ..common.errors import did_you_mean
from ..common.options import RULES, SERVED_OPTIONS
from .refusals import Refusal


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


Texts = Annotated[list[str], Field(fail_fast=True), BeforeValidator(_as_list)]
Json = dict[str, Any]
ParamValues = dict[Annotated[str, Field(max_length=100)], Annotated[str, BeforeValidator(_as_text)]]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    harmless: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that the server lacks, each with the values that ask for nothing."""

    labels: ClassVar[tuple[str, ...]] = ()
    """Fields that could not change the reply, whatever their value."""

    remedies: ClassVar[dict[str, str]] = {}
    """Fields that the server lacks, each with why, and what to do instead."""

    is_open: ClassVar[bool] = False
    """True where clients keep keys of their own: any without a remedy is passed over."""

    @model_validator(mode="before")
    @classmethod
    def _without_harmless(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {name: value for name, value in given.items() if name in known and value is not None}
        for name, value in given.items():
            if name not in known and not cls._asks_nothing(name, value):
                # One is enough to refuse, and an error for each would be slow to build.
                return kept | {name: cls._unsupported(name)}  # `parse` reads the reason back
        return kept

    @classmethod
    def _asks_nothing(cls, name: str, value: Any) -> bool:
        if value is None or value in cls.harmless.get(name, ()):
            return True
        return name not in cls.remedies if cls.is_open else name in cls.labels

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise Refusal("the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
        steps = (f"[{step}]" if type(step) is int else f".{step:.60}" for step in first["loc"])
        param = "".join(steps).removeprefix(".") or None
        if first["type"] == "extra_forbidden":
            raise Refusal(f"{param} {first['input']}", param, code="unsupported_parameter")
        if first["type"] == "value_error":
            raise Refusal(f"{param} {first['ctx']['error']}", param, code="unsupported_parameter")
        if first["type"] == "missing":
            raise Refusal(f"{param} is required", param)
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise Refusal(f"{param or 'the body'} is not valid. {problem}", param)

    @classmethod
    def _unsupported(cls, name: str) -> str:
        if name in cls.remedies:
            return f"is not supported, since {cls.remedies[name]}"
        if name in cls.harmless:
            return f"is not supported, except as {json.dumps(cls.harmless[name][0])}"
        hint = name.isidentifier() and did_you_mean(name, cls.model_fields)
        return "is not supported" + (f"; {hint}" if hint else "")


_FIELD_TYPES: dict[type, Any] = {tuple: Texts, dict: Json}
_OPTION_FIELDS: dict[str, Any] = {
    name: (_FIELD_TYPES.get(RULES[name].kind, RULES[name].kind) | None, None)
    for name in SERVED_OPTIONS
}
OptionFields: Any = create_model("OptionFields", __base__=Fields, **_OPTION_FIELDS)
"""A field for each option that a request can set, under its name in Python."""
