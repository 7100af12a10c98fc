"""The interface of every way to run a transformers model, and what the model is fed for a row."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...common.errors import ModelError
from ..base import Row

_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")  # by release and by family


class Runner(ABC):
    """A way to run a model. `paths.choose_runner` picks one, and its methods are as in Backend."""

    path: str  # "trie", "padded" or "uncached"
    caches_prefixes = False
    computes_in_float32 = False  # even if the weights are narrower
    token_bytes = 0  # of cache, for each token
    row_bytes = 0  # of recurrent state, for each row

    @abstractmethod
    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor: ...

    def release(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """By default nothing is kept."""

    def cached_length(self, tokens: Sequence[int]) -> int:
        return 0

    def reserve(self, limit: int) -> int:
        """Set aside up to `limit` bytes for what is kept between calls. Returns how many."""
        return 0


class Frame(NamedTuple):
    source: tuple[int, ...]  # for the encoder, if there is one
    tokens: tuple[int, ...]  # the sequence whose next token is wanted

    def starts_with(self, other: "Frame") -> bool:
        length = len(other.tokens)
        return (
            self.tokens[length - 1 : length] == other.tokens[-1:]  # a quick test, with no long copy
            and self.tokens[:length] == other.tokens
            and self.source == other.source
        )


class Framing:
    def __init__(self, model: Any, end_ids: Sequence[int]) -> None:
        """`end_ids` are the tokens that the tokenizer puts after a whole text."""
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        self._end = tuple(end_ids)
        self._start = _decoder_start(model) if self.encoder_decoder else ()
        is_xlm = model.config.model_type == "xlm"  # it predicts at a mask token of its own
        self.added_tokens = len(self._end) if self.encoder_decoder else int(is_xlm)
        self.arguments = set(inspect.signature(model.forward).parameters)
        self.cache_names = [name for name in _CACHE_NAMES if name in self.arguments]

    def keeping(self, count: int) -> dict[str, int]:
        """The argument that asks for only the last `count` logits, if the model takes one."""
        return {"logits_to_keep": count} if "logits_to_keep" in self.arguments else {}

    def frame(self, row: Row) -> Frame:
        if not self.encoder_decoder:
            return Frame((), tuple(row.tokens))
        is_ended = row.prompt[len(row.prompt) - len(self._end) :] == self._end
        return Frame(row.prompt + (() if is_ended else self._end), (*self._start, *row.output))


def _decoder_start(model: Any) -> tuple[int, ...]:
    """The tokens that transformers' `generate` puts before any output."""
    settings = model.generation_config
    choices = (settings.decoder_start_token_id, settings.bos_token_id)
    start = next((token for token in choices if token is not None), None)
    if start is None:
        hint = "set decoder_start_token_id in its generation_config.json"
        raise ModelError("this encoder-decoder has no token to start its output with", hint=hint)
    forced = settings.forced_bos_token_id
    return (start,) if forced is None else (start, forced)
