"""Compiles the simulated device, once for each version of its source and each installed torch."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from truetune.files import cache_dir

_SOURCE = Path(__file__).with_name("device.cpp")


def why_not():
    """Return the reason why this machine cannot run the simulator, or None."""
    import torch

    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if torch.backends.cuda.is_built():
        return "the simulated GPU needs a CPU build of torch"
    if find_spec("triton") is None:
        return "the simulated GPU needs Triton"
    if shutil.which("c++") is None:
        return "the simulated GPU needs a C++ compiler"
    return None


def library():
    """Return the compiled file."""
    torch = f"{version('torch')} {find_spec('torch').origin}"  # the file is linked to torch's libraries by their path
    digest = hashlib.sha256(_SOURCE.read_bytes() + torch.encode()).hexdigest()[:16]
    target = cache_dir() / "kernels" / f"simulated-gpu-{digest}.so"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            unfinished = target.with_suffix(".part")
            _compile(unfinished)
            unfinished.replace(target)
    return target


def _compile(target):
    torch = Path(find_spec("torch").origin).parent
    options = ["-O1", "-std=c++20", "-shared", "-fPIC", f"-I{torch / 'include'}"]
    linking = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    subprocess.run(["c++", *options, _SOURCE, *linking, "-o", target], check=True)
