import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from boolang import ModelError, OptionError
from boolang.scoring.meaning import Habit, chat, load_grader


def completion(text, **more):
    return 200, {"choices": [{"message": {"content": text}, **more}]}


def by_word(body):
    return completion("Yes." if "Sentence: Sorry" in body["messages"][0]["content"] else "no")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body["model"]))
        status, answer = self.server.answer(body)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv(chat.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(chat, "_PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answer = [], by_word
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def score(url):
    return load_grader("big", url).grade(Habit("Apologises", 0), ["Sorry."])[0][0].score


@pytest.mark.parametrize("ending", ["", "/v1/", "/v1/chat/completions"])
def test_it_fits_and_grades_with_the_key(server, monkeypatch, ending):
    monkeypatch.setenv(chat.KEY_VARIABLE, "secret")
    grader = load_grader("big", server.url.removesuffix("/v1") + ending)
    habit = grader.fit("Apologises", ["Sorry. Bye.", "Sorry!", "Fine."])
    (graded,) = grader.grade(habit, ["Well. Sorry, no."])
    assert [each.score >= habit.threshold for each in graded] == [False, True]
    assert (grader.name, habit.doubt) == ("big", None)
    assert set(server.seen) == {("/v1/chat/completions", "Bearer secret", "big")}


def test_another_services_key_is_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    score(server.url)
    assert server.seen[0][1] is None


def test_probabilities_are_used_where_there_are_any(server):
    top = [{"token": "Yes", "logprob": math.log(0.8)}, {"token": " no", "logprob": math.log(0.2)}]
    server.answer = lambda body: completion("Yes", logprobs={"content": [{"top_logprobs": top}]})
    assert score(server.url) == pytest.approx(math.log(4), abs=0.01)


def test_a_reasoning_model_that_takes_no_logprobs_grades(server):
    thought = completion("<think>Yes? Hm.</think> **No**")
    server.answer = lambda body: (400, {}) if "logprobs" in body else thought
    assert score(server.url) < 0


def test_a_busy_server_is_asked_again(server):
    server.answer = lambda body: (429, {}) if len(server.seen) < 3 else by_word(body)
    assert score(server.url) > 0


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {}), "refused the key"),
        ((404, {"error": "unknown model"}), "answered 404.*unknown model"),
        ((400, {}), "answered 400"),
        ((503, {}), "answered 503"),
        ((302, {}), "answered 302"),
        ((200, ["a page"]), "no chat completion"),
        (completion(None), "no chat completion"),
        (completion("Perhaps"), "neither yes nor no"),
    ],
)
def test_failures_are_explained(server, answer, message):
    server.answer = lambda body: answer
    with pytest.raises(ModelError, match=message) as caught:
        score(f"{server.url}?token=secret")
    assert caught.value.hint and "secret" not in str(caught.value)


def test_a_server_that_is_gone_is_explained(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(ModelError, match="cannot reach"):
        score(server.url)


@pytest.mark.parametrize("url", ["", "localhost:8000", "ftp://a", "http://[", "http://me:pw@a"])
def test_a_bad_url_is_refused_before_any_request(url):
    with pytest.raises(OptionError, match="not a plain http"):
        load_grader("big", url)


def test_a_url_needs_a_model(server):
    with pytest.raises(OptionError, match="needs a model"):
        load_grader(url=server.url)
