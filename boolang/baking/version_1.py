"""A folder of version 1. Its adapter was trained on that version's split, so it keeps it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

from ..bytecode.program import Program
from ..common.errors import OptionError
from ..runs.candidate import Candidate
from ..runs.file import VERSION_1, open_run_file
from ..runs.identity import digest_of
from ..runs.replies import Record
from ..runs.version_1 import bytecodes, find
from ..runs.workers import Worker
from ..tables.stored import StoredRows
from .folder import PEFT_FILES, Folder
from .plan import FORMAT_OPTIONS, BakePlan
from .rows import HELD_OUT_SHARE, MAX_HELD_OUT, Parts

_STAGES = {"teacher": "steered", "steered": "steered", "plain": "plain", "baked": "baked"}


def take_up(plan: BakePlan, rows: StoredRows, worker: Worker, folder: Folder, new: Parts) -> Parts:
    """Refuse another bake's folder. Else give the plan its rules, and return its split."""
    job = folder.manifest["job"]
    plan.teacher, changed = find(plan.teacher, worker, job)
    plan.student = replace(plan.student, reading=plan.teacher.reading)
    keys, digest = {}, hashlib.blake2b(digest_size=8)
    for row in range(len(rows)):
        try:
            teacher, student = (
                each.reader.read(rows[row]) for each in (plan.teacher, plan.student)
            )
        except OptionError:
            continue
        content = json.dumps([plan.seed, *teacher[:2]], sort_keys=True)
        keys[row] = hashlib.blake2b(content.encode(), digest_size=8).hexdigest()
        digest.update(json.dumps([row, keys[row], *student[:2]], sort_keys=True).encode())
    prompt = plan.student.program
    formats = {name: prompt.header.options.get(name) for name in FORMAT_OPTIONS}
    prompts = [digest_of([text, formats]) for text in bytecodes(Program(prompt.loads, ()))]
    same = {
        "input": job.get("input") == digest.hexdigest(),
        "prompt": job.get("prompt") in prompts,
        "training": job.get("training") == digest_of(asdict(plan.training)),
        "seed": job.get("seed") == plan.seed,
    }
    folder.refuse([*changed, *(part for part in same if not same[part])])

    firsts = {key: row for row, key in reversed(keys.items())}
    least = set(sorted(firsts)[: min(MAX_HELD_OUT, len(firsts) // HELD_OUT_SHARE)])
    training = [row for row, key in keys.items() if key not in least]
    held_out = sorted(firsts[key] for key in least)
    return Parts(training, held_out, training[: len(new.fitting)], new.columns)


@contextmanager
def earlier_replies(folder: Folder, rows: int) -> Iterator[Callable[..., Record | None]]:
    """Finds those of an unfinished folder, which had a file for each stage."""
    with ExitStack() as stack:
        paths = {name: folder.work / f"{name}.jsonl" for name in _STAGES}
        files = [
            (_STAGES[name], stack.enter_context(open_run_file(path, rows)))
            for name, path in paths.items()
            if path.exists()
        ]

        def find_reply(candidate: Candidate, row: int) -> Record | None:
            for side, file in files:
                # Its baked replies came from the adapter, and not from a rounded file.
                is_same = side == candidate.name and candidate.adapter in (None, PEFT_FILES[1])
                is_there = is_same and file.has(VERSION_1, row)
                if is_there and (replies := file.get(VERSION_1, row).get("replies")):
                    return {"samples": [each | {"token_ids": each["tokens"]} for each in replies]}
            return None

        yield find_reply
