"""Trained weights and optimizer state on torch.distributed.checkpoint, by name and place in the whole model.

Each rank writes the blocks that it holds and reads those that it wants, so any layout resumes any other.
Importing this module is slow; leave it until a checkpoint is needed.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from truetune.distributed.shards import ShardedParameter, ShardSpec, local
from truetune.distributed.world import World
from truetune.errors import InputError, first_line

_WEIGHT = "weight"  # a key is `parameter name/weight`, or `parameter name/the optimizer's key`


def save_state(
    folder: Path, trained: Sequence[ShardedParameter], optimizer: torch.optim.Optimizer, world: World
) -> None:
    blocks = _Blocks()
    for shard in trained:
        for key, value in ({_WEIGHT: shard.parameter} | optimizer.state.get(shard.parameter, {})).items():
            blocks.add(shard, key, value if isinstance(value, Tensor) else torch.tensor(value))
    with _plain_errors():
        dcp.save({}, storage_writer=dcp.FileSystemWriter(folder), planner=_Saver(blocks), **_ranks(world))


def load_state(
    folder: Path, trained: Sequence[ShardedParameter], optimizer: torch.optim.Optimizer, world: World
) -> None:
    stored: dict[str, dict[str, Any]] = defaultdict(dict)
    with _plain_errors():
        for full_key, entry in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items():
            name, _, key = full_key.rpartition("/")
            stored[name][key] = entry
    blocks = _Blocks()
    optimizer.state.clear()
    for shard in trained:
        entries = stored[shard.name]
        if _WEIGHT not in entries or tuple(entries.pop(_WEIGHT).size) != shard.spec.shape:
            raise RuntimeError(f"it has no {shard.name} of shape {list(shard.spec.shape)}")
        _check_same_kind(folder, entries, optimizer)
        state = {key: _blank(shard, entry, optimizer) for key, entry in entries.items()}
        for key, value in ({_WEIGHT: shard.parameter} | state).items():
            blocks.add(shard, key, value)
        if state:
            optimizer.state[shard.parameter] = state
    with _plain_errors():
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_Loader(blocks), **_ranks(world))
    for state in optimizer.state.values():
        if "step" in state and not state["step"].is_floating_point():
            state["step"] = int(state["step"])  # as bitsandbytes counts


def _blank(shard: ShardedParameter, entry: Any, optimizer: Any) -> Tensor:
    dtype, parameter = entry.properties.dtype, shard.parameter
    if tuple(entry.size) != shard.spec.shape:
        on_host = not entry.size and not (optimizer.defaults.get("fused") or getattr(optimizer, "_fused", None))
        return torch.empty(entry.size, dtype=dtype, device="cpu" if on_host else local(parameter).device)
    if hasattr(optimizer, "get_state_buffer"):  # bitsandbytes may page it
        return optimizer.get_state_buffer(parameter, dtype=dtype)
    return torch.empty_like(parameter, dtype=dtype)


def _check_same_kind(folder: Path, entries: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
    if entries and ("state1" in entries) != type(optimizer).__module__.startswith("bitsandbytes"):
        raise InputError(
            f"{folder} holds the state of {'a bitsandbytes' if 'state1' in entries else 'a torch'} optimizer, and this "
            "layout uses the other kind. bitsandbytes runs without fsdp and tensor parallel. Resume as the run began."
        )


def _ranks(world: World) -> dict[str, Any]:
    return {"process_group": world.control, "no_dist": world.control is None}


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # not an `Exception`; it holds each failed rank's own
        cause, _ = next(iter(error.failures.values()))
        raise RuntimeError(first_line(cause)) from None
    except (pickle.UnpicklingError, EOFError, AttributeError) as error:
        raise RuntimeError(first_line(error)) from None


class _Blocks:
    """Views of this rank's tensors, by key and by their corner in the whole tensor."""

    def __init__(self) -> None:
        self.views: dict[MetadataIndex, Tensor] = {}
        self.shapes: dict[str, torch.Size] = {}

    def add(self, shard: ShardedParameter, key: str, value: Tensor) -> None:
        name, data = f"{shard.name}/{key}", local(value)
        spec = shard.spec if value.shape == shard.parameter.shape else ShardSpec.whole(value.shape)
        self.shapes[name] = torch.Size(spec.shape)
        for outer, inner in spec.blocks():
            self.views[MetadataIndex(name, [part.start for part in outer])] = data[inner]

    def chunks(self) -> Iterator[tuple[MetadataIndex, dcp.ChunkStorageMetadata]]:
        for index, view in self.views.items():
            yield index, dcp.ChunkStorageMetadata(torch.Size(index.offset or ()), view.shape)


class _Saver(dcp.DefaultSavePlanner):
    """Where several ranks hold a block, the default plan has one of them write it."""

    def __init__(self, blocks: _Blocks) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.blocks = blocks

    def create_local_plan(self) -> dcp.SavePlan:
        def item(index: MetadataIndex, chunk: dcp.ChunkStorageMetadata) -> dcp.WriteItem:
            properties = TensorProperties(dtype=self.blocks.views[index].dtype)
            data = TensorWriteData(chunk, properties, self.blocks.shapes[index.fqn])
            return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        self.plan = dcp.SavePlan([item(*found) for found in self.blocks.chunks()])
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self.blocks.views[index]


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, blocks: _Blocks) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.blocks = blocks

    def create_local_plan(self) -> dcp.LoadPlan:
        stored: Any = self.metadata.state_dict_metadata if self.metadata else {}
        wanted = self.blocks.chunks()
        reads = (create_read_items_for_chunk_list(index.fqn, stored[index.fqn], [chunk]) for index, chunk in wanted)
        return dcp.LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.blocks.views[index]
