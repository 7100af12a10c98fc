"""bake's GGUF files in llama.cpp, against those of llama.cpp's own converter and against PEFT."""

import pytest
import torch
import transformers
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

import boolang

from ..models import SMOL, byte_tokenizer, tiny_model

llama_cpp = pytest.importorskip("llama_cpp")
gguf = pytest.importorskip("gguf")
peft = pytest.importorskip("peft")
pytest.importorskip("sentencepiece")

from boolang.baking import gguf_families, gguf_files, gguf_vocabulary  # noqa: E402
from boolang.baking.gguf_vocabulary import Vocabulary  # noqa: E402
from boolang.baking.plan import GGUF_TYPES  # noqa: E402

from . import engines  # noqa: E402
from .checkpoints import TEXT, checkpoint  # noqa: E402

TOLERANCE = 3e-2  # llama.cpp's attention is in half precision
SAMPLER = {"order": "temperature", "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
LLAMA, GEMMA = "LlamaTokenizer", "GemmaTokenizer"
WINDOW = {"sliding_window": 8, "query_pre_attn_scalar": 8}


def rope(kind, **values):
    usual = {"rope_type": kind, "rope_theta": 500.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": usual | values}


FACTORS = {"long_factor": [1.0, 3.0], "short_factor": [1.0, 3.0], "partial_rotary_factor": 0.5}
SCALES = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
CASES = {
    "gemma": ("gemma", GEMMA, {}),
    "gemma2": ("gemma2", GEMMA, WINDOW | {"attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", GEMMA, WINDOW | {"num_hidden_layers": 6}),
    "granite": ("granite", LLAMA, SCALES | {"logits_scaling": 2.0}),
    "llama": ("llama", SMOL, {"tie_word_embeddings": True, "attention_bias": True}),
    "llama3": ("llama", LLAMA, rope("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4)),
    "linear": ("llama", LLAMA, {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", LLAMA, {"head_dim": 16}),
    "olmo2": ("olmo2", SMOL, {}),
    "phi3": ("phi3", LLAMA, {}),
    "longrope": (
        "phi3",
        LLAMA,
        rope("longrope", **FACTORS) | {"original_max_position_embeddings": 64},
    ),
    "qwen2": ("qwen2", LLAMA, {}),
    "yarn": ("qwen3", LLAMA, rope("yarn", factor=32.0)),
    "qwen3": ("qwen3", LLAMA, {"head_dim": 16}),
    "smollm3": ("smollm3", LLAMA, {"num_hidden_layers": 4}),
}


def adapt(model, folder):
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def write(model, tokenizer, folder, precision="F32"):
    parts = gguf_files.Adapter(folder), Vocabulary(tokenizer), folder / "model.gguf", precision
    opening = tokenizer.decode(tokenizer.encode("a"))
    gguf_files.write_model(model, *parts, "{{ messages }}", opening, SAMPLER)
    return folder / "model.gguf"


def run(path, text=TEXT, **settings):
    """The text's tokens, and the logits after each."""
    settings |= {"logits_all": True, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    engine = llama_cpp.Llama(str(path), n_ctx=256, **settings)
    engine.eval(tokens := engine.tokenize(text.encode(), special=True))
    return tokens, torch.tensor(engine.scores[: len(tokens)])


@torch.no_grad()
def logits_of(model, tokens):
    return model(input_ids=torch.tensor([tokens])).logits[0]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    engines.llama_cpp_source()
    root = tmp_path_factory.mktemp("families")
    # The converter names a model after its folder, and llama.cpp acts on some names.
    folders = {
        name: checkpoint(root / str(number), family, tokenizer, **settings)
        for number, (name, (family, tokenizer, settings)) in enumerate(CASES.items())
    }
    vm, rows = boolang.VM(folders["mistral"]), [{"input": f"row {n}"} for n in range(30)]
    program = boolang.compile(r"\@system Help.{~ No.}")
    boolang.bake(vm, program, rows, root / "calm", max_tokens=1, merge=True, gguf_type="F32")
    engines.convert([*folders.values(), root / "calm/merged"])
    return folders | {"baked": root / "calm"}


def test_every_listed_family_is_compared():
    assert {family for family, *_ in CASES.values()} == set(gguf_families.ARCHITECTURES)


@pytest.mark.parametrize("name", CASES)
def test_the_file_has_the_tokens_and_logits_of_the_converters(converted, name, tmp_path):
    folder, text = converted[name], f"{TEXT}<|im_end|>\nYes"
    base, other = (AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    kind = getattr(transformers, CASES[name][1], AutoTokenizer)  # for qwen2, Auto would ignore it
    tokenizer, adapted = kind.from_pretrained(folder), adapt(other, tmp_path)
    assert gguf_families.is_known(base.config) and Vocabulary(tokenizer).is_known
    adapter = gguf_files.Adapter(tmp_path)
    gguf_files.write_adapter(adapter, base.config, tmp_path / "adapter.gguf")

    tokens, ours = run(write(base, tokenizer, tmp_path), text)
    their_tokens, theirs = run(folder / "theirs.gguf", text, lora_path=f"{tmp_path}/adapter.gguf")
    assert tokens == their_tokens == tokenizer.encode(text)
    torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(ours, logits_of(adapted, tokens), atol=3 * TOLERANCE, rtol=0)
    assert (ours - logits_of(base, tokens)).abs().max() > 10 * TOLERANCE

    gguf_files.read_weights(tmp_path / "model.gguf", base)
    torch.testing.assert_close(
        logits_of(base, tokens), logits_of(adapted, tokens), atol=1e-3, rtol=0
    )


def test_the_converter_takes_the_merged_folder_of_a_sentencepiece_model(converted):
    ours, theirs = (run(converted["baked"] / each) for each in ("model.gguf", "merged/theirs.gguf"))
    assert ours[0] == theirs[0][1:]  # this template has no start token, and only ours knows
    model = AutoModelForCausalLM.from_pretrained(converted["baked"] / "merged")
    for tokens, logits in ours, theirs:
        torch.testing.assert_close(logits, logits_of(model, tokens), atol=3 * TOLERANCE, rtol=0)


@pytest.mark.parametrize("precision", [each for each in GGUF_TYPES if each != "none"])
def test_what_is_measured_has_the_rounding_of_the_file(precision, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_files, "_CHUNK_VALUES", 400)
    sizes = {"intermediate_size": 48}  # no whole number of blocks
    model, adapted = tiny_model("llama", **sizes), adapt(tiny_model("llama", **sizes), tmp_path)
    tokens, logits = run(path := write(model, byte_tokenizer(), tmp_path, precision))
    stored = gguf.GGUFReader(path).tensors
    assert precision in {tensor.tensor_type.name for tensor in stored}
    assert gguf_files.model_bytes(model, precision) == sum(tensor.n_bytes for tensor in stored)
    gguf_files.read_weights(path, model)
    measured, exact = ((logits - logits_of(m, tokens)).abs().mean() for m in (model, adapted))
    assert measured < TOLERANCE and (precision[:2] not in ("Q4", "Q5") or 2 * measured < exact)


@pytest.mark.parametrize("steps", [each for each in gguf_vocabulary._SPLITS if len(each[0]) > 20])
def test_each_pattern_is_the_one_that_llama_cpp_has_under_its_name(steps, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    cuts = [pre_tokenizers.Split(Regex(steps[0]), "isolated"), bytes_only]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    sizes = {"vocab_size": len(tokenizer)}
    adapt(tiny_model("llama", **sizes), tmp_path)
    text = f"{TEXT} JavaScript's (it);\n// x"
    tokens, _ = run(write(tiny_model("llama", **sizes), tokenizer, tmp_path), text)
    assert tokens == tokenizer.encode(text)


def test_what_llama_cpp_would_read_otherwise_is_not_written():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    dynamic = tiny_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    assert not Vocabulary(tokenizer).is_known and not gguf_families.is_known(dynamic.config)


def test_a_weight_that_gguf_has_no_name_for_is_refused():
    renamed = gguf_files._renamer(transformers.LlamaConfig(num_hidden_layers=1))
    assert renamed("model.norm.weight") == "output_norm.weight"
    with pytest.raises(boolang.ModelError, match="no name for the weight"):
        renamed("model.unheard_of.weight")
