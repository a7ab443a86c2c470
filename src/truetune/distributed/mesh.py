"""Workers on a grid of pipeline stages, data ranks and tensor ranks."""

import atexit
import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from truetune import console
from truetune.distributed.launch import faults
from truetune.distributed.launch.cluster import LOOPBACK, Place, check_devices, find_place, interface_towards
from truetune.distributed.rules import check_layout
from truetune.distributed.world import Axis, Value, World, choose_device
from truetune.errors import Interrupted, RunError, first_line
from truetune.settings import Settings

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "neuron": "neuron"}
_MEETING_TIME = timedelta(minutes=10)
# Ranks wait for each other's tokenising and saving. Deaths are found by `faults.Watch`, not by this.
_PATIENCE = timedelta(hours=6)
_SECONDS_TO_FAIL_ALIKE = 25
_calls = itertools.count()


@dataclass(frozen=True)
class Mesh(World):
    stage: Axis = Axis()
    data: Axis = Axis()
    tensor: Axis = Axis()
    ends: Axis = Axis()  # the first and last stages
    peers: Axis = Axis()  # the ranks of this stage, over gloo
    watch: faults.Watch | None = None
    method: str = ""  # how the data ranks work together

    @property
    def _has_results(self) -> bool:
        return self.tensor.rank == 0 and self.stage.is_last

    def gather_results(self, value: Value) -> list[Value]:
        return [each for (each,) in filter(None, self.gather((value,) if self._has_results else None))]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        values = values.clone() if self._has_results else torch.zeros_like(values)
        distributed.all_reduce(values, group=self.control if values.is_cpu else None)
        return values

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        distributed.all_gather_object(values, value, self.control)
        return values

    def all_reduce_max(self, count: int) -> int:
        value = torch.tensor(count)
        distributed.all_reduce(value, distributed.ReduceOp.MAX, self.control)
        return int(value)

    def agree_in_stage(self, fault: str | None, entangled: bool) -> str | None:
        """Where passes are `entangled` by collectives, a rank that fails alone has left its peers inside one."""
        count = torch.tensor(int(bool(fault)))
        arrival: Any = distributed.all_reduce(count, group=self.peers.group, async_op=True)
        deadline = time.monotonic() + _SECONDS_TO_FAIL_ALIKE
        while fault and entangled and not arrival.is_completed():
            if time.monotonic() > deadline:
                raise RunError(
                    f"The start-up check failed on worker {self.rank} alone: {fault}. Try --fast_paths false."
                )
            time.sleep(0.05)
        arrival.wait()
        found = [fault] * self.peers.size
        if count:
            distributed.all_gather_object(found, fault, self.peers.group)
        return next(filter(None, found), None)

    def explain(self, error: BaseException) -> BaseException:
        if self.watch is None or isinstance(error, Interrupted):  # that is raised by all ranks together
            return error
        return self.watch.blame(error)

    def describe(self) -> str:
        axes = {self.method: self.data, "tensor parallel": self.tensor, "pipeline": self.stage}
        used = [f"{name} {axis.size}" for name, axis in axes.items() if axis.size > 1] or [self.method]
        return f"{self.size} x {super().describe()}: {', '.join(used)}"


def join(settings: Settings) -> World:
    """This process among its peers, for as long as it lives. Its launcher ends them all if one fails."""
    if (place := _place_in_group(settings)) is None:
        return World(choose_device(settings.device))
    with stdout_hidden():
        return _lay_out(settings, place, _open_store(place), None)


@contextmanager
def joined(settings: Settings) -> Iterator[World]:
    """This process among its peers. An error inside the block ends them all, and each raises its first cause."""
    if (place := _place_in_group(settings)) is None:
        yield World(choose_device(settings.device))
        return
    store = _open_store(place)
    watch = faults.Watch(store, place) if place.size > 1 else None
    try:
        with stdout_hidden():
            mesh = _lay_out(settings, place, store, watch)
        try:
            yield mesh
        except Interrupted:  # all ranks stop together, and the main one may have more to write
            mesh.barrier()
            raise
        mesh.barrier()
    except BaseException as error:
        if watch is None or isinstance(error, Interrupted) or (cause := watch.blame(error)) is error:
            raise
        raise cause from (error if os.environ.get("TRUETUNE_DEBUG") else None)
    finally:
        if watch is not None:
            watch.end()


def _place_in_group(settings: Settings) -> Place | None:
    """None where no process group is needed."""
    place = find_place()
    check_layout(settings, place.size if place else 1)
    if not (settings.deepspeed or settings.fsdp_cpu_offload or (place and (place.size > 1 or settings.fsdp))):
        if settings.fsdp:
            console.notice("fsdp has nothing to shard over with one process. Set nproc, or fsdp_cpu_offload.")
        return None
    console.mute(place is not None and place.rank > 0)
    return place or Place()


def _open_store(place: Place) -> Any:
    if place.size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        return distributed.HashStore()
    prefix = faults.store_prefix(next(_calls), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    return distributed.PrefixStore(prefix, _meet(place))


@cache
def _meet(place: Place) -> Any:
    hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return distributed.TCPStore(place.address, place.port, place.size, hosts, _MEETING_TIME, multi_tenant=True)
    except RuntimeError as error:
        console.mute(False)
        raise RunError(
            f"The {place.size} workers could not meet at {place.address}:{place.port}: {first_line(error)}"
        ) from None


def _lay_out(settings: Settings, place: Place, store: Any, watch: faults.Watch | None) -> Mesh:
    asked = "cpu" if settings.device is None and not torch.cuda.is_available() else settings.device
    device = choose_device(asked, place.local_rank)
    if interface := interface_towards(place.address):  # gloo goes by the host's name, which often means loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not distributed.is_initialized():  # it outlives the run, since DeepSpeed and FSDP2 remember it
        backend = _BACKENDS[device.type]
        distributed.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_PATIENCE)
        if place.size == 1 or device.type == "cpu":  # NCCL would wait here for a peer that has died
            atexit.register(_leave)
    # Tensor ranks talk most, so they are neighbours; stages talk least, so they span the machines.
    grid = torch.arange(place.size).view(settings.pipeline_parallel_size, -1, settings.tensor_parallel_size)
    stage, data, tensor = (_axis(grid, dim, place.rank, always=dim == 1) for dim in range(3))
    ends = _axis(grid[[0, -1]], 0, place.rank) if stage.size > 2 else stage
    control = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    method = "DeepSpeed" if settings.deepspeed else "FSDP2" if settings.fsdp else "data parallel"
    peers = _axis(grid.flatten(1), 1, place.rank, always=True, backend="gloo")
    axes = stage, data, tensor, ends, peers
    mesh = Mesh(device, place.rank, place.size, data.rank, data.size, control, *axes, watch, method)
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    check_devices(mesh.gather((device.type, card)))
    if device.type == "cuda":  # NCCL takes its buffers on first use, and torch's cache may leave no room by then
        for axis in (stage, data, tensor, ends):
            if axis.size > 1:
                distributed.all_reduce(torch.zeros(1, device=device), group=axis.group)
    return mesh


def _axis(grid: Tensor, dim: int, rank: int, always: bool = False, backend: str | None = None) -> Axis:
    found = Axis(0, (rank,))
    if grid.shape[dim] > 1 or always:
        for members in grid.movedim(dim, -1).flatten(0, -2).tolist():
            group = distributed.new_group(members, _PATIENCE, backend)  # every rank takes part in making each one
            if rank in members:
                found = Axis(members.index(rank), tuple(members), group)
    return found


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def stdout_hidden() -> Iterator[None]:
    """Some builds of gloo announce each group on stdout, which is for results."""
    sys.stdout.flush()
    kept, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)
