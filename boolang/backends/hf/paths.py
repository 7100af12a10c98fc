"""Choosing the quickest path that is right for a model. docs/models.md tells the rule.

The config and the modules rule paths out. Unless the test suite covers the family, a path that is
left must then match plain passes on a short text.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...common.errors import BoolangWarning, ModelError
from ..base import DEFAULT_CACHE_TOKENS, Row
from ..memory import explained_memory
from ..tokenizer import Tokenizer
from . import families, native
from .long_rope import LongRopeRunner
from .native import calibration
from .native.models import Family, may_shift_logits, native_family
from .native.runner import NativeRunner
from .packing import drop_modules, pack_for_kernel, pack_modules, shift_output_layer
from .padded_runner import Abilities, CacheShape, PaddedRunner, measure_cache
from .runner import Framing, Runner
from .stock_forward import StockForward, survey_attention
from .trie_runner import TorchTrieRunner
from .uncached_runner import UncachedRunner

_PROBE_TEXT = (
    "The old lighthouse keeper climbed the stairs every evening, lit the great lamp, and then sat "
    "down by the window to write a long letter to his sister in the city."
)
_PROBE_TOKENS = 24
# Shares of the logits' spread. Rounding stays well below them, and a fault seldom does.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-4, 0.1

Result = TypeVar("Result")


def choose_runner(
    model: Any,
    framing: Framing,
    tokenizer: Tokenizer,
    weights: torch.dtype,
    pack: bool,
    cache_tokens: int | None,
) -> Runner:
    """The first runner that is right, from the quickest down. The model is changed to suit it.

    With `pack`, the weights are copied in the type `weights`, for the kernel if there is one.
    """
    family = model.config.model_type
    limit = DEFAULT_CACHE_TOKENS if cache_tokens is None else cache_tokens
    calibrate = partial(_calibrate, model, framing, tokenizer)

    # 1. A whole pass in the native kernel.
    if pack and (layout := native_family(model)):
        if model.device.type == "cpu" and (kernel := native.expected_kernel()):
            drop_modules(model, layout.unused)
            pack_for_kernel(kernel, model, weights, True, calibrate, whole=True)
            return _native_runner(kernel, model, layout, limit)
        if weights is not torch.float32 and may_shift_logits(model):
            shift_output_layer(model, weights)

    # 2. The model's own modules, on the path that the test suite has proven for its family.
    pack_modules(model, weights, pack, calibrate)
    if family in families.UNCACHED_FAMILIES and families.is_stock(model):
        return UncachedRunner(model, framing, is_causal=family == "openai-gpt")
    tokens = tokenizer.encode(_PROBE_TEXT) or [0]
    candidates = _Candidates(model, framing, tokens[0], cache_tokens, limit)
    if proven := candidates.proven():
        return proven

    # 3. The quickest cached path that matches plain passes.
    plain = UncachedRunner(model, framing)
    is_float32 = weights is torch.float32 and not families.is_quantised(model)
    probe = _Probe(plain, family, tokens, is_float32)
    for runner, by_steps in candidates.allowed():
        if _attempt(partial(probe.passes, runner, by_steps)):
            return runner

    # 4. No cache.
    message = f"this {family} model runs with no cache, so each token takes longer than the last"
    hint = f"{candidates.objection}; a .gguf file of it may be quicker"
    warnings.warn(BoolangWarning(message, hint=hint), stacklevel=3)
    at_once = UncachedRunner(model, framing, is_causal=True)
    is_causal = candidates.may_be_causal and _attempt(partial(probe.passes_at_once, at_once))
    return at_once if is_causal else plain


def _calibrate(model: Any, framing: Framing, tokenizer: Tokenizer) -> None:
    """A plain pass, in which each int4 matrix sees its inputs. The probe explains a failure."""
    length = families.context_length(model.config.get_text_config())
    tokens = (*tokenizer.start_ids, *tokenizer.encode(calibration.TEXT))
    row = Row(tokens[: length and length - framing.added_tokens], [])
    _attempt(lambda: UncachedRunner(model, framing).last_logits([row], [1]))


def _native_runner(kernel: native.Kernel, model: Any, family: Family, cache_tokens: int) -> Runner:
    build = partial(NativeRunner, kernel, model, family, cache_tokens)
    if length := families.short_rope_length(model.config.get_text_config()):
        return LongRopeRunner(model, length, build(length), build(length + 1))
    return build()


def _attempt(action: Callable[[], Result]) -> Result | None:
    """A model's code may fail in any way on a path that is not for it."""
    try:
        with explained_memory(), torch.inference_mode():
            return action()
    except ModelError as error:
        if error.__cause__:  # it ran out of memory, which says nothing of the path
            raise
    except Exception:
        pass
    return None


class _Candidates:
    """Builds the cached runners of a model's own modules."""

    def __init__(
        self, model: Any, framing: Framing, token: int, cache_tokens: int | None, trie_limit: int
    ) -> None:
        self._model, self._framing, self._token = model, framing, token
        self._cache_tokens, self._trie_limit = cache_tokens, trie_limit
        self._config = model.config.get_text_config()
        self._short_length = families.short_rope_length(self._config)
        self.may_be_causal = not (self._short_length or families.sees_ahead(self._config))
        self.objection = "with its cache it did not give the predictions of plain passes"

    def proven(self) -> Runner | None:
        if families.is_proven(self._model, families.TRIE_FAMILIES):
            return self._trie()
        is_pair = self._framing.encoder_decoder
        listed = families.ENCODER_DECODER_FAMILIES if is_pair else families.PADDED_FAMILIES
        if not families.is_proven(self._model, listed):
            return None
        families.drop_unused_windows(self._config)
        shape = self._shape()
        return self._padded(shape, next(self._abilities(shape))) if shape else None

    def allowed(self) -> Iterator[tuple[Runner, bool]]:
        """Those not ruled out, the quickest first, and whether each takes single tokens."""
        if families.sees_ahead(self._config):
            self.objection = "later tokens affect its earlier ones"
            return
        if not (shape := self._shape()):
            self.objection = "it has no cache of a kind that boolang knows"
            return
        # Whatever else mixes tokens, such as a convolution, would leave a state in the cache.
        if shape.is_plain and not shape.row_bytes and (runner := self._trie()):
            yield runner, False
        for abilities in self._abilities(shape):
            if runner := self._padded(shape, abilities):
                yield runner, not abilities.resumes

    def _shape(self) -> CacheShape | None:
        return _attempt(partial(measure_cache, self._model, self._framing, self._token))

    def _abilities(self, shape: CacheShape) -> Iterator[Abilities]:
        takes_positions = "position_ids" in self._framing.arguments
        resuming = (True, False) if shape.reads_its_state else (False,)
        if shape.is_plain and families.may_pad(self._model):
            yield from (Abilities(True, resumes, takes_positions) for resumes in resuming)
        for resumes in resuming:
            for positions in dict.fromkeys((takes_positions, False)):
                yield Abilities(False, resumes, positions)

    def _trie(self) -> Runner | None:
        model = self._model
        if not families.may_share_a_trie(model, self._framing.arguments):
            return None
        layers = _attempt(partial(survey_attention, model, self._token)) or []
        if len(layers) < getattr(self._config, "num_hidden_layers", 1):
            return None
        return self._built(partial(TorchTrieRunner, StockForward(model), layers, self._trie_limit))

    def _padded(self, shape: CacheShape, abilities: Abilities) -> Runner | None:
        arguments = (self._model, self._framing, abilities, shape, self._cache_tokens)
        return self._built(partial(PaddedRunner, *arguments))

    def _built(self, build: Callable[[], Runner]) -> Runner | None:
        if not self._short_length:
            return build()
        return _attempt(partial(LongRopeRunner, self._model, self._short_length, build(), build()))


class _Probe:
    """A short text through a runner, against plain passes. It misses faults of long texts."""

    def __init__(self, plain: Runner, family: str, tokens: Sequence[int], is_float32: bool) -> None:
        text = tuple(list(tokens) * _PROBE_TOKENS)[:_PROBE_TOKENS]
        self._plain = plain
        self._tolerance = _TOLERANCE if is_float32 else _HALF_PRECISION_TOLERANCE
        prompts = [text[:19], text[:4] + text[9:12], text[:4] + text[9:12], text[14:16]]
        endings = [text[19:], text[19:], text[2:7], text[19:]]
        self._rows = [Row(p, list(ending)) for p, ending in zip(prompts, endings, strict=True)]
        try:
            # The logits at the end of each row, and for the first also one token before
            with explained_memory(), torch.inference_mode():
                self._expected = plain.last_logits(self._rows, [2, 1, 1, 1])
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"this {family} model does not run on text alone: {error}".partition("\n")[0],
                hint="choose a language model, or run it through boolang.FunctionBackend",
            ) from error

    def passes(self, runner: Runner, by_steps: bool = False) -> bool:
        """Rows start apart, fork, and go on together. `by_steps` adds one token at a time."""
        rows, logits = [Row(row.prompt, []) for row in self._rows], []
        runner.last_logits(rows[:3], [1, 1, 1])
        runner.last_logits(rows[3:], [1])
        for length in range(1, 6) if by_steps else (1, 4, 5):
            for row, whole in zip(rows, self._rows, strict=True):
                row.output[:] = whole.output[:length]
            logits.append(runner.last_logits(rows, [1] * len(rows)))
        runner.release(rows)
        return self._matches(torch.cat([logits[-2][:1], logits[-1]]), self._expected)

    def passes_at_once(self, runner: Runner) -> bool:
        """Whether the tokens that follow a position leave its logits as they were."""
        row = self._rows[-1]
        expected = self._plain.last_logits([Row(row.prompt, [])], [1])
        return self._matches(runner.last_logits([row], [len(row.output) + 1])[:1], expected)

    def _matches(self, logits: Tensor, expected: Tensor) -> bool:
        for got, wanted in zip(logits.float(), expected.float(), strict=True):
            allowed = wanted > -1e4  # some models rule tokens out with the lowest number there is
            if not (got - wanted)[allowed].std() <= self._tolerance * wanted[allowed].std():
                return False
        return True
