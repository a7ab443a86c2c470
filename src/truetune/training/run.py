"""A run with its model loaded: the Trainer, the source of its steps, its frozen model and its evaluations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from truetune.config import RunConfig, combinations
from truetune.core.step import StepBatch, StepSource
from truetune.distributed.world import World
from truetune.evaluation.benchmarks.tasks import Benchmarks
from truetune.evaluation.labels import LabelEvaluator
from truetune.evaluation.metrics import HeldOutSet, LossEvaluator
from truetune.evaluation.rewards import evaluate_rewards
from truetune.evaluation.scores import Evaluation, Evaluator
from truetune.kernels import tf32
from truetune.objectives.grpo import GRPO
from truetune.rl.rollouts.runner import EpisodeRunner
from truetune.runs.inputs import check_base
from truetune.runs.setup import RunSetup
from truetune.training.frozen.model import FrozenModel
from truetune.training.own_answers import OwnAnswers
from truetune.training.rollouts import episode_runner, leave_result_on_servers, rollout_steps
from truetune.training.row_steps import RowSteps
from truetune.training.sources import DatasetSteps, StreamSteps, held_out_steps, training_steps
from truetune.training.trainer import Trainer
from truetune.training.trainer_config import TrainerConfig, settle_without_data


class Run:
    """Puts together what the objective asks for. Every rank makes each call."""

    def __init__(self, setup: RunSetup, world: World, folder: Path | None = None, resuming: bool = False) -> None:
        """`folder` is where a run that trains stores its frozen model's values."""
        self.setup = setup
        self.world = world
        self._dataset = training_steps(setup, world.is_main)
        self._held_out = held_out_steps(setup)
        self._benchmarks = Benchmarks(setup.config) if setup.config.evaluation.eval_tasks else None
        self.frozen = self._open_frozen_model(folder, resuming)
        rows = RowSteps(setup.config, setup.spec.prompting, world, setup.vocabulary)
        self.trainer = Trainer(TrainerConfig(setup, world, rows, self.frozen))
        self._episodes = episode_runner(self.trainer, setup.task, setup.plan) if setup.task else None
        self.source: StepSource = self._dataset
        if setup.config.trains:
            self.source = setup.objective.training_steps(_Sources(self._dataset, self.trainer, self._episodes))

    def score_starting_model(self, should_stop: Callable[[], bool]) -> None:
        """Where the reference is the model as it started, store its values. Call this before any weight changes."""
        if self.frozen and self.frozen.spec.stored and not self.frozen.spec.model and self.setup.config.trains:
            self.frozen.score_ahead(self._steps_to_score(with_first=False), should_stop)

    def has_held_out(self, name: str = "eval") -> bool:
        return any(steps.name.startswith(name) for steps in self._held_out)

    def evaluate(self, name: str = "eval") -> dict[str, float]:
        """Return the metrics on the held-out sets, "eval" or "test"."""
        return self.evaluation(name).metrics

    def evaluation(self, name: str = "eval") -> Evaluation:
        """Return those metrics with each row's scores. Of the evaluators that name a leading metric, the last wins."""
        evaluation = Evaluation()
        for evaluator in self._evaluators(name):
            evaluation.update(evaluator())
        return evaluation

    def hand_over(self) -> None:
        """Leave the result with the servers that the run sampled from. Call this once it is saved."""
        if self._episodes:
            leave_result_on_servers(self._episodes)

    def benchmark(self) -> Evaluation:
        """Return the scores on `eval_tasks`, which are too slow for every evaluation. Empty if there are none."""
        if self._benchmarks is None:
            return Evaluation()
        return run_benchmarks(self._benchmarks, self.trainer)

    def close(self) -> None:
        if self._episodes:
            self._episodes.close()
        if tf32.FAST_PATH.name in self.trainer.engine.scorer.plan.fast_paths:
            tf32.turn_off()  # it holds for the whole process, and the next model's rotary angles are not guarded

    def _evaluators(self, name: str) -> list[Evaluator]:
        objective = self.setup.objective
        sets = []
        for steps in self._held_out:
            if not steps.name.startswith(name):
                continue
            source = objective.evaluation_steps(_Sources(steps, self.trainer, self._episodes, held_out=True))
            if source is not None:
                sets.append(HeldOutSet(steps.name, source, steps.plan.total_steps, steps.plan.size))
        evaluators: list[Evaluator] = []
        loss = LossEvaluator(self.trainer, objective, name, sets)
        if sets and self.setup.data.labels:
            encoder = self.trainer.sampler.encoder
            evaluators.append(LabelEvaluator(self.trainer, encoder, loss, not self.setup.config.trains))
        elif sets:
            evaluators.append(loss)
        if self._episodes and name == "eval":
            evaluators.append(partial(evaluate_rewards, self._episodes, objective, self.setup.eval_plan))
        return evaluators

    def _open_frozen_model(self, folder: Path | None, resuming: bool) -> FrozenModel | None:
        """A named model whose values are stored is gone before the trained model loads."""
        setup = self.setup
        spec = setup.objective.frozen
        if spec is None:
            return None
        model = FrozenModel(spec, setup, self.world)
        stores = spec.stored and (setup.config.trains or model.head is None)  # a head's values need a folder
        if stores and folder and setup.config.trains:
            model.keep_in(folder, setup.data.fingerprint, self._steps_to_score(), resuming)
        if spec.model and stores:
            model.score_ahead(self._steps_to_score())
            if not (setup.data.stream and setup.config.trains):
                model.unload()
        elif spec.model and (setup.config.trains or not setup.objective.learns_from_rewards):
            model.load()
        return model

    def _steps_to_score(self, with_first: bool = True) -> list[StepBatch]:
        """Return all that the frozen model can score beforehand.

        Before its first update a model is its own reference, so a step that comes only then needs no pass.
        """
        steps = list(self._distinct_steps)
        if not with_first and len(steps) == self.setup.plan.total_steps:
            steps = steps[1:]
        for held_out in self._held_out:
            steps += held_out.distinct_steps()
        return [scored for step in steps for scored in self.setup.objective.frozen_steps(step)]

    @cached_property
    def _distinct_steps(self) -> list[StepBatch]:
        return self._dataset.distinct_steps()


def run_benchmarks(benchmarks: Benchmarks, trainer: Trainer) -> Evaluation:
    """Score the weights as they are now. Every rank makes the call."""
    from truetune.evaluation.benchmarks.model import HarnessModel  # it needs the extra

    # The harness's `hf` model follows this even where it decodes greedily.
    penalty = getattr(trainer.engine.scorer.base.generation_config, "repetition_penalty", None) or 1.0
    seed = trainer.config.training.seed
    return benchmarks.evaluate(HarnessModel(trainer, trainer.sampler.sample, trainer.setup.spec, seed, penalty))


def benchmark_alone(config: RunConfig, world: World) -> Evaluation:
    """Load a model and score it, for an evaluation that has no data."""
    opened = settle_without_data(config, world)
    combinations.check(opened.setup.config)
    check_base(opened.setup.spec)
    benchmarks = Benchmarks(config)
    return run_benchmarks(benchmarks, Trainer(opened))


@dataclass(frozen=True)
class _Sources:
    """What an objective can make of one set of rows."""

    steps: DatasetSteps | StreamSteps
    trainer: Trainer
    episodes: EpisodeRunner | None
    held_out: bool = False

    @property
    def has_answers(self) -> bool:
        return isinstance(self.steps, StreamSteps) or self.steps.examples[0].target_count > 0

    def as_given(self) -> StepSource:
        return self.steps

    def own_answers(self, share: float) -> StepSource:
        assert isinstance(self.steps, DatasetSteps), "a stream is refused before this"
        return OwnAnswers(self.steps, self.trainer, share, self.held_out)

    def rollouts(self) -> StepSource:
        assert self.episodes is not None, "a run with no rewards is refused before this"
        assert isinstance(self.steps, DatasetSteps), "a stream is refused before this"
        return rollout_steps(self.trainer, self.episodes, cast(GRPO, self.trainer.setup.objective), self.steps.examples)
