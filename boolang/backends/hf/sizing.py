"""Whether a model will fit, and in which precision, from its config alone.

This is checked before the download. A process that runs out of memory is ended with no message.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ...common.errors import BoolangWarning, ModelError
from ..devices import INT4, ROUNDED, half_dtype
from ..memory import free_bytes
from .families import is_stock_embedding, is_stock_linear
from .native.models import native_family

_GIB = 1 << 30
_FLOAT32_SHARE = 0.75  # of free memory that float32 weights may take; the cache needs the rest
_ROUNDED_BITS = {torch.int8: 8.0625, INT4: 4.1875}  # with their scales
_USUAL_BITS = 4  # of a quantised model that does not say
_WIDENED_ON_A_CPU = {"fp8", "mxfp4"}  # transformers has kernels for these on GPUs only


def default_dtype(name: str, outline: Any, devices: Sequence[torch.device]) -> torch.dtype:
    """On a GPU: float32 if it fits, so that the text is the CPU's. Otherwise half precision."""
    needed, free = peak_bytes(outline, torch.float32, devices[0]), sum(map(free_bytes, devices))
    if getattr(outline.config, "quantization_config", None):
        reason = "it is quantised, and most kernels for that need half precision"
    elif needed > free * _FLOAT32_SHARE:
        reason = f"float32 would take {needed / _GIB:,.1f} of the {free / _GIB:,.1f} GiB free"
    else:
        return torch.float32
    dtype = half_dtype(devices[0])
    label = str(dtype).removeprefix("torch.")
    hint = f"its text may differ from float32's; --dtype {label} chooses this with no note"
    warnings.warn(BoolangWarning(f"{name} runs in {label}: {reason}", hint=hint), stacklevel=2)
    return dtype


def check_fits(
    name: str, outline: Any, dtype: torch.dtype, device: torch.device, mapped: torch.dtype | None
) -> None:
    """`outline` is the model on the meta device. The kernel will pack it from files of `mapped`."""
    needed, free = peak_bytes(outline, dtype, device, mapped), free_bytes(device, swap=True)
    if needed <= free:
        return
    hint = "no precision fits: try a quantised .gguf file or a smaller model"
    for other in (half_dtype(device), *(ROUNDED if mapped else ())):
        if (size := peak_bytes(outline, other, device, mapped)) <= free:
            label = str(other).removeprefix("torch.")
            hint = f"add --dtype {label}, which needs {size / _GIB:,.1f} GiB"
            break
    where = "memory" if device.type != "cuda" else f"memory on {device}"
    raise ModelError(
        f"{name} needs {needed / _GIB:,.1f} GiB of {where} to load, "
        f"and {free / _GIB:,.1f} GiB are free",
        hint=hint,
    )


def peak_bytes(
    outline: Any, dtype: torch.dtype, device: torch.device, mapped: torch.dtype | None = None
) -> int:
    """The weights, and a second copy of the largest, which is there while it is repacked."""
    if mapped and dtype in (torch.float32, *ROUNDED):
        return _packed_peak(outline, dtype, mapped)
    dtype = torch.float32 if dtype in ROUNDED else dtype
    bits = _quantised_bits(outline.config, device)
    embeddings = [m for m in outline.modules() if isinstance(m, nn.Embedding)]
    left_wide = {id(m.weight) for m in (*embeddings, outline.get_output_embeddings()) if m}
    sizes = [
        weight.numel() * bits // 8
        if bits and weight.ndim > 1 and id(weight) not in left_wide
        else weight.numel() * dtype.itemsize
        for weight in outline.parameters()
    ]
    return sum(sizes) + max(sizes)


def _packed_peak(outline: Any, dtype: torch.dtype, mapped: torch.dtype) -> int:
    """Linear layers are narrow. So is the native pass's embedding, and all else is float32."""
    head, is_native = outline.get_output_embeddings(), native_family(outline)
    widths: dict[int, float] = {}
    for module in outline.modules():
        if is_stock_linear(module):
            narrow = torch.int8 if module is head and dtype in ROUNDED else dtype
            widths[id(module.weight)] = _ROUNDED_BITS.get(narrow, 8 * mapped.itemsize) / 8
        elif is_native and is_stock_embedding(module):
            widths.setdefault(id(module.weight), mapped.itemsize)
    least = mapped.itemsize if sys.platform == "win32" else 0  # where transformers maps no file
    weights = list(outline.parameters())
    total = sum(weight.numel() * max(least, widths.get(id(weight), 4)) for weight in weights)
    return int(total) + max(weight.numel() for weight in weights) * mapped.itemsize


def _quantised_bits(config: Any, device: torch.device) -> int | None:
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method")
    if method in _WIDENED_ON_A_CPU and device.type == "cpu":
        return None
    if "fp8" in str(method) or settings.get("load_in_8bit"):
        return 8
    return min(_stated_bits(settings), default=2 if method == "bitnet" else _USUAL_BITS)


def _stated_bits(settings: dict[str, Any]) -> Iterator[int]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _stated_bits(value)
        elif key in ("bits", "num_bits", "nbits") and isinstance(value, int):
            yield value
