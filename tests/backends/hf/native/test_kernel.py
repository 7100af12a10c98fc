"""The kernel against torch, on sizes that fit no vector. Each build that runs here is tested."""

import copy
import os
import sys
import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from boolang import BoolangWarning, OptionError, Row, TransformersBackend
from boolang.backends.hf import native
from boolang.backends.hf.layers import Int8Linear, KernelLinear
from boolang.backends.hf.native.matrix import Arena, Matrix, narrowest_exact_type
from boolang.backends.hf.native.runner import NativeRunner

from ....models import byte_tokenizer, tiny_model, uncached_logprobs
from ...reference import check_against_passes

ROUNDING = {torch.int8: 0.02, torch.int4: 0.2}  # the most, of any row's length
ODD = {"hidden_size": 42, "num_attention_heads": 3}
LLAMA = {"hidden_size": 42, "num_attention_heads": 6, "intermediate_size": 53, "head_dim": 10}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA = LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 37}
GEMMA |= {"query_pre_attn_scalar": 7, "attn_implementation": "eager"}  # or it caps nothing
MODELS = {
    "gpt2": ODD | {"n_inner": 37},
    "llama": LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": LLAMA | {"sliding_window": 37, "num_key_value_heads": 1, "head_dim": 76},
    "qwen2": LLAMA | {"rope_parameters": YARN | {"rope_theta": 1e4}},
    "qwen3": LLAMA | {"num_key_value_heads": 6},
    "smollm3": LLAMA | {"no_rope_layers": [0, 1]},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA,
    "phi3": LLAMA | {"partial_rotary_factor": 0.6},
    "granite": LLAMA | dict.fromkeys(["residual_multiplier", "logits_scaling"], 0.7),
    "olmo2": LLAMA,
}


def builds_that_run_here():
    is_built = isinstance(native._choose("generic"), native.Kernel)
    return native.usable_builds() if is_built else ["generic"]


@pytest.fixture(params=builds_that_run_here())
def kernel(request, monkeypatch):
    monkeypatch.setenv(native.SETTING, request.param)
    if not native.kernel():
        pytest.skip(native.describe())
    assert native.kernel().name == request.param
    return native.kernel()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def odd_model(family):
    """Its norms and biases are random too, where a new model's are ones and zeros."""
    model = tiny_model(family, **MODELS[family])
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, *ROUNDING])
def test_products(kernel, dtype):
    torch.manual_seed(0)
    for outputs, inputs in (1, 1), (33, 7), (150, 131), (17, 3001), (700, 960):
        weight = torch.randn(outputs, inputs) * torch.logspace(-6, 0, inputs)  # subnormals too
        matrix, bias = Matrix(kernel, weight, dtype, Arena()), torch.randn(outputs)
        stored = matrix.rows(torch.arange(outputs))
        transposed = Matrix(kernel, weight.t().contiguous().t(), dtype, Arena())  # as GPT-2's are
        assert torch.equal(transposed.rows(torch.arange(outputs)), stored)
        if dtype in ROUNDING:
            assert ((stored - weight).norm(dim=1) < ROUNDING[dtype] * weight.norm(dim=1)).all()
        else:
            assert torch.equal(stored, weight.to(dtype).float())
        for rows in *range(15), 17, 25, 131, 200:
            x = torch.randn(rows, inputs)
            expected = x.double() @ stored.double().T + bias
            assert_close(matrix.multiply(x, bias), expected.float(), atol=5e-5, rtol=0)


def test_int4_loses_less_than_q4_0_does(kernel):
    """On normal weights, where Q4_0 does best, and in 4.19 bits a weight against its 4.5."""
    weight = torch.randn(200, 2048, generator=torch.Generator().manual_seed(0))
    matrix, blocks = Matrix(kernel, weight, torch.int4, Arena()), weight.view(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    theirs = ((blocks / step).round().clamp(-8, 7) * step - blocks).square().mean()
    assert (matrix.rows(torch.arange(200)) - weight).square().mean() < 0.95 * theirs
    assert 8 * (matrix.panels.nbytes + matrix.scales.nbytes) == 4.1875 * 224 * 2048


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_an_int4_pass_is_torchs_on_the_rounded_weights(kernel, family):
    model = tiny_model(family, hidden_size=96, intermediate_size=1120, initializer_range=0.05)
    backend = TransformersBackend(model, byte_tokenizer(), dtype="int4")
    exact = uncached_logprobs(model, range(9))
    for name, layer in backend._model.named_modules():
        if isinstance(layer, KernelLinear):
            assert layer.matrix.dtype is (torch.int8 if name == "lm_head" else torch.int4)
            model.get_submodule(name).weight.data = layer.unpack()
    assert (uncached_logprobs(model, range(9)) - exact).abs().max() > 0.1
    check_against_passes(backend, model, 0.06, steps=2)  # its inputs are rounded to eight bits


def test_int4_suits_the_first_inputs_that_it_sees(kernel):
    torch.manual_seed(0)
    weight, x = torch.randn(64, 512), torch.randn(2, 100, 512)
    weight[:, 5] /= 50
    x[..., 5] *= 50
    matrix, exact = Matrix(kernel, weight, torch.int4, Arena()), x[1] @ weight.T
    matrix.multiply(x[0])
    error = matrix.multiply(x[1]) - exact
    assert error.norm() < 0.1 * exact.norm()  # rotation alone would leave 0.2


@pytest.mark.parametrize("family", MODELS)
def test_passes(kernel, family):
    model = odd_model(family)
    backend = TransformersBackend(model, byte_tokenizer())
    assert isinstance(backend._runner, NativeRunner)
    check_against_passes(backend, model, 2e-4, steps=2)
    tokens = torch.randint(256, (4, 170), generator=torch.Generator().manual_seed(0))
    tokens[1, :90] = tokens[0, :90]
    rows = [Row(tuple(row[:1]), row[1:]) for row in tokens.tolist()]  # more than one pass
    with torch.no_grad():
        expected = model(tokens).logits[:, -70:].flatten(0, 1).log_softmax(-1)
    assert_close(backend.last_logits(rows, [70] * 4).log_softmax(-1), expected, atol=3e-4, rtol=0)


def test_a_pass_whose_matrices_differ_in_type(kernel):
    model = odd_model("llama")
    for index, layer in enumerate(each for each in model.modules() if type(each) is nn.Linear):
        narrow = (torch.bfloat16, torch.float32, torch.float16)[index % 3]
        layer.weight.data = layer.weight.data.to(narrow).float()
    check_against_passes(TransformersBackend(model, byte_tokenizer()), model, 2e-4, steps=2)


def test_one_large_input_does_not_spoil_the_rounding_of_the_rest(kernel):
    """Against weights alone in int8, with a scale for each output, as torch runs them."""
    model = tiny_model("llama", hidden_size=576, intermediate_size=700, initializer_range=0.03)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[5] = 30
    tokens, rounded = torch.arange(40), copy.deepcopy(model)
    for layer in rounded.modules():
        if type(layer) is nn.Linear:
            layer.weight.data = Int8Linear(layer.weight.data, None).unpack()
    backend = TransformersBackend(model, byte_tokenizer(), dtype="int8")
    ours = backend.last_logits([Row((0,), tokens[1:].tolist())], [40]).log_softmax(-1)
    with torch.no_grad():
        exact, theirs = (each(tokens[None]).logits[0].log_softmax(-1) for each in (model, rounded))
    assert 0 < (ours - exact).square().mean() < 1.5 * (theirs - exact).square().mean()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
def test_a_rows_logits_are_the_same_bits_in_any_company_and_on_any_threads(kernel, threads, dtype):
    model = tiny_model("llama", **LLAMA | {"intermediate_size": 600})
    row = Row(tuple(range(140)), [])
    threads(1)
    alone = TransformersBackend(model, byte_tokenizer(), dtype=dtype).logits([row])[0]
    threads(3)
    backend = TransformersBackend(model, byte_tokenizer(), dtype=dtype)
    for length in 41, 42, 44, 47, 54:
        backend.logits([Row(row.prompt[:length], [])])
    others = [Row((*row.prompt[: 7 * i], *range(200, 210)), []) for i in range(20)]
    assert torch.equal(backend.logits([*others, row])[-1], alone)


def test_wrong_shapes_and_indices_never_reach_the_kernel(kernel):
    matrix = Matrix(kernel, torch.ones(5, 3), torch.float32, Arena())
    with pytest.raises(ValueError, match="expected"):
        matrix.multiply(torch.ones(2, 4))
    with pytest.raises(ValueError, match="bias"):
        matrix.multiply(torch.ones(2, 3), torch.ones(4))
    for index in -1, 5:
        with pytest.raises(IndexError):
            matrix.rows(torch.tensor([index]))
    backend = TransformersBackend(tiny_model(), byte_tokenizer())
    for prompt in (259,), (-1,), (1,) * 257:
        with pytest.raises(IndexError):
            backend.logits([Row(prompt, [])])
    model = tiny_model("llama")
    model.model.layers[1].mlp.down_proj = torch.nn.Linear(63, 32)
    with pytest.raises(ValueError, match="config"):
        TransformersBackend(model, byte_tokenizer())


def test_weights_are_narrowed_only_when_nothing_is_lost():
    weight = torch.randn(3000, 200)
    for dtype in torch.bfloat16, torch.float16:
        narrow = weight.to(dtype).float()
        assert narrowest_exact_type(narrow) is dtype
        narrow[-1, -1] = 1 / 3
        assert narrowest_exact_type(narrow) is torch.float32


def test_two_threads_may_call_at_once(kernel):
    matrix, x = Matrix(kernel, torch.randn(99, 300), torch.float32, Arena()), torch.randn(2, 7, 300)
    results = [[], []]

    def work(i):
        results[i] += [matrix.multiply(x[i]) for _ in range(20)]

    workers = [threading.Thread(target=work, args=(i,)) for i in range(2)]
    for action in "start", "join":
        for worker in workers:
            getattr(worker, action)()
    for i in range(2):
        assert torch.equal(torch.stack(results[i]), matrix.multiply(x[i]).expand(20, -1, -1))


def test_the_setting_chooses_the_path_and_a_missing_kernel_is_not_silent(monkeypatch, recwarn):
    monkeypatch.setenv(native.SETTING, "off")
    assert native.describe() == "no native kernel: BOOLANG_KERNEL is off"
    backend = TransformersBackend(tiny_model(), byte_tokenizer())
    assert not isinstance(backend._runner, NativeRunner)
    assert not [each for each in recwarn if each.category is BoolangWarning]
    with pytest.raises(OptionError, match="int4 runs only on the native kernel"):
        TransformersBackend(tiny_model(), byte_tokenizer(), dtype="int4")
    monkeypatch.setenv(native.SETTING, "avx")
    with pytest.raises(OptionError, match="avx2"):
        native.describe()
    monkeypatch.setattr(native, "_find", lambda: "it was not built")
    with pytest.warns(BoolangWarning, match="it was not built"):
        TransformersBackend(tiny_model(), byte_tokenizer())


@pytest.mark.parametrize("fault", ["damaged", "stale"])
@pytest.mark.parametrize("broken", [0, -1])
def test_a_build_that_does_not_load_gives_way_to_the_next(monkeypatch, tmp_path, fault, broken):
    builds, path = native.usable_builds(), native._path
    if len(builds) < 2:
        pytest.skip("needs two builds")
    name, bad = builds.pop(broken), tmp_path / "kernel.so"
    crc = native.source_crc().to_bytes(4, "little")
    bad.write_bytes(path(name).read_bytes().replace(crc, b"old!") if fault == "stale" else b"")
    monkeypatch.setattr(native, "_path", lambda build: bad if build == name else path(build))
    assert native._choose.__wrapped__("amx").name == builds[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_runs_on_torchs_own_threads(kernel, threads):
    """A second pool would spin on the cores while the first one works."""
    matrix = Matrix(kernel, torch.ones(640, 3), torch.float32, Arena())
    threads(5)
    torch.ones(1 << 20).sum()
    before = set(os.listdir("/proc/self/task"))
    assert torch.equal(matrix.multiply(torch.ones(150, 3)), torch.full((150, 640), 3.0))
    assert set(os.listdir("/proc/self/task")) <= before
