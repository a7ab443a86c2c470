"""This process's place among the workers, and the few things that they tell each other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.errors import InputError
from truetune.settings import Settings


@dataclass(frozen=True)
class World:
    """One process, alone."""

    device: torch.device
    rank: int = 0
    size: int = 1
    data_rank: int = 0  # ranks with the same one see the same examples
    data_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        """The sum over data ranks, on every rank."""
        return values

    def any(self, flag: bool) -> bool:
        return flag

    def agree(self, fault: str | None) -> str | None:
        """The first fault that any rank found."""
        return fault

    def barrier(self) -> None:
        pass

    def describe(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        return f"cpu ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else str(self.device)


def join_world(settings: Settings) -> World:
    return World(choose_device(settings.device))


def choose_device(asked: str | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if asked in (None, "auto"):
        asked = next(kind for kind, present in available.items() if present)
    kind, _, index = str(asked).lower().partition(":")
    if not available.get(kind) or (index and not (index.isdecimal() and int(index) < torch.cuda.device_count())):
        present = ", ".join(kind for kind, present in available.items() if present)
        raise InputError(f"device: this machine has no {asked!r}. It has: {present}.")
    if kind == "cuda":
        torch.cuda.set_device(int(index or 0))
        return torch.device(kind, int(index or 0))
    return torch.device(kind)
