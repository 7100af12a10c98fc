"""Where a model runs, and in which precision."""

import torch
from torch import Tensor

from ..common.display import listed
from ..common.errors import OptionError
from ..common.options import DTYPES

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
ROUNDED = (torch.int8, INT4)  # the precisions in which weights are whole numbers and scales


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the best one present for None and "auto"."""
    if name is None or name == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    hint = "the usual devices are cpu, cuda, cuda:1, mps and auto"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise OptionError(f"unknown device {name!r}", hint=hint) from None
    present = torch.accelerator.current_accelerator(check_available=True)
    if device.type != "cpu" and (
        present is None
        or present.type != device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        raise OptionError(f"there is no {device} device here that torch can use", hint=hint)
    return device


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor on the device. A plain copy would wait for all the work that is queued there."""
    # CUDA has read ordinary memory by the time that it returns, and Metal may read it later.
    return tensor.to(device, non_blocking=device.type != "mps")


def half_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it, since some models, such as Gemma 3, overflow float16."""
    has_bfloat16 = True
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if has_bfloat16 else torch.float16


def parse_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """The named precision. None stays None, since the default depends on the model's size."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise OptionError(f"dtype must be {listed(DTYPES, 'or')}, not {name!r}")
    if getattr(torch, name) in ROUNDED and device.type != "cpu":
        hint = "add --device cpu, or leave --dtype out for a precision that suits the device"
        raise OptionError(f"{name} runs only on the CPU", hint=hint)
    return getattr(torch, name)
