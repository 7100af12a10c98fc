"""A GGUF file's tokenizer and chat template, and the message for each file that cannot run."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boolang
from boolang.backends.gguf import model as gguf_model
from boolang.backends.tokenizer import TransformersTokenizer

from ...models import EOS, VOCABULARY, byte_tokenizer

pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")

import gguf

from .files import ADDED, CONTROL, UNUSED, twin, write_gguf

IM_START, IM_END = EOS + 1, EOS + 2
EXTRA = [("<|start|>", ADDED), ("<think>", ADDED), ("<|eot_id|>", CONTROL), ("[PAD262]", UNUSED)]
START, THINK, EOT, PAD = range(VOCABULARY, VOCABULARY + 4)


@pytest.fixture
def write(tmp_path):
    def written(extra=(), **options):
        return write_gguf(tmp_path / "model.gguf", twin("qwen2", len(extra)), extra, **options)

    return written


@pytest.fixture(scope="module")
def vm(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "Modèle 1.GGUF"
    return boolang.VM(write_gguf(path, twin("qwen2", len(EXTRA)), EXTRA))


def tokens(vm, source, **params):
    (view,) = vm.prepare(boolang.compile(source), params)._prompt.views
    return list(view.tokens)


def refusal(path, **options):
    with pytest.raises(boolang.BoolangError) as caught:
        boolang.VM(path, **options)
    assert caught.value.hint
    return str(caught.value)


@given(st.lists(st.text() | st.sampled_from(["<|im_end|>", "<|start|>", " .", "\0"])).map("".join))
def test_plain_text_is_its_bytes_and_comes_back_whole(vm, text):
    assert vm.tokenizer.encode(text) == list(text.encode())
    assert vm.tokenizer.decode(list(text.encode())) == text


def test_decoding_special_tokens_and_broken_characters(vm):
    ids = [IM_START, START, THINK, *"é".encode()[:1]]
    assert vm.tokenizer.decode(ids) == "<think>\ufffd"
    assert vm.tokenizer.decode(ids, special=True) == "<|im_start|><|start|><think>\ufffd"
    with pytest.raises(IndexError):
        vm.tokenizer.decode([10_000])


@pytest.mark.parametrize(("spelling", "token"), [("<|im_end|>", IM_END), ("<|start|>", START)])
def test_a_special_spelling_is_a_token_in_the_source_and_text_in_a_value(vm, spelling, token):
    assert tokens(vm, boolang.escape(spelling)) == [EOS, token]
    assert tokens(vm, "\\(x)", x=spelling) == [EOS, *spelling.encode()]
    assert tokens(vm, "\\@user \\(x)", x=spelling) == [
        *(IM_START, *f"user\n{spelling}".encode(), IM_END),
        *(*b"\n", IM_START, *b"assistant\n"),
    ]


@pytest.mark.parametrize("token", [EOS, IM_END, EOT])
def test_every_end_of_generation_token_ends_a_sample(vm, token):
    def force(input_ids, scores):
        scores[:, token] = 1e4
        return scores

    (completion,) = vm.generate(boolang.compile("a"), logits_processors=[force])
    assert (completion.token_ids, completion.finish_reason) == ([token], "eos")


def test_padding_is_never_predicted(vm):
    assert len(vm.logprobs(boolang.compile("a"))) == PAD


def test_a_sentencepiece_vocabulary_with_its_own_start_token(write):
    def sentencepiece(writer, tensors):
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "▁a"]
        writer.add_tokenizer_model("llama")
        writer.add_token_list(pieces)
        writer.add_token_types([gguf.TokenType.BYTE] * 256 + [CONTROL, CONTROL, 1])
        writer.add_eos_token_id(257)

    vm = boolang.VM(write(edit=sentencepiece))
    assert tokens(vm, "a a!") == tokens(vm, "<s>a a!") == [256, 258, 258, ord("!")]
    assert vm.tokenizer.encode_after("a", "b") == [ord("b")]
    assert vm.tokenizer.spell(258) == " a"


@pytest.mark.parametrize("continue_last", [False, True])
def test_the_chat_template_renders_as_in_transformers(vm, continue_last):
    messages = [{"role": "user", "content": "{{ 1 }}"}, {"role": "assistant", "content": "So"}]
    expected = TransformersTokenizer(byte_tokenizer()).render_chat(messages, continue_last)
    assert vm.tokenizer.render_chat(messages, continue_last) == expected


def test_the_chat_template_knows_the_start_and_end_tokens(write):
    vm = boolang.VM(write(template="{{ bos_token + messages[0].content + eos_token }}"))
    assert tokens(vm, "\\@user a") == [EOS, ord("a"), EOS]


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("value", ["a", "<|end|>"])
def test_a_chat_has_one_start_token_if_the_file_asks_for_it(write, opening, value):
    template = opening + "{{ messages[0].content }}"
    vm = boolang.VM(write(template=template, edit=lambda w, _: w.add_add_bos_token(True)))
    assert tokens(vm, "\\@user \\(x)", x=value) == [EOS, *value.encode()]
    assert tokens(vm, "+++\nstart-token = 'none'\n+++\n\\@user a") == [*b"a"]


def test_arguments_reach_the_template_and_tools_choose_theirs(write):
    templates = [
        {"name": "default", "template": "{{ enable_thinking }}"},
        {"name": "tool_use", "template": "{{ tools[0].name }}"},
    ]
    tokenizer = boolang.VM(write(template=templates)).tokenizer
    assert tokenizer.chat_template == "{{ enable_thinking }}"
    messages = [{"role": "user", "content": "a"}]
    assert tokenizer.render_chat(messages, False, enable_thinking=False) == "False"
    assert tokenizer.render_chat(messages, False, tools=[{"name": "f"}]) == "f"


def test_a_tokens_bytes_and_the_added_spellings(vm):
    spelled = [vm.tokenizer.token_bytes(token) for token in (0xC3, THINK, IM_END)]
    assert spelled == [b"\xc3", b"<think>", b"<|im_end|>"]
    assert vm.tokenizer.added_spellings == {"<think>": THINK}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{% for", "template refuses"),
    ],
)
def test_a_chat_template_that_cannot_run(write, template, message):
    with pytest.raises(boolang.ModelError, match=message):
        tokens(boolang.VM(write(template=template)), "\\@user a")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: data[:10], "damaged or incomplete"),
        (lambda data: data[:2000], "damaged or incomplete"),
        (lambda data: data[:-1000], "damaged or incomplete"),
        (lambda data: data[:-20_000] + b"\xff" * 20_000, "damaged.*not numbers"),
        (lambda data: data[:4] + b"\x09" + data[5:], "pip install -U"),
    ],
)
def test_a_damaged_file(write, capfd, change, message):
    path = write()
    with open(path, "rb") as stream:
        data = stream.read()
    with open(path, "wb") as stream:
        stream.write(change(data))
    with pytest.raises(boolang.ModelError, match=message):
        boolang.VM(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "future"}, "pip install -U llama-cpp-python"),
        ({"architecture": "clip"}, "the image or audio part"),
        ({"edit": lambda writer, _: writer.add_causal_attention(False)}, "an embedding"),
        ({"edit": lambda w, _: w.add_pooling_type(gguf.PoolingType.LAST)}, "an embedding"),
        ({"edit": lambda _, tensors: tensors.pop("output_norm.weight")}, "not a whole model"),
        ({"edit": lambda w, _: w.kv_data[0].pop("qwen2.context_length")}, "LoRA adapter"),
        (
            {"edit": lambda w, _: (w.add_uint16("split.count", 2), w.add_uint16("split.no", 1))},
            "first",
        ),
    ],
)
def test_the_wrong_kind_of_model(write, options, message):
    assert message in refusal(write(**options))


@pytest.mark.parametrize(
    ("question", "message"), [("has_encoder", "encoder-decoder"), ("is_diffusion", "diffusion")]
)
def test_other_kinds_that_llama_cpp_reports(write, monkeypatch, question, message):
    monkeypatch.setattr(gguf_model.library(), f"llama_model_{question}", lambda model: True)
    assert message in refusal(write())


def test_a_missing_file_exits_2(cli):
    result = cli("run", "-e", "a", "--model", "nowhere/model.gguf")
    assert result.exit_code == 2
    assert "there is no file nowhere/model.gguf" in result.stderr


def test_a_missing_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    gguf_model.library.cache_clear()
    assert 'pip install ".[llama]"' in refusal(write())


def test_options_that_do_not_apply(write):
    path = write()
    assert "its own precision" in refusal(path, dtype="int8")
    assert "unknown device" in refusal(path, device="tpu")
    if not gguf_model.library().llama_supports_gpu_offload():
        assert "built for the GPU" in refusal(path, device="cuda:1")
        with pytest.raises(boolang.OptionError, match="built for the GPU"):
            boolang.LlamaCppBackend(path, gpu_layers=1)
    for options in ({"gpu_layers": -1}, {"gpu_layers": 1, "device": "cpu"}):
        with pytest.raises(boolang.OptionError, match="gpu-layers"):
            boolang.LlamaCppBackend(path, **options)


@pytest.mark.parametrize(
    ("device", "given", "layers"),
    [("cpu", None, 0), (None, None, -1), ("cuda", None, -1), (None, 1, 1), ("cuda", 0, 0)],
)
def test_the_layers_that_a_gpu_build_is_asked_to_offload(write, monkeypatch, device, given, layers):
    api, asked = gguf_model.library(), []
    load = api.llama_model_load_from_file

    def noted(path, params):
        asked.append(params.n_gpu_layers)
        return load(path, params)

    monkeypatch.setattr(api, "llama_supports_gpu_offload", lambda: True)
    monkeypatch.setattr(api, "llama_model_load_from_file", noted)
    boolang.LlamaCppBackend.from_pretrained(write(), device=device, gpu_layers=given)
    assert asked == [layers]
