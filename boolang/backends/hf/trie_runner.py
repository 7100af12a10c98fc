"""The fast path: all rows as one packed trie over a KV cache that outlives them."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ..base import MAX_PASS_TOKENS, Row
from ..devices import upload
from ..trie.attention import AttentionLayer, KVCache, PackedPass
from ..trie.prefixes import Branch, PrefixTrie, chunked
from .runner import Runner
from .stock_forward import StockForward


class TrieRunner(Runner):
    """Turns rows into passes over the tokens that the cache lacks. A subclass runs each pass."""

    path, caches_prefixes = "trie", True

    def __init__(self, cache_tokens: int) -> None:
        self._trie = PrefixTrie(cache_tokens)

    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        try:
            return self._compute(rows, counts)
        except BaseException:
            self.forget()  # Ctrl-C too: the trie now lists tokens that the cache never got
            raise

    def release(self, rows: Sequence[Row]) -> None:
        self._trie.release(rows)

    def cached_length(self, tokens: Sequence[int]) -> int:
        return self._trie.cached_length(tokens)

    def forget(self) -> None:
        """Empty the cache. Rows that come again are computed again."""
        self._trie = PrefixTrie(self._trie.idle_limit)

    @abstractmethod
    def _run(self, branches: list[Branch], wanted: set[int]) -> tuple[list[int], Tensor]:
        """One pass. Returns those of the wanted slots that it computed, and their logits."""

    def _compute(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        plan = self._trie.plan(rows, counts)
        wanted = set(plan.reads)
        outputs: list[Tensor] = []
        output_slots: list[int] = []
        # The scheduler keeps a step near this size, but a direct caller of `logits` need not.
        for branches in chunked(plan.branches, MAX_PASS_TOKENS):
            slots, logits = self._run(branches, wanted)
            if slots:
                outputs.append(logits)
                output_slots += slots
        logits = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        if output_slots == plan.reads:
            return logits
        index_of = {slot: index for index, slot in enumerate(output_slots)}
        order = torch.tensor([index_of[slot] for slot in plan.reads])
        return logits.index_select(0, upload(order, logits.device))


class TorchTrieRunner(TrieRunner):
    """A model's own modules on the trie, with its attention in torch."""

    def __init__(
        self, forward: StockForward, layers: Sequence[AttentionLayer], cache_tokens: int
    ) -> None:
        super().__init__(cache_tokens)
        self._forward, self._windows = forward, [layer.window for layer in layers]
        self.token_bytes = sum(layer.token_bytes for layer in layers)
        self.cache = KVCache()

    def forget(self) -> None:
        super().forget()
        self.cache = KVCache()

    def _run(self, branches: list[Branch], wanted: set[int]) -> tuple[list[int], Tensor]:
        self.cache.reserve(self._trie.slot_count)
        packed = PackedPass(branches, self.cache, self._windows)
        reads = {i: slot for i, slot in enumerate(packed.slots.tolist()) if slot in wanted}
        return list(reads.values()), self._forward(packed, list(reads))
