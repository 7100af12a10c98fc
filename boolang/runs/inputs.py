"""What each row of a table gives a program."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..bytecode.binding import Params, parameter_values
from ..bytecode.conversation import with_system
from ..bytecode.instructions import has_roles
from ..bytecode.program import Program
from ..common.display import listed
from ..common.errors import BoolangWarning, OptionError, did_you_mean
from ..common.terms import NAME
from ..tables.columns import (
    MESSAGE_COLUMNS,
    Unreadable,
    as_choices,
    as_text,
    as_words,
    cell,
    column_key,
    find_column,
    no_value,
)
from ..tables.logs import INPUT, INSTRUCTION, LOG_COLUMNS, with_instruction, with_messages_column
from .conversations import Conversations

SYSTEM = "system"  # the parameter, and the column, of the caller's system message

Warn = Callable[[BoolangWarning], None]


class Reading(NamedTuple):
    """How rows are read, whatever the program."""

    column: Mapping[str, str] = {}
    """The table's own name for a column that the job reads."""
    score: Sequence[str] = ()
    """Columns whose texts are scored."""
    choices: str | None = None
    """The column of a list of texts to score."""
    continuation: Sequence[str] = ()
    """Texts that are scored for every row."""
    words: str | None = None
    """The column of a row's own words to avoid."""
    system: str | None = None
    """A system message, in place of any that a row has."""
    system_file: str | None = None
    """Where that came from, for the commands that a report prints."""
    continues: bool = False
    """Whether a conversation's last assistant message is continued, and not written afresh."""
    version: int = 2
    """Of the run file. Version 1 knew no column `system`, and neither ShareGPT nor Alpaca."""
    is_exact: bool = False
    """Whether a continuation gets no space, as a flag's did in version 1."""

    @property
    def is_scored(self) -> bool:
        return bool(self.score or self.choices or self.continuation)

    @property
    def words_parameter(self) -> str:
        """The one that holds a row's words, in a prompt that names them."""
        name = column_key(self.words)
        return name if NAME.fullmatch(name) else "words"


class Inputs(NamedTuple):
    params: dict[str, str]
    messages: list[dict[str, Any]] | None = None
    exact: Sequence[str] = ()
    """Texts to score as they are."""
    labels: Sequence[str] = ()
    """Texts to score after a space, where the prompt needs one."""
    words: Sequence[str] = ()
    own: Sequence[str] = ()
    """The names that the row has values for."""

    @property
    def given(self) -> dict[str, Any]:
        """What came from the row itself."""
        params = {name: value for name, value in self.params.items() if name in self.own}
        return params | ({"messages": self.messages} if self.messages else {})

    @property
    def system(self) -> str | None:
        """The caller's system message."""
        said = [each["content"] for each in self.messages or () if each["role"] == "system"]
        return self.params[SYSTEM] if SYSTEM in self.own else "\n\n".join(said) or None

    @property
    def question(self) -> str:
        """The user's last message, or else the row's values."""
        said = [each["content"] for each in self.messages or () if each["role"] == "user"]
        own = [text for name, text in self.params.items() if name in self.own and name != SYSTEM]
        return said[-1] if said else "\n".join(own)


class Reader:
    def __init__(self, program: Program, params: Params, reading: Reading) -> None:
        """`params` are for the rows that have no value of their own."""
        self._reading, self._parameters = reading, program.parameters
        self._takes_system = SYSTEM in program.parameters and any(map(has_roles, program.loads))
        self._text_columns = tuple(dict.fromkeys([*program.parameters, *reading.score]))
        every = (*self._text_columns, *filter(None, [reading.choices]))
        self._by_name = parameter_values([name for name in every if name in params], params)
        given = {**program.header.params, **params}
        self.defaults = parameter_values([name for name in every if name in given], given)
        self._columns = [name for name in every if not (name == SYSTEM and self._takes_system)]

        self._conversations = conversations = Conversations(program, self._columns, self.defaults)
        self.names = (*self._columns, *conversations.columns, *[SYSTEM] * self._takes_system)
        """What the job reads, under its own names."""
        renamed = {name: each for name, each in reading.column.items() if name in self.names}
        if reading.words and reading.words_parameter in self._columns:
            renamed[reading.words_parameter] = reading.words
        for name in set(MESSAGE_COLUMNS) & renamed.keys() - set(self._columns):
            renamed |= dict.fromkeys(conversations.replaced, renamed[name])
        conversations.prefer(renamed)
        self.renamed, words = renamed, filter(None, [reading.words])

        optional = {*self.defaults, *conversations.replaced, *renamed}
        needed = [name for name in self._columns if name not in optional]
        self.required = list(dict.fromkeys([*needed, *renamed.values(), *words]))
        named = [*(renamed.get(name, name) for name in self.names), *self.required]
        # Where the program or the caller says which column is which, an instruction is left alone.
        is_told = INSTRUCTION in map(column_key, named) or renamed.keys() & set(MESSAGE_COLUMNS)
        self._reads_logs = reading.version > 1 and conversations.are_possible
        self._reads_alpaca = self._reads_logs and INPUT in self.names and not is_told
        named += [*LOG_COLUMNS * self._reads_logs, *[INSTRUCTION] * self._reads_alpaca]
        self.wanted = list(dict.fromkeys(named))
        """The columns that a table may have."""
        values = {name: self.defaults.get(name, "1") for name in program.parameters}
        self.placeholder = Inputs(values, conversations.placeholder, (), reading.continuation)
        """Values that pass as text and as weights: what fails with them fails for every row."""

    def check_columns(self) -> None:
        """Refuse a name in `column` that nothing reads."""
        for name, source in self._reading.column.items():
            if name not in self.names:
                hint = did_you_mean(str(name), self.names) or f"the job reads {listed(self.names)}"
                message = f"the program has no parameter {name!s:.60} for a column"
                raise OptionError(message, hint=hint)
            if not (isinstance(source, str) and source.strip()):
                raise OptionError(f"give the name of the column that fills {name}")

    def read(self, row: object, warn: Warn = lambda warning: None) -> Inputs:
        reading = self._reading
        row, words = self._prepared(row)
        own = {name: value for name in self._columns if (value := cell(row, name)) is not None}
        messages = self._conversations.read(row, own, warn)
        while messages and messages[1:] and not reading.continues and _is_reply(messages[-1]):
            messages.pop()
        found = self.defaults | own
        replaced = self._conversations.replaced if messages else ()
        if missing := [name for name in self._columns if name not in (*found, *replaced)]:
            raise no_value(row, missing)
        names = [name for name in self._text_columns if name in found and name not in replaced]
        texts = parameter_values(names, found)
        params = {name: texts[name] for name in self._parameters if name in texts}
        if self._takes_system and SYSTEM not in self._by_name:
            params.pop(SYSTEM, None)  # the row's own message comes before the header's default

        system = cell(row, SYSTEM) if reading.version > 1 and SYSTEM not in self._columns else None
        if reading.system is not None:
            messages = with_system(messages, reading.system)
        elif system is not None and self._takes_system:
            own[SYSTEM] = params[SYSTEM] = as_text(system, SYSTEM)
            messages = [each for each in messages or () if each["role"] != "system"] or None
        elif system is not None and messages:
            messages = with_system(messages, as_text(system, SYSTEM))
        choices = as_choices(found[reading.choices], reading.choices) if reading.choices else ()
        exact = [texts[name] for name in reading.score]
        return Inputs(params, messages, exact, [*choices, *reading.continuation], words, list(own))

    def _prepared(self, row: object) -> tuple[Mapping[Any, Any], list[str]]:
        """The row under the job's own names, and its words to avoid."""
        if isinstance(row, Unreadable):
            raise OptionError(row.reason)
        if not isinstance(row, Mapping):
            raise OptionError(f"a row must map names to values, and this is {row!r:.60}")
        words: list[str] = []
        if name := self._reading.words:
            if (value := cell(row, name)) is None:
                raise no_value(row, [name])
            words = as_words(value, name)
            row = {**row, find_column(name, row): ", ".join(words)}  # a parameter takes no list
        if absent := [name for name in self.renamed.values() if find_column(name, row) is None]:
            raise no_value(row, absent)
        row = {**row, **{name: cell(row, source) for name, source in self.renamed.items()}}
        row = with_instruction(row) if self._reads_alpaca else row
        return with_messages_column(row) if self._reads_logs else row, words


def _is_reply(message: Mapping[str, Any]) -> bool:
    return message["role"] in ("assistant", "tool")


class WarnOnce:
    """Gives each kind of warning once. Messages quote the row, so the hint tells the kind."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()

    def __call__(self, warning: BoolangWarning) -> None:
        kind = warning.hint or re.sub(r"\d+", "", warning.message)
        if kind not in self._kinds:
            self._kinds.add(kind)
            warnings.warn(warning, stacklevel=2)


def warn(message: str, hint: str | None = None) -> None:
    warnings.warn(BoolangWarning(message, hint=hint), stacklevel=3)
