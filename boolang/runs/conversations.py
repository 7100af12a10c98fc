"""A conversation for the program to steer in each row: a list of messages, or a user's one."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..bytecode.conversation import INPUT, check_messages, takes_input
from ..bytecode.program import Program
from ..common.display import excerpt, listed
from ..common.errors import BoolangWarning, OptionError
from ..common.terms import Param, Role
from ..tables.columns import MESSAGE_COLUMNS, MESSAGES, as_list, as_text, cell, find_column


class Conversations:
    """The column counts only where no other gives the prompt, since it may be any other data."""

    def __init__(self, program: Program, columns: Collection[str], defaults: Collection[str]):
        self._is_taken, self._is_needed = MESSAGES in columns, not columns
        has_input = takes_input(program) and not self._is_taken
        self.replaced = [INPUT.name] if has_input else []
        """The parameters that a conversation fills."""
        self._rivals = self.replaced or _prompt_parameters(program)
        is_open = has_input or all(name in defaults for name in self._rivals)
        self.are_possible = is_open and not self._is_taken
        roles = [part.name for part in program.loads[0] if isinstance(part, Role)]
        is_unasked = roles == ["system"] or not program.loads[0]
        self.placeholder = [{"role": "user", "content": "1"}] if is_unasked else None
        self._parameters = [name for name in program.parameters if name in columns]
        lacks_input = has_input and roles and INPUT.name not in defaults
        takes_message = self.are_possible and (self.placeholder or lacks_input)
        self._message_columns = [n for n in MESSAGE_COLUMNS if takes_message and n not in columns]
        self.columns = [MESSAGES, *self._message_columns] if self.are_possible else []

    def prefer(self, names: Collection[str]) -> None:
        """Look for the user's message under these names first."""
        self._message_columns.sort(key=lambda name: name not in names)

    def read(
        self, row: Mapping[Any, Any], own: Collection[str], warn: Callable[[BoolangWarning], None]
    ) -> list[dict[str, Any]] | None:
        """`own` names the other values that the row has."""
        value = None if self._is_taken else cell(row, MESSAGES)
        messages, rivals = as_list(value), [name for name in self._rivals if name in own]
        if messages and rivals and isinstance(messages[0], Mapping):
            message = f"the column {MESSAGES} is not used, since {listed(rivals)} gives the prompt"
            hint = "to steer it, write \\(input) for the last user message, and have no such column"
            warn(BoolangWarning(message, hint=hint))
        if rivals or not self.are_possible:
            return None
        if messages:
            return check_messages(messages)
        if value is None and (text := self._user_message(row, own, warn)) is not None:
            return [{"role": "user", "content": text}]
        if value is None and self._is_needed:
            names = listed(self.columns, "or")
            raise OptionError(f"no value for {names}, and the program has no parameters")
        if value is not None and (self._is_needed or self.replaced or str(value).startswith("[")):
            raise OptionError(f"{MESSAGES} must be a JSON list of them, not {excerpt(str(value))}")
        return None

    def _user_message(
        self, row: Mapping[Any, Any], own: Collection[str], warn: Callable[[BoolangWarning], None]
    ) -> str | None:
        """From a column of a usual name, or the only one, unless others are the program's own."""
        found = (find_column(name, row) for name in self._message_columns)
        column = next((each for each in found if each is not None), None)
        named = [name for name in self._parameters if find_column(name, row) is not None]
        if INPUT.name in named or (named and self.placeholder):
            if column is not None and self.placeholder:
                hint = f"to use it, end the program with \\@user \\({column})"
                warn(BoolangWarning(f"the column {column} is not used", hint=hint))
            return None
        if column is None:
            if not self._message_columns or len(row) != 1 or own or MESSAGES in row:
                return None
            (column,) = row
            message = f"the only column, {excerpt(str(column))}, is taken for the user's message"
            warn(BoolangWarning(message, hint="head it `message`, or give --column message=COLUMN"))
        if (value := cell(row, str(column))) is None or not str(value).strip():
            raise OptionError(f"no value for {column}")
        return as_text(value, str(column))


def _prompt_parameters(program: Program) -> list[str]:
    """Those in the text outside system messages."""
    names: dict[str, None] = {}
    for load in program.loads:
        role = None
        for part in load:
            if isinstance(part, Role):
                role = part.name
            elif isinstance(part, Param) and role != "system":
                names[part.name] = None
    return list(names)
