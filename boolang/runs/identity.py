"""What tells one model from another, and one candidate from another, in a run's file."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..bytecode.program import Program
from ..common.options import GENERATION_OPTIONS, SCORING_OPTIONS, resolve_options
from .candidate import Candidate
from .inputs import SYSTEM, Reading
from .runner import settled
from .workers import Worker

_MODEL_FILES = ("*.safetensors", "*.bin", "*.gguf", "config.json", "adapter_config.json")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each model file: training changes every part of one
_LONGEST_VALUE = 120  # characters: every record repeats the settings, and bans may be thousands


def describe(
    candidate: Candidate, defaults: Mapping[str, Any], named: Mapping[str, str]
) -> dict[str, Any]:
    """Beside `defaults`, all that its replies depend on. `named` has the models' digests."""
    program, usual = candidate.program, asdict(resolve_options(defaults))
    used = SCORING_OPTIONS if candidate.is_scoring else GENERATION_OPTIONS
    settings = {
        name: value
        for name, value in asdict(settled(candidate, defaults)).items()
        # A job holds its seed apart, and speculation changes no token.
        if name in used and name not in ("seed", "speculate") and value != usual[name]
    }
    reading = candidate.reading._replace(column=candidate.reader.renamed, system_file=None)
    if not (candidate.bans_words or reading.words_parameter in program.parameters):
        reading = reading._replace(words=None)
    pairs = zip(Reading._fields, reading, Reading(), strict=True)
    settings |= {name: value for name, value, default in pairs if value != default}
    more = {
        "params": candidate.reader.defaults,
        "classifier": program.header.classifier and program.header.classifier.to_table(),
        "fixed": sorted(candidate.fixed),
        "scored": candidate.scored and digest_of(describe(candidate.scored, defaults, named)),
        **{name: getattr(candidate, name) for name in ("bans_words", "draw", "targets", "adapter")},
    }
    settings |= {name: value for name, value in more.items() if value}
    models = {name: named[name] for name in (*program.model_names, *program.judge_names)}
    described = {"program": program_digest(program), "settings": shortened(settings)}
    return described | ({"models": models} if models else {})


def fitted_for(candidate: Candidate, worker: Worker) -> dict[str, str]:
    """What a classifier knows the scores of."""
    settings, usual = asdict(candidate.settings), asdict(resolve_options())
    options = {name: settings[name] for name in SCORING_OPTIONS if settings[name] != usual[name]}
    system = candidate.reading.system  # a saved program has it as a parameter
    values = candidate.reader.defaults | ({} if system is None else {SYSTEM: system})
    parts = program_digest(candidate.program), values, options
    return {"model": digest_of(model_identity(worker.model)), "program": digest_of(parts)}


def shortened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON gives them back, with a digest in place of each long value."""
    texts = {name: json.dumps(value, sort_keys=True) for name, value in settings.items()}
    return {
        name: {"digest": digest_of(text)} if len(text) > _LONGEST_VALUE else json.loads(text)
        for name, text in texts.items()
    }


def program_digest(program: Program) -> str:
    bytecode = json.loads(Program(program.loads, program.combines).dumps())
    return digest_of([bytecode["loads"], bytecode["combines"]])


def model_digest(worker: Worker) -> str:
    return digest_of([model_identity(worker.model), worker.dtype])


def models_digests(worker: Worker) -> dict[str, str]:
    """Of those that programs call by name."""
    return {name: digest_of(model_identity(each)) for name, each in worker.named.items()}


def model_identity(name: str) -> list[str] | str:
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
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=6).hexdigest()
