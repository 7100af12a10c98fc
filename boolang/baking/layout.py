"""What the student's prompt adds to a caller's messages."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..runs.inputs import SYSTEM
from .plan import BakePlan

Message = dict[str, Any]

PROBE = "\U0010fffd"  # a text that no prompt has, and no template trims or looks for
_HOLE = re.compile(r"\\\(\w+\)")


@dataclass(frozen=True)
class Layout:
    is_chat: bool = True
    system: str = ""
    """For a caller who sends none."""
    around_system: tuple[str, str] = ("", "")
    """Before and after a caller's own."""
    examples: list[Message] = field(default_factory=list)
    around_input: tuple[str, str] = ("", "")
    """Before and after the last user message."""
    left: list[Message] = field(default_factory=list)
    """What no template can add, so that the caller must send it."""

    @classmethod
    def of(cls, plan: BakePlan, columns: Collection[str]) -> "Layout":
        if not plan.student.is_chat:
            (text,) = plan.messages(columns)
            around = _around_one_hole(text)
            return cls(False, around_input=around or ("", ""), left=[] if around else [text])

        columns = set(columns) - {SYSTEM}
        turns, system, around_system, left = plan.messages(columns), "", ("", ""), []
        if turns and turns[0]["role"] == "system":
            first = turns.pop(0)
            system = first["content"].replace(f"\\({SYSTEM})", "")
            own = plan.messages(columns, PROBE)[0]
            if own["varies"]:
                system, left = "", [first]
            else:
                before, _, after = own["content"].partition(PROBE)
                around_system = before, after

        # With no turn that varies, the caller's messages follow them all.
        place = next((n for n, turn in enumerate(turns) if turn["varies"]), len(turns))
        examples = [{"role": turn["role"], "content": turn["content"]} for turn in turns[:place]]
        rest, around = turns[place:], None
        if rest and [turn["role"] for turn in rest] in (["user"], ["user", "assistant"]):
            around = _around_one_hole(rest[0])
        left += rest[bool(around) :]
        return cls(True, system, around_system, examples, around or ("", ""), left)

    def conversation(self, text: str) -> list[Message]:
        """All that the model reads for one message."""
        system = [{"role": "system", "content": self.system}] * bool(self.system)
        return [*system, *self.examples, {"role": "user", "content": text.join(self.around_input)}]


def _around_one_hole(message: Message) -> tuple[str, str] | None:
    before, *after = _HOLE.split(message["content"])
    return (before, after[0]) if message["varies"] and len(after) == 1 else None
