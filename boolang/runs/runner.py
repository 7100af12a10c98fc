"""The one loop over rows: work in, records out. The VM's scheduler does the batching."""

import hashlib
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..bytecode.conversation import BLANK, with_prompt
from ..bytecode.request import Request
from ..common.display import excerpt
from ..common.errors import BoolangError, BoolangWarning, ModelError
from ..common.options import Options, resolve_options
from .candidate import Candidate
from .inputs import Inputs, Warn
from .replies import Record, confidence, winner

if TYPE_CHECKING:
    from ..vm import VM, GenerationJob, Job, ScoringJob

_MAX_REFUSED = 256  # error records that may wait for the VM to hand back a job
_SEED_BYTES = 6  # a JSON reader that makes every number a double still gets it exactly


class Work(NamedTuple):
    """One job. Its candidates, by index, are several only if they score the same logits."""

    row: int
    cells: object
    candidates: Sequence[int]
    tokens: Sequence[Sequence[int]] = ()
    """The replies that a candidate scores in place of writing any."""


class Assignment(NamedTuple):
    """What all of some work has in common."""

    candidates: Sequence[Candidate]
    seed: int | None
    defaults: Mapping[str, Any]
    """The options below the headers'. A run's file keeps those that it began with."""


Written = Generator[tuple[int, Record], None, None]  # each record after its candidate's index


def row_seed(seed: int | None, number: int) -> int:
    digest = hashlib.blake2b(f"{seed}/{number}".encode(), digest_size=_SEED_BYTES)
    return int.from_bytes(digest.digest())


def settled(candidate: Candidate, defaults: Mapping[str, Any]) -> Options:
    return resolve_options(defaults, candidate.program.header.options, candidate.options)


def defaults_of(vm: "VM") -> dict[str, Any]:
    """Every option that has a value when no one gives it one."""
    from ..vm import engine_of

    options = asdict(resolve_options(engine_of(vm).defaults))
    return {name: value for name, value in options.items() if value not in (None, ())}


class ReplyWriter:
    """Making one refuses what the model would refuse in every row."""

    def __init__(self, vm: "VM", assignment: Assignment, warn: Warn) -> None:
        from ..vm import engine_of

        self._vm, self._engine, self._warn = vm, engine_of(vm), warn
        self._candidates, self._seed = assignment.candidates, assignment.seed
        self._settings = [settled(each, assignment.defaults) for each in self._candidates]
        for index, candidate in enumerate(self._candidates):
            self._prepare(Work(0, None, [index]), candidate.reader.placeholder)

    def write(self, work: Iterable[Work]) -> Written:
        unread = iter(work)
        running: dict[Job, tuple[Work, Callable[[], list[Record]]]] = {}
        refused: list[tuple[int, Record]] = []
        has_more = True

        def jobs() -> Iterator["Job"]:
            nonlocal has_more
            for item in unread:
                reader = self._candidates[item.candidates[0]].reader
                try:
                    job, results = self._prepare(item, reader.read(item.cells, self._warn))
                except BoolangError as error:
                    refused.extend(self._failed(item, error.message))
                    if len(refused) >= _MAX_REFUSED:
                        return
                    continue
                for each in job.warnings:
                    self._warn(BoolangWarning(f"row {item.row}: {each.message}", hint=each.hint))
                running[job] = item, results
                yield job
            has_more = False

        while has_more:
            for job in self._vm.run(jobs()):
                yield from _take(refused)
                item, results = running.pop(job)
                if job.error:
                    yield from self._failed(item, self._reason(job.error))
                else:
                    yield from self._records(item, results())
            yield from _take(refused)

    def _records(self, item: Work, results: Iterable[Record]) -> Iterator[tuple[int, Record]]:
        cells = dict(item.cells) if isinstance(item.cells, Mapping) else None
        for index, result in zip(item.candidates, results, strict=True):
            row = {} if self._candidates[index].scored else {"input": cells}
            yield index, {"row": item.row, **row, **result}

    def _failed(self, item: Work, reason: str) -> Iterator[tuple[int, Record]]:
        return self._records(item, [{"error": reason}] * len(item.candidates))

    def _reason(self, error: Exception) -> str:
        """For a row's record. If the model now fails on any prompt, the error is raised."""
        if not isinstance(error, BoolangError) or isinstance(error, ModelError):
            (probe,) = self._vm.run([self._vm.prepare(*with_prompt(BLANK, "a"), max_tokens=1)])
            if probe.error:
                raise error
        return reason_of(error)

    def _prepare(self, item: Work, inputs: Inputs) -> tuple["Job", Callable[[], list[Record]]]:
        """The job, and a function that reads each candidate's result from it."""
        candidate = self._candidates[item.candidates[0]]
        requests = [self._request(index, item.row, inputs) for index in item.candidates]
        if not candidate.is_scoring:
            job = self._engine.generation(requests[0])
            return job, lambda: [_written(job, requests[0])]
        if candidate.scored:
            costs = self._engine.scoring(requests, item.tokens)
            return costs, lambda: [{"logprobs": _finite(costs.scores)}]
        texts = self._texts(candidate, inputs)
        scoring = self._engine.scoring(requests, texts)
        return scoring, lambda: _scored(scoring, texts, inputs, candidate)

    def _request(self, index: int, row: int, inputs: Inputs) -> Request:
        candidate, settings = self._candidates[index], self._settings[index]
        given = {name: value for name, value in candidate.options.items() if name != "seed"}
        request = Request.of(
            candidate.program,
            candidate.values(inputs),
            inputs.messages,
            given,
            targets=candidate.targets,
            logprobs=0 if _knows_its_cost(candidate) else None,
        )
        seed = row_seed(self._seed, row)
        seed = row_seed(seed, candidate.draw) if candidate.draw else seed
        is_random = not (candidate.is_scoring or settings.greedy or settings.temperature == 0)
        bans = (*settings.ban, *(inputs.words if candidate.bans_words else ()))
        settings = replace(settings, seed=seed if is_random else None, ban=bans)
        return replace(request, options=settings)

    def _texts(self, candidate: Candidate, inputs: Inputs) -> list[str]:
        labels = candidate.spaced(inputs.labels, inputs)
        if candidate.reading.is_exact and (exact := candidate.reading.continuation):
            labels[-len(exact) :] = exact
        joined = next((text for text in inputs.exact if text[:1].isalnum()), None)
        if joined and candidate.ends_in_text(inputs):
            hint = "a text of --score follows the prompt exactly, so most start with a space"
            message = f"{excerpt(joined)} is scored with no space before it"
            self._warn(BoolangWarning(message, hint=hint))
        return [*inputs.exact, *labels]


def _knows_its_cost(candidate: Candidate) -> bool:
    """A lone prompt's own log-probabilities come free, and spare a second pass over its replies."""
    program = candidate.program
    is_lone = len(program.loads) == 1 and program.plain_load is None
    return bool(candidate.name) and is_lone and not candidate.is_scoring


def reason_of(error: Exception) -> str:
    return error.message if isinstance(error, BoolangError) else f"{type(error).__name__}: {error}"


def _written(job: "GenerationJob", request: Request) -> Record:
    samples = [
        {field: value for field, value in asdict(completion).items() if value is not None}
        for completion in job.completions
    ]
    for piece in job.take_pieces():
        if piece.logprob is not None:
            sample = samples[piece.sample]
            sample["logprob"] = sample.get("logprob", 0) + piece.logprob
        if target := piece._target:
            shares = [round(share, 6) for share in target.probabilities]
            targets = samples[piece.sample].setdefault("targets", [])
            targets.append([target.tokens, shares, target.refused])
    seed = {} if request.options.seed is None else {"seed": request.options.seed}
    return (samples[0] if len(samples) == 1 else {"samples": samples}) | seed


def _scored(
    job: "ScoringJob", texts: Sequence[str], inputs: Inputs, candidate: Candidate
) -> list[Record]:
    typed, classifier = [*inputs.exact, *inputs.labels], candidate.program.header.classifier
    records: list[Record] = []
    for logprobs in map(_finite, job.sweep):
        scores = [
            {"continuation": text, "logprob": logprob, "tokens": len(tokens)}
            for text, logprob, tokens in zip(texts, logprobs, job.token_ids, strict=True)
        ]
        best = {"winner": winner(typed, logprobs), "confidence": confidence(logprobs)}
        best |= classifier.answer(logprobs, inputs.question) if classifier else {}
        records.append({"scores": scores, **best})
    return records


def _finite(scores: Iterable[float]) -> list[float | None]:
    """JSON has no infinity."""
    return [score if math.isfinite(score) else None for score in scores]


def _take(records: list[tuple[int, Record]]) -> list[tuple[int, Record]]:
    taken = records[:]
    records.clear()
    return taken
