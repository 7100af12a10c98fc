"""The shapes that chat logs come in: OpenAI's messages, ShareGPT's turns, Alpaca's instructions."""

from collections.abc import Mapping
from typing import Any

from .columns import MESSAGE_COLUMNS, MESSAGES, as_list, as_text, cell, find_column

LOG_COLUMNS = (MESSAGES, "conversations", "conversation")
INSTRUCTION, INPUT = "instruction", "input"

_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"
)


def with_messages_column(row: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """With the row's turns under `messages`, in OpenAI's shape."""
    for name in LOG_COLUMNS:
        turns = as_list(value := cell(row, name))
        if turns and isinstance(turns[0], Mapping):
            return {**row, MESSAGES: list(map(_message, turns))}
        if value is not None and name == MESSAGES:
            break  # its reader says what is wrong with it
    return row


def _message(turn: Any) -> Any:
    if not isinstance(turn, Mapping) or turn.get("role") or not turn.get("from"):
        return turn
    speaker = str(turn["from"]).strip().lower()
    content = {"content": turn["value"]} if "value" in turn else {}
    return {**turn, "role": _ROLES.get(speaker, speaker), **content}


def with_instruction(row: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """With the instruction, and then the input if there is one, under `input`."""
    has = [name for name in MESSAGE_COLUMNS if find_column(name, row) is not None]
    if has[:1] not in ([], [INPUT]) or cell(row, INSTRUCTION) is None:
        return row
    values = {name: cell(row, name) for name in (INSTRUCTION, INPUT)}
    texts = [as_text(value, name) for name, value in values.items() if value is not None]
    return {**row, INPUT: "\n\n".join(filter(str.strip, texts))}


def asking(row: Mapping[Any, Any], question: str, request: str) -> dict[Any, Any]:
    """The row with a request in place of its user's message, which reads as `question`."""
    changed = {name: request if value == question else value for name, value in row.items()}
    if with_instruction(row).get(INPUT) == question and cell(row, INSTRUCTION) is not None:
        changed |= {find_column(INSTRUCTION, row): request, find_column(INPUT, row) or INPUT: None}
    if messages := as_list(cell(with_messages_column(row), MESSAGES)):
        said = (each for each in messages if isinstance(each, Mapping))
        system = [each for each in said if str(each.get("role")).lower() in ("system", "developer")]
        changed[MESSAGES] = [*system, {"role": "user", "content": request}]
    return changed
