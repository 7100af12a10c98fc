"""What real clients send is taken, or refused on purpose."""

import typing

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("openai")

from openai.types import completion_create_params  # noqa: E402
from openai.types.chat import completion_create_params as chat_create_params  # noqa: E402
from openai.types.responses import response_create_params  # noqa: E402
from typing_extensions import get_type_hints, is_typeddict  # noqa: E402

from boolang.server.api.bodies import ChatBody, CompletionBody  # noqa: E402
from boolang.server.api.responses_body import ResponsesBody  # noqa: E402
from boolang.server.fields import Fields  # noqa: E402

from .chat_models import chat_vm  # noqa: E402
from .serving import serving  # noqa: E402

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}
# A message may have any key. These are OpenAI's, and were found to hold nothing for the model.
PASSED_OVER = {"annotations", "async", "caller", "encrypted_content", "id", "logprobs"}
PASSED_OVER |= {"namespace", "phase", "prompt_cache_breakpoint", "status", "summary"}


def within(hint, is_wanted):
    """The types in a hint, through its unions and lists."""
    if is_wanted(hint):
        return [hint]
    return [found for each in typing.get_args(hint) for found in within(each, is_wanted)]


def is_ours(hint):
    return typing.get_origin(hint) is None and isinstance(hint, type) and issubclass(hint, Fields)


def kinds(hint):
    return set(within(hint, lambda each: isinstance(each, str)))


def undecided(theirs, ours, path=""):
    """The fields of one of OpenAI's types, at any depth, that our model of it does not name."""
    hints = get_type_hints(theirs)
    fields = {field.alias or name: field.annotation for name, field in ours.model_fields.items()}
    their_kinds, our_kinds = kinds(hints.get("type")), kinds(fields.get("type"))
    if their_kinds and our_kinds and not their_kinds & our_kinds:
        return  # such as an image: it is refused by its type, whatever it holds
    named = {*ours.labels, *ours.harmless, *ours.remedies, *(PASSED_OVER if ours.is_open else ())}
    for name, hint in hints.items():
        if name not in fields and name not in named:
            yield path + name
        for model in within(fields.get(name), is_ours):
            for each in within(hint, is_typeddict):
                yield from undecided(each, model, f"{path}{name}.")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (completion_create_params.CompletionCreateParamsStreaming, CompletionBody),
        (chat_create_params.CompletionCreateParamsStreaming, ChatBody),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesBody),
    ],
)
def test_every_field_of_the_openai_package_is_taken_or_refused_on_purpose(theirs, ours):
    assert sorted(set(undecided(theirs, ours))) == []


def test_a_new_field_would_be_found():
    class Message(typing.TypedDict):
        mood: str

    class Request(typing.TypedDict):
        messages: list[Message]
        pace: int

    assert list(undecided(Request, ChatBody)) == ["messages.mood", "pace"]


@pytest.fixture(scope="module")
def site():
    with serving(chat_vm("tags"), {"file": r"\@system {a~b}\@user \(input)"}) as site:
        yield site


def sent(site, route, messages=(USER,), **fields):
    """The prompt that the model got, and the reply's warnings."""
    body = {"model": "toy", "max_tokens": 1, "messages" if route == CHAT else "input": messages}
    status, reply = site.call(route, body | fields)
    assert status == 200, reply
    return site.backend.prompt, reply.get("warnings", [])


@pytest.mark.parametrize("route", [CHAT, RESPONSES])
def test_keys_that_a_client_keeps_on_a_message_are_passed_over(site, route):
    own = {"id": "m1", "createdAt": 5, "metadata": {"a": []}}
    message = {"role": "user", "content": [{"type": "text", "text": "Hi", **own}], **own}
    assert sent(site, route, [message]) == sent(site, route)


def test_a_refusal_is_what_the_assistant_said(site):
    refusal = {"role": "assistant", "content": None, "refusal": "Well"}
    assert sent(site, CHAT, [USER, refusal, USER]) == sent(site, CHAT, [USER, REPLY, USER])


@pytest.mark.parametrize("steering", [{}, {"model": "file"}, {"boolang": True}])
@pytest.mark.parametrize(
    ("continues", "opens", "is_continued"),
    [
        (None, None, True),
        (True, None, True),
        (True, False, True),
        (None, False, True),
        (False, None, False),
        (False, True, False),
        (None, True, False),
    ],
)
def test_a_last_reply_is_continued_or_followed(site, steering, continues, opens, is_continued):
    fields = {"continue_final_message": continues, "add_generation_prompt": opens, **steering}
    prompt, warnings = sent(site, CHAT, [USER, REPLY], **fields)
    rest = "" if is_continued else "<|im_end|>\n<|im_start|>assistant\n"
    assert prompt.endswith(f"Hi<|im_end|>\n<|im_start|>assistant\nWell{rest}") and not warnings


@pytest.mark.parametrize("value", [False, True])
def test_the_two_endings_cannot_agree(site, value):
    fields = {"continue_final_message": value, "add_generation_prompt": value}
    status, body = site.call(CHAT, {"messages": [USER, REPLY], **fields})
    assert (status, "exactly one" in body["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"verbosity": "low"}, ["verbosity"]),
        (CHAT, {"verbosity": "medium", "add_generation_prompt": True}, []),
        (RESPONSES, {"text": {"verbosity": "high"}}, ["verbosity"]),
        (RESPONSES, {"max_tool_calls": 2, "truncation": "auto"}, ["max_tool_calls", "truncation"]),
        (RESPONSES, {"truncation": "disabled"}, []),
    ],
)
def test_a_field_with_no_effect_is_taken_with_a_warning(site, route, fields, named):
    prompt, warnings = sent(site, route, **fields)
    assert [warning.partition(" has no effect: ")[0] for warning in warnings] == named
    assert prompt == sent(site, route)[0]
