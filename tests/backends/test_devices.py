"""What a GPU runs. Each test also runs on the CPU, with the native kernel off."""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import boolang
from boolang import BoolangWarning, Row, TransformersBackend, compile
from boolang.backends import devices
from boolang.backends.hf import sizing

from ..models import EOS, byte_tokenizer, tiny_folder, tiny_model, uncached_logprobs
from .reference import check_against_passes

TOLERANCES = {"float32": 1e-3, "float16": 0.1, "bfloat16": 0.4}  # in log-probability
CUDA, GIB = torch.device("cuda"), 1 << 30


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("torch_only")
        return torch.device("cpu")
    if not torch.accelerator.is_available():
        pytest.skip("needs a GPU")
    return torch.accelerator.current_accelerator()


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma2"])
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_contract(device, family, pack, dtype):
    model = tiny_model(family)
    there = copy.deepcopy(model).to(device, getattr(torch, dtype))
    backend = TransformersBackend(there, byte_tokenizer(), pack=pack)
    check_against_passes(backend, model, TOLERANCES[dtype], steps=2)


def test_the_default_is_float32_where_it_fits(device, tiny):
    vm, program = boolang.VM(tiny, device=device), compile("a{b~c}")
    assert vm.backend.logits([Row((1,), [])]).dtype is torch.float32
    expected = boolang.VM(tiny, device="cpu").logprobs(program)
    assert_close(vm.logprobs(program).cpu(), expected, atol=1e-3, rtol=0)
    assert len(vm.generate(program, n=20, max_tokens=5, repetition_penalty=1.2, cutoff=0.1)) == 20


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_an_adapter_beside_its_base(device, dtype, tmp_path):
    peft = pytest.importorskip("peft")
    base = tiny_folder(tmp_path / "base", "llama")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).eval()
    adapted.save_pretrained(tmp_path / "lora")
    vm = boolang.VM(base, device=device, dtype=dtype, models={"t": tmp_path / "lora"})
    for source, model in (("text", tiny_model("llama")), (r"\[model t]text", adapted)):
        expected = uncached_logprobs(model, [EOS, *b"text"])
        assert_close(vm.logprobs(compile(source)).cpu(), expected, atol=TOLERANCES[dtype], rtol=0)


def test_a_judge(device, tiny, tmp_path):
    config = tiny_model(id2label={0: "SAD", 1: "GLAD"}).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    judged, options = compile(r"a&\[judge mood GLAD]"), {"models": {"mood": tmp_path}}
    vm = boolang.VM(tiny, device=device, **options)
    got = vm.logprobs(judged).cpu()
    assert_close(got, boolang.VM(tiny, device="cpu", **options).logprobs(judged), atol=1e-3, rtol=0)
    assert not torch.allclose(got, vm.logprobs(compile("a")).cpu(), atol=1e-2)


@pytest.fixture
def card(monkeypatch):
    """Describes a CUDA card, and gives the default precision on it of a model of 4 GiB."""

    def default_dtype(free, has_bfloat16, cards=1, **keys):
        def is_supported(including_emulation=True):
            return has_bfloat16 or including_emulation

        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", is_supported)
        monkeypatch.setattr(sizing, "free_bytes", lambda device: free * GIB)
        with torch.device("meta"):
            outline = tiny_model(hidden_size=2048, num_hidden_layers=21)
        vars(outline.config).update(keys)
        return sizing.default_dtype("the model", outline, [CUDA] * cards)

    return default_dtype


@pytest.mark.filterwarnings("error::boolang.BoolangWarning")
def test_float32_is_chosen_with_no_note_if_the_cards_have_room(card):
    assert card(free=6, has_bfloat16=True) is torch.float32
    assert card(free=3, has_bfloat16=True, cards=2) is torch.float32


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_otherwise_a_type_that_is_not_emulated_is_chosen_with_a_note(card, dtype):
    with pytest.warns(BoolangWarning, match=f"runs in {dtype}: float32 would take 4.0 of the 5.0"):
        assert card(free=5, has_bfloat16=dtype == "bfloat16") is getattr(torch, dtype)
    with pytest.warns(BoolangWarning, match="quantised"):
        card(free=80, has_bfloat16=True, quantization_config={"bits": 4})


@pytest.mark.parametrize("version, dtype", [(13, torch.float16), (14, torch.bfloat16)])
def test_a_mac_has_bfloat16_from_macos_14(version, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, _: version >= major)
    assert devices.half_dtype(torch.device("mps")) is dtype


def test_a_model_is_sized_on_any_device_but_the_cpu(tiny, monkeypatch):
    from boolang.backends.hf.loading import load_pretrained
    from boolang.masked.model import _Loader

    meta = torch.device("meta")
    roomy, _ = load_pretrained(tiny, meta, None)
    monkeypatch.setattr(sizing, "_FLOAT32_SHARE", 0)
    for loader in None, _Loader():
        with pytest.warns(BoolangWarning, match="runs in bfloat16"):
            assert load_pretrained(tiny, meta, None, model_class=loader)[0].dtype is torch.bfloat16
    assert roomy.dtype is load_pretrained(tiny, meta, None, peers=[roomy])[0].dtype is torch.float32


FORK = """
import os, signal, sys, torch, boolang
torch.set_num_threads(2)
vm, program = boolang.VM(sys.argv[1], device="cpu"), boolang.compile("a{b~c}")

def run():
    torch.ones(1 << 20).sum()
    return vm.generate(program, max_tokens=5, seed=0)[0].token_ids, torch.get_num_threads()

before = run()
if not os.fork():
    signal.alarm(60)  # ends a child that hangs
    os._exit(run() != before)
assert os.wait()[1] == 0 and run() == before
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_after_a_run_on_two_threads_gives_the_same_tokens(tiny):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", FORK, tiny], env=environment).returncode == 0
