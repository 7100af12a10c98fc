"""Limits, and how requests share the model."""

import json
import math
import threading
from contextlib import contextmanager

import pytest

import boolang

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from .serving import PATIENCE, letters, letters_vm, reply, serving, wait_until  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 10**9}


@pytest.fixture(scope="module")
def site():
    limits = {"max_body_bytes": 50_000, "max_prompt_tokens": 200, "max_output_tokens": 50}
    with serving(letters_vm(), {"eight": "{a|b}" * 3}, max_variants=8, **limits) as site:
        yield site


@contextmanager
def held(function=letters, **limits):
    """A server whose model waits at a gate."""
    gate = threading.Event()
    vm = letters_vm(lambda tokens: gate.wait(PATIENCE) and function(tokens))
    with serving(vm, max_output_tokens=10**9, **limits) as site:
        try:
            yield site, gate
        finally:
            gate.set()


def source(text, **fields):
    return {"prompt": text, "boolang": True, **fields}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"n": 17}, "17 samples"),
        ({"prompt": ["a", "b"], "n": 9}, "18 samples"),
        ({"prompt": ["a"] * 33}, "33 prompts"),
        ({"max_tokens": 51}, "51 tokens of output"),
        ({"ban": ["x"] * 1001}, "1,001 entries in ban"),
        ({"judge_top_k": 65}, "65 tokens for a judge"),
        ({"stop": list("x" * 33)}, "33 entries in stop"),
        ({"ban": "x" * 201}, "201 characters"),
        ({"model": "eight", "negative_prompt": "b"}, "16 variants"),
        ({"model": "eight", "prompt": "a" * 7000}, "characters in all variants"),
        (source("{a|b}" * 4), "limit of 8"),
        (source("{a|b}" * 300), "limit of 8"),
        (source("{}" * 501), "1,002 braces"),
        (source(r"\(x)" * 1000, params={"x": "y" * 40_000}), "40,000,000 characters"),
        (source("+++\nn = 17\n+++\n"), "17 samples"),
        (source("+++\nMax-Tokens = 51\n+++\n"), "51 tokens of output"),
        (source(f"+++\nstop = {list('x' * 33)}\n+++\n"), "33 entries in stop"),
        (source(f"\ufeff\n+++\n# +++\n{'a.' * 2000}a = 1\n+++\n"), "characters of header"),
    ],
)
def test_past_a_limit_nothing_reaches_the_model(site, fields, words):
    passes = len(site.backend.calls)
    status, body = site.call(COMPLETIONS, {"prompt": "a", **fields})
    assert (status, body["error"]["code"]) == (400, "limit_exceeded")
    assert words in body["error"]["message"]
    assert len(site.backend.calls) == passes


@pytest.mark.parametrize("prompt", ["a" * 200, ["a" * 100] * 2, [97] * 201])
def test_a_prompt_past_the_servers_limit_or_the_context_has_openais_code(site, prompt):
    with serving(letters_vm(context_length=100)) as small:
        for each in (site, small):
            status, body = each.call(COMPLETIONS, {"prompt": prompt})
            assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


def test_messages_count_once_for_each_variant(site):
    messages = [{"role": "user", "content": ""}] * 1000
    _, body = site.call("/v1/chat/completions", {"model": "eight", "messages": messages})
    assert "8,008 messages in all variants" in body["error"]["message"]
    _, body = site.call("/v1/chat/completions", {"messages": messages + messages[:1]})
    assert "at most 1000 items" in body["error"]["message"]


def test_at_the_limits_a_request_runs(site):
    largest = {"model": "toy", "prompt": "a" * 199, "n": 16, "max_tokens": 1}
    status, body = site.call(COMPLETIONS, largest)
    assert (status, len(body["choices"])) == (200, 16)
    assert site.call(COMPLETIONS, {"prompt": "a"})[1]["usage"]["completion_tokens"] == 50


def test_the_playground_has_the_same_limits(site):
    for text in ("{a|b}" * 4, "+++\nmax-tokens = 51\n+++\n", "a" * 300, "{a|b}" + "c" * 30_000):
        _, body = site.call("/playground/run", {"source": text})
        assert body["error"]["code"] in ("limit_exceeded", "context_length_exceeded")


def test_a_large_body_is_refused_before_it_is_sent(site):
    assert site.call(COMPLETIONS, b"", Content_Length="50001")[0] == 413


def test_a_client_that_sends_it_all_first_still_gets_the_refusal(site):
    assert site.call(COMPLETIONS, b" " * 20_000_000, Connection="close")[0] == 413


def test_a_large_body_of_unstated_size(site):
    assert site.call(COMPLETIONS, iter([b" " * 10_000] * 6))[0] == 413
    assert site.call(COMPLETIONS, iter([b" " * 10_000, json.dumps(SHORT).encode()]))[0] == 200


def test_a_stalled_upload_is_given_up(site, monkeypatch):
    monkeypatch.setattr("boolang.server.guard.STALL_SECONDS", 0.05)
    assert site.call(COMPLETIONS, b"{", Content_Length="2")[0] == 408


def test_requests_share_passes_and_get_what_they_would_alone():
    bodies = [source(f"a~{i}", seed=i, max_tokens=200) for i in range(8)]
    with held() as (site, gate):
        connections = [site.send(COMPLETIONS, body) for body in bodies]
        site.wait_for_requests(8)
        gate.set()
        found = [reply(connection)[1]["choices"][0]["text"] for connection in connections]
    assert max(site.backend.calls) == 16
    vm = letters_vm()
    for text, body in zip(found, bodies, strict=True):
        (alone,) = vm.generate(boolang.compile(body["prompt"]), seed=body["seed"], max_tokens=20)
        assert text[:20] == alone.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_its_rows(stream):
    with held(max_queue=2) as (site, gate):
        running = site.send(COMPLETIONS, {**ENDLESS, "stream": stream})
        wait_until(lambda: site.backend.live)
        waiting = site.send(COMPLETIONS, {**ENDLESS, "stream": stream})
        site.wait_for_requests(2)
        with site.client() as client, pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(model="toy", **SHORT)
        assert caught.value.response.headers["Retry-After"] == "1"

        running.close()
        waiting.close()
        site.wait_for_requests(0)
        gate.set()
        assert site.call(COMPLETIONS, SHORT)[0] == 200
        assert (site.backend.calls, site.backend.live) == ([1, 1], set())


def faulty(tokens):
    """After three tokens, the prompt `!` breaks the model, and `?` makes it give NaN."""
    if len(tokens) > 4 and tokens[1] == ord("!"):
        raise RuntimeError("a detail of the machine")
    return letters(tokens) * (math.nan if len(tokens) > 4 and tokens[1] == ord("?") else 1)


def test_a_failing_request_leaves_the_others_alone():
    with held(faulty) as (site, gate):
        bodies = [{"prompt": prompt, "seed": 1, "max_tokens": 200} for prompt in "a!?b"]
        connections = [site.send(COMPLETIONS, body) for body in bodies]
        site.wait_for_requests(4)
        gate.set()
        replies = [reply(connection) for connection in connections]
        assert [status for status, _ in replies] == [200, 500, 500, 200]
        assert "detail" not in replies[1][1]["error"]["message"]
        for index in (0, 3):
            assert (
                replies[index][1]["choices"] == site.call(COMPLETIONS, bodies[index])[1]["choices"]
            )
        assert not site.backend.live


def test_a_failure_in_a_stream_reaches_the_client():
    texts = []
    with serving(letters_vm(faulty)) as site, site.client() as client:
        stream = client.completions.create(model="toy", prompt="?", stream=True)
        with pytest.raises(openai.APIError, match="NaN"):
            texts.extend(chunk.choices[0].text for chunk in stream)
    assert len(texts) == 3
