"""What `run` and `chat` share: how a sample is shown, and what it is compared with."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.display import printable
from ..common.errors import BoolangError
from ..common.options import CONSTRAINTS
from .notes import hold_notes, release_notes
from .output import echo

if TYPE_CHECKING:
    from ..vm import Piece


class SamplePrinter:
    """Streams an answer to standard output, and the reasoning before it to standard error."""

    def __init__(self) -> None:
        self._is_reasoning = False

    def add(self, piece: "Piece") -> None:
        hold_notes()
        if piece.reasoning:
            if not self._is_reasoning:
                click.secho("reasoning: ", err=True, nl=False, dim=True, bold=True)
            click.secho(printable(piece.reasoning), err=True, nl=False, dim=True)
            self._is_reasoning = True
        if piece:
            self._end_reasoning()
            echo(piece, end="")

    def end(self) -> None:
        self._end_reasoning()
        echo()
        release_notes()

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            click.echo("\n", err=True)
        self._is_reasoning = False


def plain_call(
    program: Program, params: Params, options: Mapping[str, Any]
) -> tuple[Program, Params, dict[str, Any]]:
    """The plain prompt, with only the values and the options that it uses."""
    plain = program.plain()
    return (
        plain,
        {name: value for name, value in params.items() if name in plain.parameters},
        {name: value for name, value in options.items() if name not in program.steering_options},
    )


def is_continued(messages: Sequence[Mapping[str, Any]] | None) -> bool:
    """Whether the model is to go on with a reply that the conversation has begun."""
    last = messages[-1] if messages else {}
    return last.get("role") == "assistant" and bool(last["content"] or last.get("tool_calls"))


def already_answered() -> BoolangError:
    return BoolangError(
        "the last turn is already answered, and the model adds nothing to it",
        hint="end the messages with a new one of the user's, or remove the reply to draw another",
    )


def sample_record(pieces: Sequence["Piece"]) -> dict[str, Any]:
    """The fields of a Completion."""
    return {
        "text": "".join(pieces),
        "token_ids": [piece.token_id for piece in pieces if piece.token_id is not None],
        "finish_reason": pieces[-1].finish_reason if pieces else None,
        "reasoning": "".join(piece.reasoning for piece in pieces) or None,
    }


def shortfall(record: Mapping[str, Any], options: Mapping[str, Any]) -> str | None:
    """What a sample lacks because it was cut short, if that is more than further text."""
    if record["finish_reason"] not in ("length", "context"):
        return None
    if record["reasoning"] and not record["text"]:
        return "there is no answer: the tokens ran out while the model was reasoning"
    if any(options.get(name) not in (None, ()) for name in CONSTRAINTS):
        return "the text is incomplete: the tokens ran out before it matched its constraint"
    return None
