"""Compile the C kernels for this CPU on first use, and call them with tensors."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truetune.files import cache_dir, staged

DTYPES = (torch.float32, torch.bfloat16)
_WIDEST_VECTOR = 16
_SOURCES = Path(__file__).with_name("kernels")
_FLAGS = "-O2 -march=native -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -fPIC"


class Unavailable(RuntimeError):
    """The kernels cannot be built or loaded here. The message says why."""


class Matrix(ctypes.Structure):
    """`Matrix` of kernels/vectors.h."""

    _fields_ = [(name, ctypes.c_int64) for name in ("data", "rows", "columns", "stride", "bf16", "transposed", "index")]


@cache
def cpu_features() -> frozenset[str]:
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            return frozenset(next(line for line in lines if line.startswith(("flags", "Features"))).split())
    except (OSError, StopIteration):
        return frozenset()


@cache
def library() -> ctypes.CDLL:
    return load(os.environ.get("TRUETUNE_CFLAGS", ""))


def load(extra_flags: str) -> ctypes.CDLL:
    """The kernels, from the cache if this source was built for this kind of CPU before."""
    if platform.system() != "Linux" or ctypes.sizeof(ctypes.c_long) != 8:
        raise Unavailable("they are written for 64-bit Linux")
    flags = shlex.split(f"{_FLAGS} {extra_flags}")
    key = hashlib.sha256(repr((flags, platform.machine(), platform.libc_ver(), sorted(cpu_features()))).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())
    path = cache_dir() / "kernels" / f"cpu-{key.hexdigest()[:20]}.so"
    try:
        if not path.exists():
            with staged(path) as partial:  # processes that build at once each put a whole file in place
                _build(partial, flags)
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"{error}; TRUETUNE_CACHE chooses another folder for them") from error


def _build(target: Path, flags: list[str]) -> None:
    # GCC's OpenMP is the one that torch uses, so the two share their threads.
    compiler = shlex.split(os.environ.get("CC", "")) or ["gcc"]
    if shutil.which(compiler[0]) is None:
        raise Unavailable(f"no C compiler {compiler[0]} was found; install GCC, or name it in CC")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:

        def run(*arguments: str | Path) -> None:
            command = [*compiler, *flags, *arguments]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
            if done.returncode:
                lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
                raise Unavailable(f"{compiler[0]} failed: {next((x for x in lines if 'error' in x), lines[-1])}")

        list(pool.map(lambda source: run("-c", source), _SOURCES.glob("*.c")))
        run("-shared", *sorted(Path(folder).glob("*.o")), "-lm", "-o", target.absolute())


def supports(tensor: Tensor) -> bool:
    """Whether the kernels can read this tensor's memory. Subclasses, such as shards, are not what they seem."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype in DTYPES


def rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix whose rows are contiguous, copied only if need be."""
    flat = tensor.reshape(-1, tensor.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()


def matrix(tensor: Tensor, transposable: bool = False) -> Matrix:
    if tensor.dtype not in DTYPES or not tensor.is_cpu:
        raise TypeError(f"the CPU kernels cannot read {tensor.dtype} on {tensor.device}")
    (height, width), (down, across) = tensor.shape, tensor.stride()
    bf16 = tensor.dtype is torch.bfloat16
    if across == 1 or width == 1:
        return Matrix(tensor.data_ptr(), height, width, down, bf16)
    if transposable and (down == 1 or height == 1):
        return Matrix(tensor.data_ptr(), width, height, across, bf16, True)
    raise ValueError(f"the CPU kernels cannot read a matrix with strides {tensor.stride()}")


def check_pool(pool: Tensor, offsets: Tensor, length: int) -> None:
    """Dropout reads its pool from each offset on, a whole vector at a time."""
    if offsets.dtype is not torch.int64 or int(offsets.max()) + length + _WIDEST_VECTOR > len(pool):
        raise ValueError(f"dropout's pool is too short for rows of {length}")


def call(name: str, *arguments: object) -> None:
    """Run a kernel. A tensor of floats is passed as a `Matrix`, None as an empty one, and integers by address."""
    getattr(library(), name)(*map(_argument, arguments))


def _argument(value: object) -> object:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            return matrix(value if value.dim() == 2 else value.view(1, -1))
        value = value.numpy()
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise ValueError("the CPU kernels need contiguous indices")
        return ctypes.c_void_p(value.ctypes.data)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    return Matrix() if value is None else value
