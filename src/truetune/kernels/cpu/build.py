"""Compile the C kernels for this CPU on first use."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from truetune.files import cache_dir, staged

_SOURCES = Path(__file__).with_name("csrc")
# GCC tunes for a newer CPU as for the last one that it knows, which is slower than tuning for none.
_FLAGS = "-O2 -march=native -mtune=generic -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fopenmp -fPIC"


class Unavailable(RuntimeError):
    """The kernels cannot be built or loaded here. The message says why."""


@cache
def cpu_features() -> frozenset[str]:
    """Return the names of this CPU's instruction sets, as Linux lists them. Empty elsewhere."""
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return frozenset(line.split())
    return frozenset()


def load(extra_flags: str) -> ctypes.CDLL:
    """Return the kernels, from the cache if this source was built for this kind of CPU before."""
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
    command = [*compiler, *flags]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        jobs = [pool.submit(_compile, [*command, "-c", source], folder) for source in _SOURCES.glob("*.c")]
        for job in jobs:
            job.result()
        _compile([*command, "-shared", *sorted(Path(folder).glob("*.o")), "-lm", "-o", target.absolute()], folder)


def _compile(command: list[str | Path], folder: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return
    lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
    errors = [line for line in lines if "error" in line]
    raise Unavailable(f"{command[0]} failed: {errors[0] if errors else lines[-1]}")
