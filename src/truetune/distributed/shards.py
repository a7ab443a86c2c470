"""Which part of a whole tensor a rank holds. Loading, checkpoints and the result all go by this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup

from truetune.model.wrappers import local


@dataclass(frozen=True)
class ShardSpec:
    """For each dimension, the runs of indices that the local tensor holds, end to end."""

    shape: tuple[int, ...]  # of the whole tensor
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "ShardSpec":
        return cls(tuple(shape), tuple((range(length),) for length in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    def divided(self, dim: int, rank: int, size: int, parts: int = 1) -> "ShardSpec":
        """Return an even share of a dimension. Where it holds `parts` things side by side, a share of each."""
        length = self.shape[dim] // parts // size
        starts = [(part * size + rank) * length for part in range(parts)]
        return self._with(dim, [range(start, start + length) for start in starts])

    def rows(self, rank: int, size: int) -> "ShardSpec":
        """Return the local tensor's rows that `torch.chunk` gives to `rank`, as in FSDP2. There may be none."""
        length = -(-self.local_shape[0] // size)
        start = rank * length  # counted from the start of the run in hand
        kept = []
        for run in self.runs[0]:
            kept.append(run[max(start, 0) : max(start + length, 0)])
            start -= len(run)
        return self._with(0, [run for run in kept if run])

    def blocks(self) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """Yield each rectangular block's place in the whole tensor, and in the local one."""
        placed = [list(zip(runs, accumulate(map(len, runs)), strict=True)) for runs in self.runs]
        for block in product(*placed):
            yield (
                tuple(slice(run.start, run.stop) for run, _ in block),
                tuple(slice(end - len(run), end) for run, end in block),
            )

    def take(self, whole: Tensor, device: torch.device) -> Tensor:
        """Return a copy, which keeps neither the whole tensor nor its file alive."""
        part = torch.empty(self.local_shape, dtype=whole.dtype, device=device)
        for outer, inner in self.blocks():
            part[inner] = whole[outer]
        return part

    def _with(self, dim: int, runs: list[range]) -> "ShardSpec":
        return replace(self, runs=(*self.runs[:dim], tuple(runs), *self.runs[dim + 1 :]))


@dataclass(frozen=True, eq=False)
class ShardedParameter:
    """A parameter as this rank holds it."""

    name: str  # in the whole model
    parameter: nn.Parameter
    spec: ShardSpec
    reduce_groups: tuple[ProcessGroup | None, ...] = ()  # whose gradients add up to the true one, times `replicas`
    replicas: int = 1
    # What a tensor or expert rank holds before FSDP2 shards it, and the group of those ranks.
    divided: tuple[ShardSpec, ProcessGroup | None] | None = None

    def gather(self, part: Tensor) -> Tensor:
        """Whole matrices, of a tensor that is sharded as this parameter is. All the ranks that share it call this."""
        if len(self.spec.shape) == 3:  # a stack is cut between its matrices
            return local(part)
        values: Tensor = part.full_tensor() if hasattr(part, "full_tensor") else part
        if self.divided is None:
            return values
        spec, group = self.divided
        whole = values.new_zeros(self.spec.shape)
        for outer, inner in spec.blocks():
            whole[outer] = values[inner]
        distributed.all_reduce(whole, group=group)
        return whole

    def take(self, whole: Tensor) -> Tensor:
        """Return this rank's part of what `gather` gave."""
        if whole.ndim == 3:
            return whole
        return self.spec.take(whole, local(self.parameter).device)
