"""Where replies are written: a model in this process, which loads when it is first needed."""

import gc
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..bytecode.program import Program
from .inputs import Warn
from .runner import Assignment, ReplyWriter, Work, Written, defaults_of

if TYPE_CHECKING:
    from ..vm import VM


@dataclass
class Worker:
    load: Callable[[], "VM"]
    model: str
    dtype: str | None = None
    named: Mapping[str, str] = field(default_factory=dict)
    """The other models, by the names that programs call them."""
    _vm: "VM | None" = None

    @classmethod
    def of(cls, vm: "VM", *programs: Program) -> "Worker":
        from ..vm import engine_of, origin_of

        engine, origin = engine_of(vm), origin_of(vm)
        dtype = origin and origin[1]["dtype"] and str(origin[1]["dtype"]).removeprefix("torch.")
        bound = {name: each for program in programs for name, each in program.header.models.items()}
        named = {name: lasting_name(each) for name, each in (bound | engine.bound).items()}
        return cls(lambda: vm, lasting_name(engine.source), dtype, named)

    @property
    def vm(self) -> "VM":
        if self._vm is None:
            self._vm = self.load()
        return self._vm

    def release(self) -> None:
        """Let the model's memory go, until it is needed again."""
        import torch

        self._vm = None
        gc.collect()
        torch.cuda.empty_cache()

    def defaults(self) -> dict[str, Any]:
        return defaults_of(self.vm)

    def write(
        self, assignment: Assignment, work: Iterable[Work], count: int | None, warn: Warn
    ) -> Written:
        """`count` is how much work there is, if that is known."""
        return ReplyWriter(self.vm, assignment, warn).write(work)


def lasting_name(model: object) -> str:
    """A name for a model that holds in any folder and any process."""
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "__qualname__", type(model).__name__)
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.exists(path) else os.fspath(model)
