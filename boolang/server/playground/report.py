"""All that the page shows as one types. A fault in the program is an answer, not an error."""

from contextlib import suppress

from ...bytecode.instructions import load_size
from ...bytecode.program import bind
from ...common.errors import BoolangError, BoolangWarning
from ...common.grammar import check_without_model
from ...common.header import Header
from ...common.options import resolve_options
from ...common.terms import DEFAULT_DIALECT, DIALECTS
from ...explanation.markup import variant_list
from ...explanation.outline import Outline
from ...lexer import BOM
from ...syntax.header_text import read_header
from ..catalogue import Catalogue
from ..fields import Json
from ..limits import MAX_MARKS, check, check_sources
from .draft import OPTIONS, Draft, own_value, parameter_kinds


def report(draft: Draft, catalogue: Catalogue) -> Json:
    found: Json = {"form": form(draft, catalogue)}
    problems = []
    for name in OPTIONS:
        try:
            draft.option(name, catalogue.limits)
        except BoolangError as error:
            problems.append(_problem(error, draft.source) | {"field": name})
    # A refused field leaves the program worth showing.
    draft = draft.model_copy(update={problem["field"]: None for problem in problems})
    try:
        own = draft.request(catalogue)
        request = draft.in_conversation(own)
        catalogue.check_size([request])
        written = sum(map(load_size, own.program.loads))  # long names of parameters count here
        check(written, catalogue.limits.max_body_bytes, "bytes of listing", "--max-body-bytes")
        check_without_model(options := request.options)
        binding = bind(request.program, request.params, options.balance)
        warnings = [*request.warnings, *binding.warnings(options.chat, balance=options.balance)]
        found["variants"] = variant_list(Outline.of(request.program, request.params))
        found["listing"] = own.program.disassemble()
        problems += [_problem(warning, draft.source) for warning in warnings]
    except BoolangError as error:
        problems.append(_problem(error, draft.source))
    return found | {"problems": problems}


def form(draft: Draft, catalogue: Catalogue) -> Json:
    """The fields, each with the value that it has if it is left alone."""
    header, start, is_header_read = Header(), 0, False
    with suppress(BoolangError):  # the compiler reports it
        check_sources([draft.source])
        (header, start), is_header_read = read_header(draft.text), True
    options = resolve_options(draft.page_options(catalogue, header), header.options)
    values = {name: str(getattr(options, name)).removesuffix(".0") for name in OPTIONS}
    in_header = set(header.options)
    if options.greedy:
        values["temperature"] = "0"
    if header.options.get("greedy"):
        in_header.add("temperature")
    fields = [
        {"group": "options", "name": name, "value": value, "is_in_header": name in in_header}
        for name, value in values.items()
    ]
    for name, kind in list(parameter_kinds(draft.text.text[start:]).items())[:MAX_MARKS]:
        about = {"value": own_value(header, name, kind), "is_in_header": name in header.params}
        fields.append({"group": "params", "name": name, "kind": kind, **about})
    operators = "".join(DIALECTS[header.dialect or DEFAULT_DIALECT])
    return {"operators": operators, "fields": fields, "is_header_read": is_header_read}


def _problem(found: BoolangError | BoolangWarning, source: str) -> Json:
    kind = "error" if isinstance(found, BoolangError) else "warning"
    problem: Json = {"kind": kind, "message": found.message, "hint": found.hint}
    if span := found.span:
        skipped = source.startswith(BOM)
        # A browser counts in UTF-16.
        start, end = (
            len(source[: offset + skipped].encode("utf-16-le", "surrogatepass")) // 2
            for offset in (span.start, span.end)
        )
        problem |= {"start": start, "end": end, "line": span.line, "column": span.column}
    return problem
