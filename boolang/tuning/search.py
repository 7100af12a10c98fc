"""Which settings run on which validation rows, and which one wins. A grid tries all on all."""

from collections.abc import Iterator

from .contenders import Contender
from .grid import Setting
from .outcome import Validation
from .task import Task


class GridSearch:
    def __init__(self, task: Task, max_cost: float | None) -> None:
        self.task, self.max_cost = task, max_cost

    @property
    def needs_rows(self) -> bool:
        return bool(self.task.grid.axes)

    @property
    def example(self) -> Setting:
        """A setting that is known before any row has run."""
        return self.task.grid.settings[0]

    def round_sizes(self, rows: int) -> list[tuple[int, int]]:
        """How many rows each round takes, and the most settings that it tries."""
        return [(rows, len(self.task.grid.settings))]

    def rounds(self, validation: Validation) -> Iterator[list[Setting]]:
        """Each round's settings. `validation` has counted one before the next is asked for."""
        yield self.task.grid.settings

    def best(self, validation: Validation) -> Setting:
        """The first of equals."""
        return max(self.task.grid.settings, key=lambda each: validation[each].rank(self.max_cost))

    def contender(self, setting: Setting) -> Contender:
        return self.task.contender(setting)
