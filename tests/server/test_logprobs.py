"""Log-probabilities of tokens that are not whole characters, and of a prompt that is echoed."""

import pytest
import torch

import boolang

pytest.importorskip("fastapi")
pytest.importorskip("openai")

from boolang.runtime.generation import Piece  # noqa: E402
from boolang.server.api.logprobs import TextLogprobs  # noqa: E402

from ..models import EOS, scripted_vm  # noqa: E402
from .serving import letters, letters_vm, serving  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions


def complete(site, **fields):
    """The first choice, which must be the same whole as streamed."""
    with site.client() as client:
        whole = client.completions.create(model="toy", **fields).choices[0]
        chunks = [
            c.choices[0] for c in client.completions.create(model="toy", **fields, stream=True)
        ]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name, values in whole.logprobs or ():
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, name)] == values
    return whole


def test_parts_of_characters_have_their_own_names_and_their_characters_offset():
    with serving(scripted_vm("é😀<|end|>xyz")) as site:
        choice = complete(site, prompt="", logprobs=20, stop="end|>x")
    found = choice.logprobs
    assert choice.text == "é😀<|"
    assert found.tokens[:3] == [r"bytes:\xc3", r"bytes:\xa9", r"bytes:\xf0"]
    assert found.text_offset == [0, 0, 1, 1, 1, 1, 2, 3, *[4] * 6]
    assert {len(table) for table in found.top_logprobs} == {20}


class Spelled:
    def __init__(self, *tokens):
        self.token_bytes = tokens.__getitem__


def pieces(count):
    made = [Piece("") for _ in range(count)]
    for token, piece in enumerate(made):
        piece.token_id, piece.logprob = token, -1.0
    return made


@pytest.mark.parametrize(
    ("tokens", "text", "offsets"),
    [
        ([b" Hi", b" you"], "Hi you", [0, 2]),  # the first space is dropped
        ([b"a", b"<|pad|>", b"b"], "ab", [0, 1, 1]),  # a special token adds no text
        ([b"\xe2", b"a", b"b"], "\ufffdab", [0, 1, 2]),  # a character is never finished
        ([b"a\xc3", b"\xa9b", b"c"], "aébc", [0, 1, 3]),
        ([b"a", b"b.\n", b"\n"], "ab.", [0, 1, 3]),  # a stop string starts inside a token
    ],
)
def test_offsets_are_true_to_the_text(tokens, text, offsets):
    found = TextLogprobs(Spelled(*tokens)).push(text, pieces(len(tokens)), is_last=True)
    assert found["text_offset"] == offsets


def test_two_tokens_with_the_same_bytes_stay_apart():
    (piece,) = pieces(1)
    piece.top_logprobs = [(1, -0.5), (0, -1.0)]
    found = TextLogprobs(Spelled(b"A", b"A")).push("A", [piece], is_last=True)
    assert found["top_logprobs"] == [{"token_id:1": -0.5, "A": -1.0}]


def test_the_token_that_completes_a_constraint_is_listed():
    with serving(letters_vm()) as site:
        choice = complete(site, prompt="a", logprobs=0, extra_body={"choices": ["yes"]})
    assert (choice.logprobs.tokens, choice.finish_reason) == (list("yes"), "stop")


def separately(tokens):
    return [
        float(torch.log_softmax(letters(tokens[:place]), -1)[tokens[place]])
        for place in range(1, len(tokens))
    ]


def test_echo():
    vm = letters_vm()
    (rest,) = vm.generate(boolang.compile("hé"), seed=1, max_tokens=2)
    with serving(vm) as site:
        choice = complete(site, prompt="hé", echo=True, logprobs=1, seed=1, max_tokens=2)
        assert (choice.text, choice.logprobs.text_offset) == ("hé" + rest.text, [0, 1, 1, 2, 3])
        first, *others = choice.logprobs.token_logprobs
        expected = separately([EOS, *choice.text.encode()])[1:]
        assert (first, others) == (None, pytest.approx(expected, abs=1e-3))

        ids = [EOS, *b"abc"]  # as lm-evaluation-harness scores a text
        choice = complete(site, prompt=[ids], echo=True, logprobs=1, max_tokens=0)
        assert (choice.text, choice.logprobs.text_offset) == ("<|end|>abc", [0, 7, 8, 9])
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(separately(ids), abs=1e-3)
        assert complete(site, prompt="", echo=True, logprobs=0, max_tokens=0).logprobs.tokens == []

        steered = {"prompt": "a", "echo": True, "negative_prompt": "b", "max_tokens": 0}
        assert site.call("/v1/completions", steered)[1]["choices"][0]["text"] == "a"
        _, body = site.call("/v1/completions", {**steered, "logprobs": 1})
        assert body["error"]["param"] == "echo"
