"""All that is settled before any weights load: the model's config, the tokenizer, the data and the steps."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune import console
from truetune.config import RunConfig, Settings, defaults
from truetune.config.resolved import resolve
from truetune.data.order import StepPlan, StreamPlan, TokenStepPlan, example_sizes
from truetune.data.run_data import RunData
from truetune.errors import InputError
from truetune.model.loading import check_can_run
from truetune.model.scratch import fit_to_tokenizer
from truetune.model.spec import ModelSpec
from truetune.objectives import Objective, implied_objective
from truetune.objectives.custom import CustomLoss
from truetune.objectives.interfaces import FrozenSpec
from truetune.optim.schedules import ScheduleConfig, learning_rate_schedule
from truetune.rl.rewards.task import Task, open_task
from truetune.runs.frozen_checks import CheckedModel, check_frozen
from truetune.runs.models.images import for_images
from truetune.runs.models.inheritance import as_trained, with_inherited
from truetune.runs.models.reading import read_spec
from truetune.runs.models.reward_model import RewardModel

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
    def settings(self) -> Settings:
        return self.config.flat()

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
        return check_frozen(frozen, self.spec, self._longest_example())

    def check_frozen_model(self) -> None:
        frozen = self.objective.frozen
        if frozen and frozen.model:
            self.check_frozen(frozen)

    def fit_config(self) -> None:
        """A new model takes the vocabulary that the data has left the tokenizer with."""
        if self.spec.from_scratch:
            fit_to_tokenizer(self.spec.config, self.tokenizer, self.config.model)

    def _longest_example(self) -> int:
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
        return self.data.columns_fingerprint if self.loss or self.objective.classifier else ""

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

    def _longest_example(self) -> int:
        limit = super()._longest_example()
        if self.data.stream or self.objective.writes_answers:
            return limit
        return min(limit, self.data.summary.longest)

    def eval_plan(self, size: int) -> StepPlan:
        batch_size, limit = self.plan.batch_size, self.settings.eval_max_batches
        return StepPlan(min(size, limit * batch_size) if limit else size, batch_size)


def open_start(config: RunConfig, loaded: PreTrainedModel | None = None) -> tuple[RunConfig, ModelSpec]:
    """Read the spec of the model that a run starts from, and fill in the settings that the model settles."""
    spec = read_spec(config, loaded)
    config = with_inherited(config, spec)
    check_can_run(spec, config)
    objective = implied_objective(not spec.head.predicts_tokens, config.changed)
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
        raise InputError(f"max_length is {asked:,}, but {spec.name} has {limit:,} positions.", remedy=remedy)
    return asked


def open_reward_model(name: str, settings: Settings) -> RewardModel:
    return RewardModel(name, settings.to_config())


def _step_plan(settings: Settings, data: RunData) -> StepPlan:
    shared: dict[str, Any] = {"size": len(data.train), "seed": settings.seed, "shuffle": settings.shuffle}
    shared |= {"epochs": settings.num_train_epochs, "max_steps": settings.max_steps}
    shared["endless"] = getattr(data.train, "endless", False)
    summary, tokens = data.summary, settings.batch_tokens
    if data.stream:
        if not settings.max_steps:
            raise InputError("A stream has no known length, and the schedule needs one. Set max_steps.")
        typical = tokens and max(round(tokens * summary.examples / summary.tokens), 1)
        return StreamPlan(batch_size=typical or int(settings.batch_size or 1), **shared)
    if not tokens:
        return StepPlan(batch_size=int(settings.batch_size or 1), repeats=settings.num_iterations, **shared)
    if tokens < summary.largest:
        console.notice(f"An example of {summary.largest:,} tokens is above batch_tokens, and makes a step of its own.")
    if summary.tokens > (summary.examples - len(settings.data)) * summary.largest:  # equal windows need no index
        return StepPlan(batch_size=max(tokens // summary.largest, 1), **shared)
    mean = max(round(tokens * summary.examples / summary.tokens), 1)
    return TokenStepPlan(batch_size=mean, tokens=tokens, sizes=partial(example_sizes, data.train), **shared)


def _say_ignored(settings: Settings, data: RunData) -> None:
    """Notices and not errors, since stored runs have these settings and must open."""
    reasons = {
        "eval_max_batches": data.eval is None and data.test is None and "there is no data to evaluate on",
        "hub_private_repo": not settings.push_to_hub and "nothing is uploaded without push_to_hub",
        "output_prefix": "it is for truetune tokenize, and a run writes to output_dir",
        **dict.fromkeys(("adam_beta1", "adam_epsilon"), settings.optim == "adafactor" and "optim is adafactor"),
    }
    for name in filter(reasons.get, settings.changed(*reasons)):
        console.notice(f"{name} is ignored: {reasons[name]}.")


def open_run(
    config: RunConfig | Settings, data_ranks: int = 1, loaded: Any = None, loads_code: bool = True
) -> RunSetup:
    settings = config.flat() if isinstance(config, RunConfig) else config
    settings.need("model", "data")
    config, spec = open_start(settings.to_config(), loaded)
    settings = config.flat()
    data, task = open_task(
        settings, spec.tokenizer, spec.vocabulary, spec.position_limit, open_reward_model, loads_code
    )
    settings = replace(settings, template_date=data.template_date)
    spec = for_images(spec, config, data.has_images)
    width = getattr(spec.text_config, "hidden_size", 0)
    settings = defaults.for_objective(settings.to_config(), data.objective, data_ranks, width).flat()
    needs_evaluation = settings.changed(
        "eval_steps", "eval_on_start", "load_best_model_at_end", "early_stopping_patience"
    )
    if settings.trains and data.eval is None and needs_evaluation:
        raise InputError(f"{needs_evaluation[0]} needs data to evaluate on. Set eval_data or eval_fraction.")
    plan = _step_plan(settings, data)
    settings = defaults.for_length(settings.to_config(), plan.total_steps).flat()
    if settings.trains:
        learning_rate_schedule(resolve(ScheduleConfig, settings), plan.total_steps)  # refuses one that does not fit
        _say_ignored(settings, data)
    if settings.trains and settings.lora_r and settings.model_config:
        console.notice("An adapter cannot hold model_config. truetune applies it again, but plain peft will not.")
    setup = RunSetup(
        settings.to_config(),
        as_trained(spec, settings.to_config(), data.stop_token_ids),
        data,
        plan,
        task=task,
        marker_token_ids=data.marker_token_ids,
        stop_token_ids=data.stop_token_ids,
    )
    setup.fit_config()
    setup.check_frozen_model()
    return setup
