"""What packing keeps, with the kernel and without."""

import pytest
import torch
from torch.testing import assert_close

from boolang import Row, TransformersBackend
from boolang.backends.hf import native
from boolang.backends.hf.layers import KernelLinear, PackedLayer

from ...models import byte_tokenizer, tiny_model, uncached_logprobs
from ..reference import check_against_passes

pytestmark = pytest.mark.usefixtures("cpu_code")


def check(backend, model, tolerance=1e-4):
    check_against_passes(backend, model, tolerance, steps=2)


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma2", "stablelm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_checkpoint_is_held_once_and_computed_in_float32(family, dtype, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True, hidden_size=96, head_dim=24)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    backend = TransformersBackend.from_pretrained(str(tmp_path), device="cpu")
    check(backend, model.float())
    if native.kernel():
        layers = [each for each in backend._model.modules() if isinstance(each, KernelLinear)]
        assert {layer.matrix.panels.dtype for layer in layers} == {dtype}
        assert not any("rebuilt" in vars(layer) for layer in backend._model.modules())
        assert backend._model.get_input_embeddings().matrix is backend._model.lm_head.matrix


@pytest.mark.parametrize("settings", [{}, {"hidden_act": "gelu"}])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_config_that_names_bfloat16_rounds_nothing(settings, stored, tmp_path):
    model = tiny_model("llama", **settings)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(stored)
    model.save_pretrained(tmp_path)
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    check(TransformersBackend.from_pretrained(str(tmp_path), device="cpu"), model.float())


@pytest.mark.parametrize("family", ["gpt2", "qwen2", "gemma2"])
def test_the_weights_are_copies(family):
    model = tiny_model(family)
    backend = TransformersBackend(model, byte_tokenizer())
    check(backend, model)  # the caller's are as they were
    for parameter in model.parameters():
        parameter.data.zero_()
    backend._runner.forget()
    check(backend, tiny_model(family))


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_the_models_own_forward_pass_still_runs_on_the_packed_layers(family):
    model = tiny_model(family)
    packed = TransformersBackend(model, byte_tokenizer())._model
    assert_close(uncached_logprobs(packed, range(9)), uncached_logprobs(model, range(9)))


def test_a_weight_is_rebuilt_only_when_its_values_are_used():
    model = tiny_model("llama")
    packed = TransformersBackend(model, byte_tokenizer(), dtype="bfloat16")._model
    layer = packed.model.layers[0].mlp.up_proj
    expected = model.model.layers[0].mlp.up_proj.weight.detach().bfloat16().float()
    assert isinstance(layer, PackedLayer)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((64, 32), torch.float32, "cpu")
    assert "rebuilt" not in vars(layer)
    assert torch.equal(torch.cat([weight, weight.T.T]), expected.repeat(2, 1))


@pytest.mark.parametrize("family", ["llama", "stablelm"])
def test_float32_widens_the_arithmetic_of_a_narrow_model(family):
    model = tiny_model(family).bfloat16()
    backend = TransformersBackend(model, byte_tokenizer(), dtype="float32")
    assert model.dtype is torch.bfloat16
    check(backend, model.float())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_logits_far_from_zero_stay_close_in_bfloat16(stored):
    model = tiny_model("gpt2", initializer_range=0.05, tie_word_embeddings=False)
    model.transformer.ln_f.bias.data[0] = 8
    model.lm_head.weight.data[:, 0] = -16  # as GPT-2's lie near -100
    backend = TransformersBackend(model.to(stored), byte_tokenizer(), dtype="bfloat16")
    check(backend, model.float(), tolerance=0.05)


@pytest.mark.parametrize(
    "family, stored", [("gpt2", "float32"), ("llama", "bfloat16"), ("gemma2", "float32")]
)
def test_an_int8_row_is_the_same_alone_or_in_a_batch(family, stored):
    model = tiny_model(family).to(getattr(torch, stored))
    backend = TransformersBackend(model, byte_tokenizer(), dtype="int8", cache_tokens=0)
    rows = [Row((first, 5, 6), []) for first in range(40)]
    together = backend.logits(rows).log_softmax(-1)
    backend.release(rows)
    alone = torch.cat([backend.logits([Row(row.prompt, [])]) for row in rows[:4]])
    assert_close(alone.log_softmax(-1), together[:4], atol=1e-4, rtol=0)
