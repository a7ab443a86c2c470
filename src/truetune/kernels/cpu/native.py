"""Call the C kernels with tensors."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truetune.kernels.cpu.build import load

DTYPES = (torch.float32, torch.bfloat16)
_WIDEST_VECTOR = 16


class Matrix(ctypes.Structure):
    """`Matrix` of csrc/vectors.h."""

    _fields_ = [(name, ctypes.c_int64) for name in ("data", "rows", "columns", "stride", "bf16", "transposed", "index")]


@cache
def library() -> ctypes.CDLL:
    """Return the compiled kernels. Raises `Unavailable` where they cannot be built."""
    return load(os.environ.get("TRUETUNE_CFLAGS", ""))


def supports(tensor: Tensor) -> bool:
    """Return whether the kernels can read this tensor's memory. Subclasses, such as shards, are not what they seem."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype in DTYPES


def rows(tensor: Tensor) -> Tensor:
    """Return `tensor` as a matrix whose rows are contiguous, copied only if need be."""
    flat = tensor.reshape(-1, tensor.shape[-1])
    if flat.stride(1) == 1:
        return flat
    return flat.contiguous()


def matrix(tensor: Tensor, transposable: bool = False) -> Matrix:
    """Describe a tensor's memory to the kernels. Its rows must be contiguous, or if `transposable` its columns."""
    if tensor.dtype not in DTYPES or not tensor.is_cpu:
        raise TypeError(f"the CPU kernels cannot read {tensor.dtype} on {tensor.device}")
    height, width = tensor.shape
    down, across = tensor.stride()
    bf16 = tensor.dtype is torch.bfloat16
    if across == 1 or width == 1:
        return Matrix(tensor.data_ptr(), height, width, down, bf16)
    if transposable and (down == 1 or height == 1):
        return Matrix(tensor.data_ptr(), width, height, across, bf16, True)
    raise ValueError(f"the CPU kernels cannot read a matrix with strides {tensor.stride()}")


def check_pool(pool: Tensor, offsets: Tensor, length: int) -> None:
    """Refuse a pool that is too short: dropout reads it from each offset on, a whole vector at a time."""
    if offsets.dtype is not torch.int64 or int(offsets.max()) + length + _WIDEST_VECTOR > len(pool):
        raise ValueError(f"dropout's pool is too short for rows of {length}")


class _Queue(threading.local):
    calls: list[tuple[str, tuple[Any, ...], list[object]]] | None = None


_queue = _Queue()


def call(name: str, *arguments: object) -> None:
    """Run a kernel. A tensor of floats is passed as a `Matrix`, None as an empty one, and integers by address.

    A list of tensors is passed as an array of matrices, which may be transposed.
    """
    converted = [_CONVERTERS.get(type(value), _as_it_is)(value) for value in arguments]
    if _queue.calls is None:
        run(name, arguments, converted)
    else:
        _queue.calls.append((name, arguments, converted))


def run(name: str, _arguments: tuple[object, ...], converted: list[object]) -> None:
    """Call the C function. `_arguments` own the memory that `converted` points to."""
    getattr(library(), name)(*converted)


@contextmanager
def in_one_go() -> Iterator[None]:
    """Hold kernels back until the block ends. Inside it, `flush` before torch reads what they write.

    Each kernel pushes the interpreter out of the processor's caches, so Python is far quicker in one stretch.
    Unpack saved tensors before the block: under checkpointing, that runs a whole layer again.
    """
    _queue.calls = []
    try:
        yield
        flush()
    finally:
        _queue.calls = None


def flush() -> None:
    """Run the kernels that `in_one_go` has held back."""
    if not _queue.calls:
        return
    for waiting in _queue.calls:
        run(*waiting)
    _queue.calls.clear()


def _tensor(tensor: Tensor) -> object:
    if tensor.dtype in DTYPES:
        return matrix(tensor if tensor.dim() == 2 else tensor.view(1, -1))
    if tensor.is_floating_point() or not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"the CPU kernels cannot read {tensor.dtype}, strides {tensor.stride()}, on {tensor.device}")
    return ctypes.c_void_p(tensor.data_ptr())


def _as_it_is(value: object) -> object:
    if isinstance(value, Tensor):
        return _tensor(value)
    return value


_CONVERTERS: dict[type, Callable[[Any], object]] = {
    Tensor: _tensor,
    list: lambda tensors: (Matrix * len(tensors))(*[matrix(tensor, True) for tensor in tensors]),
    int: ctypes.c_int64,
    bool: ctypes.c_int64,
    float: ctypes.c_float,
    type(None): lambda _: Matrix(),
}
