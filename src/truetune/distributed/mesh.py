"""Workers on a named `DeviceMesh`: pipeline stages, data and context ranks, and tensor ranks."""

import atexit
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import init_device_mesh

from truetune import console
from truetune.compat import stdout_hidden
from truetune.config import Settings
from truetune.config.resolved import resolve
from truetune.distributed.collectives import all_to_all
from truetune.distributed.launch import faults
from truetune.distributed.launch.cluster import LOOPBACK, Place, check_devices, find_place, interface_towards
from truetune.distributed.rules import ParallelConfig, check_layout
from truetune.distributed.world import Axis, Value, World, choose_device
from truetune.errors import Interrupted, RunError, first_line

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "neuron": "neuron"}
_MEETING_TIME = timedelta(minutes=10)
_DIMENSIONS = {"stage": "pp", "data": "dp", "tensor": "tp"}
# For a collective; at a barrier, since any rank last made progress. Deaths are found by `faults.Watch`, not by this.
_PATIENCE = timedelta(hours=6)
_SECONDS_TO_FAIL_ALIKE = 25
_calls = itertools.count()


@dataclass(frozen=True)
class Mesh(World):
    device_mesh: Any = None
    expert_mesh: Any = None  # the same ranks, with the data ranks split into "dp" and "ep"
    watch: faults.Watch | None = None
    config: ParallelConfig = ParallelConfig()
    stage: Axis = Axis()
    data: Axis = Axis()  # the ranks whose gradients add up, so the context ranks too
    tensor: Axis = Axis()
    context: Axis = Axis()
    expert: Axis = Axis()
    expert_data: Axis = Axis()  # the ranks that have the same experts
    ends: Axis = Axis()  # the first and last stages
    peers: Axis = Axis()  # the ranks of this stage, over gloo

    @property
    def _has_results(self) -> bool:
        return self.tensor.rank == self.context.rank == 0 and self.stage.is_last

    def barrier(self) -> None:
        if self.watch is not None:
            self.watch.wait_for_all(_PATIENCE)
        super().barrier()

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

    def agree_in_stage(self, fault: str | None, collective: bool) -> str | None:
        """Where passes are `collective`, a rank that fails alone has left its peers inside a collective."""
        count = torch.tensor(int(bool(fault)))
        arrival: Any = distributed.all_reduce(count, group=self.peers.group, async_op=True)
        deadline = time.monotonic() + _SECONDS_TO_FAIL_ALIKE
        while fault and collective and not arrival.is_completed():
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
        method = "DeepSpeed" if self.config.deepspeed else "FSDP2" if self.config.fsdp else "data parallel"
        sizes = {
            method: self.data.size if self.config.fsdp else self.data_size,
            "context parallel": self.context.size,
            "expert parallel": self.expert.size,
            "tensor parallel": self.tensor.size,
            "pipeline": self.stage.size,
        }
        used = [f"{name} {size}" for name, size in sizes.items() if size > 1] or [method]
        return f"{self.size} x {super().describe()}: {', '.join(used)}"


def join(settings: Settings) -> World:
    """This process among its peers, for as long as it lives. Its launcher ends them all if one fails."""
    if (place := _place_in_group(settings)) is None:
        return World(choose_device(settings.device))
    with stdout_hidden():
        return _init_mesh(resolve(ParallelConfig, settings), place, _open_store(place), None)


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
            mesh = _init_mesh(resolve(ParallelConfig, settings), place, store, watch)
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


def _init_mesh(config: ParallelConfig, place: Place, store: Any, watch: faults.Watch | None) -> Mesh:
    device = choose_device(config.device, place.local_rank, mps=False)
    if interface := interface_towards(place.address):  # gloo goes by the host's name, which often means loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not distributed.is_initialized():  # it outlives the run, since DeepSpeed and FSDP2 remember it
        backend = _BACKENDS[device.type]
        distributed.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_PATIENCE)
        if place.size == 1 or device.type == "cpu":  # NCCL would wait here for a peer that has died
            atexit.register(_leave)
    # Tensor ranks talk most, so they are neighbours; stages talk least, so they span the machines.
    stages, data_size = config.pipeline_parallel_size, place.size // config.group_size

    def mesh_of(**data_dims: int) -> Any:
        sizes = {"pp": stages, **data_dims, "tp": config.tensor_parallel_size}
        return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    device_mesh = mesh_of(dp=data_size * config.context_parallel_size)
    axes = {name: _axis(device_mesh.get_group(dim)) for name, dim in _DIMENSIONS.items()}
    axes["ends"] = axes["stage"]
    if stages > 2:
        pairs = device_mesh.mesh[[0, -1]].flatten(1).T.tolist()
        axes["ends"] = _axis(distributed.new_subgroups_by_enumeration(pairs)[0])
    if config.context_parallel_size > 1:
        axes["context"] = _axis(mesh_of(dp=data_size, cp=config.context_parallel_size).get_group("cp"))
    expert_mesh = None
    if config.expert_parallel_size > 1:
        expert_mesh = mesh_of(dp=axes["data"].size // config.expert_parallel_size, ep=config.expert_parallel_size)
        axes |= {"expert": _axis(expert_mesh.get_group("ep")), "expert_data": _axis(expert_mesh.get_group("dp"))}
    axes["peers"] = _axis(distributed.new_subgroups(place.size // stages, backend="gloo")[0])
    control = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    data_rank = axes["data"].rank // config.context_parallel_size
    mesh = Mesh(
        device, place.rank, place.size, data_rank, data_size, control, device_mesh, expert_mesh, watch, config, **axes
    )
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    check_devices(mesh.gather((device.type, card)))
    _open_communicators(mesh)
    return mesh


def _open_communicators(mesh: Mesh) -> None:
    """NCCL takes its buffers on a group's first use, and by then torch's cache may have left no room."""
    everyone = Axis(mesh.rank, tuple(range(mesh.size)), distributed.group.WORLD)
    for axis in (everyone, mesh.stage, mesh.data, mesh.tensor, mesh.ends, mesh.context, mesh.expert, mesh.expert_data):
        if axis.size > 1:
            distributed.all_reduce(torch.zeros(1, device=mesh.device), group=axis.group)
    for axis in (mesh.context, mesh.expert):
        if axis.size > 1:  # these connect each pair of ranks
            all_to_all(torch.zeros(axis.size, device=mesh.device), [1] * axis.size, [1] * axis.size, axis)


def _axis(group: Any) -> Axis:
    if group is None:  # this rank is in none
        return Axis()
    group.set_timeout(_PATIENCE)
    return Axis(group.rank(), tuple(distributed.get_process_group_ranks(group)), group)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
