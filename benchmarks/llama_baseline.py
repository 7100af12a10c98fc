"""llama.cpp's own batched decoding, with no boolang in it: the yardstick for both backends."""

import ctypes
import os
from collections import defaultdict

import torch  # before llama_cpp, so that the two share one OpenMP thread pool

# isort: split
import llama_cpp

_BATCH = 2048
_silence = llama_cpp.llama_log_callback(lambda level, text, data: None)

Entry = tuple[int, int, list[int], bool]  # token, position, sequences, whether to give logits


class LlamaBaseline:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        llama_cpp.llama_log_set(_silence, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = 0
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not self._model:
            raise OSError(f"llama.cpp cannot load {path}")
        self._contexts: dict[tuple[int, int], llama_cpp.llama_context_p] = {}
        self._batch = llama_cpp.llama_batch_init(
            _BATCH, 0, llama_cpp.llama_max_parallel_sequences()
        )

    def prepare(self, prompts: list[list[int]], steps: int) -> None:
        """Make the context that `decode` will use, and have it read the weights once."""
        context = self._context(prompts, steps)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        self._feed(context, [(prompts[0][0], 0, [0], True)])

    def decode(self, prompts: list[list[int]], steps: int) -> None:
        """Compute the logits for `steps` tokens after each prompt, from an empty cache.

        The prefill gives the first. Shared prefixes are computed once, and nothing is sampled.
        """
        context = self._context(prompts, steps)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        prefill = _prefill(prompts)
        for start in range(0, len(prefill), _BATCH):
            self._feed(context, prefill[start : start + _BATCH])
        for step in range(steps - 1):
            entries = [(each[-1], len(each) + step, [i], True) for i, each in enumerate(prompts)]
            self._feed(context, entries)

    def _context(self, prompts: list[list[int]], steps: int) -> llama_cpp.llama_context_p:
        sequences, tokens = len(prompts), len(_prefill(prompts)) + steps * len(prompts)
        tokens += -tokens % 512
        if (sequences, tokens) not in self._contexts:
            params = llama_cpp.llama_context_default_params()
            params.n_ctx, params.n_batch, params.n_seq_max = tokens, _BATCH, sequences
            params.n_threads = params.n_threads_batch = torch.get_num_threads()
            params.kv_unified = True
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED  # quicker on a CPU too
            context = llama_cpp.llama_init_from_model(self._model, params)
            if not context:
                raise MemoryError(f"llama.cpp cannot make a context of {tokens} tokens")
            self._contexts[sequences, tokens] = context
        return self._contexts[sequences, tokens]

    def _feed(self, context: llama_cpp.llama_context_p, entries: list[Entry]) -> None:
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, (token, position, sequences, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i] = len(sequences)
            for j, sequence in enumerate(sequences):
                batch.seq_id[i][j] = sequence
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(context)


def _prefill(prompts: list[list[int]]) -> list[Entry]:
    entries = []
    groups = [list(range(len(prompts)))]
    for position in range(max(map(len, prompts))):
        branches = defaultdict(list)
        for parent, group in enumerate(groups):
            for i in group:
                if position < len(prompts[i]):
                    branches[parent, prompts[i][position]].append(i)
        groups = list(branches.values())
        for (_, token), group in branches.items():
            is_last = any(len(prompts[i]) == position + 1 for i in group)
            entries.append((token, position, group, is_last))
    return entries
