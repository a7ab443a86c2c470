"""This process's place among the workers, and the few things that they tell each other."""

import importlib
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from truetune.errors import InputError, first_line, gpu_fault_error, lost_gpu

Value = TypeVar("Value")


class Axis(NamedTuple):
    """This rank's process group along one dimension of the mesh."""

    rank: int = 0  # this one's coordinate
    members: tuple[int, ...] = (0,)
    group: ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1


@dataclass(frozen=True)
class World:
    """One process, alone. `Mesh` gives the same calls their meaning for several, and every rank makes each."""

    device: torch.device
    rank: int = 0
    size: int = 1
    data_rank: int = 0  # ranks with the same one see the same examples
    data_size: int = 1
    machine_size: int = 1  # the workers on this machine
    control: ProcessGroup | None = None  # the gloo group of all ranks

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum over data ranks, on every rank."""
        return values

    def gather(self, value: Value) -> list[Value]:
        """Return each rank's value. Its cost grows with the ranks, as that of `broadcast` and `distinct` does not."""
        return [value]

    def broadcast(self, value: Value, source: int = 0) -> Value:
        """Return the value of rank `source`."""
        return value

    def distinct(self, value: Value) -> list[Value]:
        """Return the ranks' different values, in the order of the first rank that has each."""
        found: list[Value] = []
        is_found = False
        while True:
            source = self.minimum(self.size if is_found else self.rank)
            if source == self.size:
                return found
            found.append(self.broadcast(value, source))
            is_found = is_found or source == self.rank or found[-1] == value

    def gather_results(self, value: Value) -> list[Value]:
        """Return each data rank's value, from the rank that computes its loss."""
        return [value]

    def all_reduce_max(self, count: int) -> int:
        return count

    def minimum(self, count: int) -> int:
        return -self.all_reduce_max(-count)

    def any(self, flag: bool) -> bool:
        return bool(self.all_reduce_max(int(flag)))

    def agree(self, problem: str | None) -> str | None:
        """Return the first problem that any rank found."""
        source = self.minimum(self.rank if problem else self.size)
        if source == self.size:
            return None
        return self.broadcast(problem, source)

    def barrier(self) -> None:
        self.all_reduce_max(0)

    def explain(self, error: BaseException) -> BaseException:
        """Return what really went wrong, given what this rank met."""
        if lost_gpu(error):
            return gpu_fault_error(error)
        return error

    def own_random_state(self) -> AbstractContextManager[None]:
        """Seeds set inside the block leave the caller's random numbers as they were."""
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        if self.device.type == "cpu":
            return f"cpu ({torch.get_num_threads()} threads)"
        return str(self.device)


def choose_device(asked: str | None, local_rank: int = 0, mps: bool = True) -> torch.device:
    """Return the device that is asked for, else the best one. Without `mps`, that is never Apple's GPU."""
    if str(asked).lower() == "neuron":
        return _neuron_core()
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked in (None, "auto"):
        asked = next(kind for kind, present in available.items() if present and (mps or kind != "mps"))
    kind, _, index = str(asked).lower().partition(":")
    count = torch.cuda.device_count()
    if not available.get(kind) or (index and not (index.isdecimal() and int(index) < count)):
        present = ", ".join(kind for kind, present in available.items() if present)
        raise InputError(f"device: this machine has no {asked!r}. It has: {present}.", settings=["device"])
    if kind != "cuda":
        return torch.device(kind)
    if index:
        number = int(index)
    elif count == 1:  # Slurm can show each task its own GPU alone
        number = 0
    else:
        number = local_rank
    if number >= count:
        raise InputError(f"Worker {local_rank} of this machine has no GPU: there are {count}. Start one for each GPU.")
    torch.cuda.set_device(number)
    return torch.device(kind, number)


def _neuron_core() -> torch.device:
    try:
        importlib.import_module("torch_neuronx")  # registers the device and its collectives
        return torch.device("neuron")  # the core that the runtime gives this rank
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"device: neuron needs AWS's native torch-neuronx package, on a Trainium machine ({first_line(error)}).",
            remedy="To try the same fixed shapes here, use `device=cpu` `fixed_shapes=true`.",
        ) from None
