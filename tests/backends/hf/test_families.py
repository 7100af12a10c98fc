"""The conformance suite: every family, on the path that it takes, against separate passes."""

import re

import pytest
import torch
from torch.testing import assert_close

import boolang
from boolang import Row, TransformersBackend, compile
from boolang.backends.hf import families, native
from boolang.testing import check_backend

from ...models import EOS, VOCABULARY, byte_tokenizer
from ...paths import ROOT
from ..reference import check_against_passes, contract_reference, separate_pass
from .families import PATH_OF, WINDOW, build, check_long_rows

TOKENIZER = byte_tokenizer()


def check(model, path, **settings):
    backend = TransformersBackend(model, TOKENIZER, **settings)
    assert backend.path == path
    check_against_passes(backend, model)
    return backend


@pytest.mark.filterwarnings("ignore:.*runs with no cache")
@pytest.mark.parametrize("name", PATH_OF)
def test_a_family_equals_separate_passes(name, cpu_codes):
    model = build(name)
    reference = contract_reference(model)
    for _ in cpu_codes():
        backend = TransformersBackend(model, TOKENIZER)
        assert backend.path == PATH_OF[name]
        check_backend(backend, reference)
        if "dynamic" not in name:  # whose context is too short
            check_long_rows(backend, model)


@pytest.mark.parametrize("name", ["gemma3", "phi3 LongRoPE", "mixtral", "ctrl", "mamba", "t5"])
def test_a_16_bit_checkpoint_is_computed_as_in_float32(name, tmp_path):
    model = build(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    backend = TransformersBackend.from_pretrained(str(tmp_path), device="cpu")
    check_against_passes(backend, model.float(), 2e-4, steps=2)
    if native.kernel() and "3" in name:
        assert backend._runner.computes_in_float32  # as only the native pass says


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "qwen2", "gpt_neo", "t5"])
def test_so_it_does_on_the_callers_own_weights(name):
    check(build(name), PATH_OF[name], pack=False)


@pytest.mark.filterwarnings("ignore:.*runs with no cache")
@pytest.mark.parametrize(
    "name", [*(n for n in PATH_OF if PATH_OF[n] != "trie"), "gpt_oss", "gemma4"]
)
def test_a_family_runs_in_half_precision(name, tmp_path, cpu_codes):
    build(name).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    for _ in cpu_codes():
        vm = boolang.VM(tmp_path, device="cpu", dtype="bfloat16")
        assert vm.backend.path == PATH_OF[name]
        assert vm.logprobs(compile("a{b~cd}")).exp().sum().item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "mamba", "deepseek_v3 unlisted"])
def test_later_training_does_not_reach_the_copy(name, cpu_code):
    model = build(name)
    expected = separate_pass(model, Row((1, 2, 3), []))
    backend = TransformersBackend(model, TOKENIZER)
    for tensor in model.state_dict().values():
        tensor.add_(torch.rand(tensor.shape))
    assert_close(backend.logits([Row((1, 2, 3), [])])[0].log_softmax(-1), expected)


class _Quantised(torch.nn.Parameter):
    """Like bitsandbytes' weights: whole numbers, with a scale that the first pass takes away."""

    def __deepcopy__(self, memo):
        twin = _Quantised(self.data.clone(), False)
        twin.scale = self.scale
        return twin


def _scaled(layer, inputs, output):
    if layer.weight.scale:
        layer.scale, layer.weight.scale = layer.weight.scale, None
    return output * layer.scale


@pytest.mark.parametrize("pack", [True, False])
def test_quantised_layers_run_as_they_are_and_are_not_corrupted(pack):
    model = build("llama")
    for layer in (block.mlp.up_proj for block in model.model.layers):
        layer.weight = _Quantised((layer.weight.data * 100).round(), False)
        layer.weight.scale = 0.01
        layer.register_forward_hook(_scaled)
    assert not check(model, "trie", pack=pack).full_precision


def test_every_listed_family_is_in_the_suite_and_the_docs():
    listed = families.TRIE_FAMILIES | families.PADDED_FAMILIES | families.UNCACHED_FAMILIES
    listed |= families.ENCODER_DECODER_FAMILIES
    assert listed <= set(PATH_OF)
    page = (ROOT / "docs" / "models.md").read_text()
    assert listed <= set(re.findall(r"`([\w-]+)`", page))


@pytest.mark.parametrize("name", ["openai-gpt", "gpt2", "xlnet", "xlm", "ctrl", "mamba", "t5"])
def test_a_fine_tuned_folder_runs(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    vm = boolang.VM(tmp_path, device="cpu")
    (completion,) = vm.generate(compile("one {a~bcd}"), greedy=True, max_tokens=3)
    for step, token in enumerate(completion.token_ids):
        rows = [Row((EOS, *text), completion.token_ids[:step]) for text in (b"one a", b"one bcd")]
        a, b = (separate_pass(model, row).log_softmax(-1) for row in rows)
        assert token == (a - b / 2).argmax()


@pytest.mark.parametrize("name", ["gpt_neo", "xlm", "bart"])
def test_generation_runs_to_the_very_end_of_the_context(name):
    model = build(name, max_position_embeddings=24, eos_token_id=None)
    vm = boolang.VM(TransformersBackend(model, TOKENIZER))
    no_eos = [lambda ids, scores: scores.index_fill(1, torch.tensor([EOS]), -torch.inf)]
    # The short row outlasts the long one, whose padding it has.
    jobs = [vm.prepare(compile(text), logits_processors=no_eos) for text in ("a" * 18, "b")]
    assert [job.completions[0].finish_reason for job in vm.run(jobs)] == ["context"] * 2


def unseen(name, **changes):
    model = build(name, **changes)
    model.config.model_type = "next_years"
    return model


@pytest.mark.filterwarnings("error::boolang.BoolangWarning")
@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss", "lfm2", "gpt_neo", "mamba", "t5"])
def test_an_unseen_family_finds_its_path(name):
    check(unseen(name), PATH_OF[name])


def test_a_window_that_no_layer_uses_is_not_applied():
    check(unseen("olmo2", sliding_window=WINDOW), "trie")


def test_an_unseen_family_whose_cache_is_wrong_warns_once():
    model = unseen("qwen3")

    def add_previous_token(module, inputs, output):
        return output + 0.01 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.embed_tokens.register_forward_hook(add_previous_token)
    with pytest.warns(boolang.BoolangWarning, match="next_years model runs with no cache") as given:
        check(model, "uncached")
    assert len(given) == 1


def test_a_subclass_takes_the_safe_path():
    model = build("gpt2")

    class Reversed(type(model)):
        def forward(self, input_ids):
            return super().forward(input_ids.flip(1))

    model.__class__ = Reversed
    with pytest.warns(boolang.BoolangWarning, match="no cache"):
        check_long_rows(check(model, "uncached"), model)


def test_attention_that_bypasses_the_trie_stays_off_it():
    model = build("qwen3")

    def running_mean(hidden_states, **_):
        return hidden_states.cumsum(1) / torch.arange(1, hidden_states.shape[1] + 1)[:, None], None

    model.model.layers[1].self_attn.forward = running_mean
    with pytest.warns(boolang.BoolangWarning, match="no cache"):
        check(model, "uncached")


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_a_lora_model_keeps_its_path(name):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    check(peft.get_peft_model(build(name), settings).eval(), PATH_OF[name])


def test_a_prompt_tuned_model_takes_the_safe_path():
    peft = pytest.importorskip("peft")
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.warns(boolang.BoolangWarning, match="no cache"):
        check(peft.get_peft_model(build("llama"), settings).eval(), "uncached")


def test_a_padding_id_is_never_emitted():
    model = build("gptj", vocab_size=VOCABULARY + 61)
    model.lm_head.bias.data[VOCABULARY:] = 50
    vm = boolang.VM(TransformersBackend(model, TOKENIZER))
    assert vm.logprobs(compile("a~b")).shape == (VOCABULARY,)
    samples = vm.generate(compile("a~b"), n=4, max_tokens=5, seed=0, top_k=0)
    assert max(token for sample in samples for token in sample.token_ids) < VOCABULARY


def test_a_ctrl_word_in_several_tokens_is_written_whole(tmp_path):
    from transformers import CTRLTokenizer

    (tmp_path / "vocab.json").write_text('{"a": 0, "s@@": 1, "e@@": 2, "t": 3, "<unk>": 4}')
    (tmp_path / "merges.txt").write_text("#version\n")
    tokenizer = CTRLTokenizer(tmp_path / "vocab.json", tmp_path / "merges.txt")
    backend = boolang.FunctionBackend(lambda ids: torch.eye(5)[(ids[-1] + 1) % 4], tokenizer)
    pieces = boolang.VM(backend).stream(compile("a"), greedy=True, max_tokens=4)
    assert list(pieces) == [" s", "e", "t", " a"]


def test_flan_t5_equals_transformers():
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name, text = "google/flan-t5-small", "Translate to German: The house is wonderful."
    model, tokenizer = (k.from_pretrained(name) for k in (AutoModelForSeq2SeqLM, AutoTokenizer))
    vm = boolang.VM(name, device="cpu")
    expected = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=12)[0]
    (plain,) = vm.generate(compile(text), greedy=True, max_tokens=12)
    assert plain.token_ids == expected[1:].tolist()
    assert plain.text == tokenizer.decode(expected, skip_special_tokens=True)

    answer = tokenizer.encode("Das Haus", add_special_tokens=False)
    total = 0
    for step, token in enumerate(answer):
        rows = [Row(tuple(tokenizer.encode(variant)), answer[:step]) for variant in (text, "")]
        a, b = (separate_pass(model, row).log_softmax(-1) for row in rows)
        total += float((a - b / 2).log_softmax(-1)[token])
    assert vm.score(compile(text + "~"), ["Das Haus"]) == pytest.approx([total], abs=2e-3)
