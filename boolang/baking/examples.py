"""The teacher's stored replies as the student learns them: after its own prompt, in tokens."""

from collections.abc import Iterable, Iterator
from typing import IO

from ..common.display import to_json
from ..common.errors import BoolangError, BoolangWarning
from ..runs.candidate import Candidate
from ..runs.replies import Record, samples_in
from ..runs.run import Run


def examples(
    run: Run, teacher: Candidate, student: Candidate, rows: Iterable[int]
) -> Iterator[Record]:
    """One for each row that has replies."""
    for row in rows:
        samples = samples_in(run.record(teacher, row))
        if not all(sample.get("targets") for sample in samples):
            continue  # it failed, or its prompt filled the context
        inputs = student.reader.read(run.rows[row])
        try:
            job = run.worker.vm.prepare(student.program, inputs.params, messages=inputs.messages)
        except BoolangError as error:
            run.warn(BoolangWarning(f"row {row} is left out: {error.message}"))
            continue
        replies = [_reply(run, sample, len(job.prompt_ids)) for sample in samples]
        yield {"row": row, "prompt": job.prompt_ids, "replies": replies}


def write_examples(records: Iterable[Record], file: IO[str]) -> int:
    """Returns their number."""
    count = 0
    for record in records:
        file.write(to_json(record) + "\n")
        count += 1
    return count


def _reply(run: Run, sample: Record, prompt_tokens: int) -> Record:
    backend, eos = run.worker.vm.backend, run.worker.vm.tokenizer.eos_id
    tokens, targets = sample["token_ids"], sample["targets"]
    # A constraint ends a reply with no EOS token, and the student has only that way to stop.
    if (
        sample.get("finish_reason") == "eos"
        and eos is not None
        and tokens[-1] not in backend.eos_ids
    ):
        targets.append([[eos], [1.0], []])
    if backend.context_length:  # the student's prompt may be the longer one
        del targets[backend.context_length - prompt_tokens + 1 :]
    return {"tokens": tokens, "targets": targets}
