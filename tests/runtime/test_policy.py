"""The policy, on plain tensors."""

import math

import pytest
import torch
from torch.testing import assert_close

from boolang import compile
from boolang.bytecode.program import bind
from boolang.common.options import Options
from boolang.runtime.policy import Policy

A, B, C = torch.tensor([[0.5, 0.3, 0.2], [0.8, 0.1, 0.1], [0.1, 0.1, 0.8]], dtype=torch.float64)


def policy(source, **options):
    options = Options(**options)
    return Policy(bind(compile(source), balance=options.balance).steps, options)


def evaluated(source, *variants, **options):
    logprobs, sharpness = policy(source, **options).evaluate([p.log() for p in variants])
    return logprobs.exp(), sharpness


def normalised(p):
    return p / p.sum()


def divergence(p, q):
    mean = (p + q) / 2
    return float(sum(torch.xlogy(side, side / mean).nansum() for side in (p, q)) / 2)


@pytest.mark.parametrize(
    "options, arguments, token",
    [
        ({}, {}, 1),
        ({"cutoff": 0.7}, {}, 0),
        ({}, {"allowed": torch.tensor([True, False, False])}, 0),
        ({}, {"forbids": lambda token: token == 1}, 2),
        ({"cutoff": 0.7}, {"forbids": lambda token: token == 0}, 1),
        ({"presence_penalty": 5}, {"output": [1]}, 2),
    ],
)
def test_a_choice(options, arguments, token):
    chooser = policy("a~b", greedy=True, **options)
    assert chooser.choose([A.log(), B.log()], "key", **arguments) == token


def test_an_exponent_is_the_power_of_the_divisor():
    probabilities, sharpness = evaluated(r"a~b\^0.8", A, B)
    assert_close(probabilities, A / B**0.8)
    assert sharpness == pytest.approx(0.2)


@pytest.mark.parametrize("b", [B, A, torch.tensor([0, 0.5, 0.5], dtype=torch.float64)])
def test_auto_weighs_by_the_divergence_of_the_calibrated_sides(b):
    weight = divergence(normalised((A * C).sqrt()), b)
    exponent = weight / (1 + weight)
    probabilities, sharpness = evaluated(r"{a&c}~b\:auto", A, C, b)
    assert_close(probabilities, A * C / b.clamp(min=float(b[b > 0].min())) ** exponent)
    assert sharpness == pytest.approx(2 - exponent)


@pytest.mark.parametrize(
    "source, side",
    [(r"{a~b}|c\:3", A * A / B), (r"{a&b}|c\:3", (A * B).sqrt())],
)
def test_balance_makes_the_weights_of_an_or_its_shares(source, side):
    probabilities, sharpness = evaluated(source, A, B, C, balance=True)
    assert_close(probabilities, normalised(side) + 3 * C)
    assert sharpness == 1


def test_balance_leaves_a_chain_of_ors_alone():
    assert_close(evaluated("a|b|c", A, B, C, balance=True)[0], A + B + C)


def test_a_judge_sees_the_left_side_and_has_no_sharpness():
    seen = []

    def judge(left):
        seen.append(left)
        return torch.tensor([0.0, -1.0, -math.inf], dtype=torch.float64)

    result = policy(r"{a~b}&\[judge j yes]\:2").evaluate([A.log(), B.log(), judge])
    assert_close(seen[0].exp(), A / B.sqrt())
    assert_close(result.logprobs, seen[0] + 2 * judge(None))
    assert result.sharpness == 0.5


def test_a_processor_sees_what_the_cutoff_left_and_may_forbid_all_of_it():
    def chosen(processor):
        steps, options = bind(compile("a~b")).steps, Options(greedy=True, cutoff=0.5)
        variants = torch.tensor([[0.9, 0.09, 0.01], [0.99, 0.01, 1e-9]]).log()
        return Policy(steps, options, [processor]).choose(list(variants), "key")

    assert chosen(lambda ids, scores: scores.where(scores == scores.max(), -math.inf)) == 0
    assert chosen(lambda ids, scores: scores + torch.tensor([-math.inf, 0, 0])) == 1


@pytest.mark.parametrize(
    "truncation", [{"min_p": 0.5}, {"top_p": 0.7}, {"top_k": 2}, {"top_k": 0, "min_p": 0.5}]
)
def test_a_banned_token_has_no_say_in_truncation(truncation):
    policy = Policy((), Options(**{"temperature": 1.0, "top_p": 1.0, **truncation}))
    logprobs = torch.tensor([0.5, 0.3, 0.2]).log()
    draws = [policy.choose([logprobs], str(key), forbids=lambda t: t == 0) for key in range(2000)]
    assert set(draws) == {1, 2} and draws.count(1) / 2000 == pytest.approx(0.6, abs=0.03)
