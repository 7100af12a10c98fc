"""The card's commands in Ollama, llama-server and PEFT. Each must read the measured tokens."""

import sys
import time

import pytest

import boolang

from ..models import GPT2

pytest.importorskip("peft")
pytest.importorskip("gguf")
pytest.importorskip("sentencepiece")

from boolang.baking import elsewhere  # noqa: E402

from . import engines  # noqa: E402
from .checkpoints import SMOL3, checkpoint  # noqa: E402

AWKWARD = 'Say """hi""",\u00a0mi\u200cravam {{ x }} {% y %} \\n\t$after to "Ann"'
# Gemma 2's kind: it trims, and has no system role.
NO_SYSTEM_ROLE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SAMPLER = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125}
EXAMPLES = '\n\\@user Hi "you"\n\\@assistant Hello.\n\\@user Question: \\(input) Be brief.'
CASES = {
    "thinking off": ("smollm3", SMOL3, None, r"\@system \(system)", {"enable_thinking": False}),
    "no system role": (
        "gemma2",
        "GemmaTokenizer",
        NO_SYSTEM_ROLE,
        r"\@system \(system) Go." + EXAMPLES,
        None,
    ),
    "text": ("llama", "LlamaTokenizer", None, r'Q: "\(input)" A:', None),
}
ONE = [{"role": "user", "content": "Where is my card?"}]
THREE = [*ONE, {"role": "assistant", "content": "Here."}, {"role": "user", "content": "And 2?"}]
THREE += [{"role": "assistant", "content": "There."}, {"role": "user", "content": "Thanks"}]
OWN_SYSTEM = [{"role": "system", "content": "Be kind."}, *THREE]
ROWS = [{"input": f"row {n}", "message": f"row {n}"} for n in range(30)]


class Baked:
    def __init__(self, root, family, tokenizer, template, source, arguments):
        base = checkpoint(root / "base", family, tokenizer, template, n_ctx=2048)
        self.is_chat = source.startswith("\\@")
        header = f"+++\n[params]\nsystem = '''{AWKWARD}'''\n+++\n" * self.is_chat
        self.program, self.folder = boolang.compile(header + source), root / "calm"
        self.vm, self.options = boolang.VM(base, device="cpu"), {"template_args": arguments}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(elsewhere, "TAUGHT", [])
            patch.setattr(elsewhere, "TESTED", [])
            options = {"max_tokens": 1, "epochs": 1} | SAMPLER | self.options
            boolang.bake(self.vm, self.program, ROWS, self.folder, **options)

    def prompts(self):
        """Conversations, each with the tokens that boolang reads for it."""
        if not self.is_chat:
            return [(ONE, self.vm.prepare(self.program, {"input": ONE[0]["content"]}).prompt_ids)]
        chats = [ONE, THREE, OWN_SYSTEM]
        jobs = (self.vm.prepare(self.program, messages=chat, **self.options) for chat in chats)
        return [(chat, job.prompt_ids) for chat, job in zip(chats, jobs, strict=True)]


@pytest.fixture(scope="module", params=CASES)
def baked(request, tmp_path_factory):
    return Baked(tmp_path_factory.mktemp("engines"), *CASES[request.param])


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    with engines.Server("ollama", home).running("ollama serve", home, "/api/version") as server:
        yield server


def test_ollama(baked, ollama):
    create, run = engines.card_block(baked.folder, "ollama").splitlines()
    engines.run(create, shell=True, cwd=baked.folder, env=ollama.env)
    request = {"model": run.split()[-1], "stream": False}
    request["options"] = {"num_predict": 1, "num_thread": 1}
    for chat, tokens in baked.prompts():
        answer = ollama.ask("/api/chat", messages=chat, _debug_render_only=True, **request)
        text = answer["_debug_info"]["rendered_template"]
        # `context` is the prompt and the reply as tokens, without the start token.
        read = ollama.ask("/api/generate", prompt=text, template="{{ .Prompt }}", **request)
        own = tokens[tokens[0] == baked.vm.tokenizer.bos_id :]
        assert (read["context"][: len(own)], read["prompt_eval_count"]) == (own, len(tokens))
    shown = ollama.ask("/api/show", model=request["model"])
    parameters = dict(line.split() for line in shown["parameters"].splitlines())
    assert {name: float(value) for name, value in parameters.items()} == SAMPLER | {
        "repeat_penalty": 1
    }
    assert ("thinking" in shown["capabilities"]) == bool(baked.options["template_args"])
    assert time.strftime("%B %Y") not in shown["template"]


def check_llama_server(baked, home):
    server, command = (
        engines.Server("llama-server", home),
        engines.card_block(baked.folder, "llama-server"),
    )
    with server.running(command, baked.folder, "/health"):
        for chat, tokens in baked.prompts():
            answer = server.ask("/v1/chat/completions", messages=chat, max_tokens=1)
            text = server.ask("/apply-template", messages=chat)["prompt"]
            read = server.ask("/tokenize", content=text, add_special=True)["tokens"]
            assert (read, answer["usage"]["prompt_tokens"]) == (tokens, len(tokens))
        used = server.ask("/props")["default_generation_settings"]["params"]
    assert {name: used[name] for name in SAMPLER} == SAMPLER
    assert used["samplers"] == ["penalties", "top_k", "temperature", "top_p", "min_p"]


def test_llama_server(baked, tmp_path):
    check_llama_server(baked, tmp_path)


def test_a_k_quant(baked, tmp_path):
    engines.require("llama-quantize")
    (tmp_path / "model.gguf").symlink_to(baked.folder / "model.gguf")
    engines.run(engines.card_block(baked.folder, "llama-quantize"), shell=True, cwd=tmp_path)
    assert (tmp_path / "model-Q4_K_M.gguf").stat().st_size


def test_peft(baked, monkeypatch):
    monkeypatch.chdir(baked.folder)
    exec(engines.card_block(baked.folder, "from pathlib"), names := {})
    for chat, tokens in baked.prompts():
        read = names["tokenizer"].apply_chat_template(chat, add_generation_prompt=True)
        assert read["input_ids"] == tokens


def test_another_family_is_converted_and_served_as_its_card_says(tmp_path):
    source = engines.llama_cpp_source()
    baked = Baked(tmp_path, "gpt2", GPT2, None, r"\@system \(system)" + EXAMPLES, None)
    (baked.folder / "llama.cpp").symlink_to(source)  # in place of the card's clone
    convert = engines.card_block(baked.folder, "git clone").splitlines()[-1]
    engines.run(sys.executable + convert.removeprefix("python"), shell=True, cwd=baked.folder)
    check_llama_server(baked, tmp_path)
    assert engines.card_block(baked.folder, "vllm").startswith("vllm serve merged ")
