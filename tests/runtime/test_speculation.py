"""Speculation saves passes and changes no token."""

import pytest
import torch

import boolang
from boolang import compile

from ..models import VOCABULARY, ToyBackend, byte_tokenizer, tiny_model, toy_backend, toy_logits

PAIR = compile("{the cat sat on the mat, and the cat ran. ~}the")


def copying(tokens):
    """Mostly what followed the last three tokens before, as a model that quotes does."""
    logits = toy_logits(tokens)
    for end in range(len(tokens) - 1, 2, -1):
        if tokens[end - 3 : end] == tokens[-3:]:
            logits[tokens[end]] += 24
            break
    return logits


class Caching(ToyBackend):
    caches_prefixes = full_precision = True


SETTINGS = [
    {"greedy": True},
    {"temperature": 1.3, "n": 2},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.2, "cutoff": 0.01},
    {"ban": ["mat", "ran"], "stop": "cat r"},
    {"ban": ["the mat", "at"], "ban_regex": "d t", "backtrack": True},
    {"regex": "[a-z ,.]{25}"},
    {"max_tokens": 7},
]


@pytest.mark.parametrize(
    "draft", [None, copying, toy_logits, lambda t: torch.zeros(VOCABULARY).log()]
)
@pytest.mark.parametrize("options", SETTINGS)
def test_no_token_changes(options, draft):
    vm = boolang.VM(Caching(copying), draft=draft and Caching(draft))
    for seed in range(3):
        given = {"max_tokens": 30, "seed": seed, "logprobs": 1, **options}
        on, off = (
            sorted((p.sample, i, p.token_id, p.logprob) for i, p in enumerate(sample))
            for speculate in (True, False)
            for sample in [
                [p for p in vm.stream(PAIR, speculate=speculate, **given) if not p.sample]
            ]
        )
        assert on == off
    assert not vm.backend.live and not (draft and vm._engine._draft.backend.live)


def passes(backend, draft=None, **options):
    boolang.VM(backend, draft=draft).generate(PAIR, greedy=True, max_tokens=40, **options)
    return backend.calls


def test_quoting_takes_fewer_passes():
    assert len(passes(Caching(copying))) < 20 < len(passes(Caching(copying), speculate=False))


def test_a_good_draft_model_takes_fewer_passes():
    assert len(passes(Caching(toy_logits), Caching(toy_logits))) < 16


@pytest.mark.parametrize(
    "backend, options",
    [(Caching(toy_logits), {}), (toy_backend(copying), {}), (Caching(copying), {"n": 8})],
)
def test_nothing_is_guessed_where_it_would_not_pay(backend, options):
    assert set(passes(backend, **options)) == {2 * options.get("n", 1)}


def test_in_lower_precision_it_waits_to_be_asked():
    rough = [Caching(copying), Caching(copying)]
    for backend in rough:
        backend.full_precision = False
    assert len(passes(rough[0])) == 40 > len(passes(rough[1], speculate=True))


def test_a_draft_that_cannot_help_is_not_silently_idle():
    with pytest.warns(boolang.BoolangWarning, match="draft model is not used"):
        passes(toy_backend(), toy_backend())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_real_cache_forgets_wrong_guesses(family):
    main, draft = (
        boolang.TransformersBackend(tiny_model(family, num_hidden_layers=n), byte_tokenizer())
        for n in (2, 1)
    )
    vm = boolang.VM(main, draft=draft)
    for options in ({"greedy": True}, {"seed": 0, "temperature": 0.3}):
        assert vm.generate(PAIR, **options) == vm.generate(PAIR, speculate=False, **options)
