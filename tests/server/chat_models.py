"""Made-up chat models, with templates that write tool calls and reasoning as real families do."""

import functools

import torch

import boolang
from boolang.backends.tokenizer import TransformersTokenizer

from ..models import CHAT_TEMPLATE, EOS, byte_tokenizer

_TURNS = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}CALL{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CALLS = {
    "tags": (
        "{{ '\n' if not loop.first }}<tool_call>\n"
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
    ),
    "bare": (
        "{{ raise_exception('one at a time') if not loop.first }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "special": "[CALL]{{ f.name }}[ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}",
    "xml": (
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "quoted": (
        "{% macro show(v) %}{% if v is string %}[Q]{{ v }}[Q]{% elif v is mapping %}{{ '{' }}"
        "{% for k, x in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(x) }}"
        "{% endfor %}}{% elif v is iterable %}[{% for x in v %}{{ ',' if not loop.first }}"
        "{{ show(x) }}{% endfor %}]{% else %}{{ 'None' if v is none else v | tojson }}{% endif %}"
        "{% endmacro %}[CALL]call:{{ f.name }}{{ show(f.arguments) }}[ID]"
    ),
    "python": "{{ f.name }}({% for k in f.arguments %}{{ k }}='{{ f.arguments[k] }}'{% endfor %})",
}
TEMPLATES = {name: _TURNS.replace("CALL", call) for name, call in _CALLS.items()} | {
    "described": _TURNS.replace("CALL", "").replace("Tools:", "Call in <tool_call> tags:"),
    "fussy": "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
    "{{ p.type + ' ' }}{% endfor %}{% endfor %}" + _TURNS.replace("CALL", _CALLS["tags"]),
    "cdata": _TURNS.replace("CALL", _CALLS["xml"]).replace(
        "else v }}", "else '<![CDATA[' ~ v ~ ']]>' if '<' in v | string else v }}"
    ),
    "plain": CHAT_TEMPLATE,
    "thinking": _TURNS.replace("CALL", _CALLS["tags"])
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
}


class ChatBackend(boolang.Backend):
    """It would write `script` and stop. Pushed off that, or with none, it writes at random."""

    def __init__(self, family):
        wrapped = byte_tokenizer()
        wrapped.add_tokens(["<tool_call>", "</tool_call>"])
        wrapped.add_tokens(
            ["[CALL]", "[ID]", "[ARGS]", "[Q]", "<|python_tag|>"], special_tokens=True
        )
        wrapped.add_tokens(["<think>", "</think>"] if family == "thinking" else [])
        wrapped.chat_template = TEMPLATES[family]
        super().__init__(TransformersTokenizer(wrapped))
        self.script, self.prompt = "", ""

    def logits(self, rows):
        self.prompt = self.tokenizer.decode(rows[0].tokens, special=True)
        return torch.stack([self._logits(row.tokens) for row in rows])

    def _logits(self, tokens):
        opening = max(i for i, token in enumerate(tokens) if token == EOS + 1)
        reply = list(tokens[opening + len("<assistant\n") :])
        generator = torch.Generator().manual_seed(hash(tuple(reply)))
        logits = torch.randn(self.tokenizer.size, generator=generator)
        logits[128:256] = -50
        script = [*self._encoded(self.script), EOS]
        if self.script and len(reply) < len(script) and script[: len(reply)] == reply:
            logits[script[len(reply)]] = 100
        return logits

    @functools.cache  # noqa: B019
    def _encoded(self, text):
        return self.tokenizer.encode(text, special=True)


def chat_vm(family):
    return boolang.VM(ChatBackend(family))
