"""What a bake does, checked with no model: the teacher's program and the student's prompt."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any

from ..batching.plan import BatchPlan
from ..bytecode.binding import Params
from ..bytecode.instructions import split_directives
from ..bytecode.program import Program, check_program
from ..common.display import brief, listed
from ..common.errors import BoolangWarning, OptionError
from ..common.header import Header
from ..common.options import Options, flag_name, resolve_options
from ..common.terms import Param, Role
from ..tuning.replies import Habit

SAMPLER_OPTIONS = ("max_tokens", "greedy", "temperature", "top_k", "top_p", "min_p", "stop")
"""What any engine's sampler does. The effect of every other option goes into the adapter."""

MAX_RANK = 512  # the most that vLLM loads

_FORMAT_OPTIONS = ("chat", "template_args", "start_token")
_ONLY_A_SYSTEM_MESSAGE = Program(((Role("system"),),), ())


@dataclass(frozen=True)
class Training:
    rank: int = 8
    epochs: int = 2
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        rank, epochs, rate = self.rank, self.epochs, self.learning_rate
        rules = {
            "rank": (
                isinstance(rank, Integral) and 1 <= rank <= MAX_RANK,
                f"a whole number from 1 to {MAX_RANK}",
            ),
            "epochs": (isinstance(epochs, Integral) and epochs >= 1, "a whole number, 1 or more"),
            "learning_rate": (isinstance(rate, Real) and 0 < rate < math.inf, "a number above 0"),
        }
        for name, (is_met, rule) in rules.items():
            if isinstance(value := getattr(self, name), bool) or not is_met:
                raise OptionError(f"{flag_name(name)} must be {rule}, not {brief(value)}")
            object.__setattr__(self, name, float(value) if name == "learning_rate" else int(value))

    @property
    def alpha(self) -> int:
        return 2 * self.rank


class BakePlan:
    def __init__(
        self,
        program: Program,
        prompt: Program | None,
        params: Params | None,
        options: Mapping[str, Any],
        habit: Habit,
        training: Training,
        column: Mapping[str, str] | None = None,
    ) -> None:
        check_program(program)
        if program.header.labels:
            hint = "to have it write a label, list them as `choices` in place of `labels`"
            raise OptionError("this program scores labels, and writes no reply to learn", hint=hint)
        if prompt is not None:
            check_program(prompt)
        params = dict(params or {})
        settings = resolve_options(program.header.options, options)
        if not settings.max_tokens:
            raise OptionError("max-tokens is 0, so there would be no reply to learn from")
        self.training, self.seed = training, settings.seed or 0
        self.habit = habit or Habit(settings.ban, settings.ban_regex)
        """What the verdict counts. Unless the caller says, it is what the program bans."""

        self.prompt = _student(program, prompt, settings)
        """The student's: one variant, with nothing in its header that steers."""
        own = {name: value for name, value in params.items() if name in self.prompt.parameters}
        shared = {k: v for k, v in params.items() if k in program.parameters or k not in own}
        self.teacher = BatchPlan(program, shared, {**options, "seed": self.seed}, column=column)
        try:
            # An empty prompt takes a row's message as one that is only a system message does.
            reader = self.prompt if self.prompt.loads[0] else _ONLY_A_SYSTEM_MESSAGE
            readable = BatchPlan(reader, own, {}).wanted
            renamed = {
                name: each for name, each in self.teacher.renamed.items() if name in readable
            }
            self.student = BatchPlan(reader, own, {}, column=renamed)
        except OptionError as error:
            raise OptionError(
                f"in the student's prompt, {error.message}", hint=error.hint
            ) from None
        if prompt is not None and (unused := prompt.header.options.keys() - set(_FORMAT_OPTIONS)):
            message = f"the prompt's header sets {listed(map(flag_name, sorted(unused)))} in vain"
            self.teacher.warn(BoolangWarning(message, hint="the program's options are used"))

        words = [self.habit.column] if self.habit.column else []
        self.wanted = list(dict.fromkeys([*self.teacher.wanted, *self.student.wanted, *words]))
        self.required = list(
            dict.fromkeys([*self.teacher.required, *self.student.required, *words])
        )

    @property
    def sampler(self) -> dict[str, Any]:
        return {name: getattr(self.teacher.settings, name) for name in SAMPLER_OPTIONS}

    @property
    def baked_options(self) -> dict[str, Any]:
        """The options, not at their defaults, that shaped the teacher's replies."""
        usual, others = asdict(Options()), (*SAMPLER_OPTIONS, *_FORMAT_OPTIONS, "seed", "speculate")
        settings = asdict(self.teacher.settings).items()
        return {name: v for name, v in settings if v != usual[name] and name not in others}

    def messages(self, columns: Collection[str]) -> list[dict[str, Any]]:
        """The student's prompt. `\\(name)` stands where one of these columns fills it."""
        fixed = {name: v for name, v in self.student.defaults.items() if name not in columns}
        messages: list[dict[str, Any]] = []
        for part in self.prompt.loads[0]:
            if isinstance(part, Role):
                messages.append({"role": part.name, "content": "", "varies": False})
                continue
            if not messages:
                role = "user" if self.student.settings.chat else None
                messages.append({"role": role, "content": "", "varies": False})
            if isinstance(part, Param):
                messages[-1]["content"] += fixed.get(part.name, f"\\({part.name})")
                messages[-1]["varies"] |= part.name not in fixed
            else:
                messages[-1]["content"] += str(part)
        return messages


def _student(program: Program, prompt: Program | None, settings: Options) -> Program:
    if prompt is not None and len(prompt.loads) > 1:
        message = f"the student's prompt has {len(prompt.loads)} variants, and an engine runs one"
        raise OptionError(message, hint="take its operators out, or escape them")
    directives, load = split_directives((prompt or program).first_variant().loads[0])
    if directives:
        raise OptionError(
            "the student's prompt has a directive, which no other engine can follow",
            hint="give a prompt without one: --prompt FILE, or prompt= in Python",
        )
    options = {name: getattr(settings, name) for name in (*SAMPLER_OPTIONS, *_FORMAT_OPTIONS, "n")}
    params = dict(program.header.params)
    if prompt is not None:
        options |= {k: v for k, v in prompt.header.options.items() if k in _FORMAT_OPTIONS}
        params |= prompt.header.params
        # A prompt with no roles, for a program that has them, is the user's message.
        is_chat = any(isinstance(part, Role) for each in program.loads for part in each)
        options["chat"] |= is_chat and "chat" not in prompt.header.options
    options = {name: value for name, value in options.items() if value not in (None, ())}
    return Program((load,), (), Header(options=options, params=params))
