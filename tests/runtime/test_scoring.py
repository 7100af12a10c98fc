"""The scoring rules, against sums worked out from made-up logits."""

import math

import pytest
import torch

import boolang
from boolang import compile
from boolang.bytecode.conversation import BLANK
from boolang.bytecode.request import Request

from ..models import EOS, toy_backend, toy_logits

TEXTS = ["xy", "x", "zzé", ""]


def steps(prompt, text):
    """The model's log-probabilities at each of the text's tokens, and that token."""
    tokens = list(text.encode())
    before = [EOS, *prompt.encode()]
    return [(toy_logits(before + tokens[:i]).log_softmax(-1), t) for i, t in enumerate(tokens)]


def whole(prompt, text):
    return sum(float(logprobs[token]) for logprobs, token in steps(prompt, text))


def guided(text, scale):
    pairs = zip(steps("a", text), steps("b", text), strict=True)
    return sum(float((scale * (a - b / 2)).log_softmax(-1)[t]) for (a, t), (b, _) in pairs)


@pytest.mark.parametrize(
    "source, options, expected",
    [
        ("a~b", {}, lambda text: guided(text, 1)),
        ("a~b", {"rule": "calibrated"}, lambda text: guided(text, 2)),
        ("a~b", {"per": "token"}, lambda text: guided(text, 1) / max(len(text.encode()), 1)),
        ("a~b", {"per": "char"}, lambda text: guided(text, 1) / max(len(text), 1)),
        (r"a~b\^1", {"rule": "whole"}, lambda text: whole("a", text) - whole("b", text)),
        (r"a&b\:2", {"rule": "whole"}, lambda text: whole("a", text) + 2 * whole("b", text)),
        (
            "a|b",
            {"rule": "whole"},
            lambda text: math.log(math.exp(whole("a", text)) + math.exp(whole("b", text))),
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_rules(toy, source, options, expected):
    scores = toy.score(compile(source), TEXTS, **options)
    assert scores == pytest.approx([expected(text) for text in TEXTS], abs=1e-4)


def test_only_the_calibrated_rule_minds_an_expression_that_cancels_itself(toy):
    with pytest.warns(boolang.BoolangWarning, match="cancels itself"):
        toy.score(compile(r"a~b\^1"), ["x"], rule="calibrated")


def test_whole_gives_no_infinite_boost_for_a_token_that_the_negative_rules_out():
    def logits(tokens):
        return toy_logits(tokens).index_fill(0, torch.tensor([tokens[1]]), -math.inf)

    scores = boolang.VM(toy_backend(logits)).score(compile(r"a~b\^1"), ["xb", "xa"], rule="whole")
    assert math.isfinite(scores[0]) and scores[1] == -math.inf


@pytest.mark.parametrize(
    "source, options, obstacle",
    [
        (r"a~b\:auto", {}, "an auto weight"),
        (r"a&\[judge j yes]", {}, "a judge"),
        ("{a~b}|c", {"balance": True}, "balance"),
        ('+++\ndialect = "promptarray"\n+++\na~b', {}, "promptarray"),
    ],
)
def test_whole_refuses_what_works_a_token_at_a_time(source, options, obstacle):
    vm = boolang.VM(toy_backend(), models={"j": lambda texts, label: [1] * len(texts)})
    with pytest.raises(boolang.OptionError, match=obstacle):
        vm.score(compile(source), ["x"], rule="whole", **options)


def test_a_sweep_gives_each_settings_scores_from_one_pass(toy):
    program, vm = compile(r"a~b\^\(p)"), boolang.VM(toy_backend())
    settings = [
        ({"p": p}, {"rule": rule, "per": per})
        for p in (0, 0.7)
        for rule in ("token", "calibrated", "whole")
        for per in (None, "char")
    ]
    (job,) = vm.run(
        [vm._engine.scoring([Request.of(program, p, None, o) for p, o in settings], TEXTS)]
    )
    assert job.sweep == [
        toy.score(program, TEXTS, params, **options) for params, options in settings
    ]
    assert len(vm.backend.calls) == 1


def test_a_job_knows_which_continuations_are_the_greedy_ones(toy):
    best = toy.generate(compile("a~b"), greedy=True, max_tokens=3)[0].token_ids
    continuations = [best, best[:1], [*best[:2], best[2] ^ 1], [best[0] ^ 1]]
    (job,) = toy.run([toy.prepare_score(compile("a~b"), continuations)])
    assert job._is_greedy == [True, True, False, False]


def test_a_long_continuation_is_scored_within_the_memory_budget(toy):
    vm, text = boolang.VM(toy_backend()), "a longer continuation"
    vm.backend.memory_budget = vm.backend.footprint(0, rows=9)
    assert vm.score(compile("a~b"), [text]) == pytest.approx(toy.score(compile("a~b"), [text]))
    assert max(vm.backend.calls) <= 9


def test_an_echo_has_each_prompt_tokens_log_probability(toy):
    (job,) = toy.run([toy._engine.echo([EOS, *"aé".encode()], 2)])
    assert "".join(job.pieces) == "aé" and job.pieces[0].logprob is None
    expected = [float(logprobs[token]) for logprobs, token in steps("", "aé")]
    assert [piece.logprob for piece in job.pieces[1:]] == pytest.approx(expected)
    assert len(job.pieces[1].top_logprobs) == 2


def test_a_prompt_of_token_ids_is_taken_as_it_is(toy):
    (job,) = toy.run(
        [
            toy._engine.generation(
                Request.of(BLANK, None, None, {"max_tokens": 4, "seed": 0}, token_ids=[EOS, 97])
            )
        ]
    )
    assert job.completions == toy.generate(compile("a"), max_tokens=4, seed=0)
    with pytest.raises(boolang.OptionError, match="token ids below 259"):
        toy._engine.generation(Request(BLANK, token_ids=[999]))
