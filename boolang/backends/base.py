"""The backend protocol. See docs/backends.md."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .tokenizer import Tokenizer, TransformersTokenizer

MAX_PASS_TOKENS = 512
"""The prompt tokens in one pass. It bounds the activations; a longer pass is no quicker a token."""

DEFAULT_CACHE_TOKENS = 4096
"""The tokens of finished rows that a built-in backend keeps for later calls."""

_LOGIT_BYTES = 12  # a float32 logit, its log-probability and an op's result

Key = TypeVar("Key", bound=Hashable)


@dataclass(eq=False, slots=True)
class Row:
    """One token sequence: a variant's prompt, and the output that follows it.

    The same Row comes back at later steps with a longer output, never a shorter one, so a backend
    can keep state for it in a dict. A backend never changes a Row.
    """

    prompt: tuple[int, ...]
    output: list[int]

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt, *self.output]


class Backend(ABC):
    """A model. Subclass it, call `__init__` with a tokenizer, and write `logits`."""

    _model_name = ""  # for explanations, where the backend knows it
    _shape: tuple[int, ...] = ()  # likewise its layers and their width, which outlast a new name

    max_rows: int = 128
    """The VM stops adding samples to a step at this many rows. One sample may have more."""

    memory_budget: float = math.inf
    """The VM keeps the `footprint` of the running work under this many bytes."""

    shares_prefixes: bool = True
    """False if every row holds its own copy of its prompt, which `footprint` must then count."""

    caches_prefixes: bool = False
    """True if a new row costs only the tokens that it adds to a held or lately released one.

    The VM then reads a long prompt in chunks, between other jobs' steps, and may speculate.
    """

    full_precision: bool = False
    """True if it computes in float32 or better. Only then does the VM speculate unasked.

    With less, logits depend on the shape of a pass by enough to change a token now and then.
    """

    encoder_decoder: bool = False
    """True if the output starts afresh, in a context of its own, and does not extend the prompt."""

    sampling_defaults: Mapping[str, Any] = {}
    """How its authors say to sample, by the options' names. They count for a chat model alone."""

    def __init__(
        self,
        tokenizer: Tokenizer | Any,
        context_length: int | None = None,
        eos_ids: Iterable[int] = (),
    ) -> None:
        if not isinstance(tokenizer, Tokenizer):
            tokenizer = TransformersTokenizer(tokenizer)
        self.tokenizer: Tokenizer = tokenizer
        self.context_length = context_length
        self.eos_ids = frozenset(i for i in (*eos_ids, tokenizer.eos_id) if i is not None)

    @abstractmethod
    def logits(self, rows: Sequence[Row]) -> Tensor:
        """The next token's logits for each row: [len(rows), vocabulary]."""

    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        """The logits at each row's last `count` positions, in order: [sum(counts), vocabulary].

        A count is from 1 to one more than the length of the row's output. Override this if one
        pass gives them all.
        """
        prefixes = [
            [Row(row.prompt, row.output[:-back]) for back in range(count - 1, 0, -1)]
            for row, count in zip(rows, counts, strict=True)
        ]
        groups = zip(prefixes, rows, strict=True)
        try:
            return self.logits([each for shorter, row in groups for each in (*shorter, row)])
        finally:
            if temporary := [row for shorter in prefixes for row in shorter]:
                self.release(temporary)

    def cached_length(self, tokens: Sequence[int]) -> int:
        """With `caches_prefixes`: how many of these tokens a new row would find computed."""
        return 0

    def release(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Drop any state for these rows, which will not come again. Some may never have come."""

    def footprint(self, tokens: int, rows: int) -> int:
        """The bytes needed to hold this many distinct tokens while running this many rows."""
        return rows * self.tokenizer.size * _LOGIT_BYTES


def once_each(
    keys: Sequence[Key],
    counts: Sequence[int],
    compute: Callable[[dict[Key, int]], Iterable[tuple[Key, Tensor]]],
) -> Tensor:
    """`last_logits` by key, with equal keys computed once.

    `compute` gets each distinct key with its largest count. It gives each, in any order, with the
    logits of at least that many last positions.
    """
    wanted: dict[Key, int] = {}
    for key, count in zip(keys, counts, strict=True):
        wanted[key] = max(count, wanted.get(key, 0))
    logits = dict(compute(wanted))
    return torch.cat([logits[key][-count:] for key, count in zip(keys, counts, strict=True)])
