"""The flags that choose models, and loading them."""

import dataclasses
import gc
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from ...bytecode.binding import Params
from ...bytecode.conversation import with_messages
from ...bytecode.program import Program, bind
from ...bytecode.request import check_bound
from ...common.display import listed, printable
from ...common.errors import BoolangWarning, OptionError
from ...common.grammar import check_without_model
from ...common.options import DEFAULT_MODEL, DTYPES, resolve_options
from ..inputs import assignments, model_files, note_read
from ..output import progress_bar
from .groups import Decorator, option_group

if TYPE_CHECKING:
    from tqdm import tqdm

    from ...vm import VM


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    model: str | None
    device: str | None
    dtype: str | None
    trust_remote_code: bool
    gpu_layers: int | None = None
    models: Mapping[str, str] = dataclasses.field(default_factory=dict)  # from --with
    draft: str | None = None

    def __post_init__(self) -> None:
        for name in (self.model, self.draft, *self.models.values()):
            note_read(*model_files(name))

    def name(self, program: Program | None = None, default: str = DEFAULT_MODEL) -> str:
        return self.model or (program and program.header.model) or default

    def load(
        self,
        program: Program | None = None,
        params: Params | None = None,
        messages: list[dict[str, Any]] | None = None,
    ) -> "VM":
        """The VM. Given `params`, it first refuses what the program alone can refuse."""
        if program is None:
            return self._load(self.name(), [])
        if params is not None:
            filled, texts = with_messages(program, messages or [], params=params)
            bind(filled, {**params, **texts})
        return self.load_for_all([program])

    def load_for_all(self, programs: Sequence[Program]) -> "VM":
        """One VM for several programs, whose headers must not name different models."""
        named = {program.header.model: program for program in programs if program.header.model}
        if len(named) > 1 and not self.model:
            raise OptionError(f"the programs name {listed(named)}", hint="choose one with --model")
        for program in programs:
            check_bound(program, self.models)
            check_without_model(resolve_options(program.header.options))
        used = {name for each in programs for name in (*each.model_names, *each.judge_names)}
        if unused := [name for name in self.models if name not in used]:
            message = f"the program does not use the model {listed(unused)}"
            hint = f"\\[model {unused[0]}] runs a variant on it"
            warnings.warn(BoolangWarning(message, hint=hint), stacklevel=1)
        return self._load(self.name(next(iter(named.values()), None)), programs)

    def _load(self, name: str, programs: Sequence[Program]) -> "VM":
        with loading(name):
            from ...vm import VM, engine_of

            vm = VM(
                name,
                models=self.models,
                draft=self.draft,
                device=self.device,
                dtype=self.dtype,
                gpu_layers=self.gpu_layers,
                trust_remote_code=self.trust_remote_code,
            )
            for program in programs:
                engine_of(vm).load(program)
        return vm


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Around a model's imports and load: says so, and shows download bars but no other chatter."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    gc.disable()  # the imports make a million objects, and none is garbage
    try:
        bar = progress_bar(None, "", desc=printable(name), bar_format="loading {desc} ...")
        with bar, _warnings_above(bar):
            from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
            from transformers.utils.logging import disable_progress_bar

            shows_downloads = not are_progress_bars_disabled()
            disable_progress_bar()
            if shows_downloads:
                enable_progress_bars()
            yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _warnings_above(bar: "tqdm[Any]") -> Iterator[None]:
    """Or a warning would start in the middle of the bar's line."""
    show = warnings.showwarning

    def show_above(*arguments: Any, **more: Any) -> None:
        bar.clear()
        show(*arguments, **more)
        bar.refresh()

    warnings.showwarning = show_above
    try:
        yield
    finally:
        warnings.showwarning = show


def _read_aliases(context: click.Context, flag: Any, texts: Sequence[str]) -> dict[str, str]:
    models: dict[str, str] = {}
    for name, model in assignments("--with", texts, "a model"):
        if not model or name in models:
            raise OptionError(f"--with must give {name} one model")
        models[name] = model
    return models


def model_options_with(about: str, **more: Decorator) -> Decorator:
    """The options that choose a model. `about` is the help of --model."""
    options: dict[str, Decorator] = {
        "model": click.option("-m", "--model", metavar="NAME", help=about),
        "device": click.option("--device", help="cpu, cuda, mps or auto.  [default: the best]"),
        "dtype": click.option(
            "--dtype",
            type=click.Choice(DTYPES),
            help="The weights' precision.  [default: float32, where it fits]",
        ),
        "trust_remote_code": click.option(
            "--trust-remote-code", is_flag=True, help="Let the model run its own Python code."
        ),
    }
    return option_group("model", ModelChoice, options | more)


def model_options_for(default: str, speculates: bool = True) -> Decorator:
    """The options that choose a model which writes text, and those that run beside it."""
    more: dict[str, Decorator] = {
        "gpu_layers": click.option(
            "--gpu-layers",
            type=click.IntRange(min=0),
            metavar="N",
            help="Put only this many of a GGUF model's layers on the GPU.",
        ),
        "models": click.option(
            "--with",
            "models",
            multiple=True,
            metavar="NAME=MODEL",
            callback=_read_aliases,
            help=r"Bind a name for \[model] or \[judge]. Repeatable.",
        ),
    }
    if speculates:
        about = "A small model that guesses ahead. No token changes."
        more["draft"] = click.option("--draft", metavar="MODEL", help=about)
    kinds = "A Hugging Face name, a folder, a .gguf file, or owner/repo:Q4_K_M for a hub GGUF"
    return model_options_with(f"{kinds}.  [default: {default}]", **more)


model_options = model_options_for(DEFAULT_MODEL)
scoring_model_options = model_options_for(DEFAULT_MODEL, speculates=False)
