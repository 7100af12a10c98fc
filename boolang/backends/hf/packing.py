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
from .families import is_stock_embedding, is_stock_linear
from .layers import KernelEmbedding, KernelLinear, converted_linear
from .native.matrix import Arena, Matrix, narrowest_exact_type
from .native.models import may_shift_logits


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


def drop_modules(model: Any, paths: tuple[str, ...]) -> None:
    """Let go of modules that will never run, and offer their weights to no other model."""
    for path in paths:
        model.set_submodule(path, nn.Identity())
    sources = getattr(model, "_boolang_sources", {})
    for name in [name for name in sources if name.startswith(paths)]:
        del sources[name]


def pack_modules(model: Any, dtype: torch.dtype, pack: bool) -> None:
    """Prepare a model to run its own modules, with its linear layers' weights in `dtype`."""
    other_type, is_cpu = None if dtype is model.dtype else dtype, model.device.type == "cpu"
    if pack and families.can_pack(model):
        # In int8, narrow activations would make a row depend on the rest of its pass.
        if other_type in (torch.float32, torch.int8):
            model.float()
        if is_cpu and (kernel := native.expected_kernel()):
            pack_for_kernel(kernel, model, other_type)
        elif other_type:
            _convert_linears(model, other_type)
    elif other_type:
        family = model.config.get_text_config().model_type
        raise ModelError(
            f"this {family} model cannot be converted to {other_type} here",
            hint="load it by name in bfloat16, or use a .gguf file",
        )
    if pack and (is_cpu or not _is_ours(model)) and not has_shared_weights(model):
        _copy_tensors(model)


def shift_output_layer(model: Any, dtype: torch.dtype) -> None:
    """For a model whose logits are its output layer's results, with no kernel.

    Shifting all logits alike changes no probability, and near 0 they round least.
    """
    weight, bias = weights_of(model.lm_head)
    model.lm_head = converted_linear(weight - weight.mean(dim=0), bias, dtype)
    model.lm_head.is_shifted = True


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


def _convert_linears(model: nn.Module, dtype: torch.dtype) -> None:
    for place in _places(model):
        if is_stock_linear(place.layer) and place.layer.weight.dtype is not dtype:
            setattr(*place, converted_linear(*weights_of(place.layer), dtype))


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
    may_shift = whole and may_shift_logits(model)
    ties: dict[object, list[_Place]] = defaultdict(list)
    for place in _places(model):
        if is_stock_linear(place.layer) or is_stock_embedding(place.layer):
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
        is_shifted = is_lossy and may_shift and linears[0].layer is model.lm_head
        table = None
        # Little of an embedding is read, so it is rounded only to share an int8 output layer.
        if not is_lossy or (embeddings and not (whole and dtype is torch.int8)):
            matrix = Matrix(kernel, weight, exact, arena, consumes=consumes and not is_lossy)
            table = matrix
        if dtype and is_lossy:
            # Shifting all logits alike changes no probability, and near 0 they round least.
            shift = _mean_row(weight) if is_shifted else None
            matrix = Matrix(kernel, weight, dtype, arena, shift, consumes)
        for place in embeddings:
            setattr(*place, KernelEmbedding(table or matrix, place.layer, computes_in))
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
