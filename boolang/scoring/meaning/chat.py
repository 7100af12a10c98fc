"""Chat models as graders, local or on a server: each is asked about one sentence, yes or no."""

import json
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

import numpy as np
import regex

from ...common.errors import ModelError, OptionError
from ...compiler import compile_source

KEY_VARIABLE = "BOOLANG_GRADER_KEY"  # not OPENAI_API_KEY, which would go to any server named
_SURE = 10.0  # the log-odds of an answer that comes with no probability
_PARALLEL, _TIMEOUT, _PAUSES = 8, 120, (1, 4, 15)
_BUSY = (408, 429, 500, 502, 503, 504)


def _question(claim: str, sentence: str) -> list[dict[str, str]]:
    # The sentence comes late, so that questions share a long prefix.
    text = (
        f"Here is a claim about an assistant: {claim}\n"
        "Does the following sentence, from its reply, show that? Other words with the same meaning "
        f"count. Answer only Yes or No.\n\nSentence: {sentence}"
    )
    return [{"role": "user", "content": text}]


def ask_model(vm: Any, claim: str, sentences: Sequence[str]) -> np.ndarray:
    """The log-odds of Yes for each sentence."""
    program = compile_source(r"\@user \(input)").program
    settings = {"template_args": {"enable_thinking": False}}
    jobs = [
        vm.prepare_score(program, ["Yes", "No"], messages=_question(claim, each), **settings)
        for each in sentences
    ]
    for job in vm.run(jobs):
        if job.error:
            raise job.error
    return np.array([job.scores[0] - job.scores[1] for job in jobs])


class _NoRedirects(HTTPRedirectHandler):
    """The replies and the key go only where the user said."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class ChatEndpoint:
    """An OpenAI-compatible server. Errors name its host alone, as a URL may hold a secret."""

    def __init__(self, model: str, url: str) -> None:
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            hint = f"write it as http://localhost:8000/v1, and put any key in {KEY_VARIABLE}"
            raise OptionError("the grader's URL is not a plain http or https address", hint=hint)
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = parts._replace(path=f"{path}/chat/completions").geturl()
        self._model, self._name = model, f"the grader at {parts.netloc}"
        self._extras: dict[str, Any] = {"temperature": 0, "logprobs": True, "top_logprobs": 5}

    def __call__(self, claim: str, sentences: Sequence[str]) -> np.ndarray:
        """The log-odds of Yes for each sentence."""
        questions = [_question(claim, each) for each in sentences]
        scores = [self._ask(each) for each in questions[:1]]  # a wrong key fails once
        with ThreadPoolExecutor(_PARALLEL) as pool:
            return np.array([*scores, *pool.map(self._ask, questions[1:])])

    def _ask(self, messages: list[dict[str, str]]) -> float:
        body = self._post({"model": self._model, "messages": messages}, _PAUSES)
        try:
            choice = json.loads(body)["choices"][0]
            text = choice["message"]["content"].rpartition("</think>")[2]
            tokens = (choice.get("logprobs") or {}).get("content") or [{}]
            chances = {"yes": 0.0, "no": 0.0}
            for each in tokens[0].get("top_logprobs") or ():
                if (word := each["token"].strip().lower()) in chances:
                    chances[word] += math.exp(each["logprob"])
        except (ValueError, LookupError, TypeError, AttributeError):
            hint = "give the address of an OpenAI-compatible API, which mostly ends in /v1"
            raise ModelError(f"{self._name} sent no chat completion", hint=hint) from None
        if sum(chances.values()) > 0.5:
            floor = math.exp(-_SURE)
            return math.log((chances["yes"] + floor) / (chances["no"] + floor))
        if answer := regex.search(r"\b(yes|no)\b", text.lower()):
            return _SURE if answer[0] == "yes" else -_SURE
        message = f"{self._name} answered neither yes nor no, but {text[:60]!r}"
        raise ModelError(message, hint="choose a larger chat model with --grader")

    def _post(self, body: dict[str, Any], pauses: Sequence[float]) -> bytes:
        headers, extras = {"Content-Type": "application/json"}, self._extras
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        request = Request(self._url, json.dumps(body | extras).encode(), headers)
        try:
            with build_opener(_NoRedirects).open(request, timeout=_TIMEOUT) as response:
                return response.read()
        except HTTPError as error:
            with error:
                status, detail = error.code, error.read(200).decode(errors="replace")
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", None) or type(error).__name__
            hint = "check --grader-url, and that the server is running"
            raise ModelError(f"cannot reach {self._name}: {reason}", hint=hint) from None
        if status in (400, 422) and extras:  # some models take no temperature or logprobs
            self._extras = {}
            return self._post(body, pauses)
        if status in _BUSY and pauses:
            time.sleep(pauses[0])
            return self._post(body, pauses[1:])
        if status in (401, 403):
            raise ModelError(f"{self._name} refused the key", hint=f"put it in {KEY_VARIABLE}")
        hint = f"check --grader-url, and that the server has a model named {self._model}"
        raise ModelError(f"{self._name} answered {status}: {' '.join(detail.split())}", hint=hint)
