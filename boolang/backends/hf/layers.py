"""Linear and embedding layers that hold a stock layer's weights in another layout or type."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .native.matrix import Matrix, floats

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

    def __init__(self, matrix: Matrix, stock: Any, dtype: torch.dtype) -> None:
        super().__init__(matrix, dtype)
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs
        self.padding_idx = stock.padding_idx
        self.embed_scale = getattr(stock, "embed_scale", None)  # Gemma's

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.matrix.rows(tokens).to(self.dtype)
        return rows if self.embed_scale is None else rows * self.embed_scale.to(self.dtype)


def converted_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> PackedLayer:
    """A layer on torch's own ops, with its weights in `dtype`."""
    return Int8Linear(weight, bias) if dtype is torch.int8 else CastLinear(weight, bias, dtype)


class CastLinear(PackedLayer):
    """It multiplies in `dtype`, and gives outputs of the inputs' type."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(len(weight), weight.shape[1], weight.dtype, weight.device)
        self.dense = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self.dense.dtype), self.dense, self.bias).to(x.dtype)

    def unpack(self) -> Tensor:
        return self.dense


class Int8Linear(PackedLayer):
    """Weights in int8 with a scale for each output, widened as they are used.

    Torch's int8 matmul is quick only on bfloat16 activations, whose rounding would make a row's
    result depend on the rest of its pass.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(len(weight), weight.shape[1], torch.float32, weight.device)
        weight = weight.float().contiguous()
        self.scales = (weight.abs().amax(dim=1) / 127).clamp(min=1e-12).bfloat16()
        self.levels = (weight / self.scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
        self.bias = None if bias is None else bias.to(torch.float32, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        slabs = self.levels.split(max(1, _INT8_SLAB_WEIGHTS // self.in_features))
        y = torch.cat([functional.linear(x, slab.to(x.dtype)) for slab in slabs], dim=-1)
        y.mul_(self.scales)
        return y if self.bias is None else y.add_(self.bias)

    def unpack(self) -> Tensor:
        return self.levels * self.scales.float()[:, None]
