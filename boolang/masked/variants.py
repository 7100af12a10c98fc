"""A program's variants as segments of text, which remember whether they came from a parameter."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import groupby

from ..bytecode.binding import Binding, Params, Segment
from ..bytecode.instructions import has_roles, split_directives
from ..bytecode.program import Program, bind, check_program, unused_parameters
from ..common.display import excerpt
from ..common.errors import BoolangError
from ..runtime.encoding import check_unicode

Segments = tuple[Segment, ...]


def bind_plain(
    program: Program, params: Params | None, balance: bool | None = False, samples: bool = False
) -> tuple[Binding, list[Segments]]:
    """The binding of a program of plain text, and each of its variants as its segments."""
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
    variants = [message.segments for (message,) in binding.variants]
    for segments in variants:
        check_unicode(text_of(segments), "the prompt")
    # A last space harms only what is appended, so the text's own warnings do not apply.
    about_ops = binding.warnings_about_ops(samples, balance)
    for warning in unused_parameters(program, params) + about_ops:
        warnings.warn(warning, stacklevel=4)
    return binding, variants


def text_of(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments)


def named(register: int, segments: Segments) -> str:
    """A variant as an error names it."""
    return f"variant {register} ({excerpt(text_of(segments))})"


def coalesced(segments: Segments) -> Segments:
    """Neighbours of one kind joined, so that a search of one segment misses nothing."""
    runs = groupby(segments, key=lambda segment: segment.literal)
    return tuple(Segment(text_of(run), literal) for literal, run in runs)


def up_to(segments: Sequence[Segment], end: int) -> Segments:
    """The first `end` characters."""
    kept = []
    for segment in segments:
        kept.append(segment._replace(text=segment.text[: max(end, 0)]))
        end -= len(segment.text)
    return tuple(kept)


def without_last_spaces(segments: Sequence[Segment]) -> Segments:
    """The space before a word belongs to the word's token, or to the mask that hides it."""
    return up_to(segments, len(text_of(segments).rstrip(" ")))
