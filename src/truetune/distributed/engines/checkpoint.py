"""Trained weights and optimizer state in a checkpoint, by name and place in the whole model.

Each rank writes the blocks that it holds to a safetensors file, and reads those that it wants, so any layout resumes
any other. An index in JSON says where each block belongs.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from truetune import files, storage
from truetune.compat import is_fused
from truetune.distributed.engines.blocks import WEIGHT, Block, Blocks, Position, blocks_of
from truetune.distributed.shards import ShardedParameter
from truetune.distributed.world import World
from truetune.errors import InputError, TruetuneError, first_line
from truetune.model.weights.tensor_files import write_tensors
from truetune.model.wrappers import local

INDEX = "tensors.json"


class UnreadableState(RuntimeError):
    """A checkpoint's files do not hold what they should."""


@dataclass(frozen=True)
class StoredBlock:
    """A rectangular part of a tensor, which `read` fetches from its file."""

    corner: Position
    size: Position
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class StoredTensor:
    """One whole tensor of a checkpoint, as the blocks that its ranks wrote."""

    shape: Position
    dtype: torch.dtype
    blocks: list[StoredBlock]

    def copy_into(self, target: Tensor, corner: Position) -> None:
        """Fill `target`, which is the part of the whole tensor that begins at `corner`."""
        filled = 0
        for block in self.blocks:
            starts = [max(ours, theirs) for ours, theirs in zip(corner, block.corner, strict=True)]
            stops = [
                min(corner[axis] + target.shape[axis], block.corner[axis] + block.size[axis])
                for axis in range(len(corner))
            ]
            if any(start >= stop for start, stop in zip(starts, stops, strict=True)):
                continue
            overlap = block.read()[_slices(starts, stops, block.corner)]
            target[_slices(starts, stops, corner)] = overlap
            filled += overlap.numel()
        if filled != target.numel():
            raise UnreadableState("its blocks do not make up a whole tensor")

    def read(self) -> Tensor:
        """Return the whole tensor."""
        whole = torch.empty(self.shape, dtype=self.dtype)
        self.copy_into(whole, (0,) * len(self.shape))
        return whole


StoredState = dict[str, StoredTensor]
StateReader = Callable[[Path], StoredState]


class _IndexedBlock(TypedDict):
    rank: int
    corner: Position
    size: Position


class _IndexedTensor(TypedDict):
    shape: Position
    dtype: str
    blocks: list[_IndexedBlock]


def state_blocks(trained: Sequence[ShardedParameter], optimizer: torch.optim.Optimizer) -> Blocks:
    """Return this rank's blocks of the weights and of the optimizer's state."""
    held: Blocks = {}
    for shard in trained:
        values = {WEIGHT: shard.parameter} | optimizer.state.get(shard.parameter, {})
        for key, value in values.items():
            held |= blocks_of(shard, key, torch.as_tensor(value))
    return held


def write_blocks(file: Path, blocks: Blocks) -> None:
    """Write one rank's file."""
    named = {_block_name(block.key, block.corner): value for block, value in blocks.items()}
    write_tensors(file, named, take_checksums=False)  # the whole file gets one


def write_index(folder: Path, writers: dict[Block, int]) -> None:
    """Write which rank's file has each block."""
    index: dict[str, _IndexedTensor] = {}
    for block, rank in writers.items():
        entry = index.setdefault(block.key, {"shape": block.shape, "dtype": block.dtype, "blocks": []})
        entry["blocks"].append({"rank": rank, "corner": block.corner, "size": block.size})
    files.write_text(folder / INDEX, json.dumps(index))


def read_state(folder: Path) -> StoredState:
    """List a checkpoint's tensors. Their values are read when they are asked for."""

    @cache
    def opened(rank: int) -> safe_open:
        return safe_open(storage.fetch_file(folder / file_name(rank)), "pt")

    def read(rank: int, name: str) -> Tensor:
        try:
            return opened(rank).get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise UnreadableState(f"{file_name(rank)}: {first_line(error)}") from None

    state = {}
    try:
        index: dict[str, _IndexedTensor] = json.loads(storage.fetch_file(folder / INDEX).read_bytes())
        for key, entry in index.items():
            blocks = []
            for block in entry["blocks"]:
                read_block = partial(read, int(block["rank"]), _block_name(key, block["corner"]))
                blocks.append(StoredBlock(tuple(block["corner"]), tuple(block["size"]), read_block))
            state[key] = StoredTensor(tuple(entry["shape"]), dtype_named(entry["dtype"]), blocks)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableState(f"{INDEX} is damaged: {first_line(error)}") from None
    return state


def load_state(
    stored: StoredState, trained: Sequence[ShardedParameter], optimizer: torch.optim.Optimizer, world: World
) -> None:
    """Put the stored values into this rank's weights and optimizer. All ranks raise if one cannot read."""
    by_parameter = states_by_parameter(stored)
    optimizer.state.clear()
    with read_by_all(world):
        for shard in trained:
            _load_parameter(by_parameter[shard.name], shard, optimizer)


def states_by_parameter(stored: StoredState) -> dict[str, StoredState]:
    """Group a checkpoint's tensors by their parameter's name. One that it lacks has none."""
    by_parameter: dict[str, StoredState] = defaultdict(dict)
    for full_key, tensor in stored.items():
        name, _, key = full_key.rpartition("/")
        by_parameter[name][key] = tensor
    return by_parameter


@contextmanager
def read_by_all(world: World) -> Iterator[None]:
    """Raise `UnreadableState` on every rank if the block could not read a checkpoint on any."""
    error_text = None
    try:
        yield
    except TruetuneError:  # such as a store's outage, which says nothing of the files
        raise
    except (OSError, RuntimeError) as error:
        error_text = first_line(error)
    first = world.agree(error_text)
    if first:
        raise UnreadableState(first)


def check_has_weight(stored: StoredState, name: str, shape: Position) -> None:
    if WEIGHT not in stored or stored[WEIGHT].shape != shape:
        raise UnreadableState(f"it has no {name} of shape {list(shape)}")


def dtype_named(name: str) -> torch.dtype:
    """Return the torch type of this name, or raise ValueError."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a number type")
    return dtype


def _load_parameter(stored: StoredState, shard: ShardedParameter, optimizer: torch.optim.Optimizer) -> None:
    check_has_weight(stored, shard.name, shard.spec.shape)
    state = {key: _blank(shard, tensor, optimizer) for key, tensor in stored.items() if key != WEIGHT}
    if state:
        check_same_kind("state1" in state, optimizer)
    for key, value in ({WEIGHT: shard.parameter} | state).items():
        for block, view in blocks_of(shard, key, value).items():
            stored[key].copy_into(view, block.corner)
    if not state:
        return
    optimizer.state[shard.parameter] = state
    if "step" in state and not state["step"].is_floating_point():
        optimizer.state[shard.parameter]["step"] = int(state["step"])  # as bitsandbytes counts


def _blank(shard: ShardedParameter, stored: StoredTensor, optimizer: torch.optim.Optimizer) -> Tensor:
    """Make an empty tensor for one entry of the optimizer's state, where the optimizer would keep it."""
    if stored.shape != shard.spec.shape:
        fused = is_fused(optimizer)
        on_host = not stored.shape and not fused
        return torch.empty(stored.shape, dtype=stored.dtype, device="cpu" if on_host else local(shard.parameter).device)
    if hasattr(optimizer, "get_state_buffer"):  # bitsandbytes may page it
        return optimizer.get_state_buffer(shard.parameter, dtype=stored.dtype)
    return torch.empty_like(shard.parameter, dtype=stored.dtype)


def check_same_kind(stored_by_bitsandbytes: bool, optimizer: torch.optim.Optimizer) -> None:
    if stored_by_bitsandbytes != type(optimizer).__module__.startswith("bitsandbytes"):
        kind = "a bitsandbytes" if stored_by_bitsandbytes else "a torch"
        raise InputError(
            f"The checkpoint holds the state of {kind} optimizer, and this layout uses the other kind. "
            "bitsandbytes runs without fsdp and tensor parallel. Resume as the run began."
        )


def _slices(starts: Sequence[int], stops: Sequence[int], origin: Position) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))


def _block_name(key: str, corner: Position) -> str:
    return f"{key}@{','.join(map(str, corner))}"


def file_name(rank: int) -> str:
    return f"rank-{rank}.tensors"  # not .safetensors, which inference engines would take for a model
