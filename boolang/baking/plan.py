"""What a bake does, checked with no model: the teacher's program and the student's prompt."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

from ..bytecode.binding import Params
from ..bytecode.instructions import split_directives
from ..bytecode.program import Program, check_program
from ..common.display import brief, listed
from ..common.errors import OptionError
from ..common.header import Header
from ..common.options import Options, flag_name
from ..runs.candidate import Candidate
from ..runs.inputs import Inputs, Reading, warn
from ..runs.runner import settled
from ..scoring.goal import Goal
from ..scoring.words import Words

SAMPLER_OPTIONS = ("max_tokens", "greedy", "temperature", "top_k", "top_p", "min_p", "stop")
"""What any engine's sampler does. The effect of every other option goes into the adapter."""

GGUF_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "none")
DEFAULT_GGUF_TYPE = "Q8_0"

MAX_RANK = 512  # the most that vLLM loads

FORMAT_OPTIONS = ("chat", "template_args", "start_token")
TARGET_TOKENS = 32  # of each distribution; the rest are learnt as one sum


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


def checked_gguf_type(name: object) -> str | None:
    known = {each.lower(): each for each in GGUF_TYPES}
    if name is None or str(name).lower() in known:
        return None if name is None else known[str(name).lower()]
    hint = "for a K-quant, bake with F16, and run the llama-quantize command on the card"
    raise OptionError(f"gguf-type must be {listed(GGUF_TYPES, 'or')}, not {brief(name)}", hint=hint)


class BakePlan:
    def __init__(
        self,
        program: Program,
        prompt: Program | None,
        params: Params | None,
        options: Mapping[str, Any],
        reading: Reading,
        goal: Goal,
        training: Training,
    ) -> None:
        check_program(program)
        if program.header.labels:
            hint = "to have it write a label, list them as `choices` in place of `labels`"
            raise OptionError("this program scores labels, and writes no reply to learn", hint=hint)
        if prompt is not None:
            check_program(prompt)
        params, reading = dict(params or {}), reading._replace(words=goal.words.column)
        only_students = set(prompt.parameters if prompt else ()) - set(program.parameters)
        shared = {name: value for name, value in params.items() if name not in only_students}
        teacher = Candidate.of(program, shared, options, reading, "steered")
        self.teacher, settings = replace(teacher, targets=TARGET_TOKENS), teacher.settings
        if not settings.max_tokens:
            raise OptionError("max-tokens is 0, so there would be no reply to learn from")
        self.student = _student(teacher, prompt, params)
        """One variant, with nothing that steers. `settle` gives it the teacher's sampler."""
        self.training, self.seed, self.settings = training, settings.seed or 0, settings
        self.goal = goal.after(program) or Goal(Words(settings.ban, settings.ban_regex))
        """What the verdict looks for. Unless it is named or saved, it is what the program bans."""

    def settle(self, defaults: Mapping[str, Any]) -> None:
        """Once the options below the header are known."""
        self.settings = settled(self.teacher, defaults)
        # A penalty is in the teacher's distributions, so a model's own must not apply again.
        others = {"n": self.settings.n, "repetition_penalty": 1.0}
        self.student = self.student.with_options(**self.sampler, **others)

    def columns(self) -> tuple[list[str], list[str]]:
        """Those that a table may have, and those that it must."""
        teacher, student = self.teacher.reader, self.student.reader
        return [*teacher.wanted, *student.wanted], [*teacher.required, *student.required]

    @property
    def sampler(self) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in SAMPLER_OPTIONS}

    @property
    def baked_options(self) -> dict[str, Any]:
        """The options, not at their defaults, that shaped the teacher's replies."""
        usual, others = asdict(Options()), (*SAMPLER_OPTIONS, *FORMAT_OPTIONS, "seed", "speculate")
        settings = asdict(self.settings).items()
        return {name: v for name, v in settings if v != usual[name] and name not in others}

    def messages(self, columns: Collection[str], system: str | None = None) -> list[dict[str, Any]]:
        """The student's prompt, with `\\(name)` where one of these columns fills it.

        `system` is the caller's system message, in place of any that the command was given.
        """
        student, system = self.student, system or self.student.reading.system
        fixed = {name: v for name, v in student.reader.defaults.items() if name not in columns}
        holes = {name: f"\\({name})" for name in student.program.parameters if name not in fixed}
        values, said = fixed | holes, None
        if system is not None:
            if "system" not in student.params:  # one that is given by name comes first
                values.pop("system", None)
            said = [{"role": "system", "content": system}]
        messages: list[dict[str, Any]] = []
        for message in student.prompt(Inputs(values, said)):
            role = message.role or ("user" if student.settings.chat else None)
            if role == "system" and messages and messages[-1]["role"] == role:
                messages[-1]["content"] += f"\n\n{message.text}"
            elif message.text:
                messages.append({"role": role, "content": message.text})
        return [
            each | {"varies": any(hole in each["content"] for hole in holes.values())}
            for each in messages
        ]


def _student(teacher: Candidate, prompt: Program | None, params: Params) -> Candidate:
    if prompt is not None and len(prompt.loads) > 1:
        message = f"the student's prompt has {len(prompt.loads)} variants, and an engine runs one"
        raise OptionError(message, hint="take its operators out, or escape them")
    directives, load = split_directives((prompt or teacher.program).plain().loads[0])
    if directives:
        raise OptionError(
            "the student's prompt has a directive, which no other engine can follow",
            hint="give a prompt without one: --prompt FILE, or prompt= in Python",
        )
    options = {name: getattr(teacher.settings, name) for name in FORMAT_OPTIONS}
    defaults = dict(teacher.program.header.params)
    if prompt is not None:
        own = prompt.header.options
        if unused := own.keys() - set(FORMAT_OPTIONS):
            names = listed(map(flag_name, sorted(unused)))
            warn(f"the prompt's header sets {names} in vain", "the program's options are used")
        # A prompt with no roles, for a program that has them, is the user's message.
        options["chat"] = teacher.is_chat
        options |= {name: value for name, value in own.items() if name in FORMAT_OPTIONS}
        defaults |= prompt.header.params
    options = {name: value for name, value in options.items() if value is not None}
    program = Program((load,), (), Header(options=options, params=defaults))
    own_params = {name: value for name, value in params.items() if name in program.parameters}
    return Candidate("plain", program, {}, own_params, teacher.reading)
