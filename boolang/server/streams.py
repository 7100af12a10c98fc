"""The one thread that runs the model, and the tickets by which requests reach it."""

import asyncio
import queue
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from fastapi.concurrency import run_in_threadpool

from ..bytecode.request import Order
from ..common.errors import BoolangError, ModelError
from ..runtime.generation import GenerationJob, Piece
from ..runtime.job import Job
from ..vm import VM, Scheduler
from .limits import Limits
from .monitor import Monitor, Visit
from .refusals import Refusal, log

# Python runs a signal's handler in the main thread, which sleeps on if another thread caught it.
_SIGNAL_CHECK_SECONDS = 0.2


class TaggedPiece(NamedTuple):
    order: int
    """The index of its order in the request."""
    piece: Piece


class Receipt(NamedTuple):
    prompt_tokens: int
    warnings: list[str]


class Ticket:
    """A request's place in the queue. All but `deliver` belongs to the event loop."""

    def __init__(self, dispatcher: "Dispatcher", visit: Visit) -> None:
        self.closed = False
        self._dispatcher, self._visit = dispatcher, visit
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Any] = asyncio.Queue()

    async def start(self, orders: Sequence[Order]) -> Receipt:
        """Hand the orders over. What only the model can refuse is raised here."""
        jobs, receipt = await self.prepare(orders)
        self.submit(jobs)
        return receipt

    async def prepare(self, orders: Sequence[Order]) -> tuple[list[GenerationJob], Receipt]:
        """In a thread of its own, so that a long prompt or a large schema stalls no stream."""
        jobs = await run_in_threadpool(self._dispatcher.prepare, orders)
        warnings = [warning for order in orders for warning in order.warnings]
        for order, job in zip(orders, jobs, strict=True):
            warnings += () if order.is_baseline else job.warnings
        self._visit.prompt_tokens = sum(job.prompt_tokens for job in jobs)
        return jobs, Receipt(self._visit.prompt_tokens, list(dict.fromkeys(map(str, warnings))))

    def submit(self, jobs: Sequence[Job]) -> None:
        self._dispatcher.inbox.put(_Running(self, jobs))

    async def steps(self) -> AsyncIterator[list[TaggedPiece]]:
        """The pieces of each step, until every job that was submitted has finished."""
        visit = self._visit
        while (news := await self._news.get()) is not None:
            if isinstance(news, Refusal):
                visit.note(news)
                raise news
            if visit.first_token_seconds is None:
                visit.first_token_seconds = visit.seconds
            visit.output_tokens += sum(piece.token_id is not None for _, piece in news)
            yield news

    def deliver(self, news: list[TaggedPiece] | Refusal | None) -> None:
        with suppress(RuntimeError):  # a forced exit closes the loop first
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)


class _Running(NamedTuple):
    ticket: Ticket
    jobs: Sequence[Job]


class Dispatcher:
    def __init__(self, vm: VM, limits: Limits, monitor: Monitor) -> None:
        self.inbox: queue.SimpleQueue[_Running | None] = queue.SimpleQueue()
        self._vm, self._limits, self._monitor = vm, limits, monitor
        self._scheduler = Scheduler(vm)
        self._tickets: set[Ticket] = set()
        self._running: list[_Running] = []
        monitor.places.set_function(lambda: self.places_taken)

    @property
    def places_taken(self) -> int:
        return len(self._tickets)

    @contextmanager
    def place(self, visit: Visit) -> Iterator[Ticket]:
        """A ticket for as long as the request lasts. Leaving cancels whatever is not done."""
        if self.places_taken >= self._limits.max_queue:
            message = f"the server's queue is full, at its limit of {self._limits.max_queue:,}"
            raise Refusal(f"{message}: try again shortly", status=429, code="queue_full")
        ticket = Ticket(self, visit)
        self._tickets.add(ticket)
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
            ticket.closed = True

    def prepare(self, orders: Sequence[Order]) -> list[GenerationJob]:
        jobs = []
        for order in orders:
            jobs.append(order.prepare(self._vm))
            self._limits.check_prompt_tokens(sum(job.prompt_tokens for job in jobs))
        return jobs

    def end_requests(self) -> None:
        for ticket in self._tickets:
            ticket.deliver(Refusal("the server is shutting down", status=503, code="shutting_down"))

    def run(self) -> None:
        """Generate in this thread until `stop` is called from another."""
        while self._take_in():
            self._running = [entry for entry in self._running if self._report(entry)]
            if self._running:
                self._step()
            self._running = [entry for entry in self._running if self._report(entry)]
        self._scheduler.close()

    def stop(self) -> None:
        self.inbox.put(None)

    def _take_in(self) -> bool:
        """Start new requests, waiting for one if there is nothing else to do. False means stop."""
        while not (self._running and self.inbox.empty()):
            try:
                entry = self.inbox.get(timeout=_SIGNAL_CHECK_SECONDS)
            except queue.Empty:
                continue
            if entry is None:
                return False
            self._running.append(entry)
            for job in entry.jobs:
                try:
                    self._scheduler.add(job)
                except Exception as error:
                    job.error = error
        return True

    def _step(self) -> None:
        try:
            with self._monitor.steps.time():
                self._scheduler.step()
        except Exception as error:
            self._monitor.failed_passes.inc()
            log.warning("a shared pass failed, so each request gets its own: %r", error)
            # The model cannot say whose rows it failed on.
            for job in (job for entry in self._running for job in entry.jobs):
                self._step_alone(job)

    def _step_alone(self, job: Job) -> None:
        try:
            self._scheduler.step(only=job)
        except Exception as error:
            job.error = error
            self._scheduler.cancel(job)

    def _report(self, entry: _Running) -> bool:
        """Pass a request's news on, and say whether it is still running."""
        ticket, jobs = entry
        pieces = [
            TaggedPiece(index, piece)
            for index, job in enumerate(jobs)
            if isinstance(job, GenerationJob)
            for piece in job.take_pieces()
        ]
        if pieces:
            ticket.deliver(pieces)
        error = next((job.error for job in jobs if job.error), None)
        if not (error or ticket.closed or all(job.done for job in jobs)):
            return True
        for job in jobs:
            self._scheduler.cancel(job)
        ticket.deliver(_failure(error) if error else None)
        return False


def _failure(error: Exception) -> Refusal:
    """Once a job runs, a fault of the model's is no longer the request's."""
    if isinstance(error, BoolangError) and not isinstance(error, ModelError):
        return Refusal.of(error)
    refusal = Refusal.of_failure(error)
    is_explained = refusal.code is not None
    cause = f"{type(error).__name__}: {error}"
    log.error("a request failed: %s", cause, exc_info=None if is_explained else error)
    return refusal
