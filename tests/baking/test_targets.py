"""What the teacher hands over: the distribution that it really draws from."""

from collections import Counter

import pytest
import torch

import boolang
from boolang.bytecode.request import Request
from boolang.vm import engine_of

from ..models import VOCABULARY, toy_backend


def taught(vm, source, **options):
    request = Request.of(boolang.compile(source), None, None, options, targets=32)
    (job,) = vm.run([engine_of(vm).generation(request)])
    assert not job.error
    return job.take_pieces()


def shares(piece):
    return dict(zip(piece._target.tokens, piece._target.probabilities, strict=True))


def letters(**chances):
    probabilities = torch.zeros(VOCABULARY)
    for letter, chance in chances.items():
        probabilities[ord(letter.replace("_", " "))] = chance
    return probabilities.log()


def test_a_target_is_what_samples_come_from_with_calibration_cutoff_and_bias(toy):
    options = {"cutoff": 0.2, "logit_bias": {"24": 1}, "temperature": 1, "top_k": 0, "top_p": 1}
    pieces = taught(toy, r"a{b&c~d\:0.5}", n=1500, max_tokens=1, seed=0, **options)
    drawn, target = Counter(piece.token_id for piece in pieces), shares(pieces[0])
    assert drawn.keys() <= target.keys() and 1 < len(target) < 32
    assert {token: drawn[token] / 1500 for token in target} == pytest.approx(target, abs=0.03)


def test_the_tokens_that_are_not_listed_keep_their_share(toy):
    (piece,) = taught(toy, "a", max_tokens=1)
    top = toy.logprobs(boolang.compile("a")).exp().topk(32)
    assert piece._target.tokens == top.indices.tolist()
    assert piece._target.probabilities == pytest.approx(top.values.tolist(), abs=1e-6)


@pytest.mark.parametrize("backtrack", [False, True])
def test_a_banned_token_has_no_share_even_where_it_was_not_drawn(backtrack):
    vm = boolang.VM(toy_backend(lambda tokens: letters(x=0.2, y=0.6, z=0.2)))
    for piece in taught(vm, "a", ban=["x*"], backtrack=backtrack, n=20, max_tokens=1, seed=0):
        assert shares(piece) == pytest.approx({ord("x"): 0, ord("y"): 0.75, ord("z"): 0.25})


def test_the_token_that_began_a_phrase_that_was_taken_back_is_refused():
    after = {"n": letters(o=1), "o": letters(_=1), "y": letters(_=1)}
    vm = boolang.VM(toy_backend(lambda t: after.get(chr(t[-1]), letters(n=0.9, y=0.1))))
    first, second = taught(vm, "a", ban=["no"], backtrack=True, greedy=True, max_tokens=2)
    assert (first, first._target.refused, second._target.refused) == ("y", [ord("n")], [])
    assert shares(first) == {ord("n"): 0, ord("y"): 1}
