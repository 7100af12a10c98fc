"""Work for the scheduler: a job is one call's worth, and its tasks run side by side."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ..backends.base import Backend
from ..common.errors import BoolangWarning, LimitError
from ..common.limits import MIB
from .model import Query
from .prompt import Prompt, Views


class Task(ABC):
    """Rows that need their logits in the same step, such as the variants of one sample."""

    size: int
    """The most rows of logits that it needs in a step."""

    is_done = False

    @abstractmethod
    def queries(self, batch_rows: int) -> list[Query]:
        """What it asks of each model in the next step, which has `batch_rows` rows in all."""

    @abstractmethod
    def advance(self, logits: Sequence[Tensor]) -> None:
        """Take the logits of each query."""


class Footprint(NamedTuple):
    """A job's bytes. Its models may share a device, so they count against one budget."""

    prompt: int
    task: int
    budget: float

    @property
    def fits(self) -> bool:
        return self.prompt + self.task <= self.budget

    @classmethod
    def of(cls, views: Views, tokens: int, positions: int = 1) -> "Footprint":
        """For tasks that feed `tokens` after the prompt, and read `positions` of them a step."""
        prompt = task = 0
        for model, group in views.by_model.items():
            backend = model.backend
            # Without `last_logits` of the backend's own, each position is a row.
            is_by_row = type(backend).last_logits is Backend.last_logits
            own = 0
            for view in group:
                length = len(view.tokens) + tokens
                if view.last:
                    own += positions * min(length, view.start + view.last)
                elif backend.shares_prefixes:
                    own += tokens
                else:
                    own += length * (positions if is_by_row else 1)
            shared = views.distinct_tokens(model) if backend.shares_prefixes else 0
            prompt += backend.footprint(shared, 0)
            task += backend.footprint(own, len(group) * positions)
        return cls(prompt, task, min(model.backend.memory_budget for model in views.by_model))


class Job(ABC):
    done: bool = False
    """Whether the job has finished, failed or been cancelled."""

    error: Exception | None = None
    """Why the job failed. The other jobs of its scheduler carry on."""

    _is_added = False

    def __init__(self, prompt: Prompt, footprint: Footprint, samples: bool) -> None:
        if not footprint.fits:
            raise LimitError(
                f"one sample needs {(footprint.prompt + footprint.task) // MIB:,} MiB, more than "
                f"the {footprint.budget // MIB:,.0f} MiB that are set aside for running work",
                hint="use fewer variants, a shorter prompt or a lower --max-tokens",
            )
        self._prompt, self._footprint = prompt, footprint
        self._views = prompt.views  # all that its tasks may read
        self._warnings = prompt.warnings(samples)

    @property
    def warnings(self) -> list[BoolangWarning]:
        return self._warnings

    @property
    def prompt_tokens(self) -> int:
        """The tokens of all variants, with a shared prefix counted once."""
        views = self._prompt.views
        return sum(map(views.distinct_tokens, views.by_model))

    @property
    def prompt_ids(self) -> list[int]:
        """The tokens of the first variant."""
        return list(self._prompt.first.tokens)

    @abstractmethod
    def _tasks(self) -> Iterator[Task]:
        """The job's tasks, each made when its turn is near."""
