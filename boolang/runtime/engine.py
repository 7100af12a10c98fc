"""What is behind a VM: its models, and its scheduler. It turns a request into a job."""

import os
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from ..backends.base import Backend
from ..backends.registry import load_beside
from ..bytecode.conversation import BLANK
from ..bytecode.program import Program, bind
from ..bytecode.request import Request, check_bound
from ..common.display import brief
from ..common.errors import ModelError, OptionError
from ..common.grammar import checked_grammar, grammar_of
from ..common.options import GENERATION_OPTIONS, PROMPT_OPTIONS, SCORING_OPTIONS, checked
from ..common.terms import NAME
from .generation import GenerationJob
from .judges import JudgeFunction
from .model import Model
from .prompt import Prompt
from .reasoning import unknown_markers
from .scheduler import SharedScheduler
from .scoring import Continuations, DistributionJob, EchoJob, Scoring, ScoringJob, check_token_ids

ModelSource = str | os.PathLike[str] | Backend
Loaded = TypeVar("Loaded")


class Engine:
    """The interface for boolang's own front ends. A named model loads once, when first used."""

    trusts_headers = True
    """Whether a program's own `[models]` table may have a model loaded."""

    def __init__(
        self,
        backend: Backend,
        source: ModelSource,
        bound: Mapping[str, ModelSource | JudgeFunction],
        draft: ModelSource | None,
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` are the device, the dtype and the like, for whatever is loaded by name."""
        self._main, self.bound, self._settings = Model(backend), dict(bound), settings
        self.source = source
        self.defaults = _sampling_defaults(backend)
        """The options that the main model asks for. A header and a caller override them."""
        if warning := unknown_markers(backend.tokenizer):
            warnings.warn(warning, stacklevel=3)
        self._models = dict.fromkeys([_identity(source), _identity(backend)], self._main)
        self._judges: dict[object, JudgeFunction] = {}
        self._loading = threading.RLock()
        self._draft = None if draft is None else self._model(draft, "the draft model")
        if self._draft is self._main:
            raise OptionError("a model cannot be its own draft", hint="choose a smaller one")
        self.scheduler = SharedScheduler()

    def generation(self, request: Request) -> GenerationJob:
        prompt = self._prompt(request, GENERATION_OPTIONS)
        if request.grammar is None:
            return GenerationJob(prompt, grammar_of(request.options), self._draft)
        return GenerationJob(prompt, checked_grammar(request.grammar, "the grammar"), self._draft)

    def scoring(self, requests: Sequence[Request], continuations: Continuations) -> ScoringJob:
        """Scores in `job.sweep` for requests that differ in nothing that changes a token."""
        is_text = all(isinstance(continuation, str) for continuation in continuations)
        prompt = self._prompt(requests[0], SCORING_OPTIONS, skips_reasoning=is_text)
        others = [
            Scoring(bind(each.program, each.params, each.options.balance).steps, each.options)
            for each in requests[1:]
        ]
        return ScoringJob(prompt, continuations, others)

    def distribution(self, request: Request) -> DistributionJob:
        return DistributionJob(self._prompt(request, PROMPT_OPTIONS))

    def echo(self, token_ids: Sequence[int], top_count: int) -> EchoJob:
        """A job whose `pieces` are these tokens, with the plain model's log-probabilities."""
        prompt = self._prompt(Request(BLANK, token_ids=token_ids[:1]), ())
        return EchoJob(prompt, token_ids[1:], top_count)

    def _prompt(
        self, request: Request, usable: Collection[str], skips_reasoning: bool = False
    ) -> Prompt:
        if request.token_ids is not None:
            if not check_token_ids(request.token_ids, self._main.tokenizer.size, "a prompt"):
                raise OptionError("a prompt of token ids cannot be empty")
            request = replace(request, program=BLANK, params={})
        prompt = Prompt(request, self._main, *self.load(request.program), skips_reasoning)
        prompt.warn_of_unused_options(usable)
        return prompt

    def load(self, program: Program) -> tuple[dict[str, Model], dict[str, JudgeFunction]]:
        """The models and the judges that the program names."""
        check_bound(program, self.bound, self.trusts_headers)
        models = {name: self._named_model(name, program) for name in program.model_names}
        return models, {name: self._named_judge(name, program) for name in program.judge_names}

    def _model(self, source: ModelSource, label: str, **settings: Any) -> Model:
        def load() -> Model:
            backend = source
            if not isinstance(backend, Backend):
                name = os.fspath(backend)
                loaded = [model.backend for model in self._models.values()]
                backend = load_beside(loaded, name, **{**self._settings, **settings})
            _check_same_tokens(self._main, model := Model(backend), label)
            return model

        return self._once(self._models, source, load)

    def _named_model(self, name: str, program: Program) -> Model:
        source, settings = self._source(name, program)
        if not isinstance(source, str | os.PathLike | Backend):
            hint = "a function can only be a judge; FunctionBackend makes a model of one"
            raise OptionError(f"{name} is used as a model, but is bound to a function", hint=hint)
        return self._model(source, f"the model {name}", **settings)

    def _named_judge(self, name: str, program: Program) -> JudgeFunction:
        source, settings = self._source(name, program)
        if isinstance(source, Backend):
            hint = "bind it to a classifier's name, or to a function of (texts, label)"
            raise OptionError(f"{name} is used as a judge, but is bound to a backend", hint=hint)
        if not isinstance(source, str | os.PathLike):
            return source
        from ..backends.hf.classifier import Classifier

        path, chosen = os.fspath(source), {**self._settings, **settings}
        device, trusts_code = chosen["device"], chosen["trust_remote_code"]
        return self._once(self._judges, path, lambda: Classifier(path, device, trusts_code))

    def _source(
        self, name: str, program: Program
    ) -> tuple[ModelSource | JudgeFunction, dict[str, Any]]:
        if name in self.bound:
            return self.bound[name], {}
        return program.header.models[name], {"trust_remote_code": False}

    def _once(
        self, loaded: dict[object, Loaded], source: ModelSource, load: Callable[[], Loaded]
    ) -> Loaded:
        key = _identity(source)
        if key not in loaded:
            with self._loading:
                if key not in loaded:
                    loaded[key] = load()
        return loaded[key]


def check_bindings(models: object) -> None:
    if not isinstance(models, Mapping):
        raise OptionError('models must be a dict, such as {"small": "distilbert/distilgpt2"}')
    for name, source in models.items():
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise OptionError(f"a model's name is letters, digits and _, not {brief(name)}")
        if not (isinstance(source, str | os.PathLike | Backend) or callable(source)):
            raise OptionError(f"{name} must be bound to a name, a path, a Backend or a function")


def _sampling_defaults(backend: Backend) -> dict[str, Any]:
    """A base model's config is for one demonstration or another, so only a chat model's counts."""
    declared = backend.sampling_defaults if backend.tokenizer.chat_template else {}
    defaults = {}
    for name, value in declared.items():
        with suppress(OptionError):  # a slip in someone else's file must not stop every run
            defaults[name] = checked(name, 0 if (name, value) == ("top_k", -1) else value)
    return defaults


def _identity(source: ModelSource) -> object:
    if isinstance(source, Backend):
        return id(source)
    return os.path.realpath(source) if os.path.exists(source) else os.fspath(source)


def _check_same_tokens(main: Model, other: Model, label: str) -> None:
    for token, spellings in enumerate(zip(main.token_bytes, other.token_bytes, strict=False)):
        if spellings[0] != spellings[1] and all(spellings):  # an id with no text is padding
            ours, theirs = (data.decode(errors="backslashreplace") for data in spellings)
            raise ModelError(
                f"{label} has another vocabulary: token {token} is {theirs!r} to it, and "
                f"{ours!r} to the main model",
                hint="use models of one family, such as openai-community/gpt2 and "
                "distilbert/distilgpt2",
            )
