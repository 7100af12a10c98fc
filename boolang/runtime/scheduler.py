"""The one decoding loop of a VM. All of its callers' jobs share each forward pass.

There is no thread of its own. A caller that wants a step becomes the driver, if there is none, and
runs a pass for everyone. Only the driver touches the roster and the models.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..backends.base import Backend, Row
from ..common.errors import BoolangError
from .job import Job, Task
from .model import Model, Read
from .prefill import Intake, share_out


@dataclass(eq=False)
class Caller:
    entries: dict[Job, Entry] = field(default_factory=dict)
    """Its jobs, until it has cancelled them or been told that they are done."""
    moved: dict[Job, None] = field(default_factory=dict)


class Engine:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._roster = Roster()
        self._steps = 0
        self._driver: int | None = None
        self._change = threading.Condition(threading.Lock())  # of the driver, or of `moved`
        self._added: deque[Entry] = deque()
        self._cancelled: deque[Entry] = deque()

    def add(self, caller: Caller, job: Job) -> None:
        tasks = job._tasks()
        if (first := next(tasks, None)) is None:
            job.done = True
            return
        caller.entries[job] = entry = Entry(job, caller, tasks, first)
        self._added.append(entry)
        self._settle()

    def cancel(self, caller: Caller, job: Job) -> None:
        """It never waits: collecting an abandoned stream can call it from anywhere."""
        if entry := caller.entries.pop(job, None):
            job.done = True
            caller.moved.pop(job, None)
            self._cancelled.append(entry)
            self._settle()

    def step(self, caller: Caller, only: Job | None = None) -> list[Job]:
        """The caller's jobs that have moved. If none has in another's pass, this runs one."""
        me = threading.get_ident()

        def wants_pass() -> bool:
            has_moved = only in caller.moved if only else bool(caller.moved)
            return bool(caller.entries) and not has_moved

        is_nested = self._driver == me  # a call from a logits processor or a judge
        try:
            with self._change:
                self._change.wait_for(lambda: self._driver in (None, me) or not wants_pass())
                if drives := wants_pass():
                    self._driver = me
            if drives:
                self._pass(caller, only, is_nested)
        finally:
            if self._driver == me and not is_nested:
                self._hand_back()
        with self._change:
            moved = [job for job in list(caller.moved) if only in (None, job)]
            for job in moved:
                caller.moved.pop(job, None)
                if job.done:
                    caller.entries.pop(job, None)
        return moved

    @torch.inference_mode()
    def _pass(self, caller: Caller, only: Job | None, is_nested: bool) -> None:
        self._catch_up()
        is_private = is_nested or only is not None
        entries = [
            entry
            for entry in self._roster.entries.values()
            if only in (None, entry.job)
            and (entry.caller is caller or not (is_private or entry.is_suspect))
        ]
        if only is None and not any(entry.running for entry in entries):
            # The room is held by jobs that cannot run now, so waiting for it would never end.
            for entry in [entry for entry in entries if entry.caller is caller][:1]:
                self._roster.start(entry)
        work = self._pick([entry for entry in entries if entry.running])
        if is_nested and entries and not work:
            raise BoolangError("a job cannot wait for its own next token")
        for slot in self._ask_or_isolate(work, caller):
            if slot.reads and not slot.entry.job.done:  # a nested call may have come first
                self._advance(slot)

    def _pick(self, entries: Sequence[Entry]) -> list[Slot]:
        """Chunks of the prompts that are still being read, and the tasks that waited longest."""
        share_out([entry.intake for entry in entries])
        work = [entry.intake_slot for entry in entries if entry.intake.chunk]
        ready = [slot for entry in entries if entry.intake.is_done for slot in entry.running]
        crowd = sum(len(entry.intake.chunk) for entry in entries)
        self._steps += 1
        has_task = False
        for slot in sorted(ready, key=lambda slot: slot.last_step):
            fits = not has_task or crowd + slot.task.size <= slot.entry.max_rows
            if fits and not slot.is_advancing:
                work.append(slot)
                crowd, slot.last_step, has_task = crowd + slot.task.size, self._steps, True
        for slot in work:
            slot.reads = slot.reads or slot.task.reads(crowd)
        return work

    def _ask_or_isolate(self, work: list[Slot], caller: Caller) -> list[Slot]:
        """The slots that got their logits. A model's error goes only to a caller that caused it."""
        try:
            _ask(work)
        except Exception:
            for slot in work:
                slot.entry.is_suspect = True
            own = [slot for slot in work if slot.entry.caller is caller]
            if own == work:
                raise
            _ask(work := own)
        for slot in work:
            slot.entry.is_suspect = False
        return work

    def _advance(self, slot: Slot) -> None:
        entry = slot.entry
        logits = [slot.logits.pop(read.model) for read in slot.reads]
        slot.reads, slot.is_advancing = [], True
        try:
            if slot is not entry.intake_slot:
                entry.intake_slot.release()
            slot.task.advance(logits)
        except Exception as error:
            entry.job.error = error
        except BaseException:  # Ctrl-C leaves the task halfway, and it may be another thread's
            entry.job.error = BoolangError("the job was interrupted")
            raise
        finally:
            slot.is_advancing = False
            self._report(slot)

    def _report(self, slot: Slot) -> None:
        entry, job = slot.entry, slot.entry.job
        if job.done:
            return
        if slot.task.is_done and slot is not entry.intake_slot:
            self._roster.retire(slot)
        if is_over := bool(job.error) or not (entry.running or entry.next_task):
            self._roster.remove(entry)
        assert isinstance(entry.caller, Caller)
        with self._change:
            job.done |= is_over
            entry.caller.moved[job] = None

    def _catch_up(self) -> None:
        while self._added or self._cancelled:
            if self._added:
                self._roster.add(self._added.popleft())
            elif (entry := self._cancelled.popleft()).job in self._roster.entries:
                self._roster.remove(entry)
        self._roster.admit()

    def _settle(self) -> None:
        """Take in additions and cancellations now, unless a driver is there to do it."""
        if not self._change.acquire(blocking=False):
            return
        try:
            if is_free := self._driver is None:
                self._driver = threading.get_ident()
        finally:
            self._change.release()
        if is_free:
            self._hand_back()

    def _hand_back(self) -> None:
        try:
            self._catch_up()
        finally:
            with self._change:
                self._driver = None
                self._change.notify_all()
        if self._cancelled:
            self._settle()


def _ask(work: Sequence[Slot]) -> None:
    """One call to each model, for all the reads that have no logits yet."""
    asked: dict[Model, list[tuple[Slot, Read]]] = {}
    for slot in work:
        for read in slot.reads:
            if read.model not in slot.logits:
                asked.setdefault(read.model, []).append((slot, read))
    for model, pairs in asked.items():
        for slot, read in pairs:
            slot.hold(read)
        rows = [row for _, read in pairs for row in read.rows]
        counts = [count for _, read in pairs for count in read.counts]
        shares = model.logits(rows, counts).split([sum(read.counts) for _, read in pairs])
        for (slot, read), share in zip(pairs, shares, strict=True):
            slot.logits[model] = share
            slot.keep_only(read)


# A job's first task may overfill the steps, which then take turns, if there would be room for
# this many of it in twice the rows. So whatever is running, a smaller job still finds a place.
_HEADROOM_TASKS = 8
_HEADROOM_SHARE = 1 / 16  # of the memory, likewise kept for first tasks


@dataclass(eq=False)
class Entry:
    """A job in the engine."""

    job: Job
    caller: object
    unstarted: Iterator[Task]
    next_task: Task | None
    running: list["Slot"] = field(default_factory=list)
    is_waiting: bool = False
    """Whether it has a task for which there was no room."""
    is_suspect: bool = False
    """Whether it was in a pass that failed. Until one succeeds, only its caller runs it."""

    def __post_init__(self) -> None:
        self.intake = Intake(self.job._views)
        self.intake_slot = Slot(self, self.intake)
        self.max_rows = min(model.backend.max_rows for model in self.job._views.by_model)

    @property
    def rows(self) -> int:
        tasks = [self.next_task, *(slot.task for slot in tuple(self.running))]
        return sum(task.size for task in tasks if task)


@dataclass(eq=False)
class Slot:
    """A running task, and how far its step has come. A step that failed goes on from there."""

    entry: Entry
    task: Task
    last_step: int = 0
    reads: list[Read] = field(default_factory=list)
    logits: dict[Model, Tensor] = field(default_factory=dict)
    held: dict[Model, list[Row]] = field(default_factory=dict)
    """The rows for which each model may have state."""
    is_advancing: bool = False

    def hold(self, read: Read) -> None:
        """Before a read. A model that can build on the older rows keeps them until after it."""
        if not read.model.backend.caches_prefixes:
            self.keep_only(read)
        self.held[read.model] = list(dict.fromkeys([*self.held.get(read.model, ()), *read.rows]))

    def keep_only(self, read: Read) -> None:
        kept = dict.fromkeys([*read.rows, *read.resting])
        read.model.release([row for row in self.held.get(read.model, ()) if row not in kept])
        self.held[read.model] = list(kept)

    def release(self) -> None:
        while self.held:
            model, rows = self.held.popitem()
            model.release(rows)


class Roster:
    def __init__(self) -> None:
        self.entries: dict[Job, Entry] = {}
        self._waiting: deque[Entry] = deque()  # those with a task that has not started
        self._rows = 0
        self._bytes = 0
        self._overtakings = 0  # of the first job that waits to begin

    def add(self, entry: Entry) -> None:
        self.entries[entry.job] = entry
        self._waiting.append(entry)

    def remove(self, entry: Entry) -> None:
        del self.entries[entry.job]
        if entry.next_task is not None:
            self._waiting.remove(entry)
        entry.intake_slot.release()
        del entry.intake_slot  # a cycle, which would keep the job until a garbage collection
        for slot in list(entry.running):
            self.retire(slot)

    def retire(self, slot: Slot) -> None:
        entry = slot.entry
        entry.running.remove(slot)
        self._rows -= min(slot.task.size, entry.max_rows)
        self._bytes -= self._next_bytes(entry)
        slot.release()

    def admit(self) -> None:
        """Start waiting tasks while they fit: one for each job that has none, then by turns."""
        if self._admit_first_tasks():
            while self._waiting and self._fits(self._waiting[0]):
                self.start(self._waiting[0])
        for entry in self._waiting:
            entry.is_waiting = True

    def start(self, entry: Entry) -> None:
        task = entry.next_task
        assert task is not None
        self._rows += min(task.size, entry.max_rows)
        self._bytes += self._next_bytes(entry)
        entry.running.append(Slot(entry, task))
        entry.next_task, entry.is_waiting = next(entry.unstarted, None), False
        self._waiting.remove(entry)
        if entry.next_task is not None:
            self._waiting.append(entry)

    def _admit_first_tasks(self) -> bool:
        """Whether all have begun. Smaller jobs may pass one that has to wait, but not for ever."""
        is_blocked = False
        for entry in [entry for entry in self._waiting if not entry.running]:
            if is_blocked and self._overtakings >= entry.max_rows:
                break
            if self._fits(entry):
                self.start(entry)
                self._overtakings = self._overtakings + 1 if is_blocked else 0
            else:
                is_blocked = True
        return not is_blocked

    def _fits(self, entry: Entry) -> bool:
        assert entry.next_task is not None
        rows, size, budget = (
            entry.next_task.size,
            self._next_bytes(entry),
            entry.job._footprint.budget,
        )
        has_rows = self._rows + rows <= entry.max_rows
        if not entry.running:
            has_rows |= self._rows + _HEADROOM_TASKS * rows <= 2 * entry.max_rows
        elif size < budget * _HEADROOM_SHARE:
            budget *= 1 - _HEADROOM_SHARE
        return not self._rows or (has_rows and self._bytes + size <= budget)

    def _next_bytes(self, entry: Entry) -> int:
        footprint = entry.job._footprint
        return footprint.task + (0 if entry.running else footprint.prompt)
