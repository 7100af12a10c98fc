"""What a request gets where it says nothing: the model, the options and the system message."""

import pytest

import boolang

pytest.importorskip("fastapi")
pytest.importorskip("openai")

from ..models import toy_backend  # noqa: E402
from .chat_models import chat_vm  # noqa: E402
from .playground.calls import joined, run  # noqa: E402
from .serving import letters, letters_vm, serving  # noqa: E402

CALM = '+++\nchoices = ["CALM"]\n+++\n'  # the plain model writes no capitals
SHORT = {"max_tokens": 5}
BODIES = {
    "/v1/completions": SHORT | {"prompt": "a"},
    "/v1/chat/completions": SHORT | {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": SHORT | {"input": "a"},
}


@pytest.mark.parametrize("route", BODIES)
def test_with_no_model_named_the_one_file_answers(route):
    with serving(letters_vm(), {"calm": CALM}) as site:
        for fields, model in [
            ({}, "calm"),
            ({"model": None}, "calm"),
            ({"model": ""}, "calm"),
            ({"model": "toy"}, "toy"),
            ({"boolang": True}, "toy"),
        ]:
            _, reply = site.call(route, BODIES[route] | fields)
            assert (reply["model"], "CALM" in str(reply)) == (model, model == "calm")


@pytest.mark.parametrize("route", BODIES)
def test_with_several_files_the_error_lists_them(route):
    with serving(letters_vm(), {"calm": CALM, "loud": "!"}) as site:
        status, reply = site.call(route, BODIES[route])
        assert (status, reply["error"]["param"]) == (400, "model")
        assert "calm, loud" in reply["error"]["message"]
        assert site.call(route, BODIES[route] | {"boolang": True})[1]["model"] == "toy"


@pytest.mark.parametrize(
    ("header", "fields", "settled"),
    [
        ("", {}, {"temperature": 0.2, "top_k": 3}),
        ("top-k = 9", {"temperature": 2}, {"temperature": 2, "top_k": 9}),
        ("greedy = true", {}, {"greedy": True}),
        ("greedy = true", {"top_k": 20}, {"temperature": 0.2, "top_k": 20}),
    ],
)
def test_fields_come_before_the_header_and_that_before_the_model(header, fields, settled):
    backend = toy_backend(letters)
    backend.sampling_defaults = {"temperature": 0.2, "top_k": 3}
    source, fields = f"+++\n{header}\n+++\na", {"seed": 1, "max_tokens": 40, **fields}
    (wanted,) = letters_vm().generate(boolang.compile("a"), seed=1, max_tokens=40, **settled)
    with serving(vm := boolang.VM(backend), {"file": source}) as site:
        _, reply = site.call("/v1/completions", {"prompt": "", **fields})
        assert reply["choices"][0]["text"] == wanted.text
        assert joined(run(site, source=source, **fields), "steered", "text") == wanted.text
        saved = site.call("/playground/file", {"source": source, **fields})[1]["text"]
    assert vm.generate(boolang.compile(saved.rstrip()))[0].text == wanted.text


SYSTEM, USER = {"role": "system", "content": "client's"}, {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("given", "fields", "system"),
    [
        ({}, {"messages": [USER]}, "header's!"),
        ({}, {}, "client's!"),
        ({}, {"params": {"system": "named"}}, "named!\n\nclient's"),
        ({}, {"model": "bot:system=named"}, "named!\n\nclient's"),
        ({"system": "named"}, {}, "named!\n\nclient's"),
    ],
)
def test_a_system_message_fills_the_parameter_unless_it_is_given_by_name(given, fields, system):
    source = '+++\nparams = {system = "header\'s"}\n+++\n' + r"\@system \(system)!"
    with serving(chat_vm("plain"), {"bot": source}, params=given) as site:
        site.call("/v1/chat/completions", {"messages": [SYSTEM, USER], "max_tokens": 1, **fields})
        assert site.backend.prompt.startswith(f"<|im_start|>system\n{system}<|im_end|>")
