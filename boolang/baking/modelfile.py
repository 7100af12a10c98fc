"""Ollama's Modelfile for a baked folder."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from ..common.errors import BoolangWarning
from .folder import BASE_GGUF, GGUF

_PROBE = "\U0010fffd"  # a text that no chat template writes, trims or looks for


def modelfile(entries: Mapping[str, Any], tokenizer: Any) -> str:
    """`entries` are the manifest's, and `tokenizer` is the base model's, from transformers."""
    sampler, prompt = entries["sampler"], entries["prompt"]
    lines = [
        f"# {BASE_GGUF} is {entries['base_model']} as GGUF: see README.md.",
        f"FROM ./{BASE_GGUF}",
        f"ADAPTER ./{GGUF}",
        f"PARAMETER temperature {0 if sampler['greedy'] else sampler['temperature']}",
        *(f"PARAMETER {name} {sampler[name]}" for name in ("top_k", "top_p", "min_p")),
        "PARAMETER repeat_penalty 1",
    ]
    texts = [("PARAMETER stop", stop) for stop in sampler["stop"]]
    if prompt and prompt[0]["role"] is None:
        texts.append(("TEMPLATE", "{{ .Prompt }}"))
    elif template := go_template(tokenizer, entries["template_args"] or {}):
        texts.append(("TEMPLATE", template))
    else:
        _warn("the model's chat template has no simple form for Ollama, which will guess one")
    if prompt and prompt[0]["role"] == "system" and not prompt[0]["varies"]:
        texts.append(("SYSTEM", prompt[0]["content"]))
    for keyword, text in texts:
        if '"""' in text or text.endswith('"'):  # the format has no escapes
            _warn(f"a Modelfile cannot quote this {keyword.split()[-1].lower()}, so it is left out")
        else:
            lines.append(f'{keyword} """{text}"""')
    return "\n".join(lines) + "\n"


def go_template(tokenizer: Any, arguments: Mapping[str, Any]) -> str | None:
    """The chat template in Ollama's language, if it only puts fixed text between the messages.

    Ollama's own guess at it lacks such things as a default system message, which training had.
    """

    def between(*roles: str) -> list[str]:
        chat = [{"role": role, "content": _PROBE} for role in roles]
        text = tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, **arguments
        )
        if tokenizer.encode("a")[0] == tokenizer.bos_token_id:  # Ollama adds it too
            text = text.removeprefix(tokenizer.bos_token)
        return text.split(_PROBE)

    turn = ("assistant", "user")
    try:
        start, after_system, opening = between("system", "user")
        bare_start, after_user, after_reply, *rest = between("user", *turn, *turn)
    except Exception:  # a template is a program, and can fail in any way
        return None
    texts = [start, after_system, bare_start, after_user, after_reply, opening]
    if rest != [after_user, after_reply, opening] or any(re.search(r"\{\{|\{$", t) for t in texts):
        return None
    return (
        f"{{{{ if .System }}}}{start}{{{{ .System }}}}{after_system}{{{{ else }}}}{bare_start}"
        '{{ end }}{{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if eq (len (slice $.Messages $i)) 1 }}}}{opening}{{{{ else }}}}{after_user}"
        '{{ end }}{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{after_reply}{{{{ end }}}}{{{{ end }}}}"
    )


def _warn(message: str) -> None:
    hint = "see that Ollama sends the prompt that the card gives"
    warnings.warn(BoolangWarning(message, hint=hint), stacklevel=1)
