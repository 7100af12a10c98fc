"""The VM, which is the front door: it turns each call into a job, and runs it."""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Protocol, TypeVar, Unpack

import torch
from torch import Tensor

from .backends.base import Backend
from .backends.registry import load_backend
from .backends.tokenizer import Tokenizer
from .bytecode.binding import Params
from .bytecode.conversation import BLANK, Messages, with_messages
from .bytecode.program import Program, bind, check_program
from .common.display import brief
from .common.errors import OptionError
from .common.grammar import checked_grammar, grammar_of
from .common.options import (
    DEFAULT_MODEL,
    GENERATION_OPTIONS,
    PROMPT_OPTIONS,
    SCORING_OPTIONS,
    PromptArguments,
    SamplingArguments,
    ScoringArguments,
    resolve_options,
)
from .explanation import Explanation
from .runtime.engine import Library, ModelSource, check_bindings
from .runtime.generation import Completion, GenerationJob, Piece
from .runtime.job import Job
from .runtime.judges import JudgeFunction
from .runtime.model import Model
from .runtime.policy import LogitsProcessor
from .runtime.prompt import Prompt
from .runtime.scheduler import Caller, Engine
from .runtime.scoring import (
    Continuations,
    DistributionJob,
    EchoJob,
    ScoringJob,
    Setting,
    check_token_ids,
)
from .runtime.tracer import explanation_of

AnyJob = TypeVar("AnyJob", bound=Job)


class VM:
    """A loaded model that runs programs. Calls from several threads share its passes.

    Wherever an option is left out or None, the program's header decides, and then the default.
    `messages` is a conversation for the program to steer.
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
            self.backend, self._name = model, type(model).__name__
        else:
            self._name = os.fspath(model)
            layers = {} if gpu_layers is None else {"gpu_layers": gpu_layers}
            self.backend = load_backend(self._name, **settings, **layers)
        self._library = Library(Model(self.backend), model, models or {}, settings)
        self._draft = None if draft is None else self._library.model(draft, "the draft model")
        if self._draft is self._library.main:
            raise OptionError("a model cannot be its own draft", hint="choose a smaller one")
        self._engine = Engine(self.backend)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.backend.tokenizer

    def logprobs(
        self,
        program: Program,
        params: Params | None = None,
        *,
        messages: Messages | None = None,
        **options: Unpack[PromptArguments],
    ) -> Tensor:
        """The next token's log-probabilities under the program, uncalibrated: [vocabulary]."""
        job = DistributionJob(self._prompt(program, params, messages, options, PROMPT_OPTIONS))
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
        **options: Unpack[SamplingArguments],
    ) -> list[Completion]:
        """Continue the program `n` times."""
        common = {"n": n, "max_tokens": max_tokens, "greedy": greedy, "seed": seed, "stop": stop}
        prompt = self._prompt(program, params, messages, {**common, **options}, GENERATION_OPTIONS)
        return self._finish(_warned(self._generation(prompt, logits_processors))).completions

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
        **options: Unpack[ScoringArguments],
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
        return explanation_of(job, program, self._name, self._library.bound)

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
        prompt = self._prompt(program, params, messages, options, GENERATION_OPTIONS)
        return self._generation(prompt, logits_processors, logprobs, explain)

    def prepare_score(
        self,
        program: Program,
        continuations: Continuations,
        params: Params | None = None,
        *,
        messages: Messages | None = None,
        **options: Unpack[ScoringArguments],
    ) -> ScoringJob:
        """`score` as a job for `run` or a `Scheduler`."""
        prompt = self._prompt(program, params, messages, options, SCORING_OPTIONS)
        return ScoringJob(prompt, continuations)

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

    # The rest is for boolang's own front ends.

    def _lock_models(self) -> None:
        """From now on a program can use only the names that `models=` bound."""
        self._library.trusts_headers = False

    def _load_models(self, program: Program) -> None:
        self._library.load(program)

    def _prepare_sweep(
        self,
        program: Program,
        continuations: Continuations,
        settings: Sequence[tuple[Params, Mapping[str, Any]]],
        params: Params | None = None,
        messages: Messages | None = None,
        **options: Any,
    ) -> ScoringJob:
        """Scores in `job.sweep` for several (params, options) that change no variant's tokens."""
        merged = [({**(params or {}), **values}, options | dict(more)) for values, more in settings]
        prompt = self._prompt(program, merged[0][0], messages, merged[0][1], SCORING_OPTIONS)
        ways = []
        for values, given in merged:
            resolved = resolve_options(program.header.options, given)
            binding = bind(prompt.program, {**(prompt.params or {}), **values}, resolved.balance)
            ways.append(Setting(binding.steps, resolved))
        return ScoringJob(prompt, continuations, ways)

    def _prepare_grammar(
        self,
        program: Program,
        params: Params | None,
        lark: str,
        *,
        messages: Messages | None = None,
        logprobs: int | None = None,
        **options: Any,
    ) -> GenerationJob:
        """`prepare`, with a grammar of llguidance's in place of the options' constraint."""
        grammar = checked_grammar(lark, "the grammar")
        prompt = self._prompt(program, params, messages, options, GENERATION_OPTIONS)
        return self._generation(prompt, logprobs=logprobs, grammar=grammar)

    def _prepare_ids(
        self, ids: Sequence[int], *, logprobs: int | None = None, **options: Any
    ) -> GenerationJob:
        """`prepare`, for the plain model and a prompt that is already tokens."""
        return self._generation(self._ids_prompt(ids, options), logprobs=logprobs)

    def _prepare_echo(self, ids: Sequence[int], top: int) -> EchoJob:
        """A job whose `pieces` are these tokens, with the plain model's log-probabilities."""
        return EchoJob(self._ids_prompt(ids[:1], {}), ids[1:], top)

    def _ids_prompt(self, ids: Sequence[int], given: Mapping[str, Any]) -> Prompt:
        if not (tokens := check_token_ids(ids, self.tokenizer.size, "a prompt")):
            raise OptionError("a prompt of token ids cannot be empty")
        return Prompt(BLANK, None, resolve_options(given), self._library, tokens)

    def _prompt(
        self,
        program: Program,
        params: Params | None,
        messages: Messages | None,
        given: Mapping[str, Any],
        usable: Collection[str],
    ) -> Prompt:
        check_program(program)
        options = resolve_options(program.header.options, given)
        if messages is not None:
            program, texts = with_messages(program, messages)
            params = {**(params or {}), **texts}
        prompt = Prompt(program, params, options, self._library)
        prompt.note_idle([name for name, value in given.items() if value is not None], usable)
        return prompt

    def _generation(
        self,
        prompt: Prompt,
        processors: Sequence[LogitsProcessor] = (),
        logprobs: int | None = None,
        explain: bool = False,
        grammar: str | None = None,
    ) -> GenerationJob:
        if logprobs is not None and (type(logprobs) is not int or logprobs < 0):
            raise OptionError(f"logprobs must be a whole number, 0 or more, not {brief(logprobs)}")
        grammar = grammar or grammar_of(prompt.options)
        return GenerationJob(
            prompt, processors, logprobs, explain, grammar=grammar, draft=self._draft
        )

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


def _warned(job: AnyJob) -> AnyJob:
    for warning in job.warnings:
        warnings.warn(warning, stacklevel=3)
    return job


class _VM(Protocol):
    _engine: Engine


class Scheduler:
    """Runs jobs together, a step at a time. Jobs can join and leave between steps.

    It belongs to one thread at a time. A VM may have many, and their jobs share its passes.
    """

    def __init__(self, vm: _VM) -> None:
        self._engine = vm._engine
        self._caller = Caller()

    def __len__(self) -> int:
        """The number of jobs that `step` has not yet returned as done."""
        return len(self._caller.entries)

    @property
    def has_room(self) -> bool:
        """Whether every task added so far is running, so that another might join the next step."""
        entries = list(self._caller.entries.values())
        if any(entry.is_waiting for entry in entries):
            return False
        return sum(entry.rows for entry in entries) < self._engine.backend.max_rows

    def add(self, job: Job) -> None:
        if job.done or job._is_added or job._prompt.model.backend is not self._engine.backend:
            raise ValueError("a job runs once, on the VM that prepared it")
        job._is_added = True
        self._engine.add(self._caller, job)

    def cancel(self, job: Job) -> None:
        """End a job where it is, and free its place."""
        self._engine.cancel(self._caller, job)

    def close(self) -> None:
        for job in list(self._caller.entries):
            self.cancel(job)

    def step(self, only: Job | None = None) -> list[Job]:
        """One forward pass for the running tasks. Returns the jobs that moved or failed.

        An error of the backend itself is raised, with the jobs left as they were. Stepping `only`
        one job then shows whether it was the cause.
        """
        return self._engine.step(self._caller, only)
