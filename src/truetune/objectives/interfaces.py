"""What passes between an objective and the Trainer: a loss's inputs and result, and what it can ask for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from truetune.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.head import Head
    from truetune.core.step import StepBatch, StepSource

Totals = Mapping[str, float]


class MissingColumn(InputError, KeyError):
    """A loss asked for a per-token column that the rows do not have."""

    __str__ = InputError.__str__  # KeyError's would quote the message


class Inputs(dict[str, "Tensor"]):
    """A micro-batch's named arrays, with a value for each trained token: `example`, `branch` and the rows' columns.

    Attributes:
        lengths: The number of trained tokens, as `[examples, branches]`.
        examples: What `Objective.prepare` gave, for these examples.
    """

    def __init__(self, arrays: Mapping[str, Tensor], slots: Tensor, lengths: Tensor) -> None:
        super().__init__(arrays)
        self._slots = slots
        self.lengths = lengths
        self.examples: dict[str, Tensor] = {}

    def __missing__(self, name: str) -> Tensor:
        raise MissingColumn(
            f"The loss asks for {name!r}, but inputs has {', '.join(self)}. "
            "A column is there if every row gives it as a list as long as its input_ids."
        )

    def sums(self, values: Tensor) -> Tensor:
        """Add up a value for each token over each answer.

        Args:
            values: One value for each trained token, such as `log_probs`.

        Returns:
            `[examples, 2]`. The second column is for a pair's rejected answer, and is 0 where there is none.

        Examples:
            >>> chosen, rejected = inputs.sums(log_probs).unbind(1)
        """
        zeros = values.new_zeros(self.lengths.numel())
        return zeros.index_add(0, self._slots, values).view(self.lengths.shape)

    def of_example(self, number: int, tokens: slice) -> Inputs:
        """Return the arrays of one of the examples alone, whose trained tokens are at `tokens`."""
        arrays = {name: values[tokens] for name, values in self.items()}
        slots = self._slots[tokens] - number * self.lengths.shape[1]
        return Inputs(arrays, slots, self.lengths[number : number + 1])

    def by_token(self, values: Tensor) -> Tensor:
        """Repeat a value for each example over that example's trained tokens."""
        return values[self._slots // self.lengths.shape[1]]


@dataclass(frozen=True)
class Loss:
    """Sums over a micro-batch. The Trainer divides them by the count of the whole step."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class FrozenSpec:
    """A model that scores the same examples and is not trained: a reference or a teacher.

    Attributes:
        role: What messages call it. A run stores its values in a folder of this name.
        setting: The setting that names it.
        model: Its name, or None for the trained model as it started.
        stored: Whether a run scores its known examples before it trains, and then does without the model.
        quantization: How its weights are kept. "same" follows the trained model's settings.
        head: Builds the head that gives its values at each target, from the number of tokens that both models have.
            That compares whole distributions, so the tokenizers must be equal. Without one, it gives log-probs.
        url: The server that gives its values, in place of `model`.
    """

    role: str
    setting: str
    model: str | None
    stored: bool
    quantization: Literal["4bit", "8bit", "same"] | None = "same"
    head: Callable[[int], Head] | None = None
    url: str | None = None


class FrozenScores(Protocol):
    """What a frozen model gives, whether it is loaded or its values were stored."""

    @property
    def head(self) -> Head | None: ...

    def sequence_log_probs(self, step: StepBatch) -> Tensor | None:
        """Return `[examples, branches]` on the host, or None while the trained model is still its own reference."""

    def own_values(self, step: StepBatch) -> dict[int, Tensor]:
        """Return what `head` gives for the examples that this rank computes, by their places in the step."""


class Passes(Protocol):
    """The passes without gradients that an objective can ask for. Every rank makes each call."""

    def sequence_log_probs(self, step: StepBatch) -> Tensor:
        """Return the trained model's log-probs, as `[examples, branches]` on the host."""

    def frozen_model(self, spec: FrozenSpec) -> FrozenScores: ...


class StepSources(Protocol):
    """The ways in which a run can turn one set of rows into steps. The objective picks one."""

    @property
    def has_answers(self) -> bool:
        """Whether the rows are more than prompts."""

    def as_given(self) -> StepSource:
        """Return the rows as they are."""

    def own_answers(self, share: float) -> StepSource:
        """Return the rows with this share of their answers written anew by the model that is training."""

    def rollouts(self) -> StepSource:
        """Return groups of sampled completions, scored by the run's rewards."""
