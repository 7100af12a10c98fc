"""Running jobs in groups, such as the ways of asking one question."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from ..vm import VM, Job

Key = TypeVar("Key")
AnyJob = TypeVar("AnyJob", bound="Job")


def run_groups(
    vm: "VM", groups: Iterable[tuple[Key, Sequence[AnyJob]]]
) -> Iterator[tuple[Key, Sequence[AnyJob]]]:
    """Each group once its jobs are done, in order. Side by side, they share their prefixes."""
    started: deque[tuple[Key, Sequence[AnyJob]]] = deque()

    def jobs() -> Iterator[AnyJob]:
        for group in groups:
            started.append(group)
            yield from group[1]

    for _ in vm.run(jobs()):
        while started and all(job.done for job in started[0][1]):
            yield started.popleft()
    yield from started  # those that had no jobs


def succeeded(job: AnyJob) -> AnyJob:
    if job.error:
        raise job.error
    return job
