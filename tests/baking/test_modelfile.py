import pytest

from boolang import BoolangWarning
from boolang.baking.modelfile import go_template, modelfile

from ..models import CHAT_TEMPLATE, byte_tokenizer

SAMPLER = {"greedy": True, "temperature": 0.7, "top_k": 5, "top_p": 1, "min_p": 0, "stop": ["\n"]}


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def test_ollama_gets_the_default_system_message_and_the_templates_values():
    default = "{% if messages[0].role != 'system' %}Be good.{% endif %}"
    tokenizer = tokenizer_with(default + CHAT_TEMPLATE + "{{ mode }}")
    assert go_template(tokenizer, {"mode": "!"}) == (
        "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n<|im_start|>user\n"
        "{{ else }}Be good.<|im_start|>user\n{{ end }}"
        '{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        "{{ if eq (len (slice $.Messages $i)) 1 }}<|im_end|>\n<|im_start|>assistant\n!"
        "{{ else }}<|im_end|>\n<|im_start|>assistant\n{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}<|im_end|>\n<|im_start|>user\n'
        "{{ end }}{{ end }}"
    )


def test_what_a_modelfile_cannot_say_is_left_out_with_a_warning():
    numbered = tokenizer_with("{% for m in messages %}{{ loop.index }}{{ m.content }}{% endfor %}")
    prompt = [{"role": "system", "content": 'a """\nFROM other', "varies": False}]
    entries = {"base_model": "m", "sampler": SAMPLER, "prompt": prompt, "template_args": None}
    with pytest.warns(BoolangWarning) as caught:
        text = modelfile(entries, numbered)
    assert ["no simple form" in str(each.message) for each in caught] == [True, False]
    assert text.endswith('repeat_penalty 1\nPARAMETER stop """\n"""\n')
    assert "PARAMETER temperature 0\n" in text
