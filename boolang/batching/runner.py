"""Rows in, records out. The VM's scheduler does the batching."""

import math
import os
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..bytecode.binding import Params
from ..bytecode.conversation import BLANK, with_prompt
from ..bytecode.program import Program
from ..common.display import excerpt
from ..common.errors import BoolangError, BoolangWarning, ModelError, OptionError
from .plan import BatchPlan, Filling, row_seed

if TYPE_CHECKING:
    from ..vm import VM, Job

Record = dict[str, Any]
Records = Generator[Record, None, None]
Numbered = Iterable[tuple[int, object]]

_MAX_REFUSED = 256  # error records that may wait for the VM to hand back a job


def batch(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    params: Params | None = None,
    *,
    score: str | Sequence[str] = (),
    continuation: str | Sequence[str] = (),
    choices: str | Sequence[str] | None = None,
    skip: Container[int] = (),
    column: Mapping[str, str] | None = None,
    **options: Any,
) -> Iterator[Record]:
    """Run the program on each row, and yield each row's record when it is ready.

    Rows are read as there is room for them, and `params` fill what a row lacks. `options` are those
    of `VM.generate`. To score instead, name the columns that hold a continuation each in `score`,
    or the column that holds a list of them in `choices`, or give the same ones for all rows in
    `continuation`. Rows whose numbers are in `skip` are passed over. `column` maps a parameter to
    the column that fills it.
    """
    check_rows(rows)
    scored, options = split_choices(choices, options)
    plan = BatchPlan(program, params, options, score, continuation, scored, column)
    return Runner(vm, plan).records(pending(rows, skip))


def check_rows(rows: object) -> None:
    if isinstance(rows, str | bytes | os.PathLike | Mapping) or not isinstance(rows, Iterable):
        hint = "give a list of dicts, a csv.DictReader or a generator"
        raise OptionError(f"rows must be many rows, not one {type(rows).__name__}", hint=hint)


def split_choices(choices: Any, options: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """A text names a column of choices to score. A list is the constraint of `VM.generate`."""
    return (
        (choices, options) if isinstance(choices, str) else (None, options | {"choices": choices})
    )


def pending(rows: Iterable[object], done: Container[int]) -> Numbered:
    return ((number, row) for number, row in enumerate(rows) if number not in done)


class Runner:
    def __init__(self, vm: "VM", plan: BatchPlan) -> None:
        self._vm, self._plan = vm, plan
        # What the model refuses here is the job's fault, and is not to be blamed on each row.
        params, options = plan.placeholder.params, self._options(plan.placeholder)
        if plan.is_scoring:
            vm.prepare_score(plan.program, plan.continuation, params, **options)
        else:
            vm.prepare(plan.program, params, **options)

    def _options(self, filling: Filling) -> dict[str, Any]:
        return self._plan.options | {"messages": filling.messages}

    def records(self, rows: Numbered) -> Records:
        unread = iter(rows)
        running: dict[Job, tuple[Record, Callable[[], Record]]] = {}
        refused: list[Record] = []
        has_more = True

        def jobs() -> Iterator["Job"]:
            nonlocal has_more
            for number, row in unread:
                record = {"row": number, "input": dict(row) if isinstance(row, Mapping) else None}
                try:
                    job, result = self._prepare(number, row)
                except BoolangError as error:
                    refused.append(record | {"error": error.message})
                    if len(refused) >= _MAX_REFUSED:
                        return
                else:
                    running[job] = record, result
                    yield job
            has_more = False

        while has_more:
            for job in self._vm.run(jobs()):
                yield from _take(refused)
                record, result = running.pop(job)
                if job.error:
                    yield record | {"error": row_error(self._vm, job.error)}
                else:
                    yield record | result()
            yield from _take(refused)

    def _prepare(self, number: int, row: object) -> tuple["Job", Callable[[], Record]]:
        """The row's job, and a function that reads its result."""
        plan = self._plan
        filling = plan.read(row)
        job, result = self._scoring(filling) if plan.is_scoring else self._sampling(filling, number)
        for warning in job.warnings:
            plan.warn(BoolangWarning(f"row {number}: {warning.message}", hint=warning.hint))
        return job, result

    def _sampling(self, filling: Filling, number: int) -> tuple["Job", Callable[[], Record]]:
        plan = self._plan
        seed: dict[str, Any] = {"seed": row_seed(plan.seed, number)} if plan.is_random else {}
        job = self._vm.prepare(plan.program, filling.params, **(self._options(filling) | seed))

        def result() -> Record:
            samples = [
                {field: value for field, value in asdict(completion).items() if value is not None}
                for completion in job.completions
            ]
            return (samples[0] if len(samples) == 1 else {"samples": samples}) | seed

        return job, result

    def _scoring(self, filling: Filling) -> tuple["Job", Callable[[], Record]]:
        plan = self._plan
        typed = [*filling.scored, *filling.choices, *plan.continuation]
        texts = [*filling.scored, *plan.spaced(filling.choices, filling), *plan.continuation]
        job = self._vm.prepare_score(plan.program, texts, filling.params, **self._options(filling))
        joined = next((text for text in texts if text[:1].isalnum()), None)
        if joined and plan.ends_in_text(filling):
            hint = (
                "a continuation follows the prompt exactly, so most start with a space; "
                "tune adds one, and so does batch to the labels that tune saves"
            )
            message = f"{excerpt(joined)} is scored with no space before it"
            plan.warn(BoolangWarning(message, hint=hint))

        def result() -> Record:
            logprobs = [score if math.isfinite(score) else None for score in job.scores]
            scores = [
                {"continuation": text, "logprob": logprob, "tokens": len(tokens)}
                for text, logprob, tokens in zip(texts, logprobs, job.token_ids, strict=True)
            ]
            return {
                "scores": scores,
                "winner": winner(typed, logprobs),
                "confidence": confidence(logprobs),
            }

        return job, result


def row_error(vm: "VM", error: Exception) -> str:
    """The message for a row's record. If the model now fails on any prompt, the error is raised."""
    if not isinstance(error, BoolangError) or isinstance(error, ModelError):
        (probe,) = vm.run([vm.prepare(*with_prompt(BLANK, "a"), max_tokens=1)])
        if probe.error:
            raise error
    return error.message if isinstance(error, BoolangError) else f"{type(error).__name__}: {error}"


def winner(texts: Sequence[str], scores: Sequence[float | None]) -> str | None:
    """The first text with the highest score, or None if all are ruled out."""
    numbers = [-math.inf if score is None else score for score in scores]
    return texts[numbers.index(max(numbers))] if max(numbers) > -math.inf else None


def confidence(scores: Sequence[float | None]) -> float | None:
    """The winner's share among the choices, or None if all are ruled out."""
    numbers = [score for score in scores if score is not None and score > -math.inf]
    return 1 / sum(math.exp(score - max(numbers)) for score in numbers) if numbers else None


def _take(records: list[Record]) -> list[Record]:
    taken = records[:]
    records.clear()
    return taken
