"""A PEFT adapter as the model, and the weights that it shares with its base."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import boolang
from boolang import ModelError, compile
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
    for model in (each.backend._model for each in vm._engine._models.values()):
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


@pytest.mark.parametrize("main", ["base", "first"])
def test_a_base_and_its_adapters_hold_its_weights_once(base, tmp_path, main, cpu_code):
    folders = {"base": base, "first": tmp_path / "first", "second": tmp_path / "second"}
    models = {name: train(base, folders[name], lora(r=1)) for name in ("first", "second")}
    models["base"] = stock(base)
    vm = boolang.VM(folders[main], device="cpu", models=folders)
    alone = held(vm)
    for _ in range(2):  # the second time, after the others have loaded
        for name, model in models.items():
            assert_runs_as(vm, model, f"\\[model {name}]")
    assert {each.backend.path for each in vm._engine._models.values()} == {"trie"}
    assert held(vm) < 1.05 * alone


def other(kind, **settings):
    return getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **settings)


ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "biases": lambda: lora(bias="all"),
    "LoRA's own biases": lambda: lora(lora_bias=True),
    "own head": lambda: lora(modules_to_save=["lm_head"]),
    "own embedding": lambda: lora(modules_to_save=["embed_tokens"]),
    "own tied embedding": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "on the embedding and head": lambda: lora(target_modules=["embed_tokens", "lm_head"]),
    "trainable tokens": lambda: lora(trainable_token_indices=[*b"some"]),
    "trainable tokens alone": lambda: other("TrainableTokens", token_indices=[*b"some"]),
    "on a parameter": lambda: lora(target_modules=[], target_parameters=["up_proj.weight"]),
    "repeated layers": lambda: lora(layer_replication=[(0, 2), (1, 2)]),
    "DoRA": lambda: lora(use_dora=True, target_modules=["q_proj", "embed_tokens", "lm_head"]),
    "OLoRA": lambda: lora(init_lora_weights="olora"),
    "activated LoRA": lambda: lora(alora_invocation_tokens=[*b"te"]),
    "IA3": lambda: other("IA3"),
    "prompt": lambda: other("PromptTuning", num_virtual_tokens=3),
    "prefix": lambda: other("PrefixTuning", num_virtual_tokens=3),
    "LoHa": lambda: other("LoHa", **ATTENTION),
    "LoKr": lambda: other("LoKr", **ATTENTION),
    "OFT": lambda: other("OFT", oft_block_size=4, **ATTENTION),
    "VeRA": lambda: other("Vera", r=4, **ATTENTION),
    "norms": lambda: other("LNTuning"),
}


def assert_runs_beside_its_base(base, folder, adapted, orders=2):
    plain = stock(base)
    for first, second in ((base, folder), (folder, base))[:orders]:
        vm = boolang.VM(first, device="cpu", models={"tuned": folder, "plain": base})
        vm._engine._model(second, "the other")
        assert_runs_as(vm, adapted, "\\[model tuned]")
        assert_runs_as(vm, plain, "\\[model plain]")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_adapter_gives_pefts_logits(base, tmp_path, kind, cpu_codes):
    adapted = train(base, tmp_path, KINDS[kind]())
    for code in cpu_codes():
        assert_runs_beside_its_base(base, tmp_path, adapted, orders=2 if code == "kernel" else 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"trainable_token_indices": [115]}])
def test_so_it_does_on_gpt2_whose_weights_are_transposed(tiny, tmp_path, settings, cpu_code):
    adapted = train(tiny, tmp_path, lora(target_modules=["c_attn", "c_proj"], **settings))
    assert_runs_beside_its_base(tiny, tmp_path, adapted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("kind", ["biases", "trainable tokens", "DoRA"])
def test_an_adapter_runs_beside_a_narrow_base(base, tmp_path, kind, dtype, cpu_code):
    torch.manual_seed(0)
    adapted = train(base, tmp_path, KINDS[kind]())
    vm = boolang.VM(base, device="cpu", dtype=dtype, models={"tuned": tmp_path})
    got = vm.logprobs(compile("\\[model tuned]some text"))
    expected = uncached_logprobs(adapted, TEXT)
    assert (got - expected).std() < 0.15 * (uncached_logprobs(stock(base), TEXT) - expected).std()


@pytest.mark.usefixtures("with_kernel")
def test_lora_on_int4_is_pefts_on_the_rounded_weights_and_on_those_stored(base, tmp_path):
    adapted = train(base, tmp_path, lora())
    first, second = (boolang.VM(tmp_path, device="cpu", dtype="int4") for _ in range(2))
    assert second.backend._model._boolang_mapped_bytes
    for name, layer in first.backend._model.named_modules():
        if isinstance(layer, PackedLayer):
            theirs = adapted.get_base_model().get_submodule(name)
            theirs.weight = torch.nn.Parameter(layer.unpack())
    assert_runs_as(first, adapted)
    assert_runs_as(second, adapted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", [{}, {"trainable_token_indices": [115, 259]}])
def test_an_adapter_brings_its_own_tokens(base, tmp_path, settings):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model = train(base, tmp_path, lora(**settings), tokenizer)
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
