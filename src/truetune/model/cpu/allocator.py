"""Keep freed memory in the process.

glibc hands large blocks back to the system when they are freed, so each step would fault its activations and
gradients in again, page by page.
"""

import ctypes
import platform

from truetune.model.fast import Undo

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = 2**31 - 1
_USUAL = {_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}  # where glibc's own adjustment ends up


def is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> Undo:
    libc = ctypes.CDLL(None)
    for option in _USUAL:
        libc.mallopt(option, _NEVER)

    def undo() -> None:
        for option, value in _USUAL.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)

    return undo
