"""What a request gets if it names no model."""

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("openai")

from .serving import letters_vm, serving  # noqa: E402

CALM = '+++\nchoices = ["CALM"]\n+++\n'  # the plain model writes no capitals
SHORT = {"max_tokens": 5}
BODIES = {
    "/v1/completions": SHORT | {"prompt": "a"},
    "/v1/chat/completions": SHORT | {"messages": [{"role": "user", "content": "a"}]},
    "/v1/responses": SHORT | {"input": "a"},
}


@pytest.mark.parametrize("route", BODIES)
def test_one_file_answers_it(route):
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
