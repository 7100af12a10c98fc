"""What tells one batch job from another, as short digests that each of its records carries."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from ..bytecode.program import Program
from ..common.errors import BoolangError, OptionError
from ..common.options import Options
from .plan import BatchPlan

_DIGEST_BYTES = 6
_MODEL_FILES = ("*.safetensors", "*.bin", "*.gguf", "config.json", "adapter_config.json")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each model file: training changes every part of one


class Survey(NamedTuple):
    rows: int
    digest: str


def survey(rows: Iterable[object], name: str, plan: BatchPlan) -> Survey:
    """Read a table through, and refuse it if none of its rows can run."""
    digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    count = faults = 0
    first_fault = ""
    for row in rows:
        count += 1
        cells = row.items() if isinstance(row, Mapping) else ()
        # As text, since 1.50 and 1.5 make different prompts.
        digest.update(_canonical({key: cell if cell is None else str(cell) for key, cell in cells}))
        if faults == count - 1:  # no row so far can run
            try:
                plan.read(row)
            except OptionError as error:
                faults, first_fault = count, first_fault or error.message
    if count and faults == count:
        raise BoolangError(f"no row of {name} can run; in the first, {first_fault}")
    return Survey(count, digest.hexdigest())


def identify(
    plan: BatchPlan, table: str, model: str, dtype: str | None, named: Mapping[str, str]
) -> dict[str, str]:
    """`table` is the rows' digest, and `named` holds the models that the program calls by name."""
    # What is unused or at its default is left out, so that a new release keeps the digests.
    usual = asdict(Options())
    options = {name: value for name, value in asdict(plan.settings).items() if value != usual[name]}
    options.pop("seed", None)  # a record holds it in the clear
    options.pop("speculate", None)  # it changes no token
    settings: list[Any] = [options, plan.defaults, plan.score, plan.continuation]
    settings += [[plan.labels, plan.renamed]] if plan.labels or plan.renamed else []
    others = {name: _model_identity(other) for name, other in named.items()}
    return {
        "program": digest_of(Program(plan.program.loads, plan.program.combines).dumps()),
        "model": digest_of([_model_identity(model), dtype, *([others] if others else [])]),
        "settings": digest_of([*settings, *([plan.choices] if plan.choices else [])]),
        "input": table,
    }


def _model_identity(name: str) -> list[str] | str:
    """A local model goes by its weights: its folder may move, or get a later checkpoint."""
    path = Path(name).expanduser()
    files = [path] if path.is_file() else _model_files(path)
    with suppress(OSError, ValueError, KeyError, TypeError):  # only an adapter has a base
        adapter = json.loads((path / "adapter_config.json").read_bytes())
        files += _model_files(Path(adapter["base_model_name_or_path"]))
    return [_sampled_digest(file) for file in files] or name


def _model_files(folder: Path) -> list[Path]:
    return sorted(file for kind in _MODEL_FILES for file in folder.glob(kind))


def _sampled_digest(file: Path) -> str:
    size = file.stat().st_size
    digest = hashlib.blake2b(str(size).encode())
    with file.open("rb") as stream:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            stream.seek(offset)
            digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def digest_of(value: Any) -> str:
    return hashlib.blake2b(_canonical(value), digest_size=_DIGEST_BYTES).hexdigest()


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()
