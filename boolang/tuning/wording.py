"""The plain prompt as source, with words added to its system message."""

from contextlib import suppress
from dataclasses import replace

import tomlkit

from ..bytecode.instructions import Load, has_roles, split_directives
from ..bytecode.program import Program
from ..common.errors import CompileError, Source
from ..common.limits import MAX_VARIANTS
from ..common.terms import DEFAULT_DIALECT, Param, Role
from ..compiler import compile_source
from ..lexer import escape, tokenize
from ..syntax.header_text import CLOSING, OPENING


def split_header(source: str) -> tuple[str, str]:
    """The header's TOML, and the text after it."""
    if (opening := OPENING.match(source)) and (closing := CLOSING.search(source, opening.end())):
        return source[opening.end() : closing.start()], source[closing.end() :]
    return "", source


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


def plain_source(program: Program) -> str:
    """The first variant: as it was typed, with its comments, if it is the only one."""
    loads = program.first_variant().loads
    if program.source and len(program.loads) == 1 and _has_default_dialect(program):
        body = split_header(program.source)[1].rstrip("\r\n")
        with suppress(CompileError):  # the last newline may belong to a backslash
            if compile_source(body).program.loads == loads:
                return body
    return source_of(loads[0])


def _has_default_dialect(program: Program) -> bool:
    return program.header.dialect in (None, DEFAULT_DIALECT)


def with_body(program: Program, body: str) -> Program:
    """Other source under the program's header."""
    table = program.header.to_table()
    header = split_header(program.source)[0] if program.source else tomlkit.dumps(table)
    return replace(
        compile_source(body).program,
        header=replace(program.header, dialect=None),
        source=f"+++\n{header}+++\n{body}",
    )


def with_instruction(program: Program, instruction: str, is_chat: bool) -> Program:
    """The plain prompt with this source at the end of its system message, or else before it."""
    body, load = plain_source(program), program.first_variant().loads[0]
    if not has_roles(load):
        if not is_chat:
            return with_body(program, f"{instruction}\n\n{body}")
        body = f"\\@user {body}" if load else ""
    tokens = list(tokenize(Source(body, ""), 0, DEFAULT_DIALECT, MAX_VARIANTS))
    roles = [token for token in tokens if isinstance(token.value, Role)]
    if not roles or roles[0].value.name != "system":
        return with_body(program, f"\\@system {instruction}\n{body}".rstrip("\n"))
    turn = next((role.span.start for role in roles if role.value.name != "system"), len(body))
    last = [token for token in tokens if token.span.end <= turn][-1]
    end = last.span.end
    if last.type == "TEXT":  # the newlines before a role are no part of the message
        end = last.span.start + len(body[last.span.start : end].rstrip("\r\n"))
    gap = "" if body[:end].endswith((" ", "\n")) else " \\\n"
    return with_body(program, f"{body[:end]}{gap}{instruction}{body[end:]}")


def is_bare_system_message(program: Program) -> bool:
    """Whether it is text alone, which no row could fill: a system prompt as people keep one."""
    parts = program.loads[0]
    is_text = bool(parts) and not any(isinstance(part, Role | Param) for part in parts)
    return is_text and len(program.loads) == 1 and not program.header.options.get("chat")


def as_system_message(program: Program) -> Program:
    return with_body(program, "\\@system " + plain_source(program))
