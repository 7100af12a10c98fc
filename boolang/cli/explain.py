from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..bytecode.binding import Params
from ..common.display import to_json
from ..common.files import write_file
from .common import (
    ModelChoice,
    ProgramSource,
    conversation_options,
    json_option,
    param_options,
    program_options,
    run_options,
    scoring_model_options,
)
from .output import check_output_path, console, echo, echo_json, report
from .samples import already_answered, is_continued, shortfall

if TYPE_CHECKING:
    from ..explanation import Explanation

_VARIANT_CONTEXT = 35  # characters on each side of where variants differ
_MOST_DETAILS = 4  # columns for variants and ops, where a terminal must hold them
_COLOURED_CHANGE = 1.5
_STYLES = {"raised": "green", "lowered": "red"}


@click.command("explain")
@click.argument("file", required=False)
@program_options
@param_options
@conversation_options
@scoring_model_options
@run_options(without=["n", "speculate"])
@json_option
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write a self-contained page here.",
)
def command(
    file: str | None,
    source: ProgramSource,
    params: Params,
    messages: list[dict[str, Any]] | None,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
    html: Path | None,
) -> None:
    """Generate, and show what the operators did at each token."""
    program = source.load_or_blank(file) if messages else source.load(file)
    if html:
        check_output_path(html, file)
    vm = model.load(program, params, messages)
    explanation = vm.explain(program, params, messages=messages, **options)
    has_text = explanation.text.strip() or explanation.reasoning
    if is_continued(messages) and explanation.finish_reason == "eos" and not has_text:
        raise already_answered()
    if as_json:
        for record, sentence in zip(explanation, explanation.sentences, strict=True):
            echo_json(record.to_dict() | {"sentence": sentence})
    else:
        _print_variants(explanation)
        _print_table(explanation)
        echo(f"\n{explanation.text}")
    if lack := shortfall(vars(explanation) | {"text": explanation.text}, explanation.options):
        report("warning", lack)
    if html:
        write_file(html, explanation.to_html())
        report("note", f"wrote {html}")


def _print_variants(explanation: "Explanation") -> None:
    outline = explanation._outline()
    for register, directives in enumerate(outline.directives):
        text = "".join(part.text for part in outline.parts(register, _VARIANT_CONTEXT))
        echo(" ".join(filter(None, [f"v{register}:", directives, to_json(text)])))
    echo()
    if explanation.reasoning:
        echo(f"reasoning, not steered: {to_json(explanation.reasoning)}\n")


def _print_table(explanation: "Explanation") -> None:
    from rich.table import Table
    from rich.text import Text

    terminal, columns = console(), explanation._columns()
    details = [column for column in columns if column.kind == "detail"]
    left_out = details[_MOST_DETAILS:] if terminal.is_terminal else []
    shown = [column for column in columns if column not in left_out]
    table = Table(box=None, pad_edge=False)
    for heading, _, kind in shown:
        justify: Any = "right" if kind in ("figure", "detail") else "left"
        table.add_column(heading, justify=justify, style=_STYLES.get(kind), overflow="fold")
    for index, record in enumerate(explanation._answer):
        token, *cells = (column.cells[index] for column in shown)
        is_raised, is_lowered = (
            record.change > _COLOURED_CHANGE,
            record.change < 1 / _COLOURED_CHANGE,
        )
        colour = _STYLES["raised"] if is_raised else _STYLES["lowered"] if is_lowered else ""
        table.add_row(Text(token, style=f"bold {colour}"), *cells)
    terminal.print(table)
    if left_out:
        report("note", f"{len(left_out)} more columns are in --json and --html")
