"""One way of answering rows: a name, a program and its options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..bytecode.binding import Params
from ..bytecode.conversation import with_messages
from ..bytecode.instructions import has_roles
from ..bytecode.program import Program, bind, check_program, unused_parameters
from ..common.errors import OptionError
from ..common.grammar import check_without_model
from ..common.options import (
    BANS,
    GENERATION_OPTIONS,
    PROMPT_OPTIONS,
    SAMPLERS,
    SCORING_OPTIONS,
    Options,
    checked,
    flag_name,
    resolve_options,
)
from ..common.terms import Param, Role
from ..syntax.header_text import CLOSING, OPENING
from .inputs import Inputs, Reader, Reading, warn

SAMPLING = ("greedy", *SAMPLERS)
BAN_OPTIONS = (*BANS, "backtrack")
KEEP_LOGITS = ("rule", "per", "balance")  # options that change only how logits are combined


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    program: Program
    options: Mapping[str, Any] = field(default_factory=dict)
    params: Params = field(default_factory=dict)
    """For the rows that have no value of their own."""
    reading: Reading = Reading()
    fixed: Params = field(default_factory=dict)
    """Over the values of every row."""
    bans_words: bool = False
    """Whether each row's own words to avoid are banned in it."""
    draw: int = 0
    """Candidates of one draw get the same random numbers, so noise cancels in a comparison."""
    targets: int = 0
    """For baking: how many tokens a reply keeps of each distribution that it was drawn from."""
    adapter: str | None = None
    """What tells its model from the run's, if it has one of its own."""
    scored: "Candidate | None" = None
    """The candidate whose replies it scores, in place of writing any."""

    @classmethod
    def of(
        cls,
        program: Program,
        params: Params | None,
        options: Mapping[str, Any],
        reading: Reading,
        name: str = "program",
    ) -> "Candidate":
        """From a caller's arguments. What would fail for every row is refused, with no model."""
        check_program(program)
        given = {key: checked(key, value) for key, value in options.items() if value is not None}
        labels = program.header.labels
        classifier = None if reading.is_scored else program.header.classifier
        if labels and not reading.is_scored:
            is_column = isinstance(labels, str)
            reading = reading._replace(**{"choices" if is_column else "continuation": labels})  # type: ignore[arg-type]
        program = replace(program, header=replace(program.header, labels=(), classifier=classifier))
        is_chat = resolve_options(program.header.options, given).chat
        if not (is_chat or reading.score or reading.choices):
            program = _taking_rows(program)
        candidate = cls(name, program, given, dict(params or {}), reading)
        candidate.reader.check_columns()
        candidate.check()
        columns = {*reading.score, reading.choices}
        extra = {key: value for key, value in candidate.params.items() if key not in columns}
        for warning in unused_parameters(program, extra):
            warn(warning.message, warning.hint)
        return candidate

    def check(self) -> None:
        for option in self.options:
            if self.is_scoring and option not in (*SCORING_OPTIONS, "seed"):
                message = f"{flag_name(option)} has no effect on scores"
                raise OptionError(message, hint="leave it out")
            if not self.is_scoring and option not in GENERATION_OPTIONS:
                hint = "leave it out, or say what to score with --choices or --continuation"
                raise OptionError(f"{flag_name(option)} has no effect on generation", hint=hint)
        bind(self.program, self.values(self.reader.placeholder), self.settings.balance)
        if not self.is_scoring:
            check_without_model(self.settings)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.program, {**self.params, **self.fixed}, self.reading)

    @cached_property
    def settings(self) -> Options:
        """As far as they are known with no model, which has defaults of its own."""
        return resolve_options(self.program.header.options, self.options)

    @property
    def is_scoring(self) -> bool:
        return self.reading.is_scored or self.scored is not None

    @property
    def is_chat(self) -> bool:
        loads = self.program.loads
        return self.settings.chat or any(map(has_roles, loads)) or loads == ((),)

    def values(self, inputs: Inputs) -> dict[str, Any]:
        return {**inputs.params, **self.fixed}

    def spaced(self, labels: Sequence[str], inputs: Inputs) -> list[str]:
        """The labels as they follow the row's prompt."""
        space = " " if labels and self.ends_in_text(inputs) else ""
        return [label if label[:1].isspace() else space + label for label in labels]

    def ends_in_text(self, inputs: Inputs) -> bool:
        last = self.prompt(inputs)[-1]
        role = last.role or ("user" if self.settings.chat else None)
        opens_turn = role not in (None, "assistant") or (role and not last.text)
        return not opens_turn and not last.text[-1:].isspace()

    def prompt(self, inputs: Inputs) -> Sequence[Any]:
        """The first variant's messages in this row."""
        values = self.values(inputs)
        program, said = with_messages(
            self.program.first_variant(), inputs.messages or [], params=values
        )
        return bind(program, values | said).variants[0]

    def without(self, *options: str) -> "Candidate":
        """With these options at their defaults."""

        def others(table: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in table.items() if name not in options}

        header = replace(self.program.header, options=others(self.program.header.options))
        program = replace(self.program, header=header)
        return replace(self, program=program, options=others(self.options))

    def with_options(self, **options: Any) -> "Candidate":
        return replace(self, options={**self.options, **options})

    def plain(self) -> "Candidate":
        """The prompt with no steering, scored in the default way."""
        plain = replace(self, name="plain", program=self.program.plain(), fixed={})
        return plain.without("rule", "per", *self.program.steering_options)

    def cost_of(self, other: "Candidate") -> "Candidate":
        """What scores the other's replies under this one's prompt."""
        bare = self.without(*(set(GENERATION_OPTIONS) - set(PROMPT_OPTIONS)))
        return replace(bare, name=f"cost of {other.name}", scored=other)


def _taking_rows(program: Program) -> Program:
    """Text alone would be the same for every row, so it is taken for a system prompt."""
    parts = [part for load in program.loads for part in load]
    if program.parameters or not parts or any(isinstance(part, Role | Param) for part in parts):
        return program
    if len(program.loads) > 1:
        hint = (
            "write \\(name) where the value of the column name goes; to steer a table of messages, "
            "start with \\@system; a system prompt that has | & or ~ as text goes to --system"
        )
        raise OptionError("the program has no parameters, so no row would change it", hint=hint)
    warn("the program is taken for a system message", "start it with \\@system, or use --system")
    source = program.source
    if source is not None:
        start = len(source) - len(split_header(source)[1])
        source = f"{source[:start]}\\@system {source[start:]}"
    return replace(program, loads=((Role("system"), *parts),), source=source)


def split_header(source: str) -> tuple[str, str]:
    """The header's TOML, and the text after it."""
    if (opening := OPENING.match(source)) and (closing := CLOSING.search(source, opening.end())):
        return source[opening.end() : closing.start()], source[closing.end() :]
    return "", source


def read_keywords(
    options: Mapping[str, Any],
    column: object = None,
    choices: Any = None,
    score: Any = (),
    continuation: Any = (),
    **more: Any,
) -> tuple[dict[str, Any], Reading]:
    """From Python's keywords. `choices` names a column, or as a list is the constraint."""
    if not isinstance(column, Mapping | None):
        raise OptionError("column must map a parameter to a column: {'input': 'Customer message'}")
    is_column = isinstance(choices, str)
    reading = Reading(
        dict(column or {}),
        _texts("score", score),
        choices if is_column else None,
        _texts("continuation", continuation),
        **more,
    )
    return {**options, **({} if is_column or choices is None else {"choices": choices})}, reading


def _texts(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise OptionError(f"{name} must be text or a list of texts, not {value!r:.60}")
    return tuple(texts)
