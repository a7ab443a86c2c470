"""Where a launcher has put this process: ours, torchrun or Slurm. Importing this does not import torch."""

import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

import psutil

from truetune import console
from truetune.errors import InputError, RunError, first_line

if TYPE_CHECKING:
    from torch.distributed import Store

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
RENDEZVOUS = "TRUETUNE_RENDEZVOUS"  # HOST:PORT of a store that is on none of the workers' machines
_MEETING_TIME = timedelta(minutes=10)


@dataclass(frozen=True)
class Place:
    """A process's rank among the workers."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    address: str = "127.0.0.1"  # where the workers meet
    port: int = 0
    local_size: int = 1  # the workers on this machine
    meets_outside: bool = False  # at RENDEZVOUS

    @property
    def is_host(self) -> bool:
        """Whether the others meet at this one, and so cannot go on without it."""
        return self.rank == 0 and not self.meets_outside


def find_place(environment: Mapping[str, str] = os.environ) -> Place | None:
    """Read this process's place from the environment. None for one that nobody started as a worker."""

    def number(name: str, default: int | None = None) -> int:
        text = environment.get(name, "" if default is None else str(default))
        if not text.isdecimal():
            raise InputError(f"This process is one of several workers, but {name} is {text!r}. Set it to a number.")
        return int(text)

    meets_outside = bool(environment.get(RENDEZVOUS))
    if meets_outside:
        host, outside_port = outside_address(environment)
        environment = {**environment, "MASTER_ADDR": host, "MASTER_PORT": str(outside_port)}
    if "RANK" in environment and "WORLD_SIZE" in environment:
        if number("WORLD_SIZE") == 1 and "MASTER_PORT" not in environment:
            return None
        address = environment.get("MASTER_ADDR", "127.0.0.1")
        ranks = number("RANK"), number("WORLD_SIZE"), number("LOCAL_RANK", 0)
        return Place(*ranks, address, number("MASTER_PORT"), number("LOCAL_WORLD_SIZE", 1), meets_outside)
    if number("SLURM_STEP_NUM_TASKS", 1) > 1:  # set by srun; a batch script alone is one process
        address = environment.get("MASTER_ADDR") or first_host(environment.get("SLURM_STEP_NODELIST", ""))
        port = 15000 + (number("SLURM_JOB_ID", 0) * 16 + number("SLURM_STEP_ID", 0)) % 15000
        rank = number("SLURM_PROCID")
        size = number("SLURM_STEP_NUM_TASKS")
        local_size = max(size // number("SLURM_STEP_NUM_NODES", size), 1)
        local_rank = number("SLURM_LOCALID", 0)
        return Place(rank, size, local_rank, address, number("MASTER_PORT", port), local_size, meets_outside)
    return None


def outside_address(environment: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Return the host and the port that RENDEZVOUS names."""
    text = environment.get(RENDEZVOUS, "")
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"{RENDEZVOUS} is {text!r}. Set it to HOST:PORT.")
    return host, int(port)


@cache
def meet(place: Place) -> "Store":
    """Connect to the store at which the processes meet. The first one opens it, unless their launcher has."""
    from torch import distributed

    hosts = place.is_host and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return distributed.TCPStore(place.address, place.port, place.size, hosts, _MEETING_TIME, multi_tenant=True)
    except RuntimeError as error:
        console.mute(False)
        raise RunError(
            f"The {place.size} workers could not meet at {place.address}:{place.port}: {first_line(error)}",
            code="lost_contact",
        ) from None


def agree_on_round(store: "Store", place: Place) -> int:
    """Return a number that these workers share, and that no earlier start in the same store had.

    torchrun keeps its store when it starts workers again, and its count of restarts differs between machines.
    """
    deadline = time.monotonic() + _MEETING_TIME.total_seconds()
    joined = store.add("truetune/round", 1) if place.rank == 0 else 0
    ticket = 0
    if joined:
        ticket = store.add(f"truetune/round {joined}/arrivals", 1)
    while time.monotonic() < deadline:
        latest = store.add("truetune/round", 0)
        if latest != joined:
            joined = latest
            ticket = store.add(f"truetune/round {joined}/arrivals", 1)
        if place.rank == 0 and store.add(f"truetune/round {joined}/arrivals", 0) >= place.size:
            store.add(f"truetune/round {joined}/size", place.size)
        if (
            0 < ticket <= store.add(f"truetune/round {joined}/size", 0)
        ):  # an earlier round was full before this one came
            return joined
        time.sleep(0.1)
    console.mute(False)
    raise RunError(f"Not all {place.size} workers came to {place.address}:{place.port}.", code="lost_contact")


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


def claim_device(store: "Store", rank: int, kind: str, card: str | None) -> str | None:
    """Say why this worker cannot use its device: another has that GPU, or another kind of device."""
    first, _, first_kind = store.compare_set("device", "", f"{rank} {kind}").decode().partition(" ")
    if kind != first_kind:
        return f"Worker {first} has a {first_kind} device, and worker {rank} a {kind}. Check their drivers."
    if card is None:
        return None
    owner = int(store.compare_set(f"cards/{card}", "", str(rank)))
    if owner == rank:
        return None
    first, second = sorted([str(owner), str(rank)], key=int)
    return f"Workers {first} and {second} have the same GPU. Start one for each, and leave device out."
