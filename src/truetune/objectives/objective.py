"""The base class of objectives: all that the rest of the package may ask of one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, TypeVar

from truetune.objectives.interfaces import FrozenSpec, Inputs, Loss, Passes, StepSources, Totals

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.head import Head
    from truetune.core.step import StepBatch, StepSource
    from truetune.core.tree import Tree

FAILURE_REWARD = "eval_failure_reward"  # what a rollout whose agent failed counts as in `eval_reward`
FAILURE_METRICS = ("eval_agent_failures", FAILURE_REWARD)
Metrics = TypeVar("Metrics", bound=Mapping[str, float])


@dataclass(frozen=True)
class BestMetric:
    """The metric that ranks a run's evaluations, for its best checkpoint and for early stopping."""

    name: str
    higher_is_better: bool = False

    def __str__(self) -> str:
        return f"{'highest' if self.higher_is_better else 'lowest'} {self.name}"

    def as_loss(self, metrics: Mapping[str, float]) -> float:
        """Return the metric of an evaluation, with the sign that makes the best one the lowest."""
        value = float(metrics[self.name])
        return -value if self.higher_is_better else value

    def best_of(self, evaluations: Sequence[Metrics]) -> Metrics:
        """Return the evaluation that a run would have kept as its best."""
        best = evaluations[0]
        for later in evaluations[1:]:
            if self.as_loss(later) + failure_handicap(later, best) < self.as_loss(best):
                best = later
        return best


def failure_handicap(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    """Return how much of `one`'s lead in reward goes when both evaluations count a failed agent at the lower value.

    Each has counted it as its own worst rollout, which flatters one that failed on the rows that score worst.
    """
    share, reward = (one.get(name, 0.0) for name in FAILURE_METRICS)
    other_share, other_reward = (other.get(name, 0.0) for name in FAILURE_METRICS)
    lowest = min(reward, other_reward)
    return share * (reward - lowest) - other_share * (other_reward - lowest)


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A loss, with its settings, its steps, its evaluation and the frozen model that it needs.

    A field made with `setting` becomes a setting. Any other field reads the setting of its name. The smallest
    objective has a `name`, its `rows` and a `loss`: see `simpo.py`.
    """

    # How it is named and described.
    name: ClassVar[str] = ""  # the value of the setting `objective`
    title: ClassVar[str] = ""
    lesson: ClassVar[str] = ""  # what the model will learn, in a sentence for a newcomer
    goal: ClassVar[str] = ""  # the page offers it in these words, beside "What my data shows"
    legend: ClassVar[str] = ""  # what becomes of a preview's highlighted tokens, unless they are learned or avoided

    # Which rows it takes, and what chooses it.
    rows: ClassVar[tuple[str, ...]] = ()  # the kinds of row that it trains
    default_for: ClassVar[tuple[str, ...]] = ()  # the kinds that choose it
    implied_by: ClassVar[tuple[str, ...]] = ()  # the settings that choose it
    prefers: ClassVar[Literal["text", "chats"] | None] = "chats"  # how it reads a row that could be either
    has_labels: ClassVar[bool] = False  # a row's answer is one of a set, and an evaluation scores them all
    chosen_only: ClassVar[bool] = False  # of preference data, it reads the good answers alone

    # How it trains.
    learning_rates: ClassVar[tuple[float, float]] = (1e-6, 5e-5)  # with all weights trained, and with LoRA
    dropout: ClassVar[bool] = False  # it would put noise into a difference between two passes
    compares: ClassVar[bool] = False  # answers with each other, or with a reference model's
    imitates: ClassVar[bool] = False  # it learns a teacher's distribution, and not the rows' own tokens
    learns_from_rewards: ClassVar[bool] = False  # its rows are prompts, and reward_funcs score what the model samples
    frozen_setting: ClassVar[str] = ""  # the setting that can name its frozen model
    needs_totals: ClassVar[bool] = False  # it has `totals`

    # What it makes of the model.
    classifier: ClassVar[bool] = False  # the model gives a whole chat one score
    continues_text: ClassVar[bool] = False  # the model continues documents, and does not answer chats

    @property
    def equal_weights(self) -> bool:
        """Whether the loss weighs all of its head's values alike, which saves the head a product."""
        return False

    @property
    def is_cross_entropy(self) -> bool:
        """Whether the loss is the plain sum of the trained tokens' negative log-probs."""
        return False

    @property
    def writes_answers(self) -> bool:
        """Whether it trains on the model's own samples, so that its examples are not known beforehand."""
        return self.learns_from_rewards

    @property
    def frozen(self) -> FrozenSpec | None:
        """The reference or the teacher that it needs."""
        return None

    @property
    def best_metric(self) -> BestMetric:
        return BestMetric("eval_loss")

    def training_steps(self, sources: StepSources) -> StepSource:
        """Choose where the steps come from."""
        return sources.as_given()

    def evaluation_steps(self, sources: StepSources) -> StepSource | None:
        """Choose the steps over which a held-out set's loss is measured. None where it has no loss."""
        return sources.as_given()

    def frozen_steps(self, step: StepBatch) -> list[StepBatch]:
        """Return all that this step will ask the frozen model to score, so that a run can do that beforehand."""
        return [step]

    def count(self, tree: Tree) -> int:
        """Return what an example adds to the step's denominator."""
        return 1

    def totals(self, step: StepBatch, passes: Passes) -> dict[str, float]:
        """Return the sums over examples that each example's loss depends on.

        Training takes them over one step. An evaluation adds them up over its whole set first, so that its result
        does not depend on `batch_size`.
        """
        return {}

    def prepare(self, step: StepBatch, passes: Passes, totals: Totals) -> dict[str, Tensor]:
        """Return values for each example that need the totals or another pass. `loss` gets `inputs.examples`."""
        return {}

    def head(self, step: StepBatch, passes: Passes) -> Head | None:
        """Return the head whose values the loss gets in place of the targets' log-probs."""
        return None

    def loss(self, log_probs: Tensor, inputs: Inputs) -> Loss:
        """Return the sum of the loss over a micro-batch's examples."""
        raise NotImplementedError

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return an evaluation's metrics, with any that follow from their means."""
        return metrics
