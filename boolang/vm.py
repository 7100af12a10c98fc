"""The VM, which is the front door: it checks a call once, turns it into a job, and runs it.

Front ends import the runtime's names from here alone. `engine_of` gives them what is not public.
"""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

import torch
from torch import Tensor

from .backends.base import Backend
from .backends.devices import choose_device, half_dtype
from .backends.gguf.hub import is_hub_name
from .backends.memory import explained_memory, free_bytes
from .backends.registry import load_backend
from .backends.tokenizer import Tokenizer
from .bytecode.binding import Params
from .bytecode.conversation import Messages
from .bytecode.program import Program
from .bytecode.request import Request
from .common.errors import OptionError
from .common.options import DEFAULT_MODEL
from .explanation import Explanation
from .runtime.engine import Engine, ModelSource, check_bindings
from .runtime.explaining import explanation_of
from .runtime.generation import Completion, GenerationJob, Piece
from .runtime.job import Job
from .runtime.judges import JudgeFunction, judge_probabilities
from .runtime.policy import LogitsProcessor
from .runtime.scoring import Continuations, ScoringJob

__all__ = [
    "VM",
    "Backend",
    "Completion",
    "Engine",
    "GenerationJob",
    "Job",
    "Piece",
    "Scheduler",
    "ScoringJob",
    "Tokenizer",
    "choose_device",
    "engine_of",
    "explained_memory",
    "free_bytes",
    "half_dtype",
    "is_hub_name",
    "origin_of",
    "judge_probabilities",
    "vm_on",
]

AnyJob = TypeVar("AnyJob", bound=Job)


class VM:
    """A loaded model that runs programs. Calls from several threads share its passes.

    Wherever an option is left out or None, the program's header decides, then a chat model's own
    settings, and then the default. `messages` is a conversation for the program to steer.
    """

    def __init__(
        self,
        model: ModelSource = DEFAULT_MODEL,
        *,
        models: Mapping[str, ModelSource | JudgeFunction] | None = None,
        draft: ModelSource | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        gpu_layers: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`models` binds the names of `\\[model]` and `\\[judge]`. `draft` guesses tokens ahead."""
        check_bindings({} if models is None else models)
        if not all(isinstance(each, str | os.PathLike | Backend) for each in (model, draft or "")):
            hint = "wrap a loaded model: VM(TransformersBackend(model, tokenizer))"
            raise OptionError("the model must be a name, a path or a Backend", hint=hint)
        settings = {"device": device, "dtype": dtype, "trust_remote_code": trust_remote_code}
        if isinstance(model, Backend):
            if (device, dtype, gpu_layers) != (None, None, None):
                raise OptionError("a backend has its own device and dtype: give them to it")
            self.backend, self._name = model, model._model_name or type(model).__name__
        else:
            self._name = os.fspath(model)
            layers = {} if gpu_layers is None else {"gpu_layers": gpu_layers}
            self.backend = load_backend(self._name, **settings, **layers)
        self._engine = Engine(self.backend, model, models or {}, draft, settings)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.backend.tokenizer

    def logprobs(
        self,
        program: Program,
        params: Params | None = None,
        *,
        messages: Messages | None = None,
        **options: Any,
    ) -> Tensor:
        """The next token's log-probabilities under the program, uncalibrated: [vocabulary]."""
        job = self._engine.distribution(Request.of(program, params, messages, options))
        return self._finish(_warned(job)).logprobs.clone()  # the clone is free of inference mode

    def generate(
        self,
        program: Program,
        params: Params | None = None,
        n: int | None = None,
        max_tokens: int | None = None,
        greedy: bool | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        *,
        messages: Messages | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
        **options: Any,
    ) -> list[Completion]:
        """Continue the program `n` times."""
        common = {"n": n, "max_tokens": max_tokens, "greedy": greedy, "seed": seed, "stop": stop}
        request = Request.of(
            program,
            params,
            messages,
            common | options,
            self._engine.defaults,
            logits_processors=logits_processors,
        )
        return self._finish(_warned(self._engine.generation(request))).completions

    def stream(
        self, program: Program, params: Params | None = None, **options: Any
    ) -> Iterator[Piece]:
        """`generate`, a token at a time. It takes the keywords of `prepare`."""
        return self._pieces(_warned(self.prepare(program, params, **options)))

    def score(
        self,
        program: Program,
        continuations: Continuations,
        params: Params | None = None,
        *,
        messages: Messages | None = None,
        **options: Any,
    ) -> list[float]:
        """Each continuation's score: by default, its uncalibrated log-probability."""
        job = self.prepare_score(program, continuations, params, messages=messages, **options)
        return self._finish(_warned(job)).scores

    def explain(
        self, program: Program, params: Params | None = None, **options: Any
    ) -> Explanation:
        """Generate one sample, with the keywords of `generate`, and record each token."""
        if options.pop("n", None) not in (None, 1):
            raise OptionError("explain follows one sample, so n must be 1")
        job = self._finish(_warned(self.prepare(program, params, n=1, explain=True, **options)))
        return explanation_of(job, program, self._name, self._engine.bound)

    def prepare(
        self,
        program: Program,
        params: Params | None = None,
        *,
        messages: Messages | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
        logprobs: int | None = None,
        explain: bool = False,
        **options: Any,
    ) -> GenerationJob:
        """`generate` as a job for `run` or a `Scheduler`. Bad input is refused here."""
        more = {"logits_processors": logits_processors, "logprobs": logprobs, "explain": explain}
        request = Request.of(program, params, messages, options, self._engine.defaults, **more)
        return self._engine.generation(request)

    def prepare_score(
        self,
        program: Program,
        continuations: Continuations,
        params: Params | None = None,
        *,
        messages: Messages | None = None,
        **options: Any,
    ) -> ScoringJob:
        """`score` as a job for `run` or a `Scheduler`."""
        return self._engine.scoring([Request.of(program, params, messages, options)], continuations)

    def run(self, jobs: Iterable[AnyJob]) -> Iterator[AnyJob]:
        """Run jobs in shared passes, taking each when there is room and yielding it when done.

        A job that failed is yielded too, with its `error` set.
        """
        unread = iter(jobs)
        running: dict[Job, AnyJob] = {}
        with closing(Scheduler(self)) as scheduler:
            while True:
                while scheduler.has_room and (job := next(unread, None)) is not None:
                    scheduler.add(job)
                    running[job] = job
                    if job.done:
                        scheduler.cancel(job)
                        yield running.pop(job)
                if not running:
                    return
                for finished in [moved for moved in scheduler.step() if moved.done]:
                    scheduler.cancel(finished)  # another thread's pass may have only just ended it
                    yield running.pop(finished)

    def _finish(self, job: AnyJob) -> AnyJob:
        (finished,) = self.run([job])
        if finished.error:
            raise finished.error
        return finished

    def _pieces(self, job: GenerationJob) -> Iterator[Piece]:
        with closing(Scheduler(self)) as scheduler:
            scheduler.add(job)
            yield from job.take_pieces()
            while len(scheduler):
                scheduler.step()
                yield from job.take_pieces()
        if job.error:
            raise job.error


class Scheduler:
    """One caller's jobs in the VM's scheduler. They can join and leave between steps.

    It belongs to one thread at a time. A VM may have many, and their jobs share its passes.
    """

    def __init__(self, vm: VM) -> None:
        self._backend, self._shared = vm.backend, vm._engine.scheduler
        self._jobs: dict[Job, None] = {}
        self._moved: dict[Job, None] = {}

    def __len__(self) -> int:
        """The number of jobs that `step` has not yet returned as done."""
        return len(self._jobs)

    @property
    def has_room(self) -> bool:
        """Whether every task added so far is running, so that another might join the next step."""
        return self._shared.has_room(self._jobs, self._backend.max_rows)

    def add(self, job: Job) -> None:
        if job.done or job._is_added or job._prompt.model.backend is not self._backend:
            raise ValueError("a job runs once, on the VM that prepared it")
        job._is_added, self._jobs[job] = True, None
        if not self._shared.add(job, self._moved.setdefault):
            del self._jobs[job]

    def cancel(self, job: Job) -> None:
        """End a job where it is, and free its place."""
        if job in self._jobs:
            del self._jobs[job]
            self._shared.cancel(job)
            self._moved.pop(job, None)

    def close(self) -> None:
        for job in list(self._jobs):
            self.cancel(job)

    def step(self) -> list[Job]:
        """One forward pass, for all running tasks.

        Returns the jobs that moved or failed. If some did in another caller's pass, it runs none.
        """
        own = self._jobs

        def is_wanted() -> bool:
            return bool(own) and not any(job in own for job in list(self._moved))

        self._shared.step(own, is_wanted)
        moved = []
        for job in list(self._moved):
            del self._moved[job]
            if job in own:
                moved.append(job)
                if job.done:
                    del own[job]
        return moved


def engine_of(vm: VM) -> Engine:
    return vm._engine


def origin_of(vm: VM) -> tuple[str, Mapping[str, Any]] | None:
    """The name and the settings that load the VM's model again, if boolang's transformers did."""
    is_named = not isinstance(vm._engine.source, Backend)
    is_ours = type(vm.backend).__module__.startswith(f"{__package__}.backends.hf.")
    return (vm._name, vm._engine._settings) if is_named and is_ours else None


def vm_on(model: Any, tokenizer: Any) -> VM:
    """On a loaded transformers model, with no second copy of its weights."""
    from .backends.hf.backend import TransformersBackend

    return VM(TransformersBackend(model, tokenizer, pack=False))


def _warned(job: AnyJob) -> AnyJob:
    for warning in job.warnings:
        warnings.warn(warning, stacklevel=3)
    return job
