"""Run files of version 1, whose jobs were known only by digests.

To find what one was run under, the command's arguments are read by that version's rules, and their
digests are compared with the file's.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from ..bytecode.program import Program
from ..common.display import to_json
from ..common.errors import BoolangError
from ..tables.cells import Uncalculated, Valued
from .candidate import Candidate
from .file import VERSION_1
from .identity import digest_of, model_identity
from .run import Run
from .workers import Worker

DEFAULTS = {
    **{"n": 1, "max_tokens": 100, "greedy": False, "temperature": 0.7, "top_k": 50, "top_p": 0.95},
    **{"min_p": 0.0, "repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0},
    **{"cutoff": 0.0, "calibrate": True, "backtrack": False, "rule": "token", "chat": False},
    **{"judge_top_k": 32, "overlap": 0.25},
}


def carry_on(run: Run, candidate: Candidate) -> Candidate:
    """For a batch: the candidate that wrote the file's records, which are then its own."""
    job = run.file.jobs[VERSION_1]
    old, changed = find(candidate, run.worker, job)
    is_same_input = job["input"] == run.rows.digest
    if not (is_same_input or changed) and _differs_only_in_formats(run):
        if not all(run.file.has(VERSION_1, row) for row in range(len(run.rows))):
            message = f"{run.file.name} was begun when a workbook's cells read as they were shown"
            hint = "finish it with the release that began it, or add --overwrite to start again"
            raise BoolangError(message, hint=hint)
        is_same_input = True
    changed += ["input"] * (not is_same_input)
    changed += ["seed"] * (job.get("seed") != run.seed)
    if changed or "tuning" in job:
        raise run.file.another_job(changed or ["command"])
    run.defaults = DEFAULTS
    run.file.adopt(run.key(old))
    return old


def _differs_only_in_formats(run: Run) -> bool:
    """Whether the records are of this workbook, as the reader of version 1 gave its cells."""
    has_values = False
    for number in run.file.rows(VERSION_1):
        now = run.rows[number] if number < len(run.rows) else None
        if not isinstance(now, dict):
            return False
        then = run.file.get(VERSION_1, number)["input"] or {}
        for name in now.keys() | then.keys():
            if now.get(name) != then.get(name):
                # A cell that was merged with the one above had no value.
                is_merged = number and not then.get(name) and run.rows[number - 1].get(name)
                if not (isinstance(now.get(name), Valued | Uncalculated) or is_merged):
                    return False
                has_values = True
    return has_values


def find(
    candidate: Candidate, worker: Worker, job: Mapping[str, Any], *more_models: Program
) -> tuple[Candidate, list[str]]:
    """The candidate as version 1 read it, and the parts of the job that are not its."""
    programs = [candidate.program, *more_models]
    used = [name for each in programs for name in (*each.model_names, *each.judge_names)]
    others = {name: model_identity(worker.named[name]) for name in used}
    model = digest_of([model_identity(worker.model), worker.dtype, *([others] if others else [])])
    bare = Program(candidate.program.loads, candidate.program.combines)
    found = next((old for old, digest in _readings(candidate) if digest == job["settings"]), None)
    matches = {
        "program": job["program"] in map(digest_of, bytecodes(bare)),
        "model": job["model"] == model,
        "settings": found is not None,
    }
    return found or candidate, [part for part, is_same in matches.items() if not is_same]


def bytecodes(program: Program) -> list[str]:
    """As it may have been written then."""
    document = json.loads(program.dumps())
    return [to_json(document | {"version": version}) + "\n" for version in (1, 2)]


def _readings(candidate: Candidate) -> Iterator[tuple[Candidate, str]]:
    """A flag's bans replaced the header's and a file's added to them, and either may be meant."""
    header, reading = candidate.program.header.options, candidate.reading
    bare = candidate.without(*header, *candidate.options)
    for adds, has_labels in product((False, True), repeat=2):
        options = asdict(candidate.settings) | DEFAULTS | {**header, **candidate.options}
        options["template_args"] = candidate.settings.template_args
        for name in ("ban", "ban_regex") if adds else ():
            options[name] = (*header.get(name, ()), *candidate.options.get(name, ()))
        for name in "choices", "regex", "json_schema":
            options[name] = getattr(candidate.settings, name)
        own = {
            name: value
            for name, value in options.items()
            if value not in (None, (), DEFAULTS.get(name)) or value is False and name == "balance"
        }
        own = {name: value for name, value in own.items() if name not in ("seed", "speculate")}
        # Labels in a header got their space, and those of a flag did not.
        labels, exact = (reading.continuation, ())[:: 1 if has_labels else -1]
        renamed = candidate.reader.renamed
        settings: list[Any] = [own, candidate.reader.defaults, reading.score, exact]
        settings += [[labels, renamed]] if labels or renamed else []
        settings += [reading.choices] if reading.choices else []
        # Given in one layer, a temperature leaves `greedy` as it is.
        program = replace(bare.program, header=replace(bare.program.header, options=own))
        old = reading._replace(continues=True, version=1, is_exact=not labels)
        yield replace(bare, program=program, reading=old), digest_of(settings)
