"""A request's jobs in the VM's scheduler, and their pieces on the way back to the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress

from fastapi.concurrency import run_in_threadpool

from ..bytecode.request import Request
from ..common.errors import BoolangError, ModelError
from ..vm import Engine, GenerationJob, Job, Piece
from .limits import Limits
from .monitor import RequestStats
from .refusals import Refusal, log

Steps = AsyncIterator[list[tuple[int, Piece]]]
"""The pieces of each step, each with the index of its job."""


class RequestStream:
    def __init__(self, engine: Engine, limits: Limits, stats: RequestStats) -> None:
        self._engine, self._limits, self.stats = engine, limits, stats
        self._loop = asyncio.get_running_loop()
        self._progress = asyncio.Event()
        self._jobs: Sequence[Job] = ()
        self._refusal: Refusal | None = None

    async def prepare(self, requests: Sequence[Request]) -> list[GenerationJob]:
        """In a thread of its own, so that a long prompt or a large schema stalls no stream."""
        jobs, tokens = [], 0
        for request in requests:
            jobs.append(await run_in_threadpool(self._engine.generation, request))
            tokens += jobs[-1].prompt_tokens
            self._limits.check_prompt_tokens(tokens)
        self.stats.prompt_tokens = tokens
        return jobs

    def start(self, jobs: Sequence[Job]) -> Steps:
        self._jobs = jobs
        for job in jobs:
            self._engine.scheduler.add(job, self._wake)
        return self._steps()

    def abort(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._progress.set()

    def close(self) -> None:
        for job in self._jobs:
            self._engine.scheduler.cancel(job)

    def _wake(self, job: Job) -> None:
        """Called in the scheduler's thread."""
        with suppress(RuntimeError):  # a forced exit closes the loop first
            self._loop.call_soon_threadsafe(self._progress.set)

    async def _steps(self) -> Steps:
        stats = self.stats
        while True:
            self._progress.clear()
            is_over = all(job.done for job in self._jobs)  # first, so that no piece comes after
            error = next((job.error for job in self._jobs if job.error), None)
            pieces = [
                (index, piece)
                for index, job in enumerate(self._jobs)
                if isinstance(job, GenerationJob)
                for piece in job.take_pieces()
            ]
            if pieces:
                stats.first_token_seconds = stats.first_token_seconds or stats.seconds
                stats.output_tokens += sum(piece.token_id is not None for _, piece in pieces)
                yield pieces
            if is_over and not error:
                return
            if refusal := _failure(error) if error else self._refusal:
                self.close()
                stats.note(refusal)
                raise refusal
            await self._progress.wait()


def warnings_of(jobs: Iterable[Job]) -> list[str]:
    return list(dict.fromkeys(str(warning) for job in jobs for warning in job.warnings))


def _failure(error: Exception) -> Refusal:
    """Once a job runs, a fault of the model's is no longer the request's."""
    if isinstance(error, BoolangError) and not isinstance(error, ModelError):
        return Refusal.of(error)
    refusal = Refusal.of_failure(error)
    is_explained = refusal.code is not None
    cause = f"{type(error).__name__}: {error}"
    log.error("a request failed: %s", cause, exc_info=None if is_explained else error)
    return refusal
