"""Errors in OpenAI's shape."""

import json
import logging
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

from fastapi import Response

from ..common.errors import BoolangError, ContextError, LimitError, ModelError

log = logging.getLogger("boolang.server")

_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_NO_MEMORY = ("out of memory", "allocate memory")  # torch's allocators raise plain RuntimeErrors


class Refusal(BoolangError):
    """A request that gets an error. `param` is the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception, param: str | None = None) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextError):  # LiteLLM knows it by these words, not by the code
            return cls(f"the prompt is too long: {error}", param, code="context_length_exceeded")
        if isinstance(error, LimitError):
            return past_limit(str(error), param)
        if isinstance(error, BoolangError):
            return cls(str(error), param)
        return cls.of_failure(error)

    @classmethod
    def of_failure(cls, error: Exception) -> "Refusal":
        """For a fault of the server's or the model's, whose details are for the log alone."""
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in _NO_MEMORY):
            message = "the server ran out of memory: try again shortly, or ask for less"
            return cls(message, status=503, code="out_of_memory")
        if isinstance(error, ModelError):
            return cls(error.message, status=500, code="model_error")
        return cls("the server failed at this request: its log says why", status=500)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def refusal_response(scope: MutableMapping[str, Any], refusal: Refusal) -> Response:
    """The reply to a request, which its line in the log also tells of."""
    scope["state"]["stats"].note(refusal)
    return json_response(refusal.body(), refusal.status, _HEADERS.get(refusal.status))


def past_limit(message: str, param: str | None = None) -> Refusal:
    return Refusal(message, param, code="limit_exceeded")


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name this field in the errors that are raised inside."""
    try:
        yield
    except BoolangError as error:
        raise Refusal.of(error, param) from None


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """In ASCII, since a message may quote half a surrogate pair, which UTF-8 cannot spell."""
    return Response(json.dumps(body), status, headers, "application/json")
