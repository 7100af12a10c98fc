"""Linear and embedding layers that hold a stock layer's weights in a quicker form.

The kernel's layers are used where it is built. Torch's private CPU ops appear only here.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .native.matrix import Matrix, floats, quantise

_TYPICAL_ROWS = 16  # oneDNN picks the weights' layout for this many
_INT8_SLAB_WEIGHTS = 1 << 19  # widened at a time, so that they stay in the processor's cache


class PackedLayer(nn.Module):
    """Some models read a layer's `weight` themselves, so it is rebuilt if they use its values."""

    is_shifted = False  # an output layer whose logits are all off by one amount

    def __init__(self, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is the type that the rest of the model computes in."""
        super().__init__()
        self.out_features, self.in_features = outputs, inputs
        self.dtype, self.device = dtype, device

    @property
    def weight(self) -> Tensor:
        hollow = torch.full((), math.nan, dtype=self.dtype, device=self.device)
        weight = hollow.expand(self.out_features, self.in_features).as_subclass(_LazyWeight)
        weight.owner = self
        return weight

    @cached_property
    def rebuilt(self) -> Tensor:
        return self.unpack().to(self.dtype)

    def unpack(self) -> Tensor:
        """The weight, as [outputs, inputs]."""
        raise NotImplementedError


class _LazyWeight(Tensor):
    owner: PackedLayer

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def real(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(real, value))
            return value.owner.rebuilt if isinstance(value, cls) else value

        if getattr(function, "__self__", None) in (Tensor.dtype, Tensor.device, Tensor.shape):
            return super().__torch_function__(function, types, args, kwargs)
        return function(*real(args), **{key: real(value) for key, value in (kwargs or {}).items()})


class _KernelLayer(PackedLayer):
    def __init__(self, matrix: Matrix, dtype: torch.dtype) -> None:
        super().__init__(matrix.outputs, matrix.inputs, dtype, matrix.panels.device)
        self.matrix = matrix

    def unpack(self) -> Tensor:
        return self.matrix.rows(torch.arange(self.matrix.outputs))


class KernelLinear(_KernelLayer):
    def __init__(self, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        self.wide_bias = None if bias is None else floats(bias, matrix.outputs)
        self.bias = None if self.wide_bias is None else self.wide_bias.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x, self.wide_bias).to(x.dtype)


class KernelEmbedding(_KernelLayer):
    """It shares its matrix with a tied output layer."""

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False  # PEFT reads these

    def __init__(self, matrix: Matrix, padding_idx: int | None, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs
        self.padding_idx = padding_idx

    def forward(self, tokens: Tensor) -> Tensor:
        return self.matrix.rows(tokens).to(self.dtype)


def make_linear(
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    activations: torch.dtype,
    is_copy: bool = False,
) -> PackedLayer:
    """The quickest layer here with a copy of the weights in `dtype`. Outputs match the inputs."""
    if dtype is torch.int8:
        return Int8Linear(weight, bias, activations)
    bias = None if bias is None else bias.to(dtype, copy=True)
    if weight.is_cpu and _can_pack(dtype):
        return OneDnnLinear(weight.to(dtype), bias, activations)
    return PlainLinear(weight.to(dtype, copy=not is_copy), bias, activations)


def _can_pack(dtype: torch.dtype) -> bool:
    ops = torch.ops.mkldnn
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not is_on or not hasattr(ops, "_reorder_linear_weight"):
        return False
    return dtype is torch.float32 or (dtype is torch.bfloat16 and ops._is_mkldnn_bf16_supported())


class PlainLinear(PackedLayer):
    def __init__(self, weight: Tensor, bias: Tensor | None, activations: torch.dtype) -> None:
        super().__init__(len(weight), weight.shape[1], activations, weight.device)
        self.dense, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.dense.dtype), self.dense, self.bias).to(x.dtype)

    def unpack(self) -> Tensor:
        return self.dense


class OneDnnLinear(PackedLayer):
    """Weights reordered once for oneDNN. A stock matmul reorders them again at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activations: torch.dtype) -> None:
        super().__init__(len(weight), weight.shape[1], activations, weight.device)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        self.bias, self.packed_type = bias, weight.dtype
        self.matmul = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype is not self.packed_type:
            return self.forward(x.to(self.packed_type)).to(x.dtype)
        rows = x.numel() // x.shape[-1]
        if spare := _spare_rows(rows):
            padded = functional.pad(x.reshape(rows, -1), (0, 0, 0, spare))
            return self.forward(padded)[:rows].view(*x.shape[:-1], -1)
        return self.matmul(x, self.packed, self.bias, "none", [], "")

    def unpack(self) -> Tensor:
        return self.packed.to_dense()


def _spare_rows(rows: int) -> int:
    """The padding that leaves only eight row counts between one power of two and the next.

    oneDNN compiles and keeps a kernel of 0.6 MB for each shape, so a server would grow for long.
    """
    return -rows % (1 << max(0, rows.bit_length() - 4))


class Int8Linear(PackedLayer):
    """Weights in int8 with a scale for each output, widened as they are used.

    Torch's int8 matmul is quick only on bfloat16 activations, whose rounding would make a row's
    result depend on the rest of its pass.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, activations: torch.dtype) -> None:
        super().__init__(len(weight), weight.shape[1], activations, weight.device)
        self.levels, self.scales = quantise(weight.contiguous())
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        slabs = self.levels.split(max(1, _INT8_SLAB_WEIGHTS // self.in_features))
        y = torch.cat([functional.linear(x, slab.to(x.dtype)) for slab in slabs], dim=-1)
        y.mul_(self.scales)
        return y if self.bias is None else y.add_(self.bias)

    def unpack(self) -> Tensor:
        return self.levels * self.scales.float()[:, None]
