"""A Jinja chat template that gives any engine the prompt that was measured.

It is the model's own, after a prelude that rewrites the caller's messages. Engines have Jinjas of
their own, so the prelude keeps to the plainest forms.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from .gguf_vocabulary import adds_start
from .layout import PROBE, Layout

_PRELUDE = """\
{#- boolang bake: the prompt that this model was trained and measured with. -#}
{%- set baked = namespace(system="", last=-1, turns=$examples) -%}
{%- for message in messages -%}
  {%- if message["role"] == "user" -%}
    {%- set baked.last = loop.index0 -%}
  {%- endif -%}
{%- endfor -%}
{%- for message in messages -%}
  {%- if loop.first and message["role"] == "system" and message["content"] is string -%}
    {%- set baked.system = message["content"] -%}
  {%- elif loop.index0 == baked.last and message["content"] is string -%}
    {%- set content = $before + message["content"] + $after -%}
    {%- set baked.turns = baked.turns + [{"role": "user", "content": content}] -%}
  {%- else -%}
    {%- set baked.turns = baked.turns + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- if baked.system == "" or baked.system == $system -%}
  {%- set baked.system = $system -%}
{%- else -%}
  {%- set baked.system = $before_system + baked.system + $after_system -%}
{%- endif -%}
"""
_WITH_SYSTEM_ROLE = """\
{%- if baked.system -%}
  {%- set baked.turns = [{"role": "system", "content": baked.system}] + baked.turns -%}
{%- endif -%}
"""
_WITHOUT_SYSTEM_ROLE = """\
{%- if baked.system and baked.turns -%}
  {%- set content = baked.system + "\\n\\n" + baked.turns[0]["content"] -%}
  {%- set baked.turns = [{"role": "user", "content": content}] + baked.turns[1:] -%}
{%- endif -%}
"""
_END = "{%- set messages = baked.turns %}\n"
_TEXT = '{{ $before }}{{ messages[-1]["content"] }}{{ $after }}'
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def chat_template(layout: Layout, tokenizer: Any, options: Mapping[str, Any]) -> str:
    """`tokenizer` is the base model's, and `options` are those of the student's header."""
    before, after = layout.around_input
    if not layout.is_chat:
        start = _start(tokenizer, options.get("start_token"))
        return _filled(_TEXT, before=start + before, after=after)
    arguments = options.get("template_args") or {}
    prelude = _filled(
        _PRELUDE,
        examples=layout.examples,
        before=before,
        after=after,
        system=layout.system,
        before_system=layout.around_system[0],
        after_system=layout.around_system[1],
    )
    # They override the request's, since Ollama and llama-server send enable_thinking unasked.
    names = filter(str.isidentifier, arguments)
    prelude += "".join(f"{{%- set {name} = {_literal(arguments[name])} -%}}\n" for name in names)
    prelude += _WITH_SYSTEM_ROLE if _has_system_role(tokenizer) else _WITHOUT_SYSTEM_ROLE
    return prelude + _END + tokenizer.get_chat_template(tools=arguments.get("tools"))


def render(tokenizer: Any, template: str | None, *turns: tuple[str, str], **values: Any) -> str:
    """The prompt for these roles and texts, or nothing if the template refuses them."""
    chat = [{"role": role, "content": text} for role, text in turns]
    try:
        return tokenizer.apply_chat_template(
            chat, chat_template=template, tokenize=False, add_generation_prompt=True, **values
        )
    except Exception:  # a template is a program, and can fail in any way
        return ""


def _has_system_role(tokenizer: Any) -> bool:
    return PROBE in render(tokenizer, None, ("system", PROBE), ("user", "a"))


def _start(tokenizer: Any, named: str | None) -> str:
    """The token before a prompt that is not a chat."""
    if named is not None:
        return "" if named.lower() == "none" else named
    has_one = adds_start(tokenizer) or tokenizer.bos_token == tokenizer.eos_token
    return tokenizer.bos_token or "" if has_one else ""


def _filled(text: str, **values: Any) -> str:
    return re.sub(r"\$(\w+)", lambda found: _literal(values[found[1]]), text)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{_literal(k)}: {_literal(v)}' for k, v in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value)
