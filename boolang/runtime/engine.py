"""A VM's models and judges by name. Each loads when it is first used, and only once."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..backends.base import Backend
from ..backends.registry import load_beside
from ..bytecode.program import Program
from ..bytecode.request import check_bound
from ..common.display import brief
from ..common.errors import ModelError, OptionError
from ..common.terms import NAME
from .judges import JudgeFunction
from .model import Model

ModelSource = str | os.PathLike[str] | Backend
Loaded = TypeVar("Loaded")


class Library:
    trusts_headers = True
    """Whether a program's own `[models]` table may have a model loaded."""

    def __init__(
        self,
        main: Model,
        main_source: ModelSource,
        bound: Mapping[str, ModelSource | JudgeFunction],
        settings: Mapping[str, Any],
    ) -> None:
        """`settings` are the device, the dtype and the like, for whatever is loaded by name."""
        self.main, self.bound, self._settings = main, dict(bound), settings
        self._models = {_identity(main_source): main, _identity(main.backend): main}
        self._judges: dict[object, JudgeFunction] = {}
        self._loading = threading.RLock()

    def load(self, program: Program) -> tuple[dict[str, Model], dict[str, JudgeFunction]]:
        """The models and the judges that the program names."""
        check_bound(program, self.bound, self.trusts_headers)
        models = {name: self._named_model(name, program) for name in program.model_names}
        return models, {name: self._named_judge(name, program) for name in program.judge_names}

    def model(self, source: ModelSource, label: str, **settings: Any) -> Model:
        def load() -> Model:
            backend = source
            if not isinstance(backend, Backend):
                name = os.fspath(backend)
                loaded = [model.backend for model in self._models.values()]
                backend = load_beside(loaded, name, **{**self._settings, **settings})
            _check_same_tokens(self.main, model := Model(backend), label)
            return model

        return self._once(self._models, source, load)

    def _named_model(self, name: str, program: Program) -> Model:
        source, settings = self._source(name, program)
        if not isinstance(source, str | os.PathLike | Backend):
            hint = "a function can only be a judge; FunctionBackend makes a model of one"
            raise OptionError(f"{name} is used as a model, but is bound to a function", hint=hint)
        return self.model(source, f"the model {name}", **settings)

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
