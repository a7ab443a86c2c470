"""Trained weights and optimizer state in a checkpoint, by name and place in the whole model.

Each rank writes the blocks that it holds to a safetensors file, and reads those that it wants, so any layout resumes
any other. An index in JSON says where each block belongs.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from truetune.compat import is_fused
from truetune.distributed.shards import ShardedParameter, ShardSpec, local
from truetune.distributed.world import World
from truetune.errors import InputError, first_line
from truetune.model.weights.tensor_files import write_tensors

WEIGHT = "weight"  # a key is `parameter name/weight`, or `parameter name/the optimizer's key`
_INDEX = "tensors.json"

Position = tuple[int, ...]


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


class _Block(NamedTuple):
    """What the ranks tell each other about a block that they hold."""

    key: str
    shape: Position  # of the whole tensor
    dtype: str
    corner: Position
    size: Position


class _IndexedBlock(TypedDict):
    rank: int
    corner: Position
    size: Position


class _IndexedTensor(TypedDict):
    shape: Position
    dtype: str
    blocks: list[_IndexedBlock]


def save_state(
    folder: Path, trained: Sequence[ShardedParameter], optimizer: torch.optim.Optimizer, world: World
) -> None:
    """Write the weights and the optimizer's state. Every rank calls this, and all raise if one cannot write."""
    held: dict[_Block, Tensor] = {}
    for shard in trained:
        values = {WEIGHT: shard.parameter} | optimizer.state.get(shard.parameter, {})
        for key, value in values.items():
            held.update(_blocks_of(shard, key, torch.as_tensor(value)))
    writers = _choose_writers(world.gather(list(held)))
    ours = {_block_name(block.key, block.corner): held[block] for block in held if writers[block] == world.rank}

    error_text = None
    try:
        write_tensors(folder / _file_name(world.rank), ours, take_checksums=False)  # the whole file gets one
        if world.is_main:
            (folder / _INDEX).write_text(json.dumps(_index(writers)), encoding="utf-8")
    except OSError as error:
        error_text = first_line(error)
    _raise_on_every_rank(error_text, world)


def read_state(folder: Path) -> StoredState:
    """List a checkpoint's tensors. Their values are read when they are asked for."""

    @cache
    def opened(rank: int) -> safe_open:
        return safe_open(folder / _file_name(rank), "pt")

    def read(rank: int, name: str) -> Tensor:
        try:
            return opened(rank).get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise UnreadableState(f"{_file_name(rank)}: {first_line(error)}") from None

    state = {}
    try:
        index: dict[str, _IndexedTensor] = json.loads((folder / _INDEX).read_bytes())
        for key, entry in index.items():
            blocks = []
            for block in entry["blocks"]:
                read_block = partial(read, int(block["rank"]), _block_name(key, block["corner"]))
                blocks.append(StoredBlock(tuple(block["corner"]), tuple(block["size"]), read_block))
            state[key] = StoredTensor(tuple(entry["shape"]), dtype_named(entry["dtype"]), blocks)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableState(f"{_INDEX} is damaged: {first_line(error)}") from None
    return state


def load_state(
    stored: StoredState, trained: Sequence[ShardedParameter], optimizer: torch.optim.Optimizer, world: World
) -> None:
    """Put the stored values into this rank's weights and optimizer. All ranks raise if one cannot read."""
    by_parameter: dict[str, StoredState] = defaultdict(dict)
    for full_key, tensor in stored.items():
        name, _, key = full_key.rpartition("/")
        by_parameter[name][key] = tensor

    optimizer.state.clear()
    error_text = None
    try:
        for shard in trained:
            _load_parameter(by_parameter[shard.name], shard, optimizer)
    except (OSError, RuntimeError) as error:
        error_text = first_line(error)
    _raise_on_every_rank(error_text, world)


def dtype_named(name: str) -> torch.dtype:
    """Return the torch type of this name, or raise ValueError."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a number type")
    return dtype


def _load_parameter(stored: StoredState, shard: ShardedParameter, optimizer: torch.optim.Optimizer) -> None:
    if WEIGHT not in stored or stored[WEIGHT].shape != shard.spec.shape:
        raise UnreadableState(f"it has no {shard.name} of shape {list(shard.spec.shape)}")
    state = {key: _blank(shard, tensor, optimizer) for key, tensor in stored.items() if key != WEIGHT}
    if state:
        _check_same_kind("state1" in state, optimizer)
    for key, value in ({WEIGHT: shard.parameter} | state).items():
        for block, view in _blocks_of(shard, key, value):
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


def _check_same_kind(stored_by_bitsandbytes: bool, optimizer: torch.optim.Optimizer) -> None:
    if stored_by_bitsandbytes != type(optimizer).__module__.startswith("bitsandbytes"):
        kind = "a bitsandbytes" if stored_by_bitsandbytes else "a torch"
        raise InputError(
            f"The checkpoint holds the state of {kind} optimizer, and this layout uses the other kind. "
            "bitsandbytes runs without fsdp and tensor parallel. Resume as the run began."
        )


def _blocks_of(shard: ShardedParameter, key: str, value: Tensor) -> Iterator[tuple[_Block, Tensor]]:
    """Yield each block of a weight, or of an entry of its state, with a view of its values."""
    data = local(value)
    is_sharded_alike = value.shape == shard.parameter.shape
    spec = shard.spec if is_sharded_alike else ShardSpec.whole(value.shape)
    dtype = str(data.dtype).removeprefix("torch.")
    for outer, inner in spec.blocks():
        view = data[inner]
        corner = tuple(part.start for part in outer)
        yield _Block(f"{shard.name}/{key}", spec.shape, dtype, corner, tuple(view.shape)), view


def _choose_writers(held_by_rank: list[list[_Block]]) -> dict[_Block, int]:
    """Give each block to one of the ranks that hold it: the one that has the least to write so far."""
    holders: dict[_Block, list[int]] = defaultdict(list)
    for rank, blocks in enumerate(held_by_rank):
        for block in blocks:
            holders[block].append(rank)
    loads = [0] * len(held_by_rank)
    writers = {}
    for block, ranks in holders.items():
        writers[block] = min(ranks, key=loads.__getitem__)
        loads[writers[block]] += math.prod(block.size)
    return writers


def _index(writers: dict[_Block, int]) -> dict[str, _IndexedTensor]:
    index: dict[str, _IndexedTensor] = {}
    for block, rank in writers.items():
        entry = index.setdefault(block.key, {"shape": block.shape, "dtype": block.dtype, "blocks": []})
        entry["blocks"].append({"rank": rank, "corner": block.corner, "size": block.size})
    return index


def _raise_on_every_rank(error_text: str | None, world: World) -> None:
    first = world.agree(error_text)
    if first:
        raise RuntimeError(first)


def _slices(starts: Sequence[int], stops: Sequence[int], origin: Position) -> tuple[slice, ...]:
    return tuple(slice(start - at, stop - at) for start, stop, at in zip(starts, stops, origin, strict=True))


def _block_name(key: str, corner: Position) -> str:
    return f"{key}@{','.join(map(str, corner))}"


def _file_name(rank: int) -> str:
    return f"rank-{rank}.tensors"  # not .safetensors, which inference engines would take for a model
