"""Records as a table for a spreadsheet: in row order, beside their input columns."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..common.display import to_json
from ..common.errors import OptionError
from ..common.files import replacing
from .columns import column_key
from .runner import Record, winner

SEPARATORS = {".csv": ",", ".tsv": "\t"}

_SCORE_FIELDS = ("continuation", "logprob")
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_SIGNED_NUMBER = re.compile(r"\s*[-+]\d*[.,]?\d+(?:[eE][-+]?\d+)?%?\s*")


def check_export_path(path: Path) -> None:
    if path.suffix.lower() not in SEPARATORS or path.is_dir():
        hint = "a spreadsheet opens either"
        raise OptionError(f"--export writes a .csv or a .tsv file, not {path.name}", hint=hint)


def export_table(read: Callable[[], Iterable[Record]], path: Path) -> None:
    """`read` gives the records in order. It is called twice: the header needs every column."""
    inputs: dict[str, None] = {}
    outputs: dict[str, None] = {}
    for record in read():
        inputs |= dict.fromkeys(record["input"] or ())
        outputs |= dict.fromkeys(_outputs(record))
    results = sorted(outputs, key="error".__eq__)
    taken = set(map(column_key, inputs))
    # With a BOM, Excel reads the file as UTF-8.
    with replacing(path, encoding="utf-8-sig") as stream:
        separator = SEPARATORS[path.suffix.lower()]
        writer = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, [*inputs, *(_unused(name, taken) for name in results)]))
        for record in read():
            cells = [*map((record["input"] or {}).get, inputs), *map(_outputs(record).get, results)]
            writer.writerow(map(_cell, cells))


def _outputs(record: Record) -> dict[str, Any]:
    if "error" in record:
        return {"error": record["error"]}
    if "scores" in record:
        texts, logprobs = ([each[field] for each in record["scores"]] for field in _SCORE_FIELDS)
        cells = {"winner": record.get("winner") or winner(texts, logprobs)}  # 0.1 named none
        for place, score in enumerate(record["scores"], 1):
            cells |= {f"{field}_{place}": score[field] for field in _SCORE_FIELDS}
        return cells
    cells = {}
    for place, sample in enumerate(record.get("samples", [record]), 1):
        suffix = f"_{place}" if "samples" in record else ""
        fields = (field for field in ("text", "reasoning", "finish_reason") if field in sample)
        cells |= {field + suffix: sample[field] for field in fields}
    return cells | ({"seed": record["seed"]} if "seed" in record else {})


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"output_{name}"
    return name


def _cell(value: Any) -> Any:
    """The value as text or a number, which no spreadsheet runs as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = value if isinstance(value, str) else to_json(value)
    is_formula = _FORMULA.match(unicodedata.normalize("NFKC", text))
    return f"'{text}" if is_formula and not _SIGNED_NUMBER.fullmatch(text) else text
