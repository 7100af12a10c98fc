"""The backend contract, and the fast path's own tricks, on tiny models."""

import runpy

import pytest
import torch
from torch.testing import assert_close

import boolang
from boolang import Row, TransformersBackend, compile
from boolang.backends.hf import trie_runner
from boolang.testing import check_backend

from ..models import EOS, byte_tokenizer, tiny_model, toy_backend, uncached_logprobs
from ..paths import ROOT
from .reference import check_against_passes


def reference(model):
    return lambda row: uncached_logprobs(model, row.tokens)


def test_the_example_backend_keeps_the_contract(tiny):
    example = runpy.run_path(ROOT / "examples" / "own_backend.py")
    backend = example["PlainBackend"](tiny)
    check_backend(backend, reference(backend.model))
    program, options = compile("a{b~c}"), {"n": 2, "max_tokens": 8, "seed": 1}
    ours = boolang.VM(tiny, device="cpu")
    assert boolang.VM(backend).generate(program, **options) == ours.generate(program, **options)


def test_the_contract_catches_a_backend_whose_rows_affect_each_other():
    backend = toy_backend()
    honest = backend.logits
    backend.logits = lambda rows: honest(rows) + 0.01 * honest(rows[:1])
    with pytest.raises(AssertionError, match="two samples"):
        check_backend(backend)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_narrow_weights_stay_close(family, dtype, cpu_code):
    model = tiny_model(family, initializer_range=0.05)
    backend = TransformersBackend(model, byte_tokenizer(), dtype=dtype)
    check_against_passes(backend, model, tolerance=0.03)


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_many_rows_over_several_passes_and_a_growing_cache(family, cpu_code):
    model = tiny_model(family, sliding_window=40) if family == "mistral" else tiny_model(family)
    backend = TransformersBackend(model, byte_tokenizer(), cache_tokens=50)
    draw = torch.Generator().manual_seed(0)

    def tokens(count):
        return torch.randint(256, (count,), generator=draw).tolist()

    for _ in range(2):  # the second round takes the slots that the first left
        shared = tokens(30)
        rows = [Row((*shared[: i % 2 * 30], *tokens(1 + i * 2)), []) for i in range(60)]
        for _ in range(3):
            for row in rows:
                row.output.extend(tokens(1))
            logits = backend.logits(rows)
        expected = torch.stack([reference(model)(row) for row in rows])
        assert_close(logits.log_softmax(-1), expected, atol=1e-3, rtol=0)
        backend.release(rows)


def test_an_interrupted_pass_leaves_nothing_stale(monkeypatch):
    model = tiny_model()
    vm = boolang.VM(TransformersBackend(model, byte_tokenizer()))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trie_runner, "chunked", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        vm.logprobs(compile("abc"))
    assert_close(vm.logprobs(compile("abc")), uncached_logprobs(model, [EOS, *b"abc"]))


def test_a_callers_hooks_still_run():
    model = tiny_model()
    model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda module, inputs, output: output * 3)
    check_against_passes(TransformersBackend(model, byte_tokenizer()), model)
