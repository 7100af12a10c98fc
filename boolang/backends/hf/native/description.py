"""A packed model as the structs that kernel.c reads, with every shape checked."""

from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from typing import Any

from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .matrix import MatrixStruct, floats
from .models import ACTIVATIONS, Family, part


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Norm(Structure):
    _fields_ = [*fields(c_void_p, "weight bias"), ("size", c_int64), ("epsilon", c_double)]


class _Rope(Structure):
    _fields_ = [("frequencies", c_void_p), ("pairs", c_int64), ("scale", c_double)]


class _Layer(Structure):
    _fields_ = [
        *fields(_Norm, "attention_norm query_norm key_norm attention_out_norm"),
        *fields(_Norm, "mlp_norm mlp_out_norm"),
        ("qkv", MatrixStruct * 3),
        *fields(MatrixStruct, "attention_out gate up down"),
        *fields(c_int64, "activation rope window"),
        *fields(c_double, "scale softcap residual_scale"),
    ]


class _Model(Structure):
    _fields_ = [
        ("layers", POINTER(_Layer)),
        ("ropes", POINTER(_Rope)),
        *fields(MatrixStruct, "embedding places head"),
        ("final_norm", _Norm),
        *fields(c_int64, "depth rope_count heads kv_heads width"),
        *fields(c_double, "embedding_scale logit_scale logit_softcap"),
    ]


class Description:
    def __init__(self, model: Any, family: Family, length: int) -> None:
        """LongRoPE's frequencies are those of a sequence of this `length`."""
        self._kept: list[object] = []  # what the structs point into
        self._family, self._length = family, length
        self._body = body = part(model, family.body)
        blocks, hidden = part(body, family.layers), body.config.hidden_size
        heads, kv_heads = body.config.num_attention_heads, part(body, family.kv_heads)
        if not blocks or heads % kv_heads:
            raise ValueError("a model needs a layer, and key heads that divide its query heads")
        self._hidden, self._width = hidden, part(blocks[0], family.attention).head_dim
        self._queries, self._keys = heads * self._width, kv_heads * self._width
        self._ropes: dict[str | None, _Rope] = {}  # by layer type, if they differ
        layers = [self._layer(block, index) for index, block in enumerate(blocks)]
        self.struct = _Model(
            layers=(_Layer * len(layers))(*layers),
            ropes=(_Rope * len(self._ropes))(*self._ropes.values()),
            embedding=self._matrix(model.get_input_embeddings(), hidden),
            places=self._matrix(part(body, family.places), hidden),
            head=self._matrix(model.lm_head, hidden),
            final_norm=self._norm(part(body, family.final_norm), hidden),
            depth=len(layers),
            rope_count=len(self._ropes),
            heads=heads,
            kv_heads=kv_heads,
            width=self._width,
            embedding_scale=float(part(body, family.embedding_scale, 1)),
            logit_scale=1 / part(model, family.logit_divisor, 1),
            logit_softcap=part(model, family.logit_softcap) or 0,
        )

    def _layer(self, block: Any, index: int) -> _Layer:
        family, hidden, queries, keys = self._family, self._hidden, self._queries, self._keys
        sizes = (queries, keys, keys) if len(family.qkv) == 3 else (queries + 2 * keys,)
        qkv = [self._matrix(part(block, p), hidden, size) for p, size in zip(family.qkv, sizes)]  # noqa: B905
        gate, up = self._gate_and_up(block)
        norms = "attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm"
        rotates = family.rope and part(block, family.rotates, True)
        return _Layer(
            **{name: self._norm(part(block, getattr(family, name)), hidden) for name in norms},
            query_norm=self._norm(part(block, family.query_norm), self._width, queries),
            key_norm=self._norm(part(block, family.key_norm), self._width, keys),
            qkv=(MatrixStruct * 3)(*qkv),
            attention_out=self._matrix(part(block, family.attention_out), queries, hidden),
            gate=gate,
            up=up,
            down=self._matrix(part(block, family.down), up.outputs, hidden),
            activation=ACTIVATIONS[part(self._body, family.activation)],
            rope=self._rope(index) if rotates else -1,
            window=self._window(index) or 0,
            scale=part(block, family.attention).scaling,
            softcap=part(block, family.attention_softcap) or 0,
            residual_scale=part(block, family.residual_scale, 1),
        )

    def _gate_and_up(self, block: Any) -> tuple[MatrixStruct, MatrixStruct]:
        gate, up = part(block, self._family.gate), part(block, self._family.up)
        whole = self._matrix(up, self._hidden)
        if gate is not up:
            return self._matrix(gate, self._hidden, whole.outputs), whole
        halves = up.matrix.halves()
        biases = (None, None) if up.wide_bias is None else up.wide_bias.chunk(2)
        self._kept += halves
        return halves[0].struct(biases[0]), halves[1].struct(biases[1])

    def _window(self, index: int) -> int | None:
        config, windows = self._body.config, self._family.windows
        if windows == "by layer type" and config.layer_types[index] == "sliding_attention":
            return config.sliding_window
        return config.sliding_window if windows == "every layer" else None

    def _rope(self, index: int) -> int:
        """The place of this layer's RoPE among the model's."""
        stock, config = part(self._body, self._family.rope), self._body.config
        kind = config.layer_types[index] if self._family.rope_by_layer_type else None
        if kind not in self._ropes:
            prefix = f"{kind}_" if kind else ""
            frequencies = getattr(stock, f"{prefix}inv_freq")
            if (stock.rope_type[kind] if kind else stock.rope_type) == "longrope":
                compute = ROPE_INIT_FUNCTIONS["longrope"]
                frequencies = compute(config, seq_len=self._length, layer_type=kind)[0]
            if 2 * len(frequencies) > self._width:
                raise ValueError("RoPE has more frequencies than the config's heads have room for")
            pairs, scale = len(frequencies), getattr(stock, f"{prefix}attention_scaling")
            self._ropes[kind] = _Rope(self._vector(frequencies, pairs), pairs, scale)
        return list(self._ropes).index(kind)

    def _matrix(self, layer: Any, inputs: int, outputs: int | None = None) -> MatrixStruct:
        if layer is None:
            return MatrixStruct()
        matrix, bias = layer.matrix, getattr(layer, "wide_bias", None)
        if matrix.inputs != inputs or outputs not in (None, matrix.outputs):
            shape = f"[{matrix.outputs}, {matrix.inputs}]"
            raise ValueError(f"a layer has weights of {shape}, which the model's config does not")
        self._kept += matrix, bias
        return matrix.struct(bias)

    def _norm(self, layer: Any, *sizes: int) -> _Norm:
        """It must have one of these sizes."""
        if layer is None:
            return _Norm()
        size = len(layer.weight) if len(layer.weight) in sizes else sizes[0]
        weight = self._vector(layer.weight.float() + self._family.norm_offset, size)
        bias = self._vector(layer.bias, size) if isinstance(layer, nn.LayerNorm) else None
        epsilon = layer.eps if hasattr(layer, "eps") else layer.variance_epsilon
        return _Norm(weight, bias, size, epsilon)

    def _vector(self, tensor: Tensor, size: int) -> int:
        self._kept.append(copy := floats(tensor, size))
        return copy.data_ptr()
