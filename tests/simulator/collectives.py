"""NCCL's place: gloo between real processes, or else peers that are imagined, and do as this rank does."""

import pickle
from types import SimpleNamespace

import torch
from torch import distributed
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

_native = torch.ops.simulator
_library = torch.library.Library("c10d", "IMPL")
_KINDS = {
    "reduced": ("allreduce_", "reduce_scatter_", "_reduce_scatter_base_"),
    "gathered": ("allgather_", "_allgather_base_"),
    "traded": ("alltoall_base_", "broadcast_", "send", "recv_"),
}
_backend = ["gloo"]


def install():
    for kind, names in _KINDS.items():
        for name in names:
            _library.impl(name, _on_host(getattr(torch.ops.c10d, name).default, kind), "CUDA", allow_override=True)
    distributed.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP times itself with CUDA events
    new_group = distributed_c10d._new_process_group_helper

    def new_group_without_nccl(size, rank, ranks, backend, *arguments, **keywords):
        return new_group(size, rank, ranks, distributed.Backend(_backend[0]), *arguments, **keywords)

    distributed_c10d._new_process_group_helper = new_group_without_nccl


def imagine_peers():
    """Make this process rank 0 of groups whose other ranks do not exist. Their objects are copies of its own."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    def all_gather_object(found, own, group=None):
        _native.count("objects gathered", len(found))
        for rank in range(len(found)):
            theirs = pickle.dumps(own).replace(card_identity(0).encode(), card_identity(rank).encode())
            found[rank] = pickle.loads(theirs)

    def all_reduce(*arguments, async_op=False, **options):
        unfinished_all_reduce(*arguments, **options)
        if not async_op:
            return None
        future = torch.futures.Future()
        future.set_result([arguments[0]])
        return SimpleNamespace(is_completed=lambda: True, wait=lambda *limit: True, get_future=lambda: future)

    def all_to_all_single(found, own, *arguments):
        """The fake backend leaves `found` unwritten, and ranks tell each other in this way how much will come."""
        unwritten_all_to_all(found, own, *arguments)
        if not own.is_floating_point():
            found.copy_(own)

    unwritten_all_to_all = distributed.all_to_all_single
    distributed.all_to_all_single = all_to_all_single
    unfinished_all_reduce = distributed.all_reduce  # the fake backend's work never says that it is done
    distributed.all_reduce = all_reduce
    _backend[0] = "fake"
    distributed.ProcessGroup.set_timeout = lambda group, timeout: None
    distributed.all_gather_object = all_gather_object
    distributed.TCPStore = lambda *arguments, **keywords: distributed.HashStore()


def card_identity(index):
    return f"GPU-{index:04}"


def _on_host(operator, kind):
    def run(*arguments):
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        if not all(tensor.is_cuda for tensor in tensors):
            raise RuntimeError(f"{operator} got tensors of the host and of a GPU")
        first = [each for each in tree_leaves(arguments[0]) if isinstance(each, torch.Tensor)]
        whole = max(sum(tensor.nbytes for tensor in first), *(tensor.nbytes for tensor in tensors))
        _native.count(f"bytes {kind}", whole)
        _native.count(f"bytes of {operator.__name__.partition('.')[0]}", whole)
        _native.count("collectives", 1)

        is_left_out = any(map(_native.is_left_out, tensors))
        stand_ins = {}

        def stand_in(tensor):
            other = torch.empty_like(tensor, device="meta") if is_left_out else _native.on_host(tensor.detach())
            stand_ins[id(other)] = (other, tensor)
            return other

        with torch.no_grad():
            on_cpu = torch.DispatchKeySet(torch.DispatchKey.CPU)
            result = operator.redispatch(on_cpu, *tree_map_only(torch.Tensor, stand_in, arguments))
        return tree_map_only(torch.Tensor, lambda other: stand_ins[id(other)][1], result)

    return run
