"""A conversation through a model's chat template, with nothing left out in silence."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from ..backends.tokenizer import Tokenizer
from ..bytecode.conversation import Messages
from ..common.display import excerpt
from ..common.errors import BoolangWarning, ModelError, OptionError

_PROBE = "\U0010fffd"  # a text that no template writes, trims or looks for

# These would reach the code that runs the template, and not the template.
_RESERVED_ARGUMENTS = frozenset(
    [
        "self",
        "messages",
        "conversation",
        "conversations",
        "chat_template",
        "continue_last",
        "add_generation_prompt",
        "continue_final_message",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
    ]  # noqa: SIM905
)


def joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first + second


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._left_out = lru_cache(maxsize=64)(self._find_left_out)

    def render(self, messages: Messages, arguments: Mapping[str, Any]) -> str:
        """A last assistant message is continued; otherwise the assistant's turn is opened.

        `tools` that are a text go into the system message, for a template that has no tools.
        """
        if reserved := sorted(_RESERVED_ARGUMENTS.intersection(arguments)):
            raise OptionError(f"template-args cannot set {reserved[0]}")
        turns = [dict(message) for message in messages]
        if isinstance(tools := arguments.get("tools"), str):
            arguments = {name: value for name, value in arguments.items() if name != "tools"}
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            turns[0]["content"] = joined(turns[0]["content"], tools)
        if any(turn["role"] == "system" for turn in turns) and not self._has_system_role:
            turns = _without_system_role(turns)
        last = turns[-1]
        continues = last["role"] == "assistant"
        if not continues or last["content"]:
            return self._tokenizer.render_chat(turns, continues, **arguments)
        # Templates skip or trim an empty message, so it is given a text that is cut off again.
        last["content"] = _PROBE
        text = self._tokenizer.render_chat(turns, True, **arguments)
        return text.rpartition(_PROBE)[0].rstrip(" ") if _PROBE in text else text

    def warnings(self, messages: Messages, arguments: Mapping[str, Any]) -> list[BoolangWarning]:
        """What the template takes no notice of."""
        shapes = [{**message, "content": bool(message["content"].strip())} for message in messages]
        ignored = [
            f"the {messages[index]['role']} message {excerpt(messages[index]['content'])}"
            for index in self._left_out(json.dumps([shapes, arguments]))
        ]
        if source := self._tokenizer.chat_template:
            if "tool_calls" not in source and any("tool_calls" in turn for turn in messages):
                ignored.append("a message's tool calls")
            used = {"tools"} if isinstance(arguments.get("tools"), str) else set()
            unused = (name for name in arguments if name not in source and name not in used)
            ignored += [f"the argument {name}" for name in unused]
        return [BoolangWarning(f"the model's chat template leaves out {what}") for what in ignored]

    @cached_property
    def own_text(self) -> str:
        """What the template may write by itself. Its source alone hides `'<|' + role + '|>'`."""
        roles = [["system", "user"], ["user", "assistant", "user"], ["user", "assistant", "tool"]]
        return "".join([self._tokenizer.chat_template or "", *map(self._sample, roles)])

    @cached_property
    def _has_system_role(self) -> bool:
        return f"{_PROBE}system" in self._sample(["system", "user"]) or not self._sample(["user"])

    def _sample(self, roles: Sequence[str]) -> str:
        messages = [{"role": role, "content": _PROBE + role} for role in roles]
        try:
            return self._tokenizer.render_chat(messages, False)
        except ModelError:
            return ""

    def _find_left_out(self, shapes_and_arguments: str) -> list[int]:
        """Which messages do not arrive. Probes stand for their text, which a template may edit."""
        shapes, arguments = json.loads(shapes_and_arguments)
        probes = [f"{_PROBE}{i}{_PROBE}" * shape["content"] for i, shape in enumerate(shapes)]
        messages = [{**shape, "content": text} for shape, text in zip(shapes, probes, strict=True)]
        text = self.render(messages, arguments)
        return [index for index, probe in enumerate(probes) if probe not in text]


def _without_system_role(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A system message opens the user message after it, or becomes one."""
    kept: list[dict[str, Any]] = []
    for message in reversed(messages):
        if message["role"] != "system":
            kept.append(message)
        elif kept and kept[-1]["role"] == "user":
            kept[-1]["content"] = joined(message["content"], kept[-1]["content"])
        elif message["content"]:
            kept.append(message | {"role": "user"})
    return kept[::-1] or [{"role": "user", "content": ""}]
