"""Bans in requests and in served files."""

import json

import pytest

import boolang

pytest.importorskip("fastapi")
pytest.importorskip("openai")

from ..models import scripted_vm  # noqa: E402
from ..phrases import replying_vm  # noqa: E402
from .serving import serving  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

PATH = "/v1/completions"
REPLIES = "She| took| a| breath", "She| took| a| breathe", "She| sighed", "She| sat", "She| left"


@pytest.fixture(scope="module")
def bans(tmp_path_factory):
    """More than a request may give."""
    path = tmp_path_factory.mktemp("bans") / "bans.json"
    path.write_text(json.dumps([*(f"word{n}" for n in range(2500)), "took a breath"]))
    return path


@pytest.fixture(scope="module")
def site(bans):
    path = bans.with_name("plain.bool")
    path.write_text('+++\nban-file = "bans.json"\nban-regex = "sigh"\n+++\n')
    with serving(replying_vm(*REPLIES), {"plain": boolang.load(path)}) as site:
        yield site


@pytest.mark.parametrize(
    "model, fields, text",
    [
        ("toy", {"ban": ["took a breath"]}, "She sighed"),
        ("toy", {"ban": ["took a breath"], "backtrack": False}, "She took a breathe"),
        ("toy", {"ban_regex": ["took a b", ""]}, "She sighed"),
        ("toy", {"banned_strings": ["took a breath"]}, "She sighed"),
        ("toy", {"banned_strings": ["took a breath", ""], "ban": "sighed"}, "She sat"),
        ("plain", {"banned_strings": "sat"}, "She left"),
        ("plain", {}, "She sat"),
        ("plain", {"ban": ["sat"]}, "She left"),
        ("plain", {"ban_regex": "s.t"}, "She left"),
    ],
)
def test_a_reply_and_its_stream_hold_only_what_stayed(site, model, fields, text):
    request = {"model": model, "prompt": ">", "temperature": 0, "logprobs": 0, "extra_body": fields}
    with site.client() as client:
        whole = client.completions.create(**request)
        chunks = list(client.completions.create(**request, stream=True))
    (choice,) = whole.choices
    assert choice.text == "".join(chunk.choices[0].text for chunk in chunks) == text
    assert "".join(choice.logprobs.tokens) == text
    assert whole.usage.completion_tokens == len(text.split()) + 1


def test_a_field_adds_to_the_bans_in_a_sources_header(site):
    body = {"boolang": True, "prompt": '+++\nban = ["took"]\n+++\n>', "temperature": 0}
    assert site.call(PATH, body | {"ban": ["sighed"]})[1]["choices"][0]["text"] == "She sat"


def test_a_requests_header_reads_no_file(site, bans):
    source = f"+++\nban-file = {json.dumps(str(bans))}\n+++\n>"
    status, body = site.call(PATH, {"model": "toy", "prompt": source, "boolang": True})
    assert (status, "itself loaded from a file" in body["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "patterns, words",
    [(["("], "is not valid"), (["a"] * 33, "33 entries"), (["(a{999}){999}"], "written out")],
)
def test_a_bad_regex_is_its_fields_fault(site, patterns, words):
    status, body = site.call(PATH, {"model": "toy", "prompt": ">", "ban_regex": patterns})
    assert (status, body["error"]["param"]) == (400, "ban_regex")
    assert words in body["error"]["message"]


def test_a_slow_regex_fails_its_own_request_alone():
    request = {"model": "toy", "prompt": "", "max_tokens": 100}
    with serving(scripted_vm("a" * 90)) as site:
        status, body = site.call(PATH, request | {"ban_regex": r"(a|aa)+(?=b)\1c"})
        assert (status, "takes too long" in body["error"]["message"]) == (400, True)
        assert site.call(PATH, request)[1]["choices"][0]["text"] == "a" * 90
