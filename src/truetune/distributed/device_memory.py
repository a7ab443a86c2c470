"""How much memory this process may use on its device."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from truetune.compat import set_allocator

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_SEGMENT_BYTES = 32 << 20


class _CgroupFiles(NamedTuple):
    limit: str
    usage: str
    reclaimable: str  # the statistic of file pages that the kernel can take back


_CGROUP_V2 = _CgroupFiles("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = _CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


class MemoryLimit(NamedTuple):
    """A limit on memory, in bytes."""

    size: int
    room: int  # what is left under it


def device_bytes(device: torch.device) -> int:
    """Return what this process may hold in all, counting what it holds now."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return min(free + torch.cuda.memory_reserved(device), device_capacity(device))
    if device.type == "mps":
        return device_capacity(device)
    return host_bytes_free() + psutil.Process().memory_info().rss


def host_bytes_free() -> int:
    """Return this rank's share of the host memory that is free, within any container's limit."""
    free = min([psutil.virtual_memory().available, *(limit.room for limit in container_limits())])
    return free // _local_ranks()


def _local_ranks() -> int:
    """Slurm lists each machine's tasks, as in "8(x2),4". The first count stands for all."""
    count = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_STEP_TASKS_PER_NODE") or "1"
    return int(re.split("[(,]", count)[0])


def use_expandable_segments(device: torch.device) -> None:
    """Batches of many sizes fragment a GPU's memory, unless its segments can grow. A user's own choice stands."""
    is_configured = any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES)
    if device.type != "cuda" or is_configured or sys.platform != "linux" or torch.version.hip:
        return
    if "microsoft" in platform.release().lower():  # WSL's driver fails to map them once much is allocated
        return
    set_allocator("expandable_segments:True")
    try:
        torch.empty(_SEGMENT_BYTES, dtype=torch.uint8, device=device)
    except RuntimeError:  # a virtual GPU may not map memory in this way
        set_allocator("expandable_segments:False")


def device_capacity(device: torch.device) -> int:
    """Return what a process could hold if nothing else ran on the device."""
    if device.type == "cuda":
        _, total = torch.cuda.mem_get_info(device)
        return int(total * torch.cuda.get_per_process_memory_fraction(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min([psutil.virtual_memory().total, *(limit.size for limit in container_limits())])


def container_limits(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> list[MemoryLimit]:
    """List the limits on memory that apply to this process: those of its control groups, and of their parents."""
    if not membership.exists():
        return []
    limits = []
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top = root
            files = _CGROUP_V2
        elif "memory" in controllers.split(","):
            top = root / "memory"
            files = _CGROUP_V1
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in relative, *relative.parents:
            with suppress(OSError, ValueError):  # no such group here, or its limit is "max"
                limits.append(_read_limit(top / folder, files))
    return limits


def _read_limit(folder: Path, files: _CgroupFiles) -> MemoryLimit:
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    used = int((folder / files.usage).read_text()) - int(statistics.get(files.reclaimable, 0))
    size = int((folder / files.limit).read_text())
    return MemoryLimit(size, size - used)
