"""A Trainer outside a run: its set-up with no data, and the rows of each call as a step."""

import hashlib
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from truetune import console
from truetune.config import Settings, defaults
from truetune.config.build import objectives_taking
from truetune.config.groups.objective import DECLARED
from truetune.config.groups.output import OutputSettings
from truetune.config.groups.rewards import RewardSettings
from truetune.config.groups.training import EvaluationSettings
from truetune.config.resolved import objective_of, resolve
from truetune.core.step import StepBatch, TreeList
from truetune.core.tree import Tree
from truetune.data.order import StepPlan
from truetune.data.row_encoder import RowEncoder
from truetune.data.run_data import DataSummary, RunData
from truetune.distributed.deepspeed_config import check_agrees
from truetune.distributed.launch.cluster import find_place
from truetune.distributed.mesh import join
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.objectives import Objective
from truetune.optim.schedules import ScheduleConfig, learning_rate_schedule
from truetune.planning.memory import on_device
from truetune.runs.given import read_given
from truetune.runs.models.images import for_images
from truetune.runs.setup import RunSetup, open_model, vocabulary_size

Value = TypeVar("Value")
_SCHEDULE = ("lr_scheduler_type", "warmup_steps", "min_lr_ratio", "decay_steps")
_OF_THE_LOOP = (
    *("data", "eval_data", "eval_fraction", "batch_size", "batch_tokens", "num_train_epochs", "shuffle"),
    *("max_samples", "deduplicate"),
    *(field.name for group in (EvaluationSettings, OutputSettings, RewardSettings) for field in fields(group)),
)
_ANY_NUMBER = 1 << 20  # of tokens in a call


class RowSteps:
    def __init__(self, given: Settings, tokenizer: Any, world: World, vocabulary: int) -> None:
        self._given, self._tokenizer, self._world, self._vocabulary = given, tokenizer, world, vocabulary
        self._objectives: set[str] = set()  # that rows have called for

    @cached_property
    def encoder(self) -> RowEncoder:
        return RowEncoder(self._given, self._tokenizer, self._vocabulary)

    @property
    def stop_token_ids(self) -> list[int]:
        return sorted(self.encoder.stop_token_ids)

    def step(self, rows: Any) -> tuple[StepBatch, Objective]:
        """The rows of all ranks, and the objective that they call for."""
        world, found = self._world, rows
        if isinstance(rows, StepBatch):
            return rows, objective_of(self._given, self._given.objective or "sft")
        try:
            found = self.encoder.encode(rows)
        except InputError as error:  # every rank must hear of it, or the others would wait
            found = error
        gathered = world.gather((world.data_rank, found))
        if fault := next((share for _, share in gathered if isinstance(share, InputError)), None):
            raise fault
        shares = dict(gathered)
        if len(gathered) > len(shares) and len({(rank, _digest(share.trees)) for rank, share in gathered}) > len(
            shares
        ):
            raise InputError(
                "Ranks that divide one model were given different rows. Give all ranks the same rows, or divide "
                "them by trainer.world.data_rank and trainer.world.data_size."
            )
        name = next(filter(None, (share.objective for share in shares.values())), "sft")
        self._say_unused(name)
        if len(shares) == 1 or len({_digest(share.trees) for share in shares.values()}) == 1:
            step = StepBatch.of(found.trees, [f"row {at + 1}" for at in range(len(found.trees))])
        else:
            places = [(rank, at) for rank, share in shares.items() for at in range(len(share.trees))]
            trees, origins = [shares[r].trees[at] for r, at in places], [f"rank {r} row {at + 1}" for r, at in places]
            step = StepBatch.of(trees, origins, ranks=[r for r, _ in places], labels=[at for _, at in places])
        return step, objective_of(self._given, name)

    def _say_unused(self, objective: str) -> None:
        """No error, since the next call's rows may be of the kind that the settings are for."""
        if objective not in self._objectives:
            self._objectives.add(objective)
            if unused := [name for name in self._given.changed(*DECLARED) if objective not in DECLARED[name]]:
                console.notice(f"These have no effect on rows whose objective is {objective}: {', '.join(unused)}.")

    def own(self, step: StepBatch, values: list[Value]) -> list[Value]:
        """Of a value for each example of the step, those of the rows that this rank gave."""
        ranks = step.ranks or [self._world.data_rank] * len(values)
        return [value for value, rank in zip(values, ranks, strict=True) if rank == self._world.data_rank]

    def learning_rate(self, settings: Settings, objective: Objective, step: int) -> float:
        """By the schedule, if `max_steps` gives it a length."""
        if self._given.learning_rate is None and objective.compares and not settings.from_scratch:
            settings = replace(settings, learning_rate=objective.learning_rates[bool(settings.lora_r)])
        if settings.max_steps:
            if step == settings.max_steps + 1:
                console.notice(f"The schedule ended with max_steps, at step {settings.max_steps:,}.")
            return learning_rate_schedule(resolve(ScheduleConfig, settings), settings.max_steps)(step)
        return float(settings.learning_rate or 0)


def open_standalone(file: str | Path | Settings | None, values: dict[str, Any]) -> tuple[RunSetup, World, RowSteps]:
    given, loaded = read_given(file, values)
    given.need("model")
    if (given.nproc or 1) > 1 and find_place() is None:
        raise InputError(f"A Trainer starts no workers. Run the script with: torchrun --nproc_per_node {given.nproc}")
    world = join(given)
    if given.deepspeed:
        check_agrees(given, world.size)
    if given.trains and (ignored := given.changed(*_OF_THE_LOOP, *(() if given.max_steps else _SCHEDULE))):
        console.notice(f"A Trainer has no loop, so these have no effect: {', '.join(ignored)}.")
    given, spec, tokenizer = open_model(given, loaded)
    spec = for_images(spec, given, tokenizer, None)
    rows = RowSteps(given, tokenizer, world, vocabulary_size(given, spec, tokenizer))
    markers, length = rows.encoder.marker_token_ids(), int(given.max_length or 0)
    # Until rows come, an objective that has all the given settings stands in for theirs.
    fitting = objectives_taking(given)
    objective = given.objective or ("sft" if "sft" in fitting or not fitting else fitting[0])
    summary = DataSummary("", 0, 0, 1, _ANY_NUMBER, _ANY_NUMBER, length, length)
    data = RunData(objective, TreeList((), ()), summary, "", marker_token_ids=markers)
    config = defaults.for_length(defaults.for_objective(given.to_config(), objective), given.max_steps or 0)
    setup = RunSetup(config, spec, tokenizer, data, StepPlan(1, int(config.training.batch_size or 1)))
    setup.fit_config()
    setup.check_frozen_models()
    if given.changed("lmbda"):
        console.notice("lmbda has no effect in a Trainer: pass it the rows that `sample` gives.")
    return on_device(setup, world), world, rows


def _digest(trees: list[Tree]) -> bytes:
    digest = hashlib.sha256()
    for tree in trees:
        digest.update(repr((tree.desirable, [len(path) for path in tree.paths])).encode())
        for path in tree.paths:
            for values in (path.keys, path.trained, *path.columns.values()):
                digest.update(values.tobytes())
    return digest.digest()
