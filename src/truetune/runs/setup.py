"""All that is settled before any weights load: the model's config, the tokenizer, the data and the steps."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune.config import RunConfig, combinations, defaults
from truetune.config.rules import Fact, Known
from truetune.data.order import StepPlan, StreamPlan, TokenStepPlan, example_sizes
from truetune.data.run_data import RunData
from truetune.distributed.deepspeed_config import check_agrees, with_able_engine
from truetune.errors import InputError
from truetune.model.loading import check_can_run
from truetune.model.scratch import fit_to_tokenizer
from truetune.model.spec import ModelSpec
from truetune.notices import notice
from truetune.objectives import Objective, implied_objective
from truetune.objectives.custom import CustomLoss
from truetune.objectives.interfaces import FrozenSpec
from truetune.optim.schedules import learning_rate_schedule
from truetune.rl.rewards.task import Task
from truetune.runs.data_setup import open_data
from truetune.runs.facts import facts_of
from truetune.runs.frozen_checks import CheckedModel, check_frozen
from truetune.runs.models.images import for_images
from truetune.runs.models.inheritance import as_trained, with_default_system_prompt, with_inherited
from truetune.runs.models.reading import read_spec
from truetune.runs.models.saved import with_shared_system_prompt

DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Workload:
    """How large the examples and the steps are, in tokens. Memory and fixed shapes are planned for this."""

    longest: int  # path
    largest: int  # example
    paths: int  # of an example
    step_examples: int
    step_tokens: int  # at most
    total_tokens: int  # over the whole run, about; 0 where that is not known


@dataclass(frozen=True)
class ModelSetup:
    """All that a Trainer needs. It knows no data."""

    config: RunConfig
    spec: ModelSpec
    _: KW_ONLY
    marker_token_ids: tuple[int, ...] = ()  # the special and added tokens that examples use
    stop_token_ids: tuple[int, ...] = ()  # the trained tokens that end a turn

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.spec.tokenizer

    @cached_property
    def objective(self) -> Objective:
        return self.config.objective_for()

    @property
    def vocabulary(self) -> int:
        return self.spec.vocabulary

    @property
    def workload(self) -> Workload:
        """Rows that are yet to come can have any length up to `max_length`."""
        length = int(self.config.data.max_length or 0)
        examples = int(self.config.training.batch_size or 1)
        return Workload(length, length, 1, examples, examples * length, total_tokens=0)

    def check_frozen(self, frozen: FrozenSpec) -> CheckedModel:
        """Open the teacher or the reference model that `frozen` names, and refuse one that does not match."""
        return check_frozen(frozen, self.spec, self.longest_example())

    def check_frozen_model(self) -> None:
        frozen = self.objective.frozen
        if frozen and frozen.model:
            self.check_frozen(frozen)

    def fit_config(self) -> None:
        """Give a new model the vocabulary that the data has left the tokenizer with."""
        if self.spec.from_scratch:
            fit_to_tokenizer(self.spec.config, self.tokenizer, self.config.model)

    def longest_example(self) -> int:
        return int(self.config.data.max_length or 0)


@dataclass(frozen=True)
class RunSetup(ModelSetup):
    """A model with the data and the steps of a run."""

    data: RunData
    plan: StepPlan
    loss: CustomLoss | None = None  # in place of the objective's
    task: Task | None = None  # where the run has rewards

    @cached_property
    def objective(self) -> Objective:
        return self.loss or self.config.objective_for(self.data.objective)

    @property
    def columns_fingerprint(self) -> str:
        """Columns that no loss reads are no part of the run."""
        if self.loss or self.objective.classifier:
            return self.data.columns_fingerprint
        return ""

    @property
    def workload(self) -> Workload:
        summary = self.data.summary
        examples = self.plan.batch_size
        typical = examples * summary.tokens // max(summary.examples, 1)
        most = examples * summary.largest * getattr(summary, "generations", 1)
        return Workload(
            longest=summary.longest,
            largest=summary.largest,
            paths=len(self.data.train[0].paths) if len(self.data.train) else 1,
            step_examples=examples,
            step_tokens=min(summary.tokens, most, 2 * typical + summary.largest),
            total_tokens=round(summary.tokens * self.plan.total_steps / self.plan.steps_per_epoch),
        )

    @property
    def total_tokens(self) -> int:
        return self.workload.total_tokens

    def longest_example(self) -> int:
        limit = super().longest_example()
        if self.data.stream or self.objective.writes_answers:
            return limit
        return min(limit, self.data.summary.longest)

    def eval_plan(self, size: int) -> StepPlan:
        """Return the steps of an evaluation on `size` examples."""
        batch_size = self.plan.batch_size
        limit = self.config.evaluation.eval_max_batches
        return StepPlan(min(size, limit * batch_size) if limit else size, batch_size)


def open_start(config: RunConfig, loaded: PreTrainedModel | None = None) -> tuple[RunConfig, ModelSpec]:
    """Read the spec of the model that a run starts from, and fill in the settings that the model settles."""
    config = with_shared_system_prompt(config)
    spec = read_spec(config, loaded)
    config = with_inherited(config, spec)
    objective = implied_objective(not spec.head.predicts_tokens, config.changed)
    check_can_run(spec, config)
    return config.with_defaults(objective=objective, max_length=_max_length(config, spec)), spec


def _max_length(config: RunConfig, spec: ModelSpec) -> int:
    asked = config.data.max_length
    limit = spec.position_limit
    if not asked:
        return min(DEFAULT_MAX_LENGTH, limit or DEFAULT_MAX_LENGTH)
    if limit and asked > limit:
        remedy = f"Set `max_length={limit}` or less."
        if spec.from_scratch or getattr(spec.text_config, "rope_parameters", None):  # no table of positions
            remedy += f" Or train it for longer sequences: `model_config='{{max_position_embeddings: {asked}}}'`"
        raise InputError(
            f"max_length is {asked:,}, but {spec.name} has {limit:,} positions.", remedy=remedy, settings=["max_length"]
        )
    return asked


def _step_plan(config: RunConfig, data: RunData) -> StepPlan:
    """Decide which examples make each step."""
    training = config.training
    shared: dict[str, Any] = {
        "size": len(data.train),
        "seed": training.seed,
        "shuffle": training.shuffle,
        "epochs": training.num_train_epochs,
        "max_steps": training.max_steps,
        "endless": getattr(data.train, "endless", False),
    }
    tokens = training.batch_tokens
    summary = data.summary
    examples = training.batch_size or 1
    if tokens:
        examples = max(round(tokens * summary.examples / summary.tokens), 1)  # on average
    if data.stream:
        return StreamPlan(batch_size=examples, **shared)
    if not tokens:
        return StepPlan(batch_size=examples, repeats=config.objective.num_iterations, **shared)
    if tokens < summary.largest:
        text = f"An example of {summary.largest:,} tokens is above batch_tokens, and makes a step of its own."
        notice("example_above_step", text, settings=["batch_tokens"])
    if summary.tokens > (summary.examples - len(config.data.sources)) * summary.largest:  # equal windows need no index
        return StepPlan(batch_size=max(tokens // summary.largest, 1), **shared)
    return TokenStepPlan(batch_size=examples, tokens=tokens, sizes=partial(example_sizes, data.train), **shared)


def _check_training(config: RunConfig, plan: StepPlan, known: Known) -> None:
    """Refuse a schedule that does not fit the run, and say which settings have no effect on it."""
    learning_rate_schedule(config.training, plan.total_steps)
    combinations.say_ignored(config, known)
    if config.adapter.lora_r and config.model.model_config:
        text = "An adapter cannot hold model_config. truetune applies it again, but plain peft will not."
        notice("model_config_beside_adapter", text, settings=["model_config"])


def open_run(
    config: RunConfig, data_ranks: int = 1, loaded: PreTrainedModel | None = None, loads_code: bool = True
) -> RunSetup:
    """Settle a run in stages: the model, the data with its objective, and the steps. Each fills in its defaults.

    Args:
        config: The settings as they were given.
        data_ranks: How many ranks share a step's examples.
        loaded: The model, if it was passed as an object.
        loads_code: False leaves the user's rewards and tools unloaded, and the run with no task.
    """
    config.need("model", "data")
    config, spec = open_start(config, loaded)
    facts = facts_of(spec, config)
    combinations.check(config, facts)

    data, task = open_data(config, spec, loads_code)
    known = {**facts, Fact.HELD_OUT: data.eval is not None, Fact.TEST_DATA: data.test is not None}
    config = config.updated(objective=data.objective, template_date=data.template_date)
    combinations.check(config, known)
    spec = for_images(spec, config, data.has_images)
    spec = with_default_system_prompt(spec, config, data.shared_system_text)
    config = defaults.for_objective(config, data.objective, data_ranks, getattr(spec.text_config, "hidden_size", 0))

    plan = _step_plan(config, data)
    config = defaults.for_length(config, plan.total_steps)
    if config.trains:
        _check_training(config, plan, known)
        if config.layout.deepspeed:
            check_agrees(config.updated(max_steps=plan.total_steps), data_ranks)
    config = with_able_engine(config, {**known, Fact.IMAGES: spec.images is not None})

    setup = RunSetup(
        config,
        as_trained(spec.prompted(labels=data.labels or spec.prompting.labels), config, data.stop_token_ids),
        data,
        plan,
        task=task,
        marker_token_ids=data.marker_token_ids,
        stop_token_ids=data.stop_token_ids,
    )
    setup.fit_config()
    setup.check_frozen_model()
    return setup
