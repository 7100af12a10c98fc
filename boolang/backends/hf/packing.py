"""Replacing a model's linear layers with ones that suit the few rows of a decoding step."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from . import native
from .layers import KernelEmbedding, KernelLinear, make_linear
from .native.matrix import Arena, Matrix, narrowest_exact_type


class _Place(NamedTuple):
    parent: nn.Module
    name: str

    @property
    def layer(self) -> Any:
        return getattr(self.parent, self.name)


def weights_of(layer: nn.Module) -> tuple[Tensor, Tensor | None]:
    """A stock layer's weight as [outputs, inputs], and its bias."""
    weight, bias = layer.get_parameter("weight").detach(), getattr(layer, "bias", None)
    weight = weight.t() if isinstance(layer, Conv1D) else weight
    return weight, None if bias is None else bias.detach()


def is_stock_linear(module: nn.Module) -> bool:
    is_linear = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    return is_linear and _is_plain(module)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _is_stock_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding and module.max_norm is None and _is_plain(module)


def _is_plain(module: Any) -> bool:
    """Quantising libraries keep the layer's class and change its weight's."""
    weight = module.weight
    is_dense = type(weight) is nn.Parameter and type(weight.data) is Tensor and weight.numel() > 0
    return is_dense and weight.is_floating_point() and not is_hooked(module)


def pack_linears(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Replace a CPU model's stock linear layers, in place. With no `dtype` each keeps its own."""
    if kernel := native.expected_kernel():
        return pack_for_kernel(kernel, model, dtype)
    for place in _places(model):
        if is_stock_linear(place.layer):
            weight, bias = weights_of(place.layer)
            setattr(*place, make_linear(weight, bias, dtype or weight.dtype, weight.dtype))
    return None


def pack_for_kernel(
    kernel: native.Kernel, model: Any, dtype: torch.dtype | None, whole: bool = False
) -> None:
    """Weights that are tied stay tied. `whole` packs every embedding too, for the native pass.

    A model that boolang loaded gives up its weights' memory as they are copied.
    """
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    uses = Counter(tensor.data_ptr() for _, tensor in tensors if type(tensor.data) is Tensor)
    del tensors
    is_owned, arena = getattr(model, "_boolang_owned", False), Arena()
    ties: dict[object, list[_Place]] = defaultdict(list)
    for place in _places(model):
        if is_stock_linear(place.layer) or _is_stock_embedding(place.layer):
            weight = weights_of(place.layer)[0]
            ties[weight.data_ptr(), weight.shape, weight.stride()].append(place)
    # A model finds its device from its parameters, so it must keep one.
    keeps_others = any(p.ndim == 1 and "bias" not in name for name, p in model.named_parameters())

    for places in ties.values():
        linears = [place for place in places if is_stock_linear(place.layer)]
        packs_embeddings = whole or (bool(linears) and keeps_others)
        embeddings = [place for place in places if place not in linears and packs_embeddings]
        if not linears and not embeddings:
            continue
        weight = weights_of(places[0].layer)[0]
        consumes = is_owned and uses[weight.data_ptr()] == len(linears) + len(embeddings)
        exact, computes_in = narrowest_exact_type(weight), torch.float32 if whole else weight.dtype
        is_lossy = bool(linears) and dtype not in (None, torch.float32, weight.dtype, exact)
        if embeddings or not is_lossy:  # an embedding is never rounded: little of it is read
            matrix = Matrix(kernel, weight, exact, arena, consumes=consumes and not is_lossy)
        for place in embeddings:
            setattr(*place, KernelEmbedding(matrix, place.layer.padding_idx, computes_in))
        if dtype and is_lossy:
            # Shifting all logits alike changes no probability, and near 0 they round least.
            is_head = whole and linears[0].layer is model.lm_head
            shift = _mean_row(weight) if is_head else None
            matrix = Matrix(kernel, weight, dtype, arena, shift, consumes)
        for place in linears:
            setattr(*place, KernelLinear(matrix, weights_of(place.layer)[1], computes_in))


def _mean_row(weight: Tensor) -> Tensor:
    return torch.stack([rows.float().sum(0) for rows in weight.split(1024)]).sum(0) / len(weight)


def _places(model: nn.Module) -> list[_Place]:
    """Where each module is, without holding on to the layers that will be replaced."""
    return [_Place(parent, name) for parent in model.modules() for name in parent._modules]
