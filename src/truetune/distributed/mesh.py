"""Workers on a grid: pipeline stages, data and context ranks, and tensor ranks.

A rank makes only the process groups that it is in. `init_device_mesh` would have it walk through everyone's.
"""

import atexit
import itertools
import os
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh

from truetune import console
from truetune.compat import stdout_hidden
from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.collectives import all_to_all
from truetune.distributed.deepspeed_config import check_agrees
from truetune.distributed.launch import failures
from truetune.distributed.launch.cluster import (
    LOOPBACK,
    Place,
    agree_on_round,
    claim_device,
    find_place,
    interface_towards,
    meet,
)
from truetune.distributed.rules import check_layout, group_size
from truetune.distributed.world import Axis, Value, World, choose_device
from truetune.errors import InputError, Interrupted, RunError, gpu_faults_explained
from truetune.notices import notice

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", "neuron": "neuron"}
# For a collective; at a barrier, since any rank last made progress. `failures.Watch` finds deaths and stalls sooner.
_PATIENCE = timedelta(hours=6)
_SECONDS_TO_FAIL_ALIKE = 25
_calls = itertools.count()
# A process's runs share their groups, since each holds threads, sockets and NCCL's buffers. None can be destroyed:
# torch would give its name, and with it its addresses in the store, to a later one.
_groups: dict[Hashable, ProcessGroup] = {}


class Sharding(NamedTuple):
    """The ranks that FSDP2 divides some weights among, and those that hold the same shards."""

    shard: Axis = Axis()
    replica: Axis = Axis()
    device_mesh: Any = None  # the DeviceMesh of both


@dataclass(frozen=True)
class Mesh(World):
    """This process among several. Each axis is its process group along one dimension of the layout."""

    watch: failures.Watch | None = None
    config: LayoutSettings = LayoutSettings()
    stage: Axis = Axis()
    data: Axis = Axis()  # the ranks whose gradients add up, so the context ranks too
    tensor: Axis = Axis()
    context: Axis = Axis()
    ends: Axis = Axis()  # the first and last stages
    peers: Axis = Axis()  # the ranks of this stage, over gloo
    # `in_layout` makes these, since the planner may choose them once the workers have met.
    sharding: Sharding = Sharding()
    expert: Axis = Axis()
    expert_sharding: Sharding = Sharding()  # among the ranks that have the same experts
    _made: dict[tuple[int, int], "Mesh"] = field(default_factory=dict, compare=False, repr=False)

    def in_layout(self, layout: LayoutSettings) -> "Mesh":
        """Return this mesh with the groups that one model's sharding needs. Every rank calls this."""
        if not layout.fsdp:
            return replace(self, config=layout)
        sizes = layout.fsdp_shard_size or self.data.size, layout.expert_parallel_size
        if sizes not in self._made:
            self._made[sizes] = self._sharded(*sizes)
        return replace(self._made[sizes], config=layout)

    def _sharded(self, shard_size: int, expert_size: int) -> "Mesh":
        """A shard's ranks are neighbours, so that weights are gathered within a machine."""
        grid = torch.tensor(self.data.members).view(-1, shard_size)
        if shard_size == self.data.size:
            sharding = self._sharding(grid, self.data, Axis(0, (self.rank,)))
        else:
            sharding = self._sharding(grid, _own_axis("shard", grid, 1), _own_axis("replica", grid, 0))
        mesh = replace(self, sharding=sharding)
        axes = {"shard": sharding.shard, "replica": sharding.replica}
        if expert_size > 1:
            grid = grid.view(len(grid), -1, expert_size)
            expert = _own_axis("expert", grid, 2)
            same_experts = grid[:, :, expert.rank]
            expert_shard = _own_axis("expert shard", same_experts, 1)
            expert_sharding = self._sharding(same_experts, expert_shard, sharding.replica)
            mesh = replace(mesh, expert=expert, expert_sharding=expert_sharding)
            axes |= {"expert": expert, "expert shard": expert_sharding.shard}
        self.open_groups({f"{name} of {shard_size}/{expert_size}": axis for name, axis in axes.items()})
        self.connect_pairs(mesh.expert)
        return mesh

    def _sharding(self, grid: Tensor, shard: Axis, replica: Axis) -> Sharding:
        groups: list[Any] = [replica.group, shard.group]
        if replica.size == 1:
            device_mesh = DeviceMesh.from_group(groups[1], self.device.type, mesh_dim_names=("shard",))
        else:
            device_mesh = DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=("replica", "shard"))
        return Sharding(shard, replica, device_mesh)

    def open_groups(self, axes: dict[str, Axis], followed: bool = True) -> None:
        """NCCL takes its buffers on a group's first use, and by then torch's cache may have left no room."""
        for name, axis in axes.items():
            if axis.size == 1 or axis.group is None:
                continue
            distributed.all_reduce(torch.zeros(1, device=self.device), group=axis.group)
            if followed and self.watch is not None:
                self.watch.stalls.follow(f"{name} {axis.members[0]}", axis.group)

    def connect_pairs(self, axis: Axis) -> None:
        """An all-to-all connects each pair of ranks, with buffers of its own."""
        if axis.size > 1:
            all_to_all(torch.zeros(axis.size, device=self.device), [1] * axis.size, [1] * axis.size, axis)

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
        if self._has_results:
            values = values.clone()
        else:
            values = torch.zeros_like(values)
        distributed.all_reduce(values, group=self.control if values.is_cpu else None)
        return values

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        distributed.all_gather_object(values, value, self.control)
        return values

    def broadcast(self, value: Value, source: int = 0) -> Value:
        values = [value]
        distributed.broadcast_object_list(values, source, self.control)
        return values[0]

    def all_reduce_max(self, count: int) -> int:
        value = torch.tensor(count)
        distributed.all_reduce(value, distributed.ReduceOp.MAX, self.control)
        return int(value)

    def agree_in_stage(self, problem: str | None, collective: bool) -> str | None:
        """Return the first problem that a rank of this stage found in the start-up check.

        Where passes are `collective`, a rank that fails alone has left its peers inside one, and cannot wait for them.
        """
        first = torch.tensor(self.rank if problem else self.size)
        arrival = distributed.all_reduce(first, distributed.ReduceOp.MIN, self.peers.group, async_op=True)
        assert arrival is not None
        deadline = time.monotonic() + _SECONDS_TO_FAIL_ALIKE
        while problem and collective and not arrival.is_completed():
            if time.monotonic() > deadline:
                text = f"The start-up check failed on worker {self.rank} alone: {problem}."
                raise RunError(text, remedy="Try `fast_paths=false`.")
            time.sleep(0.05)
        arrival.wait()
        if first == self.size:
            return None
        found = [problem]
        distributed.broadcast_object_list(found, int(first), self.peers.group)
        return found[0]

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
            method: self.sharding.shard.size if self.config.fsdp else self.data_size,
            "replicas": self.sharding.replica.size,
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
    failures.say_history()
    if place is None:
        with gpu_faults_explained():
            yield World(choose_device(config.layout.device))
        return
    store = _open_store(place)
    watch = None
    if place.size > 1:
        watch = failures.Watch(store, place, config.layout.seconds_stalled)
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
        _groups.clear()  # some rank may have left a collective unfinished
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
    store = meet(place)
    attempt = os.environ.get(failures.LAUNCHED, "0")
    if failures.LAUNCHED not in os.environ and (place.meets_outside or "TORCHELASTIC_RUN_ID" in os.environ):
        attempt = str(agree_on_round(store, place))
    return distributed.PrefixStore(failures.store_prefix(next(_calls), attempt), store)


def _init_mesh(layout: LayoutSettings, place: Place, store: Store, watch: failures.Watch | None) -> Mesh:
    device = choose_device(layout.device, place.local_rank, mps=False)
    _init_process_group(device, place, store)
    data_size = place.size // group_size(layout)
    # Tensor ranks talk most, so they are neighbours; stages talk least, so they span the machines.
    stages = layout.pipeline_parallel_size
    grid = torch.arange(place.size).view(stages, -1, layout.tensor_parallel_size)
    stage = _own_axis("stage", grid, 0)
    data = _own_axis("data", grid, 1)
    ends = stage
    if stages > 2:
        is_end = stage.rank == 0 or stage.is_last
        ends = _axis(f"ends of {stages}", [stage.members[0], stage.members[-1]] if is_end else [place.rank])
    context = Axis()
    if layout.context_parallel_size > 1:
        context = _own_axis("context", torch.tensor(data.members).view(data_size, -1), 1)
    mesh = Mesh(
        device=device,
        rank=place.rank,
        size=place.size,
        data_rank=data.rank // layout.context_parallel_size,
        data_size=data_size,
        machine_size=place.local_size,
        control=_control_group(),
        watch=watch,
        config=layout,
        stage=stage,
        data=data,
        tensor=_own_axis("tensor", grid, 2),
        context=context,
        ends=ends,
        peers=_own_axis("peers", grid.flatten(1), 1, backend="gloo"),
    )
    card = None
    if device.type == "cuda":
        card = str(torch.cuda.get_device_properties(device).uuid)
    problem = mesh.agree(claim_device(store, place.rank, device.type, card))
    if problem:
        raise InputError(problem)
    everyone = Axis(place.rank, tuple(range(place.size)), distributed.group.WORLD)
    mesh.open_groups({"world": everyone, "data": data, "tensor": mesh.tensor, "context": context})
    mesh.open_groups({"stage": stage, "ends": ends}, followed=False)  # stages send and receive, each at its own pace
    mesh.connect_pairs(context)
    if watch is not None:
        watch.stalls.follow("control", mesh.control)
        watch.stalls.follow(f"peers {mesh.peers.members[0]}", mesh.peers.group)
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


def _control_group() -> ProcessGroup:
    key = (distributed.group.WORLD, "control")
    if key not in _groups:
        _groups[key] = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    return _groups[key]


def _own_axis(name: str, grid: Tensor, dim: int, backend: str | None = None) -> Axis:
    """Return the group of the ranks that lie along one dimension of the grid with this one."""
    lines = grid.movedim(dim, -1).reshape(-1, grid.shape[dim])
    (members,) = lines[(lines == distributed.get_rank()).any(1)].tolist()
    return _axis(name, members, backend)


def _axis(name: str, members: list[int], backend: str | None = None) -> Axis:
    """torch names such a group by its members and the count of groups so far, so all ranks must make as many."""
    key = (distributed.group.WORLD, name, *members)
    if key not in _groups:
        _groups[key] = distributed.new_group(members, _PATIENCE, backend, use_local_synchronization=True)
    return Axis(members.index(distributed.get_rank()), tuple(members), _groups[key])


def _leave() -> None:
    _groups.clear()
    if distributed.is_initialized():
        distributed.destroy_process_group()
