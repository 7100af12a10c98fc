"""A user's prompt as source, with a group in braces added to its system message."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import tomlkit

from ..bytecode.binding import SYSTEM
from ..bytecode.conversation import INPUT, takes_input, takes_system
from ..bytecode.instructions import Load, has_roles, split_directives
from ..bytecode.program import Program
from ..common.errors import CompileError, OptionError, Source
from ..common.limits import MAX_VARIANTS
from ..common.terms import DEFAULT_DIALECT, Role
from ..compiler import compile_source
from ..lexer import Token, escape, tokenize
from ..runs.candidate import Candidate, split_header

_SYSTEM_MESSAGE = f"{Role('system')} {SYSTEM}"


def source_of(load: Load, before_role: str = "\n") -> str:
    """Source for one variant."""
    directives, parts = split_directives(load)
    pieces = [
        before_role * bool(index) + f"{part} " if isinstance(part, Role) else _piece(part)
        for index, part in enumerate(parts)
    ]
    return "".join([*map(str, directives), *pieces])


def _piece(part: object) -> str:
    return escape(part) if isinstance(part, str) else str(part)


def check_steerable(program: Program) -> None:
    """Refuse what would be lost, if the prompt were taken to be plain text."""
    if program.header.dialect not in (None, DEFAULT_DIALECT):
        raise OptionError(f"suggest writes only the {DEFAULT_DIALECT} dialect")
    if program.header.is_suggested:
        if program.source is None:
            raise OptionError("bytecode cannot be added to", hint="tune its .bool file")
        return
    source = program.source or ""
    start = len(source) - len(split_header(source)[1])
    tokens = list(tokenize(Source(source, "<program>"), start, DEFAULT_DIALECT, 2**62))
    marks = [token for token in tokens if token.type in ("OR", "AND", "NOT")]
    pairs = zip(tokens, tokens[1:], strict=False)
    marks += [token for token, after in pairs if token.type == "OPEN" and after.type != "CLOSE"]
    if marks or len(program.loads) > 1:
        mark = source[marks[0].span.start] if marks else "~"
        raise OptionError(
            f"suggest starts from a plain prompt, and this {mark} is not text",
            marks[0].span if marks else None,
            f"write \\{mark} for the character, or give the prompt to --system FILE, which takes "
            "it as it is; a program of your own goes to --against",
        )


def steerable(candidate: Candidate, systems: Collection[str | None], afresh: bool) -> Candidate:
    """The same prompt with `\\(system)` in it, so that a caller's own replaces the default.

    `systems` are the system messages that rows get from elsewhere. With `afresh`, steering that was
    suggested before goes.
    """
    if afresh and candidate.program.header.is_suggested:
        kept, candidate = candidate.program.header.tuned, candidate.plain()
        header = replace(candidate.program.header, tuned=kept)
        candidate = replace(candidate, program=replace(candidate.program, header=header))
    program, default = candidate.program, None
    body, load = _body(program), program.loads[0]
    own, end = _system_message(body)
    given = [each for each in systems if each is not None]
    if not candidate.is_chat or takes_system(program) or program.header.is_suggested:
        pass
    elif not own:
        turns = body if has_roles(load) or not load else f"{Role('user')} {body}"
        body, default = f"{_SYSTEM_MESSAGE}\n{turns}".rstrip("\n"), ""
    elif len(given) == len(systems) == 1:  # it is joined to the program's own
        body = f"{body[:end]}\n\n{SYSTEM}{body[end:]}"
    elif not given and {each.type for each in own[1:]} <= {"TEXT"}:
        default = candidate.prompt(candidate.reader.placeholder)[0].text
        gaps = (body[a.span.end : b.span.start] for a, b in zip(own, own[1:], strict=False))
        comments = "".join(re.findall(r"\\#.*\n", "".join(gaps)))
        body = f"{body[: own[0].span.start]}{comments}{_SYSTEM_MESSAGE}{body[end:]}"
    if len(given) == len(systems) == 1 and str(SYSTEM) in body:
        default = given[0]
    header = program.header
    params = {**header.params, **({} if default is None else {SYSTEM.name: default})}
    tuned = {name: value for name, value in (header.tuned or {}).items() if name != "handwritten"}
    program = replace(program, header=replace(header, params=params, tuned=tuned))
    return replace(candidate, program=_with_body(program, body))


def with_group(
    candidate: Candidate, sides: Sequence[str], weight: float | None = None
) -> Candidate:
    """With `{one~other}` at the end of its system message, or before a prompt with no roles."""
    body = _body(candidate.program)
    own, end = _system_message(body)
    operands = [each and (f" {each}" if own else f"{each}\n\n") for each in sides]
    group = "{" + "~".join(operands) + ("" if weight is None else f"\\:{weight:g}") + "}"
    program = _with_body(candidate.program, f"{body[:end]}{group}{body[end:]}")
    is_new = set(program.parameters) - set(candidate.program.parameters)
    return replace(candidate, program=_with_input(program, candidate) if is_new else program)


def with_examples(candidate: Candidate, turns: Sequence[tuple[str, str]]) -> Candidate:
    """With these turns after its system message. Braces keep them out of the plain prompt."""
    body = _body(candidate.program)
    own, end = _system_message(body)
    text = "".join(f"\n{Role('user')} {a}\n{Role('assistant')} {b}" for a, b in turns)
    if not own or text in body:
        return candidate
    program = _with_body(candidate.program, f"{body[:end]}{{{text}}}{body[end:]}")
    return replace(candidate, program=_with_input(program, candidate))


def _with_input(program: Program, before: Candidate) -> Program:
    """With turns of its own, or a parameter that rows fill, it must say where the message goes."""
    if takes_input(program) or not before.reader.placeholder.messages:
        return program
    return _with_body(program, f"{_body(program)}\n{Role('user')} {INPUT}")


def _body(program: Program) -> str:
    """As it was typed, with its comments, if that is known."""
    body = split_header(program.source or "")[1]
    for text in (body.rstrip("\r\n"), body) if program.source else ():
        with suppress(CompileError):  # the last newline may belong to a backslash
            if compile_source(text).program.loads == program.loads:
                return text
    return source_of(program.loads[0])


def _system_message(body: str) -> tuple[list[Token], int]:
    """The tokens of the opening system message, and where its text ends."""
    tokens = list(tokenize(Source(body, ""), 0, DEFAULT_DIALECT, MAX_VARIANTS))
    roles = [index for index, token in enumerate(tokens) if isinstance(token.value, Role)]
    if not roles or tokens[roles[0]].value.name != "system":
        return [], 0
    own = tokens[roles[0] : roles[1] if roles[1:] else None]
    # The newlines before a role are no part of the message.
    while roles[1:] and own[-1].type == "TEXT" and not own[-1].value.strip("\r\n"):
        own.pop()
    if roles[1:] and own[-1].type == "OPEN":  # of the example turns
        own.pop()
    start, end = own[-1].span.start, own[-1].span.end
    if roles[1:] and own[-1].type == "TEXT":
        end = start + len(body[start:end].rstrip("\r\n"))
    return own, end


def _with_body(program: Program, body: str) -> Program:
    """Other source under the program's header."""
    table = program.header.to_table()
    header = split_header(program.source)[0] if program.source else tomlkit.dumps(table)
    return replace(
        compile_source(body).program,
        header=replace(program.header, dialect=None),
        source=f"+++\n{header}+++\n{body}",
    )
