"""Each way that a model can fail to load, and the backends that come from elsewhere."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from huggingface_hub import errors as hub_errors

import boolang
from boolang import ModelError, TransformersBackend, compile
from boolang.backends.hf import loading, sizing
from boolang.testing import check_backend

from ...models import EOS, byte_tokenizer, tiny_model, toy_logits, uncached_logprobs


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refused(model, *words, **options):
    with pytest.raises(ModelError) as caught:
        boolang.VM(model, device="cpu", **options)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    refused(folder, "damaged", "again")


@pytest.mark.parametrize(
    "names, words",
    [
        (["config.json"], "no config.json"),
        (["tokenizer.json", "tokenizer_config.json"], "tokenizer"),
    ],
)
def test_a_missing_file(folder, names, words):
    for name in names:
        (folder / name).unlink()
    refused(folder, words)


def test_a_weights_file_in_place_of_its_folder(folder):
    refused(folder / "model.safetensors", "give the folder")


@pytest.mark.parametrize(
    "family, words",
    [("bert", "fill"), ("vit", "does not turn text into text"), ("newest", "upgrade transformers")],
)
def test_a_wrong_kind_of_model(folder, family, words):
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    refused(folder, words)


def test_a_model_that_also_reads_images_runs_on_text(folder):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text = tiny_model("mistral").config.to_dict()
    config = transformers.Mistral3Config(
        text_config=text, vision_config={**vision, "num_attention_heads": 2}
    )
    model = transformers.Mistral3ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    logprobs = boolang.VM(folder, device="cpu").logprobs(compile("ab"))
    torch.testing.assert_close(logprobs, uncached_logprobs(model, [EOS, *b"ab"]))


def test_a_classifier_is_not_given_a_random_head(folder):
    config = tiny_model("llama").config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    refused(folder, "lm_head", "classifier")


def test_a_wrong_kind_of_model_handed_in():
    with pytest.raises(ModelError, match="AutoModelForCausalLM"):
        TransformersBackend(tiny_model().transformer, byte_tokenizer())
    with pytest.raises(ModelError, match="masked"):
        TransformersBackend(tiny_model("bert"), byte_tokenizer())


def test_a_gated_model(monkeypatch):
    def gated(*arguments, **options):
        raise OSError("no access") from hub_errors.GatedRepoError("403", response=Mock())

    monkeypatch.setattr(loading.AutoConfig, "from_pretrained", gated)
    refused("owner/model", "gated", "hf auth login")


def test_a_model_too_large_for_memory_is_refused_before_it_loads(folder):
    change_config(folder, n_embd=1 << 18)
    refused(folder, "GiB", "no precision fits")


@pytest.mark.parametrize(
    "family, gib, asked, hint",
    [
        ("llama", 12, None, "add --dtype int8, which needs 9.0"),
        ("llama", 7, "int8", "add --dtype int4, which needs 5.9"),
        ("stablelm", 7, None, "add --dtype int4, which needs 6.8"),  # its embedding is float32
        ("llama", 12, "bfloat16", "add --dtype int8"),
    ],
)
@pytest.mark.usefixtures("with_kernel")
@pytest.mark.skipif(sys.platform == "win32", reason="needs mapped checkpoints")
def test_the_refusal_names_the_precision_that_fits(tmp_path, monkeypatch, family, gib, asked, hint):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}  # of 8B
    sizes |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    transformers.AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sizing, "free_bytes", lambda *_, **__: gib << 30)
    refused(tmp_path, hint, dtype=asked)


@pytest.mark.parametrize("family", ["gemma2", "stablelm"])
@pytest.mark.parametrize("dtype", [None, torch.int8, torch.int4])
@pytest.mark.usefixtures("with_kernel")
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_matrices_stay_in_their_files_until_they_are_packed(tmp_path, family, dtype):
    tiny_model(family).bfloat16().save_pretrained(tmp_path, max_shard_size=30_000)
    byte_tokenizer().save_pretrained(tmp_path)
    change_config(tmp_path, dtype="float32")
    model, _ = loading.load_pretrained(str(tmp_path), torch.device("cpu"), dtype)
    maps = [each for each in Path("/proc/self/maps").read_text().splitlines() if ".safet" in each]
    spans = [range(*(int(end, 16) for end in each.split()[0].split("-"))) for each in maps]
    for tensor in *model.parameters(), *model.buffers():
        assert any(tensor.data_ptr() in span for span in spans) == (tensor.ndim == 2)
        assert tensor.dtype is (torch.bfloat16 if tensor.ndim == 2 else torch.float32)


def test_a_large_model_that_names_code_of_its_own_is_refused(folder):
    change_config(folder, n_embd=1 << 18, auto_map={"AutoModelForCausalLM": "own.Model"})
    refused(folder, "GiB")


@pytest.mark.parametrize(
    "settings, device, bits",
    [
        (None, "cpu", 16),
        ({"quant_method": "gptq", "bits": 3}, "cpu", 3),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "cuda", 8),
        (
            {"config_groups": {"all": {"weights": {"num_bits": 4}, "inputs": {"num_bits": 8}}}},
            "cpu",
            4,
        ),
        ({"quant_method": "fp8"}, "cuda", 8),
        ({"quant_method": "fp8"}, "cpu", 16),
    ],
)
def test_the_peak_counts_quantised_weights_at_their_width(settings, device, bits):
    with torch.device("meta"):
        outline = transformers.LlamaForCausalLM(transformers.LlamaConfig())  # Llama 2 7B
    outline.config.quantization_config = settings
    embedding, norms = 32_000 * 4096, 65 * 4096
    layers = 6_738_415_616 - 2 * embedding - norms
    peak = sizing.peak_bytes(outline, torch.bfloat16, torch.device(device))
    assert peak == layers * bits // 8 + 2 * (3 * embedding + norms)


def test_a_quantised_model_too_large_for_memory_is_refused(folder):
    change_config(folder, n_embd=1 << 18, quantization_config={"quant_method": "gptq", "bits": 4})
    refused(folder, "GiB")


def test_a_model_that_reads_both_ways_is_refused(folder):
    change_config(folder, is_causal=False)
    refused(folder, "is_causal=False")
    with pytest.raises(ModelError, match="is_causal=False"):
        TransformersBackend(tiny_model("llama", is_causal=False), byte_tokenizer())


def test_a_processors_chat_template_is_read(folder):
    (folder / "chat_template.jinja").unlink()
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = boolang.VM(folder, device="cpu").tokenizer
    assert tokenizer.render_chat([{"role": "user", "content": "Hi"}], False) == "[Hi]"


def test_gpu_layers_are_for_gguf_files(folder):
    with pytest.raises(boolang.OptionError, match="GGUF"):
        boolang.VM(folder, gpu_layers=3)


def test_running_out_of_memory():
    model = tiny_model()
    model.transformer.register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ModelError, match="ran out of memory"):
        boolang.VM(TransformersBackend(model, byte_tokenizer())).logprobs(compile("a"))


def test_remote_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config): model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    change_config(folder, model_type="own", auto_map=classes)
    refused(folder, "--trust-remote-code")
    assert not ran.exists()
    vm = boolang.VM(folder, device="cpu", trust_remote_code=True)
    assert vm.backend.path == "trie"
    assert len(vm.generate(compile("a~b"), max_tokens=2, greedy=True)[0].token_ids) == 2


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.tolist, torch.Tensor.numpy])
def test_a_function_is_a_backend(convert):
    backend = boolang.FunctionBackend(lambda ids: convert(toy_logits(ids)), byte_tokenizer())
    check_backend(backend, lambda row: toy_logits(row.tokens))


def test_a_function_that_returns_every_position_is_told_so():
    backend = boolang.FunctionBackend(lambda ids: torch.zeros(1, len(ids), 9), byte_tokenizer())
    with pytest.raises(ModelError, match="next token"):
        boolang.VM(backend).logprobs(compile("a"))


def test_another_package_adds_a_backend(tmp_path, monkeypatch, tiny):
    (tmp_path / "toy_plugin.py").write_text(
        "from tests.models import toy_backend\n"
        "def load(name, **options): return toy_backend() if name.startswith('toy:') else None\n"
    )
    record = tmp_path / "toy_plugin-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: toy-plugin\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[boolang.backends]\ntoy = toy_plugin:load\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(boolang.VM("toy:any").backend).__name__ == "ToyBackend"
    assert isinstance(boolang.VM(tiny).backend, TransformersBackend)
