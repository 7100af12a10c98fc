import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation as stock

import boolang
from boolang import compile
from boolang.common.options import Options
from boolang.runtime import policy
from boolang.runtime.policy import draw

from ..models import EOS, VOCABULARY, scripted_vm, toy_backend, toy_logits

EMPTY = compile("")


def fixed_vm(by_last_token):
    """A VM whose next token has the given probabilities, looked up by the last character."""

    def logits(tokens):
        table = by_last_token.get(chr(tokens[-1])) or by_last_token[""]
        return torch.tensor([table.get(chr(token), 0) for token in range(VOCABULARY)]).log()

    return boolang.VM(toy_backend(logits))


def scores_seen(vm, program, **options):
    """What the last step handed to a caller's logits processor."""
    seen = []

    def note(input_ids, scores):
        seen.append((input_ids, scores[0]))
        return scores

    vm.generate(program, logits_processors=[note], **{"max_tokens": 1, **options})
    return seen[-1]


@pytest.mark.parametrize(
    "temperature, top_k, top_p, min_p",
    [(1, 0, 1, 0), (0.7, 5, 1, 0), (1.5, 9, 0.8, 0), (1, 0, 1, 0.2)],
)
def test_draws_follow_the_distribution_that_transformers_gives(temperature, top_k, top_p, min_p):
    scores = expected = toy_logits([1])[None, :12] / 2
    for warper in (
        stock.TemperatureLogitsWarper(float(temperature)),
        stock.TopKLogitsWarper(top_k or 12),
        stock.TopPLogitsWarper(top_p),
        stock.MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    draws = Counter(draw(scores[0], options, f"key {i}") for i in range(4000))
    for token, p in enumerate(expected[0].softmax(-1).tolist()):
        assert abs(draws[token] / 4000 - p) <= 4 * math.sqrt(p * (1 - p) / 4000)


@pytest.mark.filterwarnings("ignore::boolang.BoolangWarning")
@pytest.mark.parametrize("source", ["a~a", "a&a", r"a~a\:3", r"{a&a\:2}~a"])
def test_calibration_gives_agreeing_variants_the_plain_distribution(toy, source):
    program = compile(source)
    torch.testing.assert_close(scores_seen(toy, program)[1], toy.logprobs(compile("a")))
    torch.testing.assert_close(scores_seen(toy, program, calibrate=False)[1], toy.logprobs(program))


def test_a_seed_fixes_each_sample_whatever_shares_its_passes(toy):
    program, options = compile("a~b"), {"max_tokens": 12, "seed": 5}
    five = toy.generate(program, n=5, **options)
    assert len({completion.text for completion in five}) == 5
    assert toy.generate(program, n=2, **options) == five[:2]
    assert toy.generate(program, max_tokens=12, seed=6) != five[:1]

    narrow = boolang.VM(toy_backend())
    narrow.backend.max_rows = 5
    job = narrow.prepare(program, n=5, **options)
    list(narrow.run([narrow.prepare(compile("c"), n=3, max_tokens=7), job]))
    assert job.completions == five and max(narrow.backend.calls) == 5


def test_generating_leaves_the_global_random_state_alone(toy):
    before = torch.get_rng_state()
    assert toy.generate(EMPTY, max_tokens=9) != toy.generate(EMPTY, max_tokens=9)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "settings, options, text, reason",
    [
        ({}, {}, "abcdef", "eos"),
        ({"eos_ids": [ord("c")]}, {}, "ab", "eos"),
        ({}, {"max_tokens": 2}, "ab", "length"),
        ({}, {"max_tokens": 0}, "", "length"),
        ({}, {"stop": ["ef", "cd"]}, "ab", "stop"),
        ({}, {"stop": "efg"}, "abcdef", "eos"),
        ({"context_length": 4}, {}, "abc", "context"),
        ({"context_length": 1}, {}, "", "context"),
    ],
)
def test_finish_reasons(settings, options, text, reason):
    vm = scripted_vm("abcdef", **settings)
    (completion,) = vm.generate(EMPTY, **options)
    assert (completion.text, completion.finish_reason) == (text, reason)
    assert list(vm.stream(EMPTY, **options))[-1].finish_reason == reason
    assert not vm.backend.live


@given(
    st.text("abé蛇🐍", max_size=10), st.lists(st.text("ab🐍", min_size=1, max_size=3), max_size=2)
)
def test_streamed_pieces_are_whole_and_join_to_the_text_before_the_stop(text, stops):
    written = next((text[:n] for n in range(len(text)) if text[:n].endswith(tuple(stops))), text)
    expected = written[: min((written.find(s) for s in stops if s in written), default=None)]
    vm = scripted_vm(text)
    assert "".join(vm.stream(EMPTY, stop=stops)) == expected
    assert vm.generate(EMPTY, stop=stops)[0].text == expected


def test_a_character_cut_off_by_the_limit_is_left_out():
    assert scripted_vm("a🐍").generate(EMPTY, max_tokens=3)[0].text == "a"


def test_the_repetition_penalty():
    vm = fixed_vm({"": {"x": 0.5, "y": 0.4, "z": 0.1}})
    assert vm.generate(EMPTY, greedy=True, max_tokens=3)[0].text == "xxx"
    assert vm.generate(EMPTY, greedy=True, max_tokens=3, repetition_penalty=2)[0].text == "xyx"


def test_cutoff_keeps_a_negative_from_promoting_nonsense():
    vm = fixed_vm({"a": {"x": 0.6, "y": 0.39, "z": 0.01}, "b": {"x": 0.9, "y": 0.1, "z": 1e-9}})
    options = {"greedy": True, "max_tokens": 1}
    assert vm.generate(compile("a~b"), **options)[0].text == "z"
    assert vm.generate(compile("a~b"), cutoff=0.1, **options)[0].text == "y"


def without_x(input_ids, scores):
    return scores.index_fill(1, torch.tensor([ord("x")]), -math.inf)


@pytest.mark.parametrize(
    "options",
    [
        {"ban": "x"},
        {"choices": ["y", "z"]},
        {"logit_bias": {ord("x"): -100}},
        {"logits_processors": [without_x]},
    ],
)
def test_the_cutoff_is_measured_among_tokens_that_may_be_written(options):
    vm = fixed_vm({" ": {"x": 0.989, "y": 0.01, "z": 0.0001}, "": {"x": 1, "y": 1, "z": 1e-9}})
    with pytest.warns(boolang.BoolangWarning, match="ends in a space"):
        (completion,) = vm.generate(compile(" ~b"), cutoff=0.1, max_tokens=1, seed=0, **options)
    assert completion.text == "y"


@pytest.mark.parametrize(
    "options, text",
    [
        ({"presence_penalty": 0.3}, "xyxx"),
        ({"frequency_penalty": 0.3}, "xyxy"),
        ({"logit_bias": {ord("z"): 2}}, "zzzz"),
    ],
)
def test_openais_penalties_and_bias(options, text):
    vm = fixed_vm({"": {"x": 0.5, "y": 0.4, "z": 0.1}})
    assert vm.generate(EMPTY, greedy=True, max_tokens=4, **options)[0].text == text


def test_logits_processors_run_after_the_program(toy):
    program = compile("a~b")
    best, second = toy.logprobs(program).topk(2).indices.tolist()
    processors = stock.LogitsProcessorList([stock.SuppressTokensLogitsProcessor([best])])
    (completion,) = toy.generate(program, greedy=True, max_tokens=1, logits_processors=processors)
    assert completion.token_ids == [second]
    input_ids, _ = scores_seen(toy, program, greedy=True, max_tokens=2)
    assert input_ids.tolist() == [[EOS, ord("a"), best]]


def test_pieces_carry_log_probabilities(toy):
    program = compile("a~b")
    (piece,) = toy.stream(program, max_tokens=1, greedy=True, logprobs=2)
    top = toy.logprobs(program).topk(2)
    assert piece.top_logprobs == list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    assert piece.logprob == top.values[0]
    assert piece.plain_logprob == pytest.approx(toy.logprobs(compile("a"))[piece.token_id])


def test_arguments_override_the_header(toy):
    program = compile("+++\nn = 2\nmax-tokens = 3\nseed = 1\n+++\na")
    assert toy.generate(program) == toy.generate(compile("a"), n=2, max_tokens=3, seed=1)
    assert len(toy.generate(program, n=1)) == 1


@pytest.mark.parametrize(
    "name, value",
    [
        ("n", 0),
        ("n", True),
        ("max_tokens", 1.5),
        ("temperature", math.nan),
        ("top_p", 0),
        ("stop", [""]),
        ("ban", " "),
        ("temprature", 1),
        ("logit_bias", {VOCABULARY: 1}),
        ("logit_bias", {"yes": 1}),
        pytest.param("seed", 10**5000, id="a huge seed"),
    ],
)
def test_bad_options_are_refused_by_name(toy, name, value):
    with pytest.raises(boolang.OptionError, match=name.replace("_", "-")):
        toy.generate(EMPTY, **{name: value})


@pytest.mark.parametrize("allowed", [3, 60, 50257])
def test_the_quick_top_k_equals_torchs(allowed):
    scores = torch.randn(50257, generator=torch.Generator().manual_seed(0))
    scores[-1], scores[:-allowed] = 9, -torch.inf
    values, tokens = policy._top(scores, 50)
    top = scores.topk(min(allowed, 50))
    assert values.tolist() == top.values.tolist() == scores[tokens].tolist()
    scores[7] = torch.nan
    assert policy._top(scores, 50)[1][0] == 7
    with pytest.raises(boolang.BoolangError, match="no token is left"):
        draw(scores.fill_(-torch.inf), Options(), "key")
