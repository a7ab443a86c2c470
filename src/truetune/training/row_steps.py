"""The rows that the ranks pass to one call of the Trainer, as one step with its objective."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TypeVar

from truetune.config import RunConfig
from truetune.config.groups.objective import DECLARED
from truetune.core.prompting import Prompting
from truetune.core.step import StepBatch
from truetune.core.tree import Tree
from truetune.data.given_rows import EncodedRows, GivenRows
from truetune.data.row_encoder import RowEncoder
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import Objective, objectives_for

Value = TypeVar("Value")
Rows = Iterable[Mapping[str, object] | str]


class RowSteps:
    """Encodes the rows of each call, and picks their objective."""

    def __init__(self, given: RunConfig, prompting: Prompting, world: World, vocabulary: int) -> None:
        """`given` has no objective's defaults filled in, unless its objective is settled."""
        self.given = given
        self._prompting = prompting
        self._world = world
        self._vocabulary = vocabulary
        self._objectives_seen: set[str] = set()

    @cached_property
    def encoder(self) -> RowEncoder:
        return RowEncoder.of(self.given, self._prompting, self._vocabulary)

    @cached_property
    def _given_rows(self) -> GivenRows:
        return GivenRows(self.encoder)

    @property
    def stop_token_ids(self) -> list[int]:
        """The trained tokens that have ended a turn."""
        return sorted(self.encoder.trained_stop_token_ids)

    def step(self, rows: Rows | StepBatch) -> tuple[StepBatch, Objective]:
        """Return the rows of all ranks, and the objective that they call for."""
        usual = objectives_for("chats")[0]
        if isinstance(rows, StepBatch):
            return rows, self.given.objective_for(self.given.objective.objective or usual)
        shares = self._gather(rows)
        name = next((share.objective for share in shares.values() if share.objective), usual)
        self._say_unused(name)
        return _as_step(shares), self.given.objective_for(name)

    def own(self, step: StepBatch, values: list[Value]) -> list[Value]:
        """Of a value for each example of the step, return those of the rows that this rank gave."""
        if not step.ranks:
            return values
        return [value for value, rank in zip(values, step.ranks, strict=True) if rank == self._world.data_rank]

    def _gather(self, rows: Rows) -> dict[int, EncodedRows]:
        """Return each data rank's rows."""
        ours: EncodedRows | InputError
        try:
            ours = self._given_rows.trees(rows)
        except InputError as error:  # every rank must hear of it, or the others would wait
            ours = error
        shares: dict[int, EncodedRows] = {}
        for data_rank, share in self._world.gather((self._world.data_rank, ours)):
            if isinstance(share, InputError):
                raise share
            if data_rank in shares and _digest(shares[data_rank].trees) != _digest(share.trees):
                raise InputError(
                    "Ranks that divide one model were given different rows. Give all ranks the same rows, or divide "
                    "them by trainer.world.data_rank and trainer.world.data_size."
                )
            shares[data_rank] = share
        return shares

    def _say_unused(self, objective: str) -> None:
        """This is no error, since the next call's rows may be of the kind that the settings are for."""
        if objective in self._objectives_seen:
            return
        self._objectives_seen.add(objective)
        unused = [name for name in self.given.changed(*DECLARED) if objective not in DECLARED[name]]
        if unused:
            text = f"These have no effect on rows whose objective is {objective}: {', '.join(unused)}."
            notice("settings_unused", text, settings=unused)


def _as_step(shares: dict[int, EncodedRows]) -> StepBatch:
    """Rows that are the same on all ranks count once. Otherwise each rank computes its own."""
    if len(shares) == 1 or len({_digest(share.trees) for share in shares.values()}) == 1:
        trees = next(iter(shares.values())).trees
        return StepBatch.of(trees, [f"row {index + 1}" for index in range(len(trees))])
    places = [(rank, index) for rank, share in shares.items() for index in range(len(share.trees))]
    return StepBatch.of(
        trees=[shares[rank].trees[index] for rank, index in places],
        origins=[f"rank {rank} row {index + 1}" for rank, index in places],
        ranks=[rank for rank, _ in places],
        labels=[index for _, index in places],
    )


def _digest(trees: list[Tree]) -> bytes:
    digest = hashlib.sha256()
    for tree in trees:
        digest.update(repr((tree.desirable, [len(path) for path in tree.paths])).encode())
        for path in tree.paths:
            for values in (path.keys, path.trained, *path.columns.values()):
                digest.update(values.tobytes())
    return digest.digest()
