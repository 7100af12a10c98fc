"""What a batch job does with each row, apart from the model that does it."""

import hashlib
import re
import secrets
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..bytecode.binding import Params, parameter_values
from ..bytecode.conversation import with_messages
from ..bytecode.instructions import has_roles
from ..bytecode.program import Program, bind, check_program, unused_parameters
from ..common.display import listed
from ..common.errors import BoolangWarning, OptionError, did_you_mean
from ..common.grammar import check_without_model
from ..common.options import (
    GENERATION_OPTIONS,
    SCORING_OPTIONS,
    Options,
    checked,
    flag_name,
    resolve_options,
)
from .columns import MESSAGE_COLUMNS, Unreadable, as_choices, cell, find_column, no_value
from .conversations import MESSAGES, Conversations

_SEED_BYTES = 6  # a JSON reader that makes every number a double still gets it exactly


class Filling(NamedTuple):
    """What one row gives the program."""

    params: dict[str, str]
    messages: list[dict[str, Any]] | None = None
    scored: Sequence[str] = ()  # the texts of the columns to score
    choices: Sequence[str] = ()
    own: Sequence[str] = ()  # the names that the row has values for


class BatchPlan:
    def __init__(
        self,
        program: Program,
        params: Params | None,
        options: Mapping[str, Any],
        score: str | Sequence[str] = (),
        continuation: str | Sequence[str] = (),
        choices: str | None = None,
        column: Mapping[str, str] | None = None,
    ) -> None:
        """`column` maps a name that the job reads to the table's own name for that column."""
        check_program(program)
        self.score, self.continuation = _texts("score", score), _texts("continuation", continuation)
        labels = () if self.score or self.continuation or choices else program.header.labels
        if isinstance(labels, str):
            choices, labels = labels, ()
        self.program, self.choices, self.labels = program, choices, labels
        self.is_scoring = bool(self.score or self.continuation or choices or labels)
        self.options = {name: checked(name, v) for name, v in options.items() if v is not None}
        self.settings = resolve_options(program.header.options, self.options)
        for name in self.options:
            self.check_has_effect(name)

        self._text_columns = tuple(dict.fromkeys([*program.parameters, *self.score]))
        self._columns = (*self._text_columns, *([choices] if choices else []))
        if not self._columns and not (self.settings.chat or any(map(has_roles, program.loads))):
            hint = (
                "write \\(name) where the value of the column name goes; "
                f"to steer a column of {MESSAGES}, start with \\@system"
            )
            raise OptionError("the program has no parameters, so no row would change it", hint=hint)
        given = {**program.header.params, **(params or {})}
        self.defaults = parameter_values([name for name in self._columns if name in given], given)
        self._conversations = conversations = Conversations(program, self._columns, self.defaults)
        names = (*self._columns, *conversations.columns)
        self.renamed = _renamed(column, names)
        for name in set(MESSAGE_COLUMNS) & self.renamed.keys() - set(self._columns):
            self.renamed |= dict.fromkeys(conversations.replaced, self.renamed[name])
        conversations.prefer(self.renamed)
        self.wanted = tuple(self.renamed.get(name, name) for name in names)
        """The columns that a table may have."""
        optional = {*self.defaults, *conversations.replaced}
        needed = [name for name in self._columns if name not in {*optional, *self.renamed}]
        self.required = [*needed, *self.renamed.values()]
        values = {name: self.defaults.get(name, "1") for name in program.parameters}
        self.placeholder = Filling(values, conversations.placeholder)
        """Values that pass as text and as weights: what fails with them fails for every row."""
        self.check({}, self.settings)

        is_greedy = self.settings.greedy or self.settings.temperature == 0
        self.is_random = not (self.is_scoring or is_greedy)
        self.seed = self.settings.seed
        if self.seed is None and self.is_random:
            self.seed = secrets.randbits(32)

        self._warned: set[str] = set()
        others = {*self.score, choices}
        extra = {name: value for name, value in (params or {}).items() if name not in others}
        for warning in unused_parameters(program, extra):
            self.warn(warning)

    def check(self, params: Params, settings: Options) -> None:
        """Refuse, with no model, what would fail for every row."""
        bind(self.program, {**self.placeholder.params, **params}, settings.balance)
        if not self.is_scoring:
            check_without_model(settings)

    def check_has_effect(self, option: str) -> None:
        if self.is_scoring and option not in SCORING_OPTIONS:
            raise OptionError(f"{flag_name(option)} has no effect on scores", hint="leave it out")
        if not self.is_scoring and option not in GENERATION_OPTIONS:
            hint = "leave it out, or say what to score with --choices or --continuation"
            raise OptionError(f"{flag_name(option)} has no effect on generation", hint=hint)

    def read(self, row: object) -> Filling:
        if isinstance(row, Unreadable):
            raise OptionError(row.reason)
        if not isinstance(row, Mapping):
            raise OptionError(f"a row must map names to values, and this is {row!r:.60}")
        if self.renamed:
            if absent := [name for name in self.renamed.values() if find_column(name, row) is None]:
                raise no_value(row, absent)
            row = {**row, **{name: cell(row, source) for name, source in self.renamed.items()}}
        own = {name: value for name in self._columns if (value := cell(row, name)) is not None}
        messages = self._conversations.read(row, own, self.warn)
        found = self.defaults | own
        replaced = self._conversations.replaced if messages else ()
        if missing := [name for name in self._columns if name not in (*found, *replaced)]:
            raise no_value(row, missing)
        texts = parameter_values([n for n in self._text_columns if n not in replaced], found)
        return Filling(
            {name: texts[name] for name in self.program.parameters if name in texts},
            messages,
            [texts[name] for name in self.score],
            as_choices(found[self.choices], self.choices) if self.choices else self.labels,
            list(own),
        )

    def ends_in_text(self, filling: Filling, chat: bool | None = None) -> bool:
        """Whether a word that follows the row's prompt needs a space before it."""
        program, said = with_messages(self.program.first_variant(), filling.messages or [])
        last = bind(program, filling.params | said).variants[0][-1]
        role = last.role or ("user" if (self.settings.chat if chat is None else chat) else None)
        opens_turn = role not in (None, "assistant") or (role and not last.text)
        return not opens_turn and not last.text[-1:].isspace()

    def spaced(
        self, choices: Sequence[str], filling: Filling, chat: bool | None = None
    ) -> list[str]:
        """The choices as they follow the row's prompt."""
        space = " " if choices and self.ends_in_text(filling, chat) else ""
        return [choice if choice[:1].isspace() else space + choice for choice in choices]

    def warn(self, warning: BoolangWarning) -> None:
        """Give each kind of warning once. Messages quote the row, so the hint tells the kind."""
        kind = warning.hint or re.sub(r"\d+", "", warning.message)
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(warning, stacklevel=2)


def row_seed(seed: int | None, number: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{number}".encode(), digest_size=_SEED_BYTES)
    return int.from_bytes(digest.digest())


def _renamed(column: object, names: Sequence[str]) -> dict[str, str]:
    if not isinstance(column, Mapping | None):
        raise OptionError("column must map a parameter to a column: {'input': 'Customer message'}")
    for name, source in (column or {}).items():
        if name not in names:
            hint = did_you_mean(str(name), names) or f"the job reads {listed(names)}"
            raise OptionError(f"the program has no parameter {name!s:.60} for a column", hint=hint)
        if not (isinstance(source, str) and source.strip()):
            raise OptionError(f"give the name of the column that fills {name}")
    return dict(column or {})


def _texts(name: str, value: str | Sequence[str]) -> tuple[str, ...]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise OptionError(f"{name} must be text or a list of texts, not {value!r:.60}")
    return tuple(texts)
