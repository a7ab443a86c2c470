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
from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from truetune import console
from truetune.compat import stdout_hidden
from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.collectives import all_to_all
from truetune.distributed.deepspeed_config import check_agrees
from truetune.distributed.launch import failures
from truetune.distributed.launch.cluster import LOOPBACK, Place, check_devices, find_place, interface_towards
from truetune.distributed.rules import check_layout, group_size
from truetune.distributed.world import Axis, Value, World, choose_device
from truetune.errors import Interrupted, RunError, first_line, gpu_faults_explained
from truetune.notices import notice

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "neuron": "neuron"}
_MEETING_TIME = timedelta(minutes=10)
_DIMENSIONS = {"stage": "pp", "data": "dp", "tensor": "tp"}
# For a collective; at a barrier, since any rank last made progress. Deaths are found by `failures.Watch`, not by this.
_PATIENCE = timedelta(hours=6)
_SECONDS_TO_FAIL_ALIKE = 25
_calls = itertools.count()


@dataclass(frozen=True)
class Mesh(World):
    """This process among several. Each axis is its process group along one dimension of the layout."""

    device_mesh: Any = None  # a DeviceMesh
    expert_mesh: Any = None  # the same ranks, with the data ranks split into "dp" and "ep"
    watch: failures.Watch | None = None
    config: LayoutSettings = LayoutSettings()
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
        """Whether this is the rank that computes its data rank's loss."""
        return self.tensor.rank == 0 and self.context.rank == 0 and self.stage.is_last

    def barrier(self) -> None:
        if self.watch is not None:
            self.watch.wait_for_all(_PATIENCE)
        super().barrier()

    def gather_results(self, value: Value) -> list[Value]:
        shares = self.gather([value] if self._has_results else [])
        return [each for share in shares for each in share]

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

    def agree_in_stage(self, problem: str | None, collective: bool) -> str | None:
        """Return the first problem that a rank of this stage found in the start-up check.

        Where passes are `collective`, a rank that fails alone has left its peers inside one, and cannot wait for them.
        """
        count = torch.tensor(int(bool(problem)))
        arrival = distributed.all_reduce(count, group=self.peers.group, async_op=True)
        assert arrival is not None
        deadline = time.monotonic() + _SECONDS_TO_FAIL_ALIKE
        while problem and collective and not arrival.is_completed():
            if time.monotonic() > deadline:
                text = f"The start-up check failed on worker {self.rank} alone: {problem}."
                raise RunError(text, remedy="Try `fast_paths=false`.")
            time.sleep(0.05)
        arrival.wait()
        if not count:
            return None
        found = [problem] * self.peers.size
        distributed.all_gather_object(found, problem, self.peers.group)
        return next(filter(None, found))

    def explain(self, error: BaseException) -> BaseException:
        if self.watch is None or isinstance(error, Interrupted):  # that is raised by all ranks together
            return error
        return self.watch.blame(error)

    def describe(self) -> str:
        if self.config.deepspeed:
            method = "DeepSpeed"
        elif self.config.fsdp:
            method = "FSDP2"
        else:
            method = "data parallel"
        sizes = {
            method: self.data.size if self.config.fsdp else self.data_size,
            "context parallel": self.context.size,
            "expert parallel": self.expert.size,
            "tensor parallel": self.tensor.size,
            "pipeline": self.stage.size,
        }
        used = [f"{name} {size}" for name, size in sizes.items() if size > 1] or [method]
        return f"{self.size} x {super().describe()}: {', '.join(used)}"


def join(config: RunConfig) -> World:
    """Place this process among its peers, for as long as it lives. Its launcher ends them all if one fails."""
    place = _place_in_group(config)
    if place is None:
        return World(choose_device(config.layout.device))
    with stdout_hidden():
        return _init_mesh(config.layout, place, _open_store(place), None)


@contextmanager
def joined(config: RunConfig) -> Iterator[World]:
    """Place this process among its peers. An error inside the block ends them all, and each raises the first cause."""
    place = _place_in_group(config)
    if place is None:
        with gpu_faults_explained():
            yield World(choose_device(config.layout.device))
        return
    store = _open_store(place)
    watch = failures.Watch(store, place) if place.size > 1 else None
    try:
        with stdout_hidden():
            mesh = _init_mesh(config.layout, place, store, watch)
        try:
            yield mesh
        except Interrupted:  # all ranks stop together, and the main one may have more to write
            mesh.barrier()
            raise
        mesh.barrier()
    except BaseException as error:
        if watch is None or isinstance(error, Interrupted):
            raise
        cause = watch.blame(error)
        if cause is error:
            raise
        raise cause from (error if os.environ.get("TRUETUNE_DEBUG") else None)
    finally:
        if watch is not None:
            watch.end()


def _place_in_group(config: RunConfig) -> Place | None:
    """Return None where no process group is needed."""
    layout = config.layout
    place = find_place()
    processes = place.size if place else 1
    check_layout(config, processes)
    if layout.deepspeed:
        check_agrees(config, processes)  # while the batch settings are as the user gave them
    if processes > 1 or layout.deepspeed or layout.fsdp_cpu_offload or (place and layout.fsdp):
        place = place or Place()
        console.mute(place.rank > 0)
        return place
    if layout.fsdp:
        text = "fsdp has nothing to shard over with one process."
        notice("settings_unused", text, settings=["fsdp"], remedy="Set `nproc`, or `fsdp_cpu_offload=true`.")
    return None


def _open_store(place: Place) -> Store:
    if place.size == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK)
        return distributed.HashStore()
    prefix = failures.store_prefix(next(_calls), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    return distributed.PrefixStore(prefix, _meet(place))


@cache
def _meet(place: Place) -> Store:
    hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return distributed.TCPStore(place.address, place.port, place.size, hosts, _MEETING_TIME, multi_tenant=True)
    except RuntimeError as error:
        console.mute(False)
        raise RunError(
            f"The {place.size} workers could not meet at {place.address}:{place.port}: {first_line(error)}"
        ) from None


def _init_mesh(layout: LayoutSettings, place: Place, store: Store, watch: failures.Watch | None) -> Mesh:
    device = choose_device(layout.device, place.local_rank, mps=False)
    _init_process_group(device, place, store)
    stages = layout.pipeline_parallel_size
    context_size = layout.context_parallel_size
    expert_size = layout.expert_parallel_size
    data_size = place.size // group_size(layout)

    def mesh_of(**data_dims: int) -> DeviceMesh:
        # Tensor ranks talk most, so they are neighbours; stages talk least, so they span the machines.
        sizes = {"pp": stages, **data_dims, "tp": layout.tensor_parallel_size}
        return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

    device_mesh = mesh_of(dp=data_size * context_size)
    axes = {name: _axis(device_mesh.get_group(dim)) for name, dim in _DIMENSIONS.items()}
    axes["ends"] = axes["stage"]
    if stages > 2:
        pairs = device_mesh.mesh[[0, -1]].flatten(1).T.tolist()
        axes["ends"] = _axis(distributed.new_subgroups_by_enumeration(pairs)[0])
    if context_size > 1:
        axes["context"] = _axis(mesh_of(dp=data_size, cp=context_size).get_group("cp"))
    expert_mesh = None
    if expert_size > 1:
        expert_mesh = mesh_of(dp=axes["data"].size // expert_size, ep=expert_size)
        axes["expert"] = _axis(expert_mesh.get_group("ep"))
        axes["expert_data"] = _axis(expert_mesh.get_group("dp"))
    axes["peers"] = _axis(distributed.new_subgroups(place.size // stages, backend="gloo")[0])
    mesh = Mesh(
        device=device,
        rank=place.rank,
        size=place.size,
        data_rank=axes["data"].rank // context_size,
        data_size=data_size,
        control=distributed.new_group(backend="gloo", timeout=_PATIENCE),
        device_mesh=device_mesh,
        expert_mesh=expert_mesh,
        watch=watch,
        config=layout,
        **axes,
    )
    if watch is not None:
        watch.stalls.groups = _followed_groups(mesh)
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    check_devices(mesh.gather((device.type, card)))
    _open_communicators(mesh)
    return mesh


def _init_process_group(device: torch.device, place: Place, store: Store) -> None:
    """The group outlives the run, since DeepSpeed and FSDP2 remember it."""
    interface = interface_towards(place.address)
    if interface:  # gloo goes by the host's name, which often means loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if distributed.is_initialized():
        return
    backend = _BACKENDS[device.type]
    distributed.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=_PATIENCE)
    if place.size == 1 or device.type == "cpu":  # NCCL would wait here for a peer that has died
        atexit.register(_leave)


def _followed_groups(mesh: Mesh) -> dict[str, ProcessGroup]:
    """Name the groups whose members all start the same collectives. Stages send and receive, each at its own pace."""
    groups = {"control": mesh.control, "world": distributed.group.WORLD}
    for name in "data", "tensor", "context", "expert", "expert_data", "peers":
        axis: Axis = getattr(mesh, name)
        groups[f"{name} {axis.members[0]}"] = axis.group
    return {name: group for name, group in groups.items() if group is not None}


def _open_communicators(mesh: Mesh) -> None:
    """NCCL takes its buffers on a group's first use, and by then torch's cache may have left no room."""
    everyone = Axis(mesh.rank, tuple(range(mesh.size)), distributed.group.WORLD)
    for axis in (everyone, mesh.stage, mesh.data, mesh.tensor, mesh.ends, mesh.context, mesh.expert, mesh.expert_data):
        if axis.size > 1:
            distributed.all_reduce(torch.zeros(1, device=mesh.device), group=axis.group)
    for axis in (mesh.context, mesh.expert):
        if axis.size > 1:  # these connect each pair of ranks
            all_to_all(torch.zeros(axis.size, device=mesh.device), [1] * axis.size, [1] * axis.size, axis)


def _axis(group: ProcessGroup | None) -> Axis:
    if group is None:  # this rank is in none
        return Axis()
    group.set_timeout(_PATIENCE)
    return Axis(group.rank(), tuple(distributed.get_process_group_ranks(group)), group)


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
