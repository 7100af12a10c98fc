"""A PEFT adapter as the model, and the weights that it shares with its base."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import boolang
from boolang import ModelError, compile
from boolang.backends.hf import native
from boolang.backends.hf.layers import PackedLayer

from ...models import EOS, byte_tokenizer, tiny_model, uncached_logprobs

peft = pytest.importorskip("peft")
TEXT = [EOS, *b"some text"]


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def lora(**settings):
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False, **settings})


def train(base, folder, settings, tokenizer=None):
    """Saves an adapter, and returns its model."""
    model = stock(base)
    if tokenizer:
        model.resize_token_embeddings(len(tokenizer), 16, mean_resizing=False)
        tokenizer.save_pretrained(folder)
    model = peft.get_peft_model(model, settings)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def assert_runs_as(vm, model, directive=""):
    got = vm.logprobs(compile(directive + "some text"))
    assert_close(got, uncached_logprobs(model, TEXT)[: len(got)].log_softmax(-1), atol=1e-3, rtol=0)


def held(vm):
    """The distinct layers and parameters that the VM's models hold, with their sizes."""
    sizes = {}
    for model in (each.backend._model for each in vm._library._models.values()):
        layers = [module for module in model.modules() if isinstance(module, PackedLayer)]
        sizes |= {id(layer): layer.in_features * layer.out_features for layer in layers}
        sizes |= {weight.data_ptr(): weight.numel() for weight in model.parameters()}
    return sum(sizes.values())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    model = tiny_model("llama", tie_word_embeddings=True, attention_bias=True)
    model.bfloat16().save_pretrained(folder)  # as most are stored
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("main", ["base", "first"])
def test_a_base_and_its_adapters_hold_its_weights_once(base, tmp_path, main, kernel, monkeypatch):
    if not kernel:
        monkeypatch.setattr(native, "kernel", lambda: None)
    folders = {"base": base, "first": tmp_path / "first", "second": tmp_path / "second"}
    models = {name: train(base, folders[name], lora(r=1)) for name in ("first", "second")}
    models["base"] = stock(base)
    vm = boolang.VM(folders[main], device="cpu", models=folders)
    alone = held(vm)
    for _ in range(2):  # the second time, after the others have loaded
        for name, model in models.items():
            assert_runs_as(vm, model, f"\\[model {name}]")
    assert {each.backend.path for each in vm._library._models.values()} == {"trie"}
    assert held(vm) < 1.05 * alone


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        lambda: lora(bias="all"),
        lambda: lora(modules_to_save=["lm_head"]),
        lambda: lora(use_dora=True, target_modules=["q_proj", "embed_tokens"]),
        lambda: lora(init_lora_weights="olora"),
        lambda: peft.IA3Config(task_type="CAUSAL_LM"),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["biases", "own head", "DoRA", "OLoRA", "IA3", "prompt"],
)
def test_what_an_adapter_changes_is_not_shared(base, tmp_path, settings):
    adapted, plain = train(base, tmp_path, settings()), stock(base)
    for first, second in ((base, tmp_path), (tmp_path, base)):
        vm = boolang.VM(first, device="cpu", models={"tuned": tmp_path, "plain": base})
        vm._library.model(second, "the other")
        assert_runs_as(vm, adapted, "\\[model tuned]")
        assert_runs_as(vm, plain, "\\[model plain]")


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_brings_its_own_tokens(base, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model = train(base, tmp_path, lora(), tokenizer)
    vm = boolang.VM(tmp_path, device="cpu")
    assert vm.tokenizer.encode("<new>") == [len(tokenizer) - 1]
    assert_runs_as(vm, model)


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"base_model_name_or_path": "/no/such/folder"}, "base of the adapter.*/no/such/folder"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"task_type": "SEQ_CLS"}, "writes no text"),
        ({"r": 3}, "does not fit"),
        ({"target_modules": ["q_proj", "up_proj"]}, "does not fit"),
        ({"target_modules": ["c_attn"]}, "does not fit"),
    ],
)
def test_a_faulty_adapter_is_refused(base, tmp_path, changes, words):
    train(base, tmp_path, lora())
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelError, match=words):
        boolang.VM(tmp_path, device="cpu")


def test_an_adapter_needs_its_extra(base, tmp_path, monkeypatch):
    train(base, tmp_path, lora())
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(boolang.BoolangError, match=r"\[adapters\]"):
        boolang.VM(tmp_path, device="cpu")
