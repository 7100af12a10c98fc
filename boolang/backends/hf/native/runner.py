"""A whole pass of GPT-2 or the Llama kind over the trie, in one native call."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...trie.attention import AttentionLayer
from ...trie.prefixes import Branch
from ..trie_runner import TrieRunner
from . import Kernel
from .matrix import Arena, MatrixStruct, call_in_parallel, floats


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Norm(Structure):
    _fields_ = [*_fields(c_void_p, "weight bias"), ("epsilon", c_double)]


class _Layer(Structure):
    _fields_ = [
        *_fields(_Norm, "attention_norm query_norm key_norm mlp_norm"),
        ("qkv", MatrixStruct * 3),
        *_fields(MatrixStruct, "attention_out gate up down"),
        ("window", c_int64),
        ("scale", c_double),
    ]


class _Model(Structure):
    _fields_ = [
        ("layers", ctypes.POINTER(_Layer)),
        *_fields(MatrixStruct, "embedding places head"),
        ("final_norm", _Norm),
        ("frequencies", c_void_p),
        ("rope_scale", c_double),
        *_fields(c_int64, "depth heads kv_heads width"),
    ]


class _Pass(Structure):
    _fields_ = [
        *_fields(c_void_p, "tokens positions paths path_starts reads pages logits"),
        *_fields(c_int64, "count read_count"),
    ]


class _Description:
    """A packed model as the kernel's structs, with every shape checked against the config."""

    def __init__(self, model: Any, windows: Sequence[int | None]) -> None:
        self._kept: list[object] = []  # what the structs point into
        self._hidden, self._heads = model.config.hidden_size, model.config.num_attention_heads
        is_gpt2 = model.config.model_type == "gpt2"
        self.struct, layers = self._gpt2(model) if is_gpt2 else self._llama(model)
        for layer, window in zip(layers, windows, strict=True):
            layer.window = window or 0
        self.struct.layers, self.struct.depth = (_Layer * len(layers))(*layers), len(layers)
        self.struct.heads = self._heads
        self.struct.embedding = self._matrix(model.get_input_embeddings(), self._hidden)
        self.struct.head = self._matrix(model.lm_head, self._hidden)
        if not layers or self._heads % self.struct.kv_heads:
            raise ValueError("a model needs a layer, and key heads that divide its query heads")

    def _gpt2(self, model: Any) -> tuple[_Model, list[_Layer]]:
        body, hidden, width = model.transformer, self._hidden, self._hidden // self._heads
        layers = []
        for block in body.h:
            up = self._matrix(block.mlp.c_fc, hidden)
            layer = _Layer(
                attention_norm=self._norm(block.ln_1, hidden),
                mlp_norm=self._norm(block.ln_2, hidden),
                attention_out=self._matrix(block.attn.c_proj, self._heads * width, hidden),
                up=up,
                down=self._matrix(block.mlp.c_proj, up.outputs, hidden),
                scale=width**-0.5,
            )
            layer.qkv[0] = self._matrix(block.attn.c_attn, hidden, 3 * self._heads * width)
            layers.append(layer)
        places, norm = self._matrix(body.wpe, hidden), self._norm(body.ln_f, hidden)
        return _Model(places=places, final_norm=norm, kv_heads=self._heads, width=width), layers

    def _llama(self, model: Any) -> tuple[_Model, list[_Layer]]:
        body, hidden, kv_heads = model.model, self._hidden, model.config.num_key_value_heads
        width, layers = 2 * len(body.rotary_emb.inv_freq), []
        for block in body.layers:
            attention, up = block.self_attn, self._matrix(block.mlp.up_proj, hidden)
            layer = _Layer(
                attention_norm=self._norm(block.input_layernorm, hidden),
                mlp_norm=self._norm(block.post_attention_layernorm, hidden),
                attention_out=self._matrix(attention.o_proj, self._heads * width, hidden),
                gate=self._matrix(block.mlp.gate_proj, hidden, up.outputs),
                up=up,
                down=self._matrix(block.mlp.down_proj, up.outputs, hidden),
                scale=attention.scaling,
            )
            layer.qkv[0] = self._matrix(attention.q_proj, hidden, self._heads * width)
            layer.qkv[1] = self._matrix(attention.k_proj, hidden, kv_heads * width)
            layer.qkv[2] = self._matrix(attention.v_proj, hidden, kv_heads * width)
            if hasattr(attention, "q_norm"):
                layer.query_norm = self._norm(attention.q_norm, width)
                layer.key_norm = self._norm(attention.k_norm, width)
            layers.append(layer)
        return _Model(
            final_norm=self._norm(body.norm, hidden),
            frequencies=self._vector(body.rotary_emb.inv_freq, width // 2),
            rope_scale=body.rotary_emb.attention_scaling,
            kv_heads=kv_heads,
            width=width,
        ), layers

    def _matrix(self, layer: Any, inputs: int, outputs: int | None = None) -> MatrixStruct:
        matrix, bias = layer.matrix, getattr(layer, "wide_bias", None)
        if matrix.inputs != inputs or outputs not in (None, matrix.outputs):
            shape = f"[{matrix.outputs}, {matrix.inputs}]"
            raise ValueError(f"a layer has weights of {shape}, which the model's config does not")
        self._kept += matrix, bias
        return matrix.struct(bias)

    def _norm(self, layer: Any, size: int) -> _Norm:
        if isinstance(layer, nn.LayerNorm):
            return _Norm(
                self._vector(layer.weight, size), self._vector(layer.bias, size), layer.eps
            )
        return _Norm(self._vector(layer.weight, size), None, layer.variance_epsilon)

    def _vector(self, tensor: Tensor, size: int) -> int:
        self._kept.append(copy := floats(tensor, size))
        return copy.data_ptr()


class PagedCache:
    """Keys and values in pages of slots, so that growing copies nothing."""

    def __init__(self, page_slots: int, slot_floats: int) -> None:
        self._page_slots, self._slot_floats = page_slots, slot_floats
        self._arena, self._used = Arena(), 0
        self._pages: list[Tensor] = []
        self.addresses = np.empty(0, dtype=np.uintp)

    @property
    def nbytes(self) -> int:
        """The size of the slots that have ever been written."""
        return 4 * self._used * self._slot_floats

    def reserve(self, slots: int) -> None:
        self._used = slots
        if slots > len(self._pages) * self._page_slots:
            while slots > len(self._pages) * self._page_slots:
                page = self._arena.take(self._page_slots * self._slot_floats, torch.float32)
                self._pages.append(page.zero_())  # a head's padding is read, but never written
            self.addresses = np.array([page.data_ptr() for page in self._pages], dtype=np.uintp)


class NativeRunner(TrieRunner):
    computes_in_float32 = True

    def __init__(
        self, kernel: Kernel, model: Any, layers: Sequence[AttentionLayer], cache_tokens: int
    ) -> None:
        """The model's linear layers and embeddings must be packed for this kernel."""
        super().__init__(cache_tokens)
        self._kernel = kernel
        self._description = _Description(model, [layer.window for layer in layers])
        self.token_bytes = sum(layer.token_bytes for layer in layers)
        self.forget()

    def forget(self) -> None:
        super().forget()
        model, lanes = self._description.struct, self._kernel.lanes
        slot_floats = model.depth * model.kv_heads * 2 * (model.width + -model.width % lanes)
        self.cache = PagedCache(self._kernel.page_slots, slot_floats)

    def _run(self, branches: list[Branch], wanted: set[int]) -> tuple[list[int], Tensor]:
        model = self._description.struct
        tokens: list[int] = []
        positions: list[int] = []
        path_starts: list[int] = []
        reads: dict[int, int] = {}  # a token's place in the pass, by its slot
        start = 0
        for branch in branches:
            reads |= {slot: i for i, slot in enumerate(branch.slots, len(tokens)) if slot in wanted}
            tokens += branch.tokens
            positions += range(len(branch.path) - len(branch.tokens), len(branch.path))
            path_starts += [start] * len(branch.tokens)
            start += len(branch.path)
        if min(tokens) < 0 or max(tokens) >= model.embedding.outputs:
            raise IndexError(f"a token is outside the vocabulary of {model.embedding.outputs}")
        if 0 < model.places.outputs <= max(positions):
            raise IndexError(f"a row is longer than the context of {model.places.outputs}")

        self.cache.reserve(self._trie.slot_count)
        paths = np.concatenate([branch.path for branch in branches])
        arrays = [
            np.asarray(each, dtype=np.int64)
            for each in (tokens, positions, paths, path_starts, list(reads.values()))
        ]
        logits = torch.empty(len(reads), model.head.outputs, dtype=torch.float32, device="cpu")
        addresses = [array.ctypes.data for array in (*arrays, self.cache.addresses)]
        work = _Pass(*addresses, logits.data_ptr(), len(tokens), len(reads))
        forward = self._kernel.library.boolang_forward
        call_in_parallel(forward, ctypes.byref(model), ctypes.byref(work))
        return list(reads), logits
