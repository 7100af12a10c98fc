"""/v1/responses, and reasoning on both chat routes."""

import json
from typing import Literal

import pytest

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from openai.types.responses import Response, ResponseStreamEvent  # noqa: E402
from pydantic import BaseModel, TypeAdapter  # noqa: E402

import boolang  # noqa: E402

from .chat_models import chat_vm  # noqa: E402
from .serving import letters_vm, serving  # noqa: E402

THOUGHT = "<think>\nHm, é.\n</think>\n\n"
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
NOW = {"type": "function", "name": "now", "parameters": None, "strict": None}


@pytest.fixture(scope="module")
def site():
    with serving(chat_vm("thinking")) as site:
        yield site


@pytest.fixture
def client(site):
    with site.client() as client:
        yield client


def events_of(site, body):
    """Each is checked against OpenAI's own schema, which its client does not do."""
    connection = site.send("/v1/responses", {**body, "stream": True})
    blocks = connection.getresponse().read().decode().strip().split("\n\n")
    connection.close()
    events = []
    for name, data in (block.split("\n") for block in blocks):
        events.append(TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_it_is_a_chat_with_the_same_steering():
    vm = letters_vm()
    source = r"\@system {Be rude.~Be kind.\:2}\@user Q\@assistant R\@user A"
    (expected,) = vm.generate(boolang.compile(source), seed=5, max_tokens=20)
    turns = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "R", "annotations": []}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "A"}]},
    ]
    steering = {"seed": 5, "negative_system_prompt": "Be kind.", "guidance_scale": 3}
    body = {"input": turns, "instructions": "Be rude.", "max_output_tokens": 20, **steering}
    with serving(vm) as site:
        response = Response.model_validate(site.call("/v1/responses", body)[1])
        last = events_of(site, body)[-1]
    assert response.output_text == last.response.output_text == expected.text
    assert (response.status, last.type) == ("incomplete", "response.incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.usage.output_tokens == 20


def test_the_events_of_reasoning_text_and_a_call(site):
    site.backend.script = f"{THOUGHT}Wait.\n{CALL}"
    events = events_of(site, {"input": "Hi", "tools": [NOW], "top_logprobs": 1})
    kinds = [event.type.removeprefix("response.") for event in events]
    assert [kind for i, kind in enumerate(kinds) if kind not in kinds[i + 1 : i + 2]] == [
        *["created", "in_progress"],
        *["output_item.added", "content_part.added", "reasoning_text.delta"],
        *["reasoning_text.done", "content_part.done", "output_item.done"],
        *["output_item.added", "content_part.added", "output_text.delta"],
        *["output_text.done", "content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.delta"],
        *["function_call_arguments.done", "output_item.done", "completed"],
    ]
    reasoning, message, call = events[-1].response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm, é.", "Wait.")
    assert (call.name, call.arguments) == ("now", "{}")
    assert "".join(entry.token for entry in message.content[0].logprobs) == "Wait."
    assert events[-1].response.usage.output_tokens_details.reasoning_tokens == len(
        "<\nHm, é.\n>\n\n".encode()
    )


def test_the_client_sends_its_output_back(site, client):
    site.backend.script = f"{THOUGHT}Wait.\n{CALL}"
    with client.responses.stream(model="toy", input="Hi", tools=[NOW]) as stream:
        output = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "noon"}
    site.backend.script = "Noon."
    history = [{"role": "user", "content": "Hi"}, *output, result]
    assert client.responses.create(model="toy", input=history, tools=[NOW]).output_text == "Noon."
    assert f"assistant\nWait.{CALL}<|im_end|>\n<|im_start|>tool now\nnoon" in site.backend.prompt


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    is_sure: bool


def test_structured_output_holds_the_answer_and_not_the_reasoning(site, client):
    site.backend.script = f"{THOUGHT}No."
    response = client.responses.parse(model="toy", input="Hi", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    assert response.output[0].content[0].text == "Hm, é."


def test_a_chat_has_its_reasoning_apart_and_the_template_gets_its_switch(site, client):
    site.backend.script = f"{THOUGHT}Yes."
    chat = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}]}
    message = client.chat.completions.create(**chat).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm, é.", "Yes.")
    deltas = [c.choices[0].delta for c in client.chat.completions.create(**chat, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm, é."
    assert "".join(delta.content for delta in deltas) == "Yes."

    site.backend.script = "<think></think>Yes."
    for off in ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}):
        client.chat.completions.create(**chat, max_tokens=1, extra_body=off)
        assert site.backend.prompt.endswith("assistant\n<think></think>")
    status, body = site.call(
        "/v1/chat/completions", {**chat, "chat_template_kwargs": {"chat_template": "x"}}
    )
    assert (status, "cannot set chat_template" in body["error"]["message"]) == (400, True)


def test_a_failure_in_mid_stream():
    def fail(tokens):
        raise MemoryError

    with serving(letters_vm(fail)) as site, site.client() as client:
        *_, error, failed = events_of(site, {"input": "Hi"})
        assert (error.code, failed.response.status) == ("out_of_memory", "failed")
        with pytest.raises(openai.APIError, match="out of memory"):
            list(client.responses.create(model="toy", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "send the item itself"),
        ({"input": [{"type": None, "id": "a"}]}, "input[0]", "nothing is stored"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", 'except as "standard"'),
        ({"input": [{"content": "a"}]}, "input[0].role", "required"),
        ({"input": [{"role": "user", "text": "a"}]}, "input[0].content", "required"),
        ({"input": []}, "input", "empty"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "limit"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}, "strict": True}}},
            "text.format",
            "type at #",
        ),
    ],
)
def test_refusals(site, fields, param, words):
    status, body = site.call("/v1/responses", {"input": "Hi", **fields})
    assert (status, body["error"]["param"]) == (400, param), json.dumps(body)
    assert words in body["error"]["message"]
