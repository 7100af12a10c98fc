"""The same work on Ray: chunks of it go to actors that each hold a model."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

from ..common.errors import BoolangError, BoolangWarning
from .cluster import connected, divide
from .inputs import Warn, WarnOnce
from .runner import Assignment, Work, Written
from .workers import Worker

if TYPE_CHECKING:
    from ..vm import VM

_CHUNK_SAMPLES = 128  # enough to fill a pass; it is also the work that a lost worker repeats
_RESTARTS = 10  # of one worker, so that a row that kills it every time ends the job


class RayWorkers(Worker):
    """They start when first needed, and keep their models until `stack` closes."""

    def __init__(
        self, local: Worker, stack: ExitStack, address: str, count: int | None, use_gpus: bool
    ) -> None:
        super().__init__(local.load, local.model, local.dtype, local.named)
        self._stack, self._address, self._count, self._use_gpus = stack, address, count, use_gpus
        self._ray: Any = None
        self._greetings: dict[Any, Any] = {}  # each actor, by the answer that says it is ready

    def _start(self) -> Any:
        if self._ray is None:
            self._ray = ray = self._stack.enter_context(connected(self._address))
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            count, cpus, gpus = divide(nodes, self._count, self._use_gpus)
            retries = {"max_restarts": _RESTARTS, "max_task_retries": _RESTARTS}
            kind = ray.remote(num_cpus=cpus, num_gpus=gpus, **retries)(ModelActor)
            actors = [kind.remote(self.load) for _ in range(count)]
            self._greetings = {actor.defaults.remote(): actor for actor in actors}
        return self._ray

    def defaults(self) -> dict[str, Any]:
        return self._first_done(self._greetings if self._start() else {})[1]

    def write(
        self, assignment: Assignment, work: Iterable[Work], count: int | None, warn: Warn
    ) -> Written:
        shared, unread = self._start().put(assignment), iter(work)
        samples = max(1 if each.is_scoring else each.settings.n for each in assignment.candidates)
        size = math.ceil(min(_CHUNK_SAMPLES / samples, (count or math.inf) / len(self._greetings)))
        chunks: Iterator[list[Work]] = iter(lambda: list(islice(unread, size)), [])
        busy, chunk, running = dict(self._greetings), next(chunks, None), 0
        while chunk or running:
            answer, result = self._first_done(busy)
            actor = busy.pop(answer)
            if chunk:
                busy[actor.write.remote(shared, chunk)] = actor
                chunk, running = next(chunks, None), running + 1
            if answer not in self._greetings:
                running -= 1
                records, caught = result
                for warning in caught:
                    warn(warning)
                yield from records

    def _first_done(self, answers: Iterable[Any]) -> tuple[Any, Any]:
        (answer,), _ = self._ray.wait(list(answers))
        if isinstance(result := self._ray.get(answer), BoolangError):
            raise result
        return answer, result


class ModelActor:
    """It returns a user's error, which Ray would wrap in a traceback if it were raised."""

    def __init__(self, load: Callable[[], "VM"]) -> None:
        self._worker = Worker(load, "")

    def defaults(self) -> object:
        try:
            return self._worker.defaults()
        except BoolangError as error:
            return error

    def write(self, assignment: Assignment, chunk: list[Work]) -> object:
        """A whole chunk at once, so one that is run again repeats no record."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", BoolangWarning)
            try:
                records = list(self._worker.write(assignment, chunk, None, WarnOnce()))
            except BoolangError as error:
                return error
        return records, [each.message for each in caught if type(each.message) is BoolangWarning]
