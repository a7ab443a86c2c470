"""How much memory a run has: on this machine, or on a named GPU."""

import os
import re
from pathlib import Path

import psutil
import torch

from truetune.errors import InputError

GIB = 2**30
# Usable memory in GiB, a little under each card's nominal size.
GPUS = {
    "t4": 14.5,
    "v100": 15.7,
    "v100-32gb": 31.7,
    "l4": 22.0,
    "a10g": 22.0,
    "rtx3090": 23.6,
    "rtx4090": 23.6,
    "rtx5090": 31.3,
    "a100-40gb": 39.4,
    "l40s": 44.4,
    "a6000": 47.4,
    "a100": 79.1,
    "h100": 79.1,
    "h200": 139.7,
    "b200": 178.3,
}
# A limit's file, the file of what is in use, and the statistic of file pages that the kernel can take back.
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"


def gpu_bytes(name: str) -> int:
    """A card by name, or any size such as `24gb`."""
    plain = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())
    for card, size in GPUS.items():
        spelled = card.replace("-", "")
        if plain in (spelled, spelled.removeprefix("rtx")) or (plain == f"{card}80gb" and size > 70):
            return int(size * GIB)
    if size_given := re.fullmatch(r"(\d+(?:\.\d+)?)gi?b?", plain):
        return int(float(size_given[1]) * GIB)
    raise InputError(f"gpu: {name!r} is not known. Give a size such as 24gb, or one of {', '.join(GPUS)}.")


def device_bytes(device: torch.device) -> int:
    """What this process may hold in all, counting what it holds now."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return min(
            free + torch.cuda.memory_reserved(device), int(total * torch.cuda.get_per_process_memory_fraction(device))
        )
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    free = min([psutil.virtual_memory().available, *container_room()])
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + psutil.Process().memory_info().rss


def container_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> list[int]:
    """The room left under each memory limit that applies to this process."""
    rooms = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, (limit, usage, cache) = (root / "memory", _CGROUP_V1) if controllers else (root, _CGROUP_V2)
        relative = Path(group.lstrip("/"))
        for folder in (top / part for part in (relative, *relative.parents)):
            try:
                statistics = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                rooms.append(int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # no such group here, or its limit is "max"
                continue
    return rooms
