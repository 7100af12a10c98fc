"""What a decoding step asks of a GPU, shown with none."""

import math

import pytest
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import boolang
from boolang import ModelError, Row, TransformersBackend, compile

from ..models import VOCABULARY, byte_tokenizer, tiny_model

pytestmark = pytest.mark.usefixtures("torch_only")
aten = torch.ops.aten
OPTIONS = [
    {"greedy": True},
    {"top_k": 0, "top_p": 0.9, "n": 5},
    {"cutoff": 0.1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "logit_bias": {7: 2}},
    {"regex": "[a-z]+"},
]


class Waits(TorchDispatchMode):
    """Notes the ops at which the host would wait for a GPU, which the meta device stands for.

    That device holds no values, so reads give made-up ones. Other reads, such as `nonzero`, raise.
    """

    def __init__(self):
        super().__init__()
        self.reads, self.others = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op in (aten.item.default, aten.is_nonzero.default) or op.overloadpacket is aten.to:
            with self:  # inference mode leaves them whole
                return op.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_there = any(each.is_meta for each in tensors)
        target = kwargs.get("device") if op is aten._to_copy.default else None
        if is_there and (op is aten._local_scalar_dense.default or str(target) == "cpu"):
            self.reads += 1
            return torch.full(args[0].shape, 100.0, dtype=args[0].dtype) if target else 1
        is_upload = str(target) == "meta" and not is_there and not kwargs.get("non_blocking")
        if is_upload or (is_there and any(each.is_cpu and each.ndim for each in tensors)):
            self.others.append(op)
        return op(*args, **kwargs)


class NoTensorFromAList(TorchFunctionMode):
    """Making one on a GPU waits too, and dispatches no op."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert function not in (torch.tensor, torch.Tensor.new_tensor) or result.is_cpu
        return result


@pytest.mark.parametrize(
    "family, options",
    [("gpt2", {}), ("qwen3", {}), ("gemma2", {}), *(("llama", each) for each in OPTIONS)],
)
def test_a_token_waits_for_the_device_once(family, options):
    model = tiny_model(family).to("meta")
    model.config.pad_token_id = None  # or GPT-2's own code reads its input back to look for it
    with Waits():
        backend = TransformersBackend(model, byte_tokenizer(), pack=False)
    vm, program = boolang.VM(backend), compile("a{b~cd}")
    assert backend.path == "trie"
    with Waits() as waits, NoTensorFromAList():
        samples = vm.generate(program, max_tokens=3, seed=0, speculate=False, **options)
    assert waits.others == []
    assert waits.reads == sum(len(sample.token_ids) for sample in samples) == 3 * len(samples)


def test_attention_has_a_form_that_cudas_efficient_kernel_takes(monkeypatch):
    model, calls = tiny_model("llama"), []
    assert model.config.num_key_value_heads < model.config.num_attention_heads
    backend, attend = (
        TransformersBackend(model, byte_tokenizer()),
        functional.scaled_dot_product_attention,
    )

    def noting(query, keys, values, mask, **more):
        assert not more.get("enable_gqa")
        assert query.shape[:2] == keys.shape[:2] == values.shape[:2]
        assert {each.stride(-1) for each in (query, keys, values, mask)} == {1}
        calls.append(keys.stride(1))
        return attend(query, keys, values, mask, **more)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", noting)
    backend.logits([Row((1, 2, 3), []), Row((1, 4), [])])
    assert calls == [0] * model.config.num_hidden_layers  # no head's keys are copied


@pytest.fixture
def leave_the_cpu(monkeypatch):
    """Has the code take its branches for a GPU, on the CPU's values."""
    return lambda: monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


def test_those_branches_draw_the_same_tokens(tiny, leave_the_cpu):
    vm, program = boolang.VM(tiny, device="cpu"), compile("a{b~cd}")

    def draw():
        return [vm.generate(program, max_tokens=8, seed=1, **options) for options in OPTIONS]

    expected = draw()
    leave_the_cpu()
    assert draw() == expected


@pytest.mark.parametrize("source", ["a|!", r"a~!\:auto", r"a&!\:0"])
@pytest.mark.parametrize(
    "options",
    [*OPTIONS, {"ban": ["x"]}, {"logits_processors": [lambda ids, scores: scores.nan_to_num()]}],
)
def test_they_report_nan_in_any_variant(source, options, leave_the_cpu):
    def logits(tokens):
        return torch.full((VOCABULARY,), math.nan if ord("!") in tokens else 0.0)

    vm = boolang.VM(boolang.FunctionBackend(logits, byte_tokenizer()))
    leave_the_cpu()
    with pytest.raises(ModelError, match="gave NaN"):
        vm.generate(compile(source), max_tokens=2, **options)
