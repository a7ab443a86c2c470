"""Memory that is reused from one pass to the next.

glibc hands large blocks back to the system when they are freed, so each step would fault its tensors in again, page
by page. Told to keep them, it scatters small lasting objects among them, and the heap grows by half. So the kernels'
large tensors come from a region of their own.
"""

import bisect
import ctypes
import math
import mmap
import platform
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from truetune.kernels.fast_path import Undo

_SMALLEST = 128 << 10  # bytes
_ALIGNMENT = 64
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_USUAL = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}  # where glibc's own adjustment ends up
_NEVER = 2**31 - 1
_LARGEST_KEPT_WHEN_SHARDED = 1 << 20


class _Block(NamedTuple):
    watcher: object  # a weak reference to the view, which must itself stay alive
    start: int
    end: int


class Region:
    """Address space, handed out lowest first. A page costs memory only once it has been written."""

    def __init__(self, size: int) -> None:
        self.memory = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        self.holes = [(0, size)]
        self.taken: dict[int, _Block] = {}  # by the id of its watcher
        self.released: deque[object] = deque()  # a tensor can die at any moment, so its watcher waits here
        self.lock = threading.Lock()

    def take(self, size: int) -> memoryview | None:
        """Return `size` bytes, which come back to the region when the view dies. None if there is no room."""
        padded = size + -size % _ALIGNMENT
        with self.lock:
            while self.released:
                block = self.taken.pop(id(self.released.popleft()))
                add_hole(self.holes, block.start, block.end)
            for at, (start, end) in enumerate(self.holes):
                if end - start < padded:
                    continue
                if end - start == padded:
                    del self.holes[at]
                else:
                    self.holes[at] = (start + padded, end)
                view = self.memory[start : start + size]
                watcher = weakref.ref(view, self.released.append)
                self.taken[id(watcher)] = _Block(watcher, start, start + padded)
                return view
        return None


def add_hole(holes: list[tuple[int, int]], start: int, end: int) -> None:
    """Put a free range among the sorted others, joined with those that it touches."""
    first = last = bisect.bisect(holes, (start, end))
    if first and holes[first - 1][1] == start:
        first -= 1
        start = holes[first][0]
    if last < len(holes) and holes[last][0] == end:
        end = holes[last][1]
        last += 1
    holes[first:last] = [(start, end)]


_regions: list[Region] = []  # one entry for each user; all are the same region


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor of unset values: from the region if it is large and there is room, else from torch."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _SMALLEST and _regions:
        view = _regions[0].take(size)
        if view is not None:
            return torch.frombuffer(view, dtype=dtype).resize_(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def empty_like(tensor: Tensor) -> Tensor:
    """Return an uninitialised tensor of the same shape and type, as `empty` does."""
    return empty(tensor.shape, tensor.dtype)


def can_reuse_memory() -> bool:
    """Under a limit on address space, the region would take what the rest of the process needs."""
    return platform.libc_ver()[0] == "glibc" and psutil.Process().rlimit(psutil.RLIMIT_AS)[0] == psutil.RLIM_INFINITY


def reuse_memory(owner: object) -> Undo:
    """Keep freed memory in the process, until this is undone or `owner` dies."""
    if _regions:
        region = _regions[0]
    else:
        region = Region(psutil.virtual_memory().total // 2)
    _regions.append(region)
    for option in _USUAL:
        ctypes.CDLL(None).mallopt(option, _NEVER)
    finalizer = weakref.finalize(owner, _let_go)
    finalizer.atexit = False
    return finalizer


def return_freed_memory() -> None:
    """Keep no large block. Gathered weights come and go in many sizes, and would outweigh what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        _trim_heap(dict.fromkeys(_USUAL, _LARGEST_KEPT_WHEN_SHARDED))


def _let_go() -> None:
    _regions.pop()
    if not _regions:
        _trim_heap(_USUAL)


def _trim_heap(thresholds: dict[int, int]) -> None:
    """Set glibc's thresholds, and hand the heap's free memory back to the system."""
    libc = ctypes.CDLL(None)
    for option, value in thresholds.items():
        libc.mallopt(option, value)
    libc.malloc_trim(0)
