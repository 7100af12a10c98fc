"""Weights in the kernel's layout: panels of neighbouring outputs, each stored input by input."""

import ctypes
import mmap
import sys

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from . import Kernel

_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8)  # in kernel.c's order
_PANEL = 32
_SLAB_BYTES = 64 << 20
_PIECE_WEIGHTS = 1 << 19  # converted at a time, so that no whole copy is ever made


class MatrixStruct(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weights", "scales", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "type")),
    ]


class Arena:
    """Memory cut from large NumPy arrays, which get huge pages where a small matrix would not."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        room = size + -size % 64
        if room > len(self._rest):
            slab = np.empty(max(room + 64, _SLAB_BYTES), dtype=np.uint8)
            self._rest = torch.from_numpy(slab[-slab.ctypes.data % 64 :])
        taken, self._rest = self._rest[:size], self._rest[room:]
        return taken.view(dtype)


def floats(tensor: Tensor, *shape: int) -> Tensor:
    """A contiguous float32 copy for the kernel to read, which must have this shape."""
    if tensor.shape != shape:
        raise ValueError(f"expected a tensor of {list(shape)}, not {list(tensor.shape)}")
    return torch.empty(shape, dtype=torch.float32, device="cpu").copy_(tensor.detach())


def narrowest_exact_type(weight: Tensor) -> torch.dtype:
    """A float32 weight that came from a 16-bit checkpoint goes back to 16 bits, with no loss."""
    if weight.dtype in (torch.bfloat16, torch.float16):
        return weight.dtype
    for dtype in torch.bfloat16, torch.float16:
        pieces = (weight[:1], *weight.split(max(1, _PIECE_WEIGHTS // weight.shape[1])))
        if all(torch.equal(piece.to(dtype).to(piece.dtype), piece) for piece in pieces):
            return dtype
    return torch.float32


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 weights, and a scale for each output."""
    weight = weight.float()
    scales = (weight.abs().amax(dim=1) / 127).clamp(min=1e-12).bfloat16()
    return (weight / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8), scales


class Matrix:
    """A copy of a weight of [outputs, inputs], less `shift` in each row if that is given.

    With `consumes`, the source's pages go back to the system as they are read, so the weights are
    never in memory twice. Nothing may read the source afterwards.
    """

    def __init__(
        self,
        kernel: Kernel,
        weight: Tensor,
        dtype: torch.dtype,
        arena: Arena,
        shift: Tensor | None = None,
        consumes: bool = False,
    ) -> None:
        self.kernel, (self.outputs, self.inputs) = kernel, weight.shape
        width = _PANEL
        count = -(-self.outputs // width)
        self.panels = arena.take(count * self.inputs * width, dtype).view(count, self.inputs, width)
        self.scales = (
            floats(torch.ones(self.outputs), self.outputs) if dtype is torch.int8 else None
        )
        step = max(1, _PIECE_WEIGHTS // (self.inputs * width)) * width
        for start in range(0, self.outputs, step):
            source = weight[start : start + step]
            piece = source if shift is None else source - shift
            if self.scales is not None:
                piece, self.scales[start : start + step] = quantise(piece)
            if spare := -len(piece) % width:
                piece = functional.pad(piece, (0, 0, 0, spare))
            if dtype is torch.bfloat16:  # the kernel reads a strip's halves interleaved
                piece = piece.unflatten(0, (-1, 2, kernel.lanes)).transpose(1, 2).flatten(0, 2)
            piece = piece.unflatten(0, (-1, width)).transpose(1, 2)
            self.panels[start // width :][: len(piece)] = piece
            if consumes and weight.is_contiguous():
                _give_back(weight[: start + step])
        if consumes and weight.t().is_contiguous():
            _give_back(weight)

    def struct(self, bias: Tensor | None = None) -> MatrixStruct:
        """What the kernel reads. It is valid while this matrix and the bias live."""
        if bias is not None and (
            (bias.dtype, bias.shape, bias.is_cpu) != (torch.float32, (self.outputs,), True)
            or not bias.is_contiguous()
        ):
            raise ValueError(f"the bias must be {self.outputs} contiguous floats on the CPU")
        pointers = (t if t is None else t.data_ptr() for t in (self.panels, self.scales, bias))
        return MatrixStruct(*pointers, self.inputs, self.outputs, _TYPES.index(self.panels.dtype))

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] to [..., outputs], in float32."""
        if x.shape[-1:] != (self.inputs,) or not x.is_cpu:
            raise ValueError(f"expected [..., {self.inputs}] on the CPU, not {list(x.shape)}")
        x = x.float().contiguous()
        y = x.new_empty((*x.shape[:-1], self.outputs))
        rows, threads = x.numel() // self.inputs, torch.get_num_threads()
        matrix = ctypes.byref(self.struct(bias))
        self.kernel.library.boolang_linear(matrix, x.data_ptr(), rows, y.data_ptr(), threads)
        return y

    def rows(self, outputs: Tensor) -> Tensor:
        """The weights of these outputs: [..., inputs], in float32."""
        outputs = outputs.to("cpu", torch.int64).contiguous()
        if outputs.numel() and not 0 <= outputs.min() <= outputs.max() < self.outputs:
            raise IndexError(f"an index is outside an embedding of {self.outputs}")
        y = outputs.new_zeros((*outputs.shape, self.inputs), dtype=torch.float32)
        add_rows = self.kernel.library.boolang_add_rows
        add_rows(ctypes.byref(self.struct()), outputs.data_ptr(), outputs.numel(), y.data_ptr())
        return y


def _give_back(dense: Tensor) -> None:
    """Drop the pages that lie wholly inside a tensor. A mapped file keeps them until closed."""
    start = dense.data_ptr() + -dense.data_ptr() % mmap.PAGESIZE
    size = (dense.data_ptr() + dense.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and _libc:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
