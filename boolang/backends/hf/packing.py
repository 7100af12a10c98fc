"""Taking a model over: a copy that is ours to change, with layers that suit a decoding step."""

import copy
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...common.errors import ModelError
from ..devices import INT4, ROUNDED
from . import families, native
from .adapters import adapters_off, is_lora_weight, pinned_modules
from .families import is_stock_embedding, is_stock_linear
from .layers import KernelEmbedding, KernelLinear, converted_linear
from .native.builds import source_crc
from .native.calibration import balance
from .native.matrix import Arena, Matrix, narrowest_exact_type
from .native.models import may_shift_logits
from .native.stored import WeightFile
from .sharing import Origin


class _Place(NamedTuple):
    parent: nn.Module
    name: str
    path: str  # from the model

    @property
    def layer(self) -> Any:
        return getattr(self.parent, self.name)

    def put(self, layer: nn.Module) -> None:
        setattr(self.parent, self.name, layer)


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


def pack_modules(
    model: Any, dtype: torch.dtype, pack: bool, calibrate: Callable[[], object]
) -> None:
    """Prepare a model to run its own modules, with its linear layers' weights in `dtype`."""
    other_type, is_cpu = None if dtype is model.dtype else dtype, model.device.type == "cpu"
    if pack and families.can_pack(model):
        # With rounded weights, narrow activations would make a row depend on the rest of its pass.
        is_wide = dtype is torch.float32 or dtype in ROUNDED
        if is_cpu and (kernel := native.expected_kernel()):
            pack_for_kernel(kernel, model, other_type, is_wide, calibrate)
        elif other_type:
            _convert_linears(model.float() if is_wide else model, other_type)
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
            place.put(converted_linear(*weights_of(place.layer), dtype))


class _Conversion(NamedTuple):
    """One matrix to make, and the layers that will hold it."""

    places: list[_Place]
    dtype: torch.dtype
    is_shifted: bool  # as in `shift_output_layer`
    consumes: bool


def pack_for_kernel(
    kernel: native.Kernel,
    model: Any,
    dtype: torch.dtype | None,
    is_wide: bool,
    calibrate: Callable[[], object],
    whole: bool = False,
) -> None:
    """Weights that are tied stay tied. `whole` packs every embedding too, for the native pass.

    With `is_wide` the model then computes in float32. `calibrate` runs it on a text, for int4.
    A model that boolang loaded gives up its weights' memory as they are copied, and its rounded
    weights are stored for the next start.
    """
    conversions = list(_plan(model, dtype, whole))
    origins = [_origin(model, each.places[0]) for each in conversions]
    file = _weight_file(kernel, model, conversions, origins) if dtype in ROUNDED else None
    stored = file.read() if file else None
    from_files, others, matrices = Arena(stored), Arena(), []
    for (places, packed_type, is_shifted, consumes), origin in zip(
        conversions, origins, strict=True
    ):
        weight, arena = weights_of(places[0].layer)[0], from_files if origin else others
        matrix = Matrix(kernel, weight, packed_type, arena, is_shifted, consumes)
        matrices.append(matrix)
        computes_in = torch.float32 if is_wide else weight.dtype
        for place in places:
            if is_stock_embedding(place.layer):
                place.put(KernelEmbedding(matrix, place.layer, computes_in))
            else:
                place.put(KernelLinear(matrix, weights_of(place.layer)[1], computes_in))
                place.layer.is_shifted = is_shifted
    if is_wide:
        model.float()
    if any(matrix.is_waiting for matrix in matrices):
        with adapters_off(model):  # so that a base's weights are the same under any adapter
            calibrate()
    for matrix in matrices:
        matrix.convert()
    if stored is not None:
        model._boolang_mapped_bytes = len(stored)
    elif file:
        file.write(from_files.parts)


def _plan(model: Any, dtype: torch.dtype | None, whole: bool) -> Iterator[_Conversion]:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    uses = Counter(tensor.data_ptr() for _, tensor in tensors if type(tensor.data) is Tensor)
    is_owned, head = getattr(model, "_boolang_owned", False), model.get_output_embeddings()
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
        exact = cache(partial(narrowest_exact_type, weight))  # it may have to read them all
        is_adapter = is_lora_weight(places[0].path)  # too small to be worth any loss
        if is_adapter or not (linears and dtype and _is_lossy(dtype, weight, exact)):
            yield _Conversion(linears + embeddings, exact(), False, consumes)
            continue
        # Little of an embedding is read, so it is rounded only to share an int8 output layer.
        if embeddings and not (whole and dtype in ROUNDED):
            yield _Conversion(embeddings, exact(), False, False)
            embeddings = []
        is_head = any(place.layer is head for place in linears)
        # `~` magnifies the output layer's rounding most, so that keeps eight bits.
        narrow = torch.int8 if is_head and dtype is INT4 else dtype
        yield _Conversion(linears + embeddings, narrow, is_head and may_shift, consumes)


def _is_lossy(dtype: torch.dtype, weight: Tensor, exact: Callable[[], torch.dtype]) -> bool:
    return dtype in ROUNDED or dtype not in (torch.float32, weight.dtype, exact())


def _origin(model: Any, place: _Place) -> Origin | None:
    """None unless the layer's weight is as it is in the files that boolang loaded."""
    return getattr(model, "_boolang_sources", {}).get(f"{place.path}.weight")


def _weight_file(
    kernel: native.Kernel, model: Any, conversions: list[_Conversion], origins: list[Origin | None]
) -> WeightFile | None:
    """The file for those of the conversions that have an origin."""
    pairs = zip(conversions, origins, strict=True)
    forms = [(origin, each.dtype, each.is_shifted) for each, origin in pairs if origin]
    if not (forms and (stamp := model._boolang_stamp)):
        return None
    code = kernel.name, source_crc(), *map(_source_of, (Matrix, balance))
    return WeightFile((stamp, forms, code, transformers.__version__))


def _source_of(code: Any) -> bytes:
    return Path(inspect.getfile(code)).read_bytes()


def _places(model: nn.Module) -> list[_Place]:
    """Where each replaceable module is, without holding on to the layers that will be replaced."""
    pinned = pinned_modules(model)
    return [
        _Place(parent, name, f"{path}.{name}".lstrip("."))
        for path, parent in model.named_modules()
        for name, child in parent._modules.items()
        if child is not None and child not in pinned
    ]
