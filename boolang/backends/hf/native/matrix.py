"""Weights in the kernel's layout: panels of neighbouring outputs, as tiles.h describes them."""

import copy
import ctypes
import functools
import mmap
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...devices import INT4
from . import Kernel
from .calibration import balance

# In the kernel's order
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, INT4)
_PANEL, _BLOCK, _INPUT_MULTIPLE = 32, 512, 64
_TORCH_LIBRARIES = {"darwin": "libtorch_cpu.dylib", "win32": "torch_cpu.dll"}
_SCALE_WORDS = {torch.int8: 1, INT4: 3}  # of an output in a block
_SLAB_BYTES = 64 << 20
_PIECE_WEIGHTS = 1 << 20  # converted at a time, so that no whole copy is ever made


class MatrixStruct(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("weights", "scales", "shift", "balance", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "type")),
    ]


class _Source(ctypes.Structure):
    _fields_ = [
        ("matrix", ctypes.POINTER(MatrixStruct)),
        ("weights", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("first", "outputs", "output_stride", "input_stride")),
    ]


class _Pool(ctypes.Structure):
    _fields_ = [("parallel_for", ctypes.c_void_p), ("threads", ctypes.c_int64)]


def call_in_parallel(function: Callable[..., int], *arguments: Any) -> None:
    """Call one of the kernel's functions on torch's threads."""
    if not function(ctypes.byref(_Pool(_parallel_for(), torch.get_num_threads())), *arguments):
        raise MemoryError


@functools.cache
def _parallel_for() -> ctypes.c_void_p:
    """Where torch was installed with its libraries elsewhere, the name finds the loaded one."""
    name = _TORCH_LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    path = Path(torch.__file__).with_name("lib") / name
    library = ctypes.CDLL(str(path) if path.exists() else name)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p)


class Arena:
    """Memory cut from large NumPy arrays, which get huge pages where a small matrix would not."""

    def __init__(self, stored: Tensor | None = None) -> None:
        """With `stored`, the bytes of an earlier arena's `parts`, it hands those out again."""
        self.is_filled = stored is not None
        self.parts: list[Tensor] = []
        self._rest = torch.empty(0, dtype=torch.uint8, device="cpu") if stored is None else stored

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        room = size + -size % 64
        if room > len(self._rest):
            if self.is_filled:
                raise ValueError("the stored weights are fewer than the model's")
            slab = np.empty(max(room + 64, _SLAB_BYTES), dtype=np.uint8)
            self._rest = torch.from_numpy(slab[-slab.ctypes.data % 64 :])
        self.parts.append(self._rest[:room])
        self._rest = self._rest[room:]
        if not self.is_filled:  # so that no stray memory is ever stored
            self.parts[-1][size:] = 0
        return self.parts[-1][:size].view(dtype)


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


class Matrix:
    """A weight of [outputs, inputs], copied into `dtype`, unless the arena holds it already.

    `is_shifted` takes the mean row off every row, and products leave that out. With `consumes`,
    Linux takes the source's pages back as they are read, so the weights are never in memory twice.
    Nothing may read the source afterwards. In int4 the copy waits for `convert` or the first use.
    """

    def __init__(
        self,
        kernel: Kernel,
        weight: Tensor,
        dtype: torch.dtype,
        arena: Arena,
        is_shifted: bool = False,
        consumes: bool = False,
    ) -> None:
        self.kernel, self.dtype, (self.outputs, self.inputs) = kernel, dtype, weight.shape
        outputs = self.outputs + -self.outputs % _PANEL
        count = outputs * (self.inputs + -self.inputs % _INPUT_MULTIPLE)
        is_int4 = dtype is INT4
        self.panels = arena.take(count // 2, torch.uint8) if is_int4 else arena.take(count, dtype)
        scales = outputs * -(-self.inputs // _BLOCK) * _SCALE_WORDS.get(dtype, 0)
        self.scales = arena.take(scales, torch.float32) if scales else None
        self.shift = arena.take(self.inputs, torch.float32) if is_shifted else None
        self.balance = arena.take(self.inputs, torch.float32) if is_int4 else None
        self._source = None if arena.is_filled else (weight, consumes)
        if not is_int4:
            self.convert()

    @property
    def is_waiting(self) -> bool:
        return self._source is not None

    def convert(self, inputs: Tensor | None = None) -> None:
        """Make the copy, if it is not made yet. In int4, it suits inputs like these."""
        if self._source:
            self._fill(*self._source, inputs)
            self._source = None

    def _fill(self, weight: Tensor, consumes: bool, inputs: Tensor | None) -> None:
        step = max(1, _PIECE_WEIGHTS // (self.inputs * _PANEL)) * _PANEL
        if self.shift is not None:
            self.shift[:] = sum(piece.sum(0) for piece in _widened(weight, step)) / self.outputs
        if self.balance is not None:
            squares = (piece.square().sum(0) for piece in _widened(weight, step))
            self.balance[:] = balance(torch.stack(list(squares)).sum(0), inputs)
        struct = ctypes.pointer(self._struct(None))
        for start in range(0, self.outputs, step):
            piece = weight[start : start + step].cpu()
            piece = piece if self.shift is None else piece - self.shift
            piece = piece if self.balance is None else piece / self.balance
            piece = piece.to(self.dtype) if self.scales is None else piece.float().contiguous()
            source = _Source(struct, piece.data_ptr(), start, len(piece), *piece.stride())
            call_in_parallel(self.kernel.library.boolang_pack, ctypes.byref(source))
            if consumes and weight.is_contiguous():
                _give_back(weight[: start + step])
        if consumes and weight.t().is_contiguous():
            _give_back(weight)

    def halves(self) -> list["Matrix"]:
        """The first half of the outputs and the second, in the same memory if panels allow."""
        if self.outputs % (2 * _PANEL):
            weights = self.rows(torch.arange(self.outputs)).chunk(2)
            dtype = self.dtype if self.scales is None else torch.float32  # not rounded again
            return [Matrix(self.kernel, half, dtype, Arena()) for half in weights]
        self.convert()
        halves = [copy.copy(self), copy.copy(self)]
        for index, half in enumerate(halves):
            half.outputs, half.panels = self.outputs // 2, self.panels.chunk(2)[index]
            half.scales = None if self.scales is None else self.scales.chunk(2)[index]
        return halves

    def struct(self, bias: Tensor | None = None) -> MatrixStruct:
        """What the kernel reads. It is valid while this matrix and the bias live."""
        if bias is not None and (
            (bias.dtype, bias.shape, bias.is_cpu) != (torch.float32, (self.outputs,), True)
            or not bias.is_contiguous()
        ):
            raise ValueError(f"the bias must be {self.outputs} contiguous floats on the CPU")
        self.convert()
        return self._struct(bias)

    def _struct(self, bias: Tensor | None) -> MatrixStruct:
        arrays = (self.panels, self.scales, self.shift, self.balance, bias)
        pointers = (array if array is None else array.data_ptr() for array in arrays)
        return MatrixStruct(*pointers, self.inputs, self.outputs, _TYPES.index(self.dtype))

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] to [..., outputs], in float32."""
        if x.shape[-1:] != (self.inputs,) or not x.is_cpu:
            raise ValueError(f"expected [..., {self.inputs}] on the CPU, not {list(x.shape)}")
        x = x.float().contiguous()
        self.convert(x)
        y = x.new_empty((*x.shape[:-1], self.outputs))
        matrix, rows = ctypes.byref(self.struct(bias)), x.numel() // self.inputs
        call_in_parallel(
            self.kernel.library.boolang_linear, matrix, x.data_ptr(), rows, y.data_ptr()
        )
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


def _widened(weight: Tensor, rows: int) -> Iterator[Tensor]:
    return (piece.to("cpu", torch.float32).contiguous() for piece in weight.split(rows))


def _give_back(dense: Tensor) -> None:
    """Drop the pages that lie wholly inside a tensor. A mapped file keeps them until closed."""
    start = dense.data_ptr() + -dense.data_ptr() % mmap.PAGESIZE
    size = (dense.data_ptr() + dense.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0 and sys.platform == "linux":
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
