"""Taking a model over: a copy that is ours to change, with layers that suit a decoding step."""

import copy
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...common.errors import ModelError
from . import families, native
from .adapters import pinned_modules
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


def skeleton_copy(model: Any, pack: bool) -> Any:
    """A model that is ours to change: its modules and config are new, its plain weights shared."""
    if _is_ours(model):  # no copy, so each layer is freed once it is packed
        return model.eval()
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter:
                shared[id(parameter)] = nn.Parameter(parameter.data, False)
            elif not pack:  # a quantised layer moves state between itself and its weight
                shared[id(module)] = module
    skeleton = copy.deepcopy(model, shared)
    for module in skeleton.modules():
        if shared.get(id(module)) is not module:
            module.training = False
    return skeleton


def pack_modules(model: Any, dtype: torch.dtype, pack: bool) -> None:
    """Prepare a model to run its own modules, with its linear layers' weights in `dtype`."""
    narrower = None if dtype is model.dtype else dtype
    copies = pack and model.device.type == "cpu"
    if copies and families.can_pack(model):
        _pack_linears(model, narrower)
    elif narrower:
        family = model.config.get_text_config().model_type
        raise ModelError(
            f"this {family} model cannot be converted to {narrower} here",
            hint="load it by name in bfloat16, or use a .gguf file",
        )
    if pack and (copies or not _is_ours(model)) and not has_shared_weights(model):
        _copy_tensors(model)


def _copy_tensors(model: Any) -> None:
    """So that a checkpoint's memory map closes, and later training changes nothing."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            parameter.data = parameter.data.clone()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())


def _is_ours(model: Any) -> bool:
    return getattr(model, "_boolang_owned", False) or has_shared_weights(model)


def has_shared_weights(model: Any) -> bool:
    return getattr(model, "_boolang_shared", False)


def _pack_linears(model: nn.Module, dtype: torch.dtype | None) -> None:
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
        is_shifted = is_lossy and whole and linears[0].layer is model.lm_head
        if embeddings or not is_lossy:  # an embedding is never rounded: little of it is read
            matrix = Matrix(kernel, weight, exact, arena, consumes=consumes and not is_lossy)
        for place in embeddings:
            setattr(*place, KernelEmbedding(matrix, place.layer.padding_idx, computes_in))
        if dtype and is_lossy:
            # Shifting all logits alike changes no probability, and near 0 they round least.
            shift = _mean_row(weight) if is_shifted else None
            matrix = Matrix(kernel, weight, dtype, arena, shift, consumes)
        for place in linears:
            setattr(*place, KernelLinear(matrix, weights_of(place.layer)[1], computes_in))
            place.layer.is_shifted = is_shifted


def _mean_row(weight: Tensor) -> Tensor:
    return torch.stack([rows.float().sum(0) for rows in weight.split(1024)]).sum(0) / len(weight)


def _places(model: nn.Module) -> list[_Place]:
    """Where each replaceable module is, without holding on to the layers that will be replaced."""
    pinned = pinned_modules(model)
    return [
        _Place(parent, name)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if child is not None and child not in pinned
    ]
