"""What a Trainer is made from, and how that is settled outside a run, where rows come only with each call."""

from dataclasses import dataclass, fields

from transformers import PreTrainedModel

from truetune.config import EvaluationSettings, OutputSettings, RewardSettings, RunConfig, combinations, defaults
from truetune.config.build import objectives_taking
from truetune.config.rules import Fact
from truetune.distributed.deepspeed_config import with_able_engine
from truetune.distributed.launch.cluster import find_place
from truetune.distributed.mesh import join
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.notices import notice
from truetune.objectives import objectives_for
from truetune.planning.memory import on_device
from truetune.runs.facts import facts_of
from truetune.runs.models.images import for_images
from truetune.runs.setup import ModelSetup, open_start
from truetune.training.frozen.model import FrozenModel
from truetune.training.row_steps import RowSteps

_OF_THE_SCHEDULE = ("lr_scheduler_type", "warmup_steps", "min_lr_ratio", "decay_steps")
_OF_THE_LOOP = (
    *("data", "eval_data", "eval_fraction", "batch_size", "batch_tokens", "num_train_epochs", "shuffle"),
    *("max_samples", "deduplicate"),
    *(field.name for group in (EvaluationSettings, OutputSettings, RewardSettings) for field in fields(group)),
)


@dataclass(frozen=True)
class TrainerConfig:
    """All that a Trainer is made from. A run makes one, and so does `open_without_data`."""

    setup: ModelSetup  # with the settings that depend on the machine filled in
    world: World
    rows: RowSteps
    frozen: FrozenModel | None = None  # one that had to score the data before the trained model loads


def open_without_data(given: RunConfig, loaded: PreTrainedModel | None = None) -> TrainerConfig:
    """Join the other ranks, if there are any, and settle all that a Trainer needs before its weights load."""
    given.need("model")
    workers = given.layout.nproc or 1
    if workers > 1 and find_place() is None:
        raise InputError(f"A Trainer starts no workers. Run the script with: torchrun --nproc_per_node {workers}")
    return settle_without_data(given, join(given), loaded)


def settle_without_data(given: RunConfig, world: World, loaded: PreTrainedModel | None = None) -> TrainerConfig:
    """Do the same, among ranks that have joined already."""
    _say_unused(given)
    given, spec = open_start(given, loaded)
    facts = facts_of(spec, given)
    combinations.check(given, facts)
    spec = for_images(spec, given, None)
    given = with_able_engine(given, {**facts, Fact.IMAGES: spec.images is not None})
    rows = RowSteps(given, spec.prompting, world, spec.vocabulary)
    config = defaults.for_objective(given, _likely_objective(given))
    config = defaults.for_length(config, given.training.max_steps or 0)
    setup = ModelSetup(config, spec, marker_token_ids=rows.encoder.marker_token_ids())
    setup.fit_config()
    setup.check_frozen_model()
    return TrainerConfig(on_device(setup, world), world, rows)


def _likely_objective(given: RunConfig) -> str:
    """Each call's rows pick their own objective. The defaults come from one that has all the given settings."""
    if given.objective.objective:
        return given.objective.objective
    usual = objectives_for("chats")[0]
    fitting = objectives_taking(given.objective)
    if fitting and usual not in fitting:
        return fitting[0]
    return usual


def _say_unused(given: RunConfig) -> None:
    unused = given.changed(*_OF_THE_LOOP)
    if not given.training.max_steps:
        unused += given.changed(*_OF_THE_SCHEDULE)
    if given.trains and unused:
        text = f"A Trainer has no loop, so these have no effect: {', '.join(unused)}."
        notice("settings_unused", text, settings=unused)
    if given.changed("lmbda"):
        text = "lmbda has no effect in a Trainer: pass it the rows that `sample` gives."
        notice("settings_unused", text, settings=["lmbda"])
