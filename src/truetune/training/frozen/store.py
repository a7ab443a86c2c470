"""A frozen model's values for each example of a run's fixed sets, in memory or in the run's folder.

A file holds some examples of one set, as safetensors: their `indices`, their rows of `values` end to end, and where
each one's rows end. Its metadata has the set's name, a checksum, and the origin: a digest of all that the values follow
from. A file that is damaged, or of another origin, is removed, and its values are computed again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from truetune import files, urls
from truetune.core.step import StepBatch
from truetune.distributed.world import World
from truetune.errors import check_version
from truetune.notices import notice
from truetune.runs import migrations

FORMAT_VERSION = 2
_PREFIX = "values-"
_FILE_BYTES = 1 << 28
_IN_MEMORY_BYTES = 1 << 26  # beyond this, values are read from their files, an example at a time


@dataclass
class _Shard:
    """Some examples of one set. Its values are in memory, or else in its file."""

    set_name: str
    indices: NDArray[np.int64]
    ends: NDArray[np.int64]
    values: NDArray[np.float32] | None
    file: Path | None = None
    released: bool = False  # its file is in the first format

    def example(self, place: int) -> Tensor:
        start = int(self.ends[place - 1]) if place else 0
        rows = slice(start, int(self.ends[place]))
        if self.values is not None:
            return torch.from_numpy(self.values[rows])
        assert self.file is not None
        if self.released:
            return torch.from_numpy(migrations.frozen_example(self.file, self.set_name, int(self.indices[place])))
        with safe_open(self.file, "pt") as stored:
            return stored.get_slice("values")[rows]


@dataclass(frozen=True)
class _Example:
    index: int
    values: NDArray[np.float32]  # [rows, width]


class ValueStore:
    """Every rank makes each call, and holds the same index. The main one writes."""

    def __init__(self, world: World, folder: Path | None = None, origin: str = "") -> None:
        """Without a folder, the values stay in memory."""
        self._world = world
        self._folder = folder
        self._origin = origin
        self._shards: list[_Shard] = []
        self._places: dict[str, NDArray[np.int32]] = {}  # by set and index: its shard and its place there, or -1
        self._pending: dict[str, list[_Example]] = {}
        self._pending_bytes = 0
        self._next_file = 0
        self._bytes_in_memory = 0

    def holds(self, step: StepBatch) -> bool:
        places = self._places.get(step.name)
        if places is None or not step.indices or max(step.indices) >= len(places):
            return False
        return bool((places[list(step.indices), 0] >= 0).all())

    def get(self, step: StepBatch, place: int) -> Tensor:
        """Return `[rows, width]` for the example at this place of a step that the store holds."""
        shard, place_in_shard = self._places[step.name][step.indices[place]]
        return self._shards[shard].example(place_in_shard)

    def add(self, step: StepBatch, values: Sequence[Tensor]) -> None:
        """Take `[rows, width]` for each example of a step. They can be read after `flush`."""
        examples = [_Example(index, each.numpy()) for index, each in zip(step.indices, values, strict=True)]
        self._pending.setdefault(step.name, []).extend(examples)
        self._pending_bytes += sum(example.values.nbytes for example in examples)
        if self._pending_bytes > _FILE_BYTES:
            self.flush()

    def flush(self) -> None:
        for set_name, examples in self._pending.items():
            shard = _joined(set_name, examples)
            if self._folder is not None:
                self._write(shard)
            self._index(shard)
        self._pending = {}
        self._pending_bytes = 0
        self._world.barrier()

    def open(self, steps: Sequence[StepBatch], resuming: bool) -> None:
        """Take in the files that an earlier start left for these steps."""
        shards = []
        if self._world.is_main:
            shards = self._read_folder(steps, resuming)
        shards, self._next_file, self._bytes_in_memory = self._world.broadcast(
            (shards, self._next_file, self._bytes_in_memory)
        )
        for shard in shards:
            self._index(shard)

    def clear(self) -> None:
        """Remove the files that an earlier start left."""
        if self._world.is_main:
            for file in self._files():
                files.remove(file)

    def _files(self) -> list[Path]:
        assert self._folder is not None
        return sorted(self._folder.glob(f"{_PREFIX}{'[0-9]' * 6}.safetensors"))

    def _read_folder(self, steps: Sequence[StepBatch], resuming: bool) -> list[_Shard]:
        assert self._folder is not None
        shards = []
        for file in self._files():
            shard = self._read(file)
            if shard is None:
                files.remove(file)
                continue
            shards.append(shard)
            self._next_file = int(file.stem.removeprefix(_PREFIX)) + 1
        for file, set_name, values in migrations.frozen_values(self._folder, self._origin, steps, resuming):
            shard = _joined(set_name, [_Example(index, rows) for index, rows in values.items()])
            shard.released = True
            self._stored_in(file, shard)
            shards.append(shard)
        return shards

    def _read(self, file: Path) -> _Shard | None:
        try:
            with safe_open(file, "np") as stored:
                metadata = stored.metadata() or {}
                check_version(str(file), int(metadata["format_version"]), FORMAT_VERSION)
                if metadata["origin"] != self._origin:
                    return None
                arrays = {name: stored.get_tensor(name) for name in ("indices", "ends", "values")}
            if metadata["crc32"] == migrations.array_checksum(arrays.values()):
                shard = _Shard(metadata["set"], **arrays)
                self._stored_in(file, shard)
                return shard
        except (SafetensorError, KeyError):
            pass
        notice("frozen_values_damaged", f"{file} does not match its checksum, so its values are computed again.")
        return None

    def _write(self, shard: _Shard) -> None:
        assert self._folder is not None and shard.values is not None
        file = self._folder / f"{_PREFIX}{self._next_file:06d}.safetensors"
        self._next_file += 1
        is_read_back = self._bytes_in_memory + shard.values.nbytes > _IN_MEMORY_BYTES
        if self._world.is_main or (is_read_back and urls.is_copy(file)):  # each machine has a copy of its own
            arrays: dict[str, NDArray[Any]] = {"indices": shard.indices, "ends": shard.ends, "values": shard.values}
            metadata = {
                "format_version": str(FORMAT_VERSION),
                "set": shard.set_name,
                "origin": self._origin,
                "crc32": migrations.array_checksum(arrays.values()),
            }
            with files.staged(file) as partial:
                save_file(arrays, partial, metadata)
        self._stored_in(file, shard)

    def _stored_in(self, file: Path, shard: _Shard) -> None:
        assert shard.values is not None
        shard.file = file
        if self._bytes_in_memory + shard.values.nbytes > _IN_MEMORY_BYTES:
            shard.values = None
        else:
            self._bytes_in_memory += shard.values.nbytes

    def _index(self, shard: _Shard) -> None:
        places = self._places.get(shard.set_name, np.zeros((0, 2), np.int32))
        missing = int(shard.indices.max()) + 1 - len(places)
        if missing > 0:
            places = np.pad(places, ((0, missing), (0, 0)), constant_values=-1)
        places[shard.indices, 0] = len(self._shards)
        places[shard.indices, 1] = np.arange(len(shard.indices))
        self._places[shard.set_name] = places
        self._shards.append(shard)


def _joined(set_name: str, examples: list[_Example]) -> _Shard:
    indices = np.array([example.index for example in examples], np.int64)
    ends = np.cumsum([len(example.values) for example in examples], dtype=np.int64)
    rows = [example.values for example in examples if len(example.values)]  # an empty one has no width
    values = np.concatenate(rows) if rows else np.zeros((0, 0), np.float32)
    return _Shard(set_name, indices, ends, values)
