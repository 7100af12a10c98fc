"""A program as a model for EleutherAI's lm-evaluation-harness. The request is its `\\(input)`."""

import json
import random
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ..bytecode.binding import Params
from ..bytecode.conversation import INPUT
from ..bytecode.instructions import has_roles
from ..bytecode.program import Program
from ..common.errors import BoolangWarning, LimitError
from ..common.options import GENERATION_OPTIONS, SCORING_OPTIONS, resolve_options
from .groups import run_groups, succeeded

if TYPE_CHECKING:
    from ..vm import VM

Progress = Callable[[Iterable[Any], int], Iterable[Any]]

_CHAT = "\0messages "  # the harness wants a conversation as one text, so this marks its JSON
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_TASK_OPTIONS = (*_SAMPLING, "repetition_penalty")
# Settings of transformers' that change a text and have no counterpart, with their idle values.
_UNMATCHED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale"], (1,)),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens"], (0,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"], (0,)),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"], ([],)),
    **dict.fromkeys(["sequence_bias", "forced_bos_token_id", "forced_eos_token_id"], ()),
    **dict.fromkeys(["max_new_tokens", "stop_strings", "exponential_decay_length_penalty"], ()),
}


def _generation_config(model: str) -> dict[str, Any]:
    """What the model's `generation_config.json` sets. It is on disk, if the model has one."""
    from transformers import GenerationConfig

    try:
        return GenerationConfig.from_pretrained(model, local_files_only=True).to_diff_dict()
    except (OSError, ValueError):
        return {}


class ProgramModel(LM):
    def __init__(
        self,
        vm: "VM",
        program: Program,
        params: Params,
        options: Mapping[str, Any],
        name: str,
        progress: Progress = lambda items, total: items,
    ) -> None:
        super().__init__()
        self._vm, self._program, self._params = vm, program, dict(params)
        self._options, self._name, self._progress = dict(options), name, progress
        self._warned: set[str] = set()
        settings = resolve_options(program.header.options, options)
        self._is_chat = settings.chat or any(map(has_roles, program.loads))
        # The harness adds no start token that the tokenizer does not add.
        self._is_bare = settings.start_token is None and not vm.tokenizer.start_ids
        config = _generation_config(name)
        # As in hf, the model's own settings fill in for the task's. Its temperature never does.
        usable = set(_TASK_OPTIONS) - {"temperature", *program.header.options}
        self._model_options = {key: value for key, value in config.items() if key in usable}
        self._unmatched = [
            key for key in _UNMATCHED if config.get(key) not in (None, *_UNMATCHED[key])
        ]
        self._own_tokens = self._scoring(self._arguments("a"), []).prompt_tokens - 1

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._space_moved(*request.args) for request in requests]
        results = self._score(pairs)
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", request.args, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        tokenizer, pairs, owners = self._vm.tokenizer, [], []
        for index, request in enumerate(requests):
            tokens = tokenizer.encode(request.args[0])
            size = self._room(0) or len(tokens)
            windows = get_rolling_token_windows(tokens, -1, size, context_len=1)
            for before, predicted in map(make_disjoint_window, windows):
                pairs.append((tokenizer.decode([t for t in before if t >= 0]), predicted))
                owners.append(index)
        totals = [0.0] * len(requests)
        for index, (score, _) in zip(owners, self._score(pairs), strict=True):
            totals[index] += score
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        texts = []
        groups = ((request, [self._generation(*request.args)]) for request in requests)
        for request, (job,) in self._progress(run_groups(self._vm, groups), len(requests)):
            texts.append(succeeded(job).completions[0].text)
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return _CHAT + json.dumps(chat_history)

    @property
    def tokenizer_name(self) -> str:
        return "boolang"

    def get_model_info(self) -> dict[str, Any]:
        """What the harness keeps with its results."""
        program = self._program.source or self._program.dumps()
        about = {"program": program, "params": self._params, "options": self._options}
        return {"boolang": {"model": self._name, **about}}

    def _space_moved(self, context: str, continuation: str) -> tuple[str, str]:
        """As in the harness, spaces that end the prompt go with the continuation."""
        is_last = not self._is_chat and self._program.loads[0][-1:] == (INPUT,)
        kept = context.rstrip() if is_last else context
        return kept, context[len(kept) :] + continuation

    def _score(self, pairs: Sequence[tuple[str, Any]]) -> list[tuple[float, bool]]:
        sharing: dict[str, list[int]] = {}
        for index, (context, continuation) in enumerate(pairs):
            is_text = isinstance(continuation, str)
            tokens = self._vm.tokenizer.encode(continuation) if is_text else continuation
            # The last token is predicted, but never read.
            sharing.setdefault(self._fitted(context, len(tokens) - 1), []).append(index)
        groups = (
            (indices, [self._scoring(self._arguments(context), [pairs[i][1] for i in indices])])
            for context, indices in sharing.items()
        )
        results: dict[int, tuple[float, bool]] = {}
        for indices, (job,) in self._progress(run_groups(self._vm, groups), len(sharing)):
            outcomes = zip(succeeded(job).scores, job._is_greedy, strict=True)
            results |= dict(zip(indices, outcomes, strict=True))
        return [results[index] for index in range(len(pairs))]

    def _scoring(self, arguments: dict[str, Any], continuations: list[Any]) -> Any:
        options = {name: v for name, v in self._options.items() if name in SCORING_OPTIONS}
        job = self._vm.prepare_score(self._program, continuations, **(arguments | options))
        return self._heard(job)

    def _generation(self, context: str, given: Mapping[str, Any]) -> Any:
        task = dict(normalize_gen_kwargs(dict(given)))
        stops = [*task.pop("until"), *self._program.header.options.get("stop", ())]
        options = {"n": 1, "max_tokens": task.pop("max_gen_toks"), "stop": [*filter(None, stops)]}
        options |= {"greedy": not task.pop("do_sample"), "top_p": 1, "temperature": 1}
        options |= self._model_options
        options |= {name: task.pop(name) for name in _TASK_OPTIONS if name in task}
        if options["greedy"]:
            options = {name: v for name, v in options.items() if name not in _SAMPLING}
        else:
            options["seed"] = random.getrandbits(32)  # the harness seeds this
        if options.get("repetition_penalty", 1) != 1:
            message = "the repetition penalty counts only the output, and hf's the prompt too"
            self._warn(BoolangWarning(f"{message}, so texts can differ from hf's"))
        for name in self._unmatched:
            self._warn(BoolangWarning(f"{name} in generation_config.json is used by hf, not here"))
        for name in task:
            self._warn(BoolangWarning(f"the task's {name} has no effect on a program"))
        options |= {name: v for name, v in self._options.items() if name in GENERATION_OPTIONS}
        arguments = self._arguments(self._fitted(context, options["max_tokens"]))
        return self._heard(self._vm.prepare(self._program, **(arguments | options)))

    def _arguments(self, context: str) -> dict[str, Any]:
        if context.startswith(_CHAT):
            return {"params": self._params, "messages": json.loads(context.removeprefix(_CHAT))}
        start = {"start_token": "none"} if self._is_bare and not self._is_chat else {}
        return {"params": self._params | {INPUT.name: context}, **start}

    def _room(self, output_tokens: int) -> int | None:
        """How many tokens of a request fit beside the program's own and the output."""
        backend = self._vm.backend
        if backend.context_length is None:
            return None
        free = backend.context_length - self._own_tokens
        free -= 0 if backend.encoder_decoder else output_tokens
        if free < 1:
            raise LimitError(
                f"{output_tokens:,} tokens of output leave no room for a request in the model's "
                f"context of {backend.context_length:,}"
            )
        return free // max(load.count(INPUT) for load in self._program.loads)

    def _fitted(self, context: str, output_tokens: int) -> str:
        """The harness's rule for a request that is too long: it loses its start."""
        room, tokenizer = self._room(output_tokens), self._vm.tokenizer
        if room is None or context.startswith(_CHAT) or len(context.encode()) < room:
            return context
        tokens, kept = tokenizer.encode(context), room
        while len(tokenizer.encode(context)) > room:  # cut text may have more tokens than were kept
            self._warn(
                BoolangWarning("some requests pass the model's context, and lose their start")
            )
            context, kept = tokenizer.decode(tokens[len(tokens) - kept :]), kept - 1
        return context

    def _heard(self, job: Any) -> Any:
        for warning in job.warnings:
            self._warn(warning)
        return job

    def _warn(self, warning: BoolangWarning) -> None:
        if (kind := warning.hint or warning.message) not in self._warned:
            self._warned.add(kind)
            warnings.warn(warning, stacklevel=2)
