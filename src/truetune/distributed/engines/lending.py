"""A sharded model's weights as whole tensors, on any rank that asks. Each is fetched from its holders when it is read.

No rank holds more than the tensor in hand, and no rank has to ask in step with the others.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial

import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from truetune.distributed.engines.blocks import WEIGHT, Block, Blocks, choose_writers
from truetune.distributed.engines.checkpoint import StoredBlock, StoredTensor, dtype_named
from truetune.distributed.sharded_loading import empty_copy
from truetune.distributed.world import World
from truetune.model.layers.blocks import in_block, parameter_places
from truetune.model.weights.lazy import LazyTensor

_PATIENCE = timedelta(hours=6)
_DONE = -1
_tags = itertools.count(0, 2)  # each loan has one for its requests and one for its answers


@contextmanager
def lent_model(
    empty: PreTrainedModel, held: Blocks, world: World, borrowers: tuple[int, ...]
) -> Iterator[PreTrainedModel | None]:
    """Give each borrower a copy of an `empty` model, whose saved weights are fetched as they are read."""
    with _lent(held, world, borrowers) as tensors:
        if world.rank not in borrowers:
            yield None
            return
        whole = empty_copy(empty)
        places = parameter_places(whole)
        blanks = dict(whole.named_parameters())
        for name in saved_names(whole):
            blank = blanks[name]
            stored = replace(tensors[f"{name}/{WEIGHT}"], dtype=blank.dtype)
            is_small = ".default" in name  # an adapter's, which peft takes only as plain tensors
            assign(places[blank], stored.read() if is_small else LazyTensor(blank.shape, blank.dtype, stored.read))
        yield whole


def saved_names(model: nn.Module) -> list[str]:
    """Return the names of the weights that a result needs.

    With an adapter, the frozen weights of the blocks are not part of the result.
    """
    adapted = hasattr(model, "peft_config")
    names = (name for name, _ in model.named_parameters())
    return [name for name in names if not adapted or ".default" in name or in_block(name) is None]


def assign(places: list[tuple[nn.Module, str]], value: Tensor) -> None:
    """Put a new parameter in all the places that share one."""
    parameter = nn.Parameter(value, getattr(*places[0]).requires_grad)
    for module, attribute in places:
        setattr(module, attribute, parameter)


@contextmanager
def _lent(held: Blocks, world: World, borrowers: tuple[int, ...]) -> Iterator[dict[str, StoredTensor]]:
    """Let the `borrowers`, of which the main rank is one, read all ranks' blocks. Every rank enters the block.

    Yields:
        The whole tensors by key, or none on a rank that only lends. It leaves once no borrower needs its blocks.
    """
    ours, holders = choose_writers(list(held), world)
    loan = _Loan([held[block] for block in ours], world, borrowers)
    if len(borrowers) > 1:
        team = group_of(world.control, borrowers)
        if world.rank in borrowers:
            sent = [holders]
            distributed.broadcast_object_list(sent, 0, team)
            holders = sent[0]
    try:
        yield loan.tensors(holders)
    except BaseException:
        with suppress(RuntimeError):  # the error may be that a rank is gone
            loan.end()
        raise
    loan.end()
    loan.wait()


@cache
def group_of(control: ProcessGroup | None, ranks: tuple[int, ...]) -> ProcessGroup:
    """Return a group on which nothing else waits, for the mesh that has this `control`. Every rank calls this."""
    return distributed.new_group(list(ranks), _PATIENCE, "gloo")


class _Loan:
    """A thread answers requests for this rank's blocks. A request is the asking rank and the block's number."""

    def __init__(self, values: list[Tensor], world: World, borrowers: tuple[int, ...]) -> None:
        self._values = values
        self._world = world
        self._borrowers = borrowers
        self._group = group_of(world.control, tuple(range(world.size)))
        self._tag = next(_tags)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def tensors(self, holders: dict[Block, int]) -> dict[str, StoredTensor]:
        tensors: dict[str, StoredTensor] = {}
        counts = [0] * self._world.size
        for block, rank in holders.items():
            whole = tensors.setdefault(block.key, StoredTensor(block.shape, dtype_named(block.dtype), []))
            whole.blocks.append(StoredBlock(block.corner, block.size, partial(self._read, block, rank, counts[rank])))
            counts[rank] += 1
        return tensors

    def end(self) -> None:
        """Tell the others that this rank asks for no more."""
        if self._world.rank in self._borrowers:
            for rank in range(self._world.size):
                if rank != self._world.rank:
                    self._ask(rank, _DONE)

    def wait(self) -> None:
        self._thread.join()
        if self._error:
            raise self._error

    def _read(self, block: Block, rank: int, number: int) -> Tensor:
        if rank == self._world.rank:
            return self._values[number].cpu()
        self._ask(rank, number)
        value = torch.empty(block.size, dtype=dtype_named(block.dtype))
        distributed.recv(value, rank, self._group, self._tag + 1)
        return value

    def _ask(self, rank: int, number: int) -> None:
        distributed.send(torch.tensor([self._world.rank, number]), rank, self._group, self._tag)

    def _serve(self) -> None:
        asking = set(self._borrowers) - {self._world.rank}
        request = torch.zeros(2, dtype=torch.int64)
        try:
            while asking:
                distributed.recv(request, None, self._group, self._tag)
                rank, number = request.tolist()
                if number == _DONE:
                    asking.remove(rank)
                else:
                    distributed.send(self._values[number].cpu().contiguous(), rank, self._group, self._tag + 1)
        except Exception as error:  # it is raised by `wait`
            self._error = error
