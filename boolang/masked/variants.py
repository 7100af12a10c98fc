"""A program's variants as stretches of text that remember which parts came from a parameter."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import groupby

from ..bytecode.binding import Binding, Params, Segment
from ..bytecode.instructions import has_roles, split_directives
from ..bytecode.program import Program, bind, check_program, unused_parameters
from ..common.display import excerpt
from ..common.errors import BoolangError
from ..runtime.encoding import check_unicode

Stretch = tuple[Segment, ...]


def bind_plain(
    program: Program, params: Params | None, balance: bool | None = False, samples: bool = False
) -> tuple[Binding, list[Stretch]]:
    """The binding of a program of plain text, and each of its variants as one stretch."""
    check_program(program)
    if any(map(has_roles, program.loads)) or program.header.options.get("chat"):
        hint = "remove the roles, and chat from the header"
        raise BoolangError("fill, rewrite and senses read plain text, not a chat", hint=hint)
    for load in program.loads:
        if directives := split_directives(load)[0]:
            raise BoolangError(
                f"fill, rewrite and senses cannot use {directives[0]}: "
                "one masked model reads the whole of every variant",
                hint="remove the directive, or use boolang run",
            )
    binding = bind(program, params, balance)
    stretches = [message.segments for (message,) in binding.variants]
    for stretch in stretches:
        check_unicode(text_of(stretch), "the prompt")
    # A last space harms only what is appended, so the text's own warnings do not apply.
    about_ops = binding.warnings_about_ops(samples, balance)
    for warning in unused_parameters(program, params) + about_ops:
        warnings.warn(warning, stacklevel=4)
    return binding, stretches


def text_of(stretch: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in stretch)


def named(register: int, stretch: Stretch) -> str:
    """A variant as an error names it."""
    return f"variant {register} ({excerpt(text_of(stretch))})"


def coalesced(stretch: Stretch) -> Stretch:
    """Neighbours of one kind joined, so that a search of one segment misses nothing."""
    runs = groupby(stretch, key=lambda segment: segment.literal)
    return tuple(Segment(text_of(run), literal) for literal, run in runs)


def up_to(stretch: Sequence[Segment], end: int) -> Stretch:
    """The first `end` characters."""
    kept = []
    for segment in stretch:
        kept.append(segment._replace(text=segment.text[: max(end, 0)]))
        end -= len(segment.text)
    return tuple(kept)


def without_last_spaces(stretch: Sequence[Segment]) -> Stretch:
    """The space before a word belongs to the word's token, or to the mask that hides it."""
    return up_to(stretch, len(text_of(stretch).rstrip(" ")))
