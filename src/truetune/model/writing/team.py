"""The ranks that write one model together. Each writes some of its files, and checks some of its weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from torch import distributed
from torch.distributed import ProcessGroup

from truetune.errors import RunError, TruetuneError, first_line

Item = TypeVar("Item")


@dataclass(frozen=True)
class Team:
    """By default, this process alone. The first member also writes all that is not weights."""

    member: int = 0
    size: int = 1
    group: ProcessGroup | None = None

    def share(self, items: Iterable[Item]) -> list[Item]:
        """Return this member's part of items that all have in the same order."""
        return list(items)[self.member :: self.size]

    def together(self, work: Callable[[], Item]) -> list[Item]:
        """Do each member's work, and return all the results. If one fails, all raise its error."""
        if self.size == 1:
            return [work()]
        outcome: Item | Exception
        try:
            outcome = work()
        except (TruetuneError, OSError) as error:
            outcome = error
        except Exception as error:  # another library's may not survive the journey
            outcome = RunError(first_line(error))
        outcomes = [outcome] * self.size
        distributed.all_gather_object(outcomes, outcome, self.group)
        results = []
        for each in outcomes:
            if isinstance(each, Exception):
                raise each
            results.append(each)
        return results


ALONE = Team()
