"""Choosing the quickest path that is right for a model. docs/models.md tells the rule.

The config and the modules rule paths out. Unless the test suite covers the family, a path that is
left must then match plain passes on a short text.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...common.errors import BoolangWarning, ModelError
from ..base import Row
from ..memory import explained_memory
from ..tokenizer import Tokenizer
from . import families
from .long_rope import LongRopeRunner
from .padded_runner import Abilities, CacheShape, PaddedRunner, measure_cache
from .runner import Framing, Runner
from .states import States
from .stock_forward import StockForward, survey_attention
from .trie_runner import TorchTrieRunner
from .uncached_runner import UncachedRunner

DEFAULT_CACHE_TOKENS = 4096

_PROBE_TEXT = (
    "The old lighthouse keeper climbed the stairs every evening, lit the great lamp, and then sat "
    "down by the window to write a long letter to his sister in the city."
)
_PROBE_TOKENS = 24
# Shares of the logits' spread. Rounding stays well below them, and a fault seldom does.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-4, 0.1

Result = TypeVar("Result")


class Engine(NamedTuple):
    name: str  # "trie", "padded" or "uncached"
    path: Runner
    token_bytes: int = 0
    row_bytes: int = 0
    caches_prefixes: bool = False
    abilities: Abilities | None = None  # of a padded path
    stores: tuple[States, ...] = ()  # of a padded path that saves states

    def share_budget(self, budget: int) -> int:
        """Set some of the budget aside for saved states, and return the rest."""
        if not self.stores:
            return budget
        for store in self.stores:
            store.byte_limit = budget / 4 / len(self.stores)
        return math.ceil(budget * 3 / 4)


@torch.inference_mode()
def choose_engine(
    model: Any, framing: Framing, tokenizer: Tokenizer, cache_tokens: int | None, is_float32: bool
) -> Engine:
    """The engine that runs the model's own modules. `is_float32` says how it rounds."""
    tokens, family = tokenizer.encode(_PROBE_TEXT) or [0], model.config.model_type
    if family in families.UNCACHED_FAMILIES and families.is_stock(model):
        return Engine("uncached", UncachedRunner(model, framing, family == "openai-gpt"))
    candidates = _Candidates(model, framing, tokens[0], cache_tokens)
    if proven := candidates.proven():
        return proven

    plain = UncachedRunner(model, framing)
    test = _Probe(plain, tokens, is_float32)
    try:
        with explained_memory():
            _ = test.expected
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"this {family} model does not run on text alone: {error}".partition("\n")[0],
            hint="choose a language model, or run it through boolang.FunctionBackend",
        ) from error
    for engine in candidates.allowed():
        if _attempt(partial(test.passes, engine.path, _is_stepwise(engine))):
            return engine

    message = f"this {family} model runs with no cache, so each token takes longer than the last"
    hint = f"{candidates.objection}; a .gguf file of it may be quicker"
    warnings.warn(BoolangWarning(message, hint=hint), stacklevel=4)
    at_once = UncachedRunner(model, framing, is_causal=True)
    is_causal = candidates.may_be_causal and _attempt(partial(test.passes_at_once, at_once))
    return Engine("uncached", at_once if is_causal else plain)


def _is_stepwise(engine: Engine) -> bool:
    return engine.abilities is not None and not engine.abilities.resumes


def _attempt(action: Callable[[], Result]) -> Result | None:
    """A model's code may fail in any way on a path that is not for it."""
    try:
        with explained_memory():
            return action()
    except ModelError as error:
        if error.__cause__:  # it ran out of memory, which says nothing of the path
            raise
    except Exception:
        pass
    return None


class _Candidates:
    def __init__(self, model: Any, framing: Framing, token: int, cache_tokens: int | None) -> None:
        self._model, self._framing, self._token = model, framing, token
        self._cache_tokens = cache_tokens
        self._config = model.config.get_text_config()
        self._short_length = families.short_rope_length(self._config)
        self.may_be_causal = not (self._short_length or families.sees_ahead(self._config))
        self.objection = "with its cache it did not give the predictions of plain passes"

    def proven(self) -> Engine | None:
        if families.is_proven(self._model, families.TRIE_FAMILIES):
            return self._trie()
        is_pair = self._framing.encoder_decoder
        listed = families.ENCODER_DECODER_FAMILIES if is_pair else families.PADDED_FAMILIES
        if families.is_proven(self._model, listed) and (shape := self._shape()):
            return self._padded(shape, next(self._abilities(shape)))
        return None

    def allowed(self) -> Iterator[Engine]:
        """The engines that the config and the modules do not rule out, the quickest first."""
        if families.sees_ahead(self._config):
            self.objection = "later tokens affect its earlier ones"
            return
        if not (shape := self._shape()):
            self.objection = "it has no cache of a kind that boolang knows"
            return
        # Whatever else mixes tokens, such as a convolution, would leave a state in the cache.
        if shape.is_plain and not shape.row_bytes and (engine := self._trie()):
            yield engine
        for abilities in self._abilities(shape):
            if engine := self._padded(shape, abilities):
                yield engine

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

    def _trie(self) -> Engine | None:
        model = self._model
        if not families.may_share_a_trie(model, self._framing.arguments):
            return None
        layers = _attempt(partial(survey_attention, model, self._token)) or []
        if len(layers) < getattr(self._config, "num_hidden_layers", 1):
            return None
        forward, windows = StockForward(model), [layer.window for layer in layers]
        limit = DEFAULT_CACHE_TOKENS if self._cache_tokens is None else self._cache_tokens
        paths = [
            TorchTrieRunner(forward, windows, limit) for _ in range(2 if self._short_length else 1)
        ]
        token_bytes = sum(layer.token_bytes for layer in layers)
        path = self._as_one(*paths)
        return Engine("trie", path, token_bytes, caches_prefixes=True) if path else None

    def _padded(self, shape: CacheShape, abilities: Abilities) -> Engine | None:
        paths = [
            PaddedRunner(self._model, self._framing, abilities, shape, self._cache_tokens)
            for _ in range(2 if self._short_length else 1)
        ]
        # A pass reads the old cache while it writes the new one.
        sizes = (2 * shape.token_bytes, 2 * shape.row_bytes)
        path, stores = self._as_one(*paths), tuple(each.states for each in paths if each.saves)
        if not path:
            return None
        return Engine("padded", path, *sizes, paths[0].caches_prefixes, abilities, stores)

    def _as_one(self, *paths: Runner) -> Runner | None:
        if not self._short_length:
            return paths[0]
        return _attempt(partial(LongRopeRunner, self._model, self._short_length, *paths))


class _Probe:
    """A short text through a runner, against plain passes. It misses faults of long texts."""

    def __init__(self, plain: Runner, tokens: Sequence[int], is_float32: bool) -> None:
        text = tuple(list(tokens) * _PROBE_TOKENS)[:_PROBE_TOKENS]
        self._plain = plain
        self._tolerance = _TOLERANCE if is_float32 else _HALF_PRECISION_TOLERANCE
        prompts = [text[:19], text[:4] + text[9:12], text[:4] + text[9:12], text[14:16]]
        endings = [text[19:], text[19:], text[2:7], text[19:]]
        self._rows = [Row(p, list(ending)) for p, ending in zip(prompts, endings, strict=True)]

    @cached_property
    def expected(self) -> Tensor:
        """The logits at the end of each row, and for the first also one token before."""
        return self._plain.last_logits(self._rows, [2, 1, 1, 1])

    def passes(self, path: Runner, by_steps: bool = False) -> bool:
        """Rows start apart, fork, and go on together. `by_steps` adds one token at a time."""
        rows, logits = [Row(row.prompt, []) for row in self._rows], []
        path.last_logits(rows[:3], [1, 1, 1])
        path.last_logits(rows[3:], [1])
        for length in range(1, 6) if by_steps else (1, 4, 5):
            for row, whole in zip(rows, self._rows, strict=True):
                row.output[:] = whole.output[:length]
            logits.append(path.last_logits(rows, [1] * len(rows)))
        path.release(rows)
        return self._matches(torch.cat([logits[-2][:1], logits[-1]]), self.expected)

    def passes_at_once(self, path: Runner) -> bool:
        """Whether the tokens that follow a position leave its logits as they were."""
        row = self._rows[-1]
        expected = self._plain.last_logits([Row(row.prompt, [])], [1])
        return self._matches(path.last_logits([row], [len(row.output) + 1])[:1], expected)

    def _matches(self, logits: Tensor, expected: Tensor) -> bool:
        for got, wanted in zip(logits.float(), expected.float(), strict=True):
            allowed = wanted > -1e4  # some models rule tokens out with the lowest number there is
            if not (got - wanted)[allowed].std() <= self._tolerance * wanted[allowed].std():
                return False
        return True
