import dataclasses
import secrets
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import click

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.display import printable
from ..common.errors import OptionError
from ..common.options import GENERATION_OPTIONS, PROMPT_OPTIONS, Options, resolve_options
from ..runs.batching import batch
from .common import (
    ModelChoice,
    ProgramSource,
    conversation_options,
    json_option,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import console, echo, echo_json, progress_bar, report
from .samples import (
    SamplePrinter,
    already_answered,
    is_continued,
    plain_call,
    sample_record,
    shortfall,
)

if TYPE_CHECKING:
    from ..vm import VM, Piece


@click.command("run")
@click.argument("file", required=False)
@program_options
@param_options
@conversation_options
@model_options
@run_options()
@click.option("--compare", is_flag=True, help="Show the plain prompt's text beside it.")
@json_option
def command(
    file: str | None,
    source: ProgramSource,
    params: Params,
    messages: list[dict[str, Any]] | None,
    model: ModelChoice,
    options: dict[str, Any],
    compare: bool,
    as_json: bool,
) -> None:
    """Generate text from a program.

    FILE is a .bool or .boolc file, or - for standard input. Flags override its header. A program
    whose header lists labels gives one of them, unless an option says how to write text.
    """
    program = source.load_or_blank(file) if messages else source.load(file)
    if compare and resolve_options(program.header.options, options).seed is None:
        options["seed"] = secrets.randbits(32)
    request = _Request(model.load(program, params, messages), program, params, messages, options)
    if compare:
        _compare(request, as_json)
        return
    if _gives_a_label(program, options):
        _print_label(request, as_json)
        return
    for record in request.records(streams=not as_json):
        if as_json:
            echo_json(record)


@dataclasses.dataclass(frozen=True)
class _Request:
    vm: "VM"
    program: Program
    params: Params
    messages: list[dict[str, Any]] | None
    options: dict[str, Any]
    is_plain: bool = False

    @property
    def settings(self) -> Options:
        from ..vm import engine_of

        layers = engine_of(self.vm).defaults, self.program.header.options, self.options
        return resolve_options(*layers)

    def records(self, streams: bool = False) -> Iterator[dict[str, Any]]:
        """Each sample, once it is whole. With `streams`, its text is printed as it comes."""
        settings, printer = self.settings, SamplePrinter()
        shortfalls: Counter[str] = Counter()
        sample: list[Piece] = []
        for piece in self._in_order(on_screen=streams and sys.stdout.isatty()):
            if streams:
                if settings.n > 1 and not sample:
                    click.secho(f"--- sample {piece.sample + 1} of {settings.n} ---", dim=True)
                printer.add(piece)
            sample.append(piece)
            if piece.finish_reason:
                if streams:
                    printer.end()
                    if piece.finish_reason == "context":
                        report("note", "stopped at the end of the model's context")
                record, sample = sample_record(sample), []
                if lack := shortfall(record, vars(settings)):
                    shortfalls[lack] += 1
                yield {"sample": piece.sample, **record}
        for lack, count in shortfalls.items():
            share = f" ({count:,} of the {settings.n:,} samples)" if settings.n > 1 else ""
            hint = f"--max-tokens is {settings.max_tokens:,}"
            report("warning", f"{lack}{share}\n  hint: {hint}")

    def _in_order(self, on_screen: bool) -> Iterator["Piece"]:
        """All pieces, one sample after another. Samples are made together, so later ones wait."""
        with warnings.catch_warnings(record=True) as held:
            pieces = self.vm.stream(
                self.program, self.params, messages=self.messages, **self.options
            )
        if is_continued(self.messages) and not self.is_plain:
            pieces = _unless_finished(pieces)
        for warning in held:  # beside that error, one about the reply's last space would mislead
            warnings.warn(warning.message, stacklevel=1)
        waiting: dict[int, list[Piece]] = defaultdict(list)
        current, total = 0, self.settings.n * self.settings.max_tokens
        # Text that streams to the screen is its own sign of progress.
        with progress_bar(total, "token", hidden=on_screen, delay=1) as bar:
            for piece in pieces:
                bar.update()
                waiting[piece.sample].append(piece)
                while ready := waiting.pop(current, None):
                    yield from ready
                    current += ready[-1].finish_reason is not None


def _unless_finished(pieces: Iterator["Piece"]) -> Iterator["Piece"]:
    """Nothing is printed until it is known that the last message goes on."""
    first: list[Piece] = []
    for piece in pieces:
        first.append(piece)
        if piece.strip() or piece.reasoning or piece.finish_reason not in (None, "eos"):
            return chain(first, pieces)
    raise already_answered()


def _gives_a_label(program: Program, options: dict[str, Any]) -> bool:
    of_text = {*GENERATION_OPTIONS} - {*PROMPT_OPTIONS}
    is_listed = program.header.labels and not isinstance(program.header.labels, str)
    return bool(is_listed) and of_text.isdisjoint([*options, *program.header.options])


def _print_label(request: _Request, as_json: bool) -> None:
    """The one that `batch` gives such a row."""
    row = {**request.params, **({"messages": request.messages} if request.messages else {})}
    (record,) = batch(request.vm, request.program, [row], **request.options)
    if "error" in record:
        raise OptionError(record["error"])
    if as_json:
        echo_json({name: value for name, value in record.items() if name not in ("row", "input")})
        return
    echo(record["winner"] or "")
    if record.get("doubtful"):
        report("note", f"it is doubtful, at a confidence of {record['confidence']:.2f}")


def _compare(request: _Request, as_json: bool) -> None:
    steered, settings = list(request.records()), request.settings
    program, params, options = plain_call(request.program, request.params, request.options)
    plain = _Request(request.vm, program, params, request.messages, options, is_plain=True)
    pairs = zip(plain.records(), steered, strict=True)
    if as_json:
        for plain_record, record in pairs:
            del plain_record["sample"]
            echo_json({**record, "plain": plain_record, "seed": settings.seed})
        return

    from rich import box
    from rich.table import Column, Table

    columns = [Column(title, ratio=1, overflow="fold") for title in ("plain", "steered")]
    table = Table(*columns, box=box.SQUARE, show_lines=True, expand=True)
    for pair in pairs:
        if any(record["reasoning"] for record in pair):
            thoughts = (f"reasoning: {(record['reasoning'] or '').strip()}" for record in pair)
            table.add_row(*map(printable, thoughts), style="dim")
        table.add_row(*(printable(record["text"].strip("\n")) for record in pair))
    terminal = console()
    terminal.width = min(terminal.width, 100)
    terminal.print(table)
    if not settings.greedy:
        report("note", f"both sides were sampled with --seed {settings.seed}")
