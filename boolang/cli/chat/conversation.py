"""What `chat` remembers: the messages, the settings, and which noise each reply draws."""

import dataclasses
import random
import secrets
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, Any

from ...bytecode.binding import Params
from ...bytecode.program import Program
from ...common.errors import BoolangError
from ...common.options import (
    CONSTRAINTS,
    GENERATION_OPTIONS,
    RULES,
    SAMPLERS,
    Options,
    resolve_options,
)
from ..samples import plain_call

if TYPE_CHECKING:
    from ...vm import VM, Piece

MAX_REPLY_TOKENS = 2048  # by default; a reasoning model needs far more than `run`'s 100


def greeting(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """To try a program before anyone has spoken. It may need the system message."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    return [*system, {"role": "user", "content": "Hello"}]


class Conversation:
    def __init__(
        self,
        vm: "VM",
        program: Program,
        params: Params,
        options: Mapping[str, Any],
        messages: list[dict[str, Any]],
    ) -> None:
        self._vm, self.messages = vm, messages
        # The header's options move out of the program, so that they can be unset like any other.
        header = program.header
        self.program = dataclasses.replace(program, header=dataclasses.replace(header, options={}))
        settled = resolve_options(header.options, options)
        given = (header.options.keys() | options.keys()) - {"n"}
        own = {name: getattr(settled, name) for name in GENERATION_OPTIONS if name in given}
        self._settle(dict(params), own)
        self._unasked_seed = secrets.randbits(32)
        self._retries = 0

    def set_param(self, name: str, value: str) -> None:
        self._settle(self.params | {name: value}, self.options)

    def set_option(self, name: str, value: Any) -> None:
        """A list or a table gains the value, as it does from a repeated flag."""
        rivals = set(CONSTRAINTS) - {name} if name in CONSTRAINTS else set()
        rivals |= {"greedy"} if name in SAMPLERS else set()
        options = {key: kept for key, kept in self.options.items() if key not in rivals}
        if RULES[name].kind is tuple:
            value = (*options.get(name, ()), *value)
        elif RULES[name].kind is dict and name not in CONSTRAINTS:
            value = options.get(name, {}) | value
        self._settle(self.params, options | {name: value})

    def unset(self, name: str) -> None:
        params, options = dict(self.params), dict(self.options)
        (params if name in self.program.parameters else options).pop(name, None)
        self._settle(params, options)

    def _settle(self, params: dict[str, Any], options: dict[str, Any]) -> None:
        """Settings that the VM refuses change nothing."""
        options = {"max_tokens": MAX_REPLY_TOKENS} | options
        self._vm.prepare(self.program, params, messages=greeting(self.messages), **options)
        self.params, self.options = params, options

    @property
    def settings(self) -> Options:
        from ...vm import engine_of

        return resolve_options(engine_of(self._vm).defaults, self.options)

    @property
    def system(self) -> str | None:
        """The caller's system message, if the conversation opens with one."""
        return next((m["content"] for m in self.messages[:1] if m["role"] == "system"), None)

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] in ("user", "tool")

    def say(self, text: str) -> None:
        """Add a message. It replaces one that got no reply, since roles must take turns."""
        if self.messages and self.messages[-1]["role"] == "user":
            self.messages.pop()
        self.messages.append({"role": "user", "content": text})
        self._retries = 0

    def redraw(self) -> None:
        """Give the next reply to the same message new noise."""
        self._retries += not self.awaits_reply

    def reply(self, plain: bool = False) -> Generator["Piece", None, None]:
        """A reply to the last message, which is not yet part of the conversation."""
        steered = self.program, self.params, self.options | {"seed": self._seed()}
        program, params, options = plain_call(*steered) if plain else steered
        yield from self._vm.stream(program, params, messages=self._asked(), **options)

    def keep(self, text: str, reasoning: str | None) -> None:
        """Make this the reply to the last message."""
        thought = {"reasoning_content": reasoning} if reasoning else {}
        self.messages = [*self._asked(), {"role": "assistant", "content": text, **thought}]

    @property
    def turns(self) -> list[int]:
        """Where each of the user's messages stands. A turn runs from one to the next."""
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    def forget(self, first: int, count: int) -> None:
        """Remove some turns, but no system message."""
        bounds = [*self.turns, len(self.messages)]
        gone = range(bounds[first], bounds[first + count])
        self.messages = [
            message
            for index, message in enumerate(self.messages)
            if index not in gone or message["role"] in ("system", "developer")
        ]
        self._retries = 0

    def _asked(self) -> list[dict[str, Any]]:
        """The messages up to the one that the last reply answers."""
        if not self.turns:
            raise BoolangError("there is no message to answer yet")
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    def _seed(self) -> int:
        """One seed for all would draw the same noise at each turn, and replies would copy it."""
        seed, turn = self.options.get("seed", self._unasked_seed), len(self.turns)
        if (turn, self._retries) == (1, 0):
            return seed  # so the first reply is that of `run`
        return random.Random(f"{seed}/{turn}/{self._retries}").getrandbits(32)
