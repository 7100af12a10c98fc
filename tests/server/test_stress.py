"""Clients that stall, a model that fails, and what the log and the metrics say of them."""

import json
import logging
import signal
import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest

import boolang

pytest.importorskip("fastapi")
pytest.importorskip("openai")

from .serving import (  # noqa: E402
    PATIENCE,
    letters,
    letters_vm,
    listening,
    reply,
    serving,
    wait_until,
)

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
LONG_NAME = "x" * 100_000  # it is in every chunk, so a connection soon fills
UNREAD = {"prompt": "a", "max_tokens": 10**9, "model": LONG_NAME, "stream": True}


def connect(site):
    return socket.create_connection(("127.0.0.1", site.port), timeout=PATIENCE)


def is_hung_up(link):
    with suppress(ConnectionResetError):
        while link.recv(1 << 20):
            pass
    return True  # or the read would have timed out


def test_a_client_that_never_reads_is_hung_up(monkeypatch):
    monkeypatch.setattr("boolang.server.connections.STALL_SECONDS", 0.2)
    with (
        serving(letters_vm(), {LONG_NAME: ""}, max_output_tokens=10**9) as site,
        closing(site.send(COMPLETIONS, UNREAD)) as connection,
    ):
        wait_until(lambda: site.metric("hang_ups_total", reason="not_reading"))
        site.wait_for_requests(0)
        wait_until(lambda: not site.backend.live)
        assert is_hung_up(connection.sock)
        assert site.metric("requests_total", route=COMPLETIONS, status="499") == 1


def test_shutdown_ends_a_long_stream_with_a_reason_and_cuts_an_unread_one():
    limits = {"max_output_tokens": 10**9, "max_shutdown_seconds": 0.2}
    with (
        serving(letters_vm(), {LONG_NAME: ""}, **limits) as site,
        closing(site.send(COMPLETIONS, UNREAD)) as unread,
        closing(site.send(COMPLETIONS, {**UNREAD, "model": "toy"})) as read,
        closing(site.send(COMPLETIONS, b"{", Content_Length="2")),
    ):
        response = read.getresponse()
        wait_until(lambda: site.metric("step_seconds_count") > 200)
        site.server.stop()
        *_, last, done = response.read().decode().strip().split("\n\n")
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "shutting_down"
        site.thread.join(PATIENCE)
        assert (done, site.thread.is_alive()) == ("data: [DONE]", False)
        assert is_hung_up(unread.sock)


def test_an_idle_server_heeds_a_signal_that_another_thread_caught():
    """The system may hand a signal to any thread, as it does when a stopped process goes on."""
    heeded, in_time = threading.Event(), []

    def catch():
        site.call("/health")
        signal.raise_signal(signal.SIGUSR1)
        in_time.append(heeded.wait(PATIENCE))
        site.server.stop()

    usual = signal.signal(signal.SIGUSR1, lambda *details: heeded.set())
    with listening(letters_vm()) as site:
        threading.Thread(target=catch, daemon=True).start()
        site.server.run()
    signal.signal(signal.SIGUSR1, usual)
    assert in_time == [True]


def test_headers_have_a_time_limit_and_a_slow_reply_does_not(monkeypatch):
    monkeypatch.setattr("boolang.server.connections.HEADER_SECONDS", 0.5)
    with serving(letters_vm(), max_output_tokens=10**9) as site:
        stream = site.send(COMPLETIONS, {**UNREAD, "model": "toy"})
        with closing(stream), connect(site) as silent, connect(site) as slow:
            slow.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /health HTTP/1.1\r\n")
            assert is_hung_up(silent) and is_hung_up(slow)
            assert site.call("/health")[1]["requests"] == 1


def test_the_oldest_idle_connection_makes_way_and_a_running_request_does_not(monkeypatch):
    monkeypatch.setattr("boolang.server.connections.MAX_SPARE_CONNECTIONS", 4)
    monkeypatch.setattr("boolang.server.connections.HEADER_SECONDS", 2 * PATIENCE)
    with serving(letters_vm(), max_output_tokens=10**9) as site, ExitStack() as stack:
        stack.enter_context(closing(site.send(COMPLETIONS, {"prompt": "a", "max_tokens": 10**9})))
        site.wait_for_requests(1)
        idle = []
        with suppress(ConnectionResetError):
            idle.extend(stack.enter_context(connect(site)) for _ in range(10))
        assert all(map(is_hung_up, idle[:6]))
        assert site.call(COMPLETIONS, SHORT)[0] == 200
        assert site.metric("connections") <= 5
        assert site.call("/health")[1]["requests"] == 1


def test_unfinished_uploads_share_a_budget_that_small_requests_get_past(monkeypatch):
    monkeypatch.setattr("boolang.server.guard.MAX_UPLOAD_BYTES", 2000)
    with serving(letters_vm(), max_body_bytes=1001) as site:
        with ExitStack() as stack:
            for held in (1000, 2000):
                sent = site.send(COMPLETIONS, b" " * 1000, Content_Length="1001")
                stack.enter_context(closing(sent))
                wait_until(lambda held=held: site.metric("upload_bytes") == held)
            status, body = reply(site.send(COMPLETIONS, b" " * 1000, Content_Length="1001"))
            assert (status, body["error"]["code"]) == (503, "too_many_uploads")
            assert site.call(COMPLETIONS, SHORT)[0] == 200
        wait_until(lambda: site.metric("upload_bytes") == 0)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (MemoryError(), 503),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9"), 503),
        (boolang.ModelError("llama.cpp ran out of memory with a cache of 9 tokens"), 503),
        (boolang.ModelError("the model broke"), 500),
        (KeyError("a detail"), 500),
    ],
)
def test_a_failure_of_the_model_is_the_servers_and_is_logged(caplog, error, status):
    def fail(tokens):
        raise error

    with serving(letters_vm(fail)) as site:
        found, body = site.call(COMPLETIONS, SHORT)
        assert (found, body["error"]["type"]) == (status, "server_error")
        assert site.metric("failed_passes_total") == 1
    assert f"a request failed: {type(error).__name__}: {error}" in caplog.text


def test_a_failed_shared_pass_is_logged_though_each_request_then_succeeds(caplog):
    errors = [RuntimeError("too much at once")]

    def fail_once(tokens):
        if errors:
            raise errors.pop()
        return letters(tokens)

    with serving(letters_vm(fail_once)) as site:
        assert site.call(COMPLETIONS, SHORT)[0] == 200
    assert "a shared pass failed" in caplog.text and "too much at once" in caplog.text


def test_a_line_a_request_with_no_prompt_text_and_the_metrics_agree(caplog):
    caplog.set_level(logging.INFO, "boolang.access")
    with serving(letters_vm(context_length=50), {"file": r"{a~b\:\(w)}"}) as site:
        site.call(COMPLETIONS, {"model": "toy", "prompt": "secret", "max_tokens": 3, "n": 2})
        site.call(COMPLETIONS, {"model": "toy", "prompt": "secret " * 10})
        site.call(COMPLETIONS, {"prompt": "a", "model": "file", "params": {"w": "secret"}})
        site.call(COMPLETIONS, {"prompt": "secret{", "boolang": True})
        site.call("/made%0Aup?secret")
        wait_until(lambda: len(caplog.messages) == 5)
        lines = list(caplog.messages)
        assert site.metric("requests_total", route=COMPLETIONS, status="200") == 1
        assert site.metric("requests_total", route=COMPLETIONS, status="400") == 3
        assert site.metric("requests_total", route="other", status="404") == 1
        assert site.metric("prompt_tokens_total", model="toy") == 7
        assert site.metric("output_tokens_total", model="toy") == 6
        assert site.metric("first_token_seconds_count") == 1
    assert lines[0].startswith("127.0.0.1 POST /v1/completions 200 ")
    assert " model=toy in=7 out=6 first=" in lines[0]
    assert "more than the model's context of 50" in lines[1]
    assert not any("secret" in line or "\n" in line for line in lines)
