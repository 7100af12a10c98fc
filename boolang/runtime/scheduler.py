"""The one owner of a VM's rows, memory, fairness and failures. All callers' jobs share its passes.

It has no thread. A caller that wants a step becomes the driver, if there is none, and runs a pass
for everyone. Only the driver touches the running jobs and the models. Any thread may add or cancel.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends.base import Row
from ..common.errors import BoolangError
from .job import Job, Task
from .model import Model, Query
from .prefill import Prefill, plan_chunks

# A job's first task may overfill the steps, which then take turns, if there would be room for
# this many of it in twice the rows. So whatever is running, a smaller job still finds a place.
_HEADROOM_TASKS = 8
_HEADROOM_SHARE = 1 / 16  # of the memory, likewise kept for first tasks

# Python runs a signal's handler in the main thread, which sleeps on if another thread caught it.
_SIGNAL_CHECK_SECONDS = 0.2


@dataclass(eq=False)
class _JobState:
    job: Job
    on_progress: Callable[[Job], object]
    unstarted: Iterator[Task]
    next_task: Task | None
    running: list["_TaskState"] = field(default_factory=list)
    is_waiting: bool = False
    """Whether it has a task for which there was no room."""

    def __post_init__(self) -> None:
        self.prefill = Prefill(self.job._views)
        self.prefill_state = _TaskState(self, self.prefill)
        self.max_rows = min(model.backend.max_rows for model in self.job._views.by_model)

    @property
    def task_bytes(self) -> int:
        """What its next task adds, or its last one frees. The first also holds the prompt."""
        footprint = self.job._footprint
        return footprint.task + (0 if self.running else footprint.prompt)


@dataclass(eq=False)
class _TaskState:
    """A running task, and how far its step has come. An interrupted step goes on from there."""

    owner: _JobState
    task: Task
    last_step: int = 0
    queries: list[Query] = field(default_factory=list)
    logits: dict[Model, Tensor] = field(default_factory=dict)
    held: dict[Model, list[Row]] = field(default_factory=dict)
    """The rows for which each model may have state."""
    is_advancing: bool = False

    def hold(self, query: Query) -> None:
        """Before a query. A model that can build on the older rows keeps them until after it."""
        if not query.model.backend.caches_prefixes:
            self.keep_only(query)
        self.held[query.model] = list(dict.fromkeys([*self.held.get(query.model, ()), *query.rows]))

    def keep_only(self, query: Query) -> None:
        kept = dict.fromkeys([*query.rows, *query.kept])
        query.model.release([row for row in self.held.get(query.model, ()) if row not in kept])
        self.held[query.model] = list(kept)

    def release(self) -> None:
        while self.held:
            model, rows = self.held.popitem()
            model.release(rows)


class SharedScheduler:
    def __init__(self) -> None:
        self.on_failed_pass: Callable[[Exception], None] = lambda error: None
        self._jobs: dict[Job, _JobState] = {}  # from `add` until they end; any thread reads it
        self._active: dict[_JobState, None] = {}  # those that the driver has taken in
        self._waiting: deque[_JobState] = deque()  # those with a task that has not started
        self._added: deque[_JobState] = deque()
        self._cancelled: deque[_JobState] = deque()
        self._rows = self._bytes = self._steps = 0
        self._overtakings = 0  # of the first job that waits to begin
        self._driver: int | None = None
        self._driver_changed = threading.Condition(threading.Lock())
        self._has_work = threading.Event()

    # For callers, in any thread.

    def add(self, job: Job, on_progress: Callable[[Job], object]) -> bool:
        """The driver calls `on_progress` after each of the job's steps. False: it needs none."""
        tasks = job._tasks()
        if (first := next(tasks, None)) is None:
            job.done = True
            return False
        self._jobs[job] = state = _JobState(job, on_progress, tasks, first)
        self._added.append(state)
        self._has_work.set()
        self._update_if_idle()
        return True

    def cancel(self, job: Job) -> None:
        """It never waits: the garbage collector may call it, for an abandoned stream."""
        if state := self._jobs.pop(job, None):
            job.done = True
            self._cancelled.append(state)
            self._update_if_idle()

    def has_room(self, jobs: Collection[Job], max_rows: int) -> bool:
        """Whether all tasks of these jobs are running, in fewer rows than this."""
        states = [state for job in jobs if (state := self._jobs.get(job))]
        tasks = (t for s in states for t in (s.next_task, *(r.task for r in tuple(s.running))))
        rows = sum(task.size for task in tasks if task)
        return rows < max_rows and not any(state.is_waiting for state in states)

    def step(self, own: Collection[Job], is_wanted: Callable[[], bool]) -> None:
        """Wait to be the driver and run a pass, unless another's pass has made it unwanted.

        `own` are the caller's jobs.
        """
        me = threading.get_ident()
        is_nested = self._driver == me  # a call from a logits processor or a judge
        try:
            with self._driver_changed:
                self._driver_changed.wait_for(lambda: self._driver in (None, me) or not is_wanted())
                if drives := is_wanted():
                    self._driver = me
            if drives and not self._run_pass(own, alone=is_nested) and is_nested:
                raise BoolangError("a job cannot wait for its own next token")
        finally:
            if self._driver == me and not is_nested:
                self._stop_driving()

    def run_until(self, stop: threading.Event, on_step: Callable[[float], None]) -> None:
        """Be the only driver, as a server's main thread is. `on_step` gets each step's seconds."""
        with self._driver_changed:
            self._driver_changed.wait_for(lambda: self._driver is None)
            self._driver = threading.get_ident()
        try:
            while not stop.is_set():
                self._has_work.clear()
                start = time.monotonic()
                if self._run_pass((), alone=False):
                    on_step(time.monotonic() - start)
                    with self._driver_changed:
                        self._driver_changed.notify_all()
                else:
                    self._has_work.wait(_SIGNAL_CHECK_SECONDS)
        finally:
            self._stop_driving()

    def _update_if_idle(self) -> None:
        """Take in additions and cancellations now, unless a driver is there to do it."""
        if not self._driver_changed.acquire(blocking=False):
            return
        try:
            if is_idle := self._driver is None:
                self._driver = threading.get_ident()
        finally:
            self._driver_changed.release()
        if is_idle:
            self._stop_driving()

    def _stop_driving(self) -> None:
        try:
            self._update()
        finally:
            with self._driver_changed:
                self._driver = None
                self._driver_changed.notify_all()
        if self._cancelled:
            self._update_if_idle()

    # One pass.

    @torch.inference_mode()
    def _run_pass(self, own: Collection[Job], alone: bool) -> bool:
        """Returns whether there was anything to run."""
        self._update()
        jobs = [state for state in self._active if not alone or state.job in own]
        if jobs and not any(state.running for state in jobs):
            # The room is held by jobs that cannot run now, so waiting for it would never end.
            self._start(jobs[0])
        batch = self._next_batch([state for state in jobs if state.running])
        try:
            self._compute_or_fail(batch)
            for state in batch:
                if state.queries and not state.owner.job.done:  # a nested call may have come first
                    self._advance(state)
        finally:
            for owner in dict.fromkeys(state.owner for state in batch):
                owner.on_progress(owner.job)
        return bool(batch)

    def _next_batch(self, jobs: Sequence[_JobState]) -> list[_TaskState]:
        """Chunks of the prompts that are still being read, and the tasks that waited longest."""
        plan_chunks([job.prefill for job in jobs])
        batch = [job.prefill_state for job in jobs if job.prefill.chunk]
        ready = [state for job in jobs if job.prefill.is_done for state in job.running]
        rows = sum(len(job.prefill.chunk) for job in jobs)
        self._steps += 1
        has_task = False
        for state in sorted(ready, key=lambda state: state.last_step):
            fits = not has_task or rows + state.task.size <= state.owner.max_rows
            if fits and not state.is_advancing:
                batch.append(state)
                rows, state.last_step, has_task = rows + state.task.size, self._steps, True
        for state in batch:
            state.queries = state.queries or state.task.queries(rows)
        return batch

    def _compute_or_fail(self, batch: Sequence[_TaskState]) -> None:
        """A backend cannot say whose rows it failed on, so each job then gets a pass of its own."""
        try:
            _compute_logits(batch)
            return
        except Exception as error:
            self.on_failed_pass(error)
        for owner in dict.fromkeys(state.owner for state in batch):
            try:
                _compute_logits([state for state in batch if state.owner is owner])
            except Exception as error:
                owner.job.error = error
                self._remove(owner)

    def _advance(self, state: _TaskState) -> None:
        owner, job = state.owner, state.owner.job
        logits = [state.logits.pop(query.model) for query in state.queries]
        state.queries, state.is_advancing = [], True
        try:
            if state.task is not owner.prefill:
                owner.prefill_state.release()
            state.task.advance(logits)
        except Exception as error:
            job.error = error
        except BaseException:  # Ctrl-C leaves the task halfway, and it may be another thread's
            job.error = BoolangError("the job was interrupted")
            raise
        finally:
            state.is_advancing = False
            if not job.done and state.task.is_done and state.task is not owner.prefill:
                self._retire(state)
            if not job.done and (job.error or not (owner.running or owner.next_task)):
                self._remove(owner)

    # Which tasks run, and which wait.

    def _update(self) -> None:
        while self._added or self._cancelled:
            if self._added:
                self._active[state := self._added.popleft()] = None
                self._waiting.append(state)
            elif (state := self._cancelled.popleft()) in self._active:
                self._remove(state)
        if self._start_first_tasks():
            while self._waiting and self._fits(self._waiting[0]):
                self._start(self._waiting[0])
        for state in self._waiting:
            state.is_waiting = True

    def _start_first_tasks(self) -> bool:
        """Whether all jobs have begun. Smaller ones may pass one that waits, but not for ever."""
        is_blocked = False
        for state in [state for state in self._waiting if not state.running]:
            if is_blocked and self._overtakings >= state.max_rows:
                break
            if self._fits(state):
                self._start(state)
                self._overtakings = self._overtakings + 1 if is_blocked else 0
            else:
                is_blocked = True
        return not is_blocked

    def _fits(self, state: _JobState) -> bool:
        assert state.next_task is not None
        rows, size, budget = state.next_task.size, state.task_bytes, state.job._footprint.budget
        has_rows = self._rows + rows <= state.max_rows
        if not state.running:
            has_rows |= self._rows + _HEADROOM_TASKS * rows <= 2 * state.max_rows
        elif size < budget * _HEADROOM_SHARE:
            budget *= 1 - _HEADROOM_SHARE
        return not self._rows or (has_rows and self._bytes + size <= budget)

    def _start(self, state: _JobState) -> None:
        assert state.next_task is not None
        self._rows += min(state.next_task.size, state.max_rows)
        self._bytes += state.task_bytes
        state.running.append(_TaskState(state, state.next_task))
        state.next_task, state.is_waiting = next(state.unstarted, None), False
        self._waiting.remove(state)
        if state.next_task is not None:
            self._waiting.append(state)

    def _retire(self, state: _TaskState) -> None:
        owner = state.owner
        owner.running.remove(state)
        self._rows -= min(state.task.size, owner.max_rows)
        self._bytes -= owner.task_bytes
        state.release()

    def _remove(self, state: _JobState) -> None:
        del self._active[state]
        self._jobs.pop(state.job, None)
        if state.next_task is not None:
            self._waiting.remove(state)
        state.prefill_state.release()
        del state.prefill_state  # a cycle, which would keep the job until a garbage collection
        for task in list(state.running):
            self._retire(task)
        state.job.done = True


def _compute_logits(batch: Sequence[_TaskState]) -> None:
    """One call to each model, for all the queries that have no logits yet."""
    by_model: dict[Model, list[tuple[_TaskState, Query]]] = {}
    for state in batch:
        for query in state.queries:
            if query.model not in state.logits:
                by_model.setdefault(query.model, []).append((state, query))
    for model, pairs in by_model.items():
        for state, query in pairs:
            state.hold(query)
        rows = [row for _, query in pairs for row in query.rows]
        counts = [count for _, query in pairs for count in query.counts]
        shares = model.logits(rows, counts).split([sum(query.counts) for _, query in pairs])
        for (state, query), share in zip(pairs, shares, strict=True):
            state.logits[model] = share
            state.keep_only(query)
