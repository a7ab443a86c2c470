"""Where a launcher has put this process: ours, torchrun or Slurm. Nothing here imports torch."""

import os
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from truetune.errors import InputError

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Place:
    """A process's rank among the workers."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"  # where the workers meet
    port: int = 0


def find_place(environment: Mapping[str, str] = os.environ) -> Place | None:
    """Read this process's place from the environment. None for one that nobody started as a worker."""

    def number(name: str, default: int | None = None) -> int:
        text = environment.get(name, "" if default is None else str(default))
        if not text.isdecimal():
            raise InputError(f"This process is one of several workers, but {name} is {text!r}. Set it to a number.")
        return int(text)

    if "RANK" in environment and "WORLD_SIZE" in environment:
        if number("WORLD_SIZE") == 1 and "MASTER_PORT" not in environment:
            return None
        address = environment.get("MASTER_ADDR", "127.0.0.1")
        return Place(number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK", 0), address, number("MASTER_PORT"))
    if number("SLURM_STEP_NUM_TASKS", 1) > 1:  # set by srun; a batch script alone is one process
        address = environment.get("MASTER_ADDR") or first_host(environment.get("SLURM_STEP_NODELIST", ""))
        port = 15000 + (number("SLURM_JOB_ID", 0) * 16 + number("SLURM_STEP_ID", 0)) % 15000
        rank = number("SLURM_PROCID")
        size = number("SLURM_STEP_NUM_TASKS")
        return Place(rank, size, number("SLURM_LOCALID", 0), address, number("MASTER_PORT", port))
    return None


def first_host(hosts: str) -> str:
    """Return the first name in a Slurm list such as `gpu[07-09,12],login1`."""
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
    if not first:
        raise InputError("Slurm does not say which machines the job has. Set MASTER_ADDR to the first one's name.")
    return first


def interface_towards(address: str) -> str | None:
    """Return the network interface by which this machine reaches `address`, unless that is loopback.

    Nothing is sent.
    """
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            own = probe.getsockname()[0]
    except OSError:
        return None
    if own.startswith("127."):
        return None
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None


def check_devices(devices: Sequence[tuple[str, str | None]]) -> None:
    """Refuse workers on different kinds of device, or on one GPU. Each gives its kind and its GPU's identity."""
    for rank, (kind, card) in enumerate(devices):
        if kind != devices[0][0]:
            raise InputError(f"Worker 0 has a {devices[0][0]} device, and worker {rank} a {kind}. Check their drivers.")
        first = devices.index((kind, card))
        if card is not None and first != rank:
            raise InputError(f"Workers {first} and {rank} have the same GPU. Start one for each, and leave device out.")
