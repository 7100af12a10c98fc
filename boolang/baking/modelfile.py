"""Ollama's Modelfile, with the folder's chat template in Go's template language.

Ollama 0.24 reads no Jinja, and later ones only where it does more than the Go template. So this
renders the Jinja with marks for messages, and keeps the text between the marks.
"""

import json
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from .chat_template import render
from .folder import MODEL_GGUF
from .gguf_vocabulary import adds_start
from .layout import PROBE, Layout

_SYSTEM, _DATE = "\U0010fffc", "\U0010fffb"  # more texts that no template writes
_MARKED_DATE = "{% macro strftime_now(f) %}" + _DATE + "{{ f }}" + _DATE + "{% endmacro -%}"
_ROLES = ("user", "assistant", "user")
_THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MONTHS = "January February March April May June July August September October November December"


def _month(letters: int | None) -> str:
    tests = (
        f'if eq (slice currentDate 5 7) "{number:02}" }}}}{name[:letters]}'
        for number, name in enumerate(_MONTHS.split(), 1)
    )
    return "{{ " + "{{ else ".join(tests) + "{{ end }}"


# Ollama gives a template the date in one form: 2025-01-31.
_DATE_PARTS = {
    "%Y": "{{ slice currentDate 0 4 }}",
    "%y": "{{ slice currentDate 2 4 }}",
    "%m": "{{ slice currentDate 5 7 }}",
    "%d": "{{ slice currentDate 8 10 }}",
    "%B": _month(None),
    "%b": _month(3),
}


class _Joints(NamedTuple):
    """All of a prompt but the caller's messages."""

    start: str
    after_user: str
    after_reply: str
    before_last: str
    after_last: str


class Modelfile:
    def __init__(self, tokenizer: Any, template: str, layout: Layout, sampler: Mapping[str, Any]):
        """`tokenizer` is the base model's, and `template` the folder's."""
        self._tokenizer, self._template, self._layout = tokenizer, template, layout
        self._limits: dict[str, None] = {}
        lines = [f"FROM ./{MODEL_GGUF}"]
        lines += [f"PARAMETER {n} {sampler[n]}" for n in ("temperature", "top_k", "top_p", "min_p")]
        lines.append("PARAMETER repeat_penalty 1")
        for stop in sampler["stop"]:
            if '"' in stop or not re.sub("[\n\t]", "", stop).isprintable():  # it has no escapes
                self._cannot(f"be given the stop string {json.dumps(stop)}: send it with requests")
            else:
                lines.append(f'PARAMETER stop """{stop}"""')
        if go := self._go_template():
            lines.append(f'TEMPLATE """{go}"""')
        else:
            self._cannot("be given this chat template as Go: use 0.31 or later, which reads Jinja")
        is_truncated = sampler["top_p"] < 1 or sampler["min_p"] > 0
        if is_truncated and sampler["temperature"] not in (0, 1):
            self._cannot(
                "be told to apply the temperature before top-p and min-p, as was measured, so its "
                "choice among unlikely tokens may differ a little"
            )
        self.text, self.limits = "\n".join(lines) + "\n", list(self._limits)

    def _cannot(self, what: str) -> None:
        self._limits[f"Ollama cannot {what}."] = None

    def _go_template(self) -> str | None:
        if not self._layout.is_chat:
            before, after = map(self._go, self._render(("user", PROBE)).split(PROBE))
            return f"{before}{{{{ .Prompt }}}}{after}"
        if not (go := self._by_system()):
            return None
        unthinking = self._by_system(enable_thinking=False)
        if unthinking and unthinking != go:
            go = _either("and .IsThinkSet (not .Think)", unthinking, go)
        padded, bare = (self._render(*[(role, text) for role in _ROLES]) for text in (" a ", "a"))
        if len(padded) - len(bare) != 2 * len(_ROLES):
            self._cannot("trim the spaces around a message, as the model's template does")
        if "tools" in self._template:
            self._cannot("give this model tools, unless it is 0.31 or later")
        tokens = self._tokenizer.get_added_vocab()
        for tags in _THINKING_TAGS:
            if all(tag in self._template or tag in tokens for tag in tags):
                # Ollama learns from this form that the model thinks, and between which tags.
                sign = _either("false", "{{ .Thinking }}".join(tags), "")
                return "{{ range .Messages }}" + sign + "{{ end }}" + go
        return go

    def _by_system(self, **values: Any) -> str | None:
        usual, own = self._joints((), values), self._joints((("system", _SYSTEM),), values)
        if not (usual and own):
            return None
        is_own = f"and .System (ne .System {_quoted(self._layout.system)})"
        return _either(is_own, self._conversation(own), self._conversation(usual))

    def _joints(self, system: tuple[tuple[str, str], ...], values: Any) -> _Joints | None:
        """None if the template does more than put fixed texts between the messages."""
        user, reply = ("user", PROBE), ("assistant", PROBE)

        def between(turns: int) -> list[str]:
            return self._render(*system, *[user, reply] * turns, user, **values).split(PROBE)

        if len(texts := between(2)) != 6:
            return None
        start, after_user, after_reply, _, last_joint, after_last = texts
        joints = _Joints(start, after_user, after_reply, last_joint[len(after_reply) :], after_last)
        for turns in range(4):
            expected = [start, *[after_user, after_reply] * turns, after_last]
            expected[-2] += joints.before_last
            if between(turns) != expected:
                return None
        return joints

    def _conversation(self, joints: _Joints) -> str:
        start, after_user, after_reply, before_last, after_last = map(self._go, joints)
        text = "{{ .Content }}"
        user = _either("eq $i $last", before_last + text + after_last, text + after_user)
        reply = text + _either("gt $i $last", "", after_reply)  # a last one is continued
        return (
            "{{ $last := 0 }}{{ range $i, $_ := .Messages }}"
            '{{ if eq .Role "user" }}{{ $last = $i }}{{ end }}{{ end }}'
            f"{start}{{{{ range $i, $_ := .Messages }}}}"
            f'{{{{ if eq .Role "user" }}}}{user}{{{{ else if eq .Role "assistant" }}}}{reply}'
            "{{ end }}{{ end }}"
        )

    def _render(self, *turns: tuple[str, str], **values: Any) -> str:
        tokenizer = self._tokenizer
        text = render(tokenizer, _MARKED_DATE + self._template, *turns, **values)
        # Ollama adds the start token by itself.
        return text.removeprefix(tokenizer.bos_token) if adds_start(tokenizer) else text

    def _go(self, text: str) -> str:
        """What prints the text, with the system message and today's date in their places."""
        parts = []
        for index, piece in enumerate(text.split(_DATE)):
            for part in re.split(r"(%-?\w)" if index % 2 else f"({_SYSTEM})", piece):
                if part == _SYSTEM:
                    parts.append("{{ $.System }}")
                elif not (index % 2 and part.startswith("%")):
                    parts.append(_printed(part))
                elif part in _DATE_PARTS:
                    parts.append(_DATE_PARTS[part])
                else:
                    self._cannot(f"keep the `{part}` of the template's date current")
                    parts.append(_printed(time.strftime(part)))
        return "".join(parts)


def _either(test: str, first: str, second: str) -> str:
    return f"{{{{ if {test} }}}}{first}{{{{ else }}}}{second}{{{{ end }}}}"


def _printed(text: str) -> str:
    """A Modelfile has no escapes, and drops what is not printable. Go's strings have them."""
    is_safe = not re.search(r'["{}]', text) and text.replace("\n", "").isprintable()
    return text if is_safe else f"{{{{ {_quoted(text)} }}}}"


def _quoted(text: str) -> str:
    letters = (
        each if each.isprintable() and each not in '"\\' else f"\\U{ord(each):08x}" for each in text
    )
    return f'"{"".join(letters)}"'
