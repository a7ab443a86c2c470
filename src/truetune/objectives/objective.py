"""What an objective declares, takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from truetune.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.step import StepBatch
    from truetune.core.tree import Tree


class MissingColumn(InputError, KeyError):
    __str__ = InputError.__str__  # KeyError's would quote the message


class Inputs(dict[str, "Tensor"]):
    """A micro-batch's named arrays, with a value for each trained token: `example`, `branch` and the rows' columns."""

    def __init__(self, arrays: Mapping[str, Tensor], slots: Tensor, lengths: Tensor) -> None:
        super().__init__(arrays)
        self._slots = slots
        self.lengths = lengths  # [examples, branches]
        self.examples: dict[str, Tensor] = {}  # what `Objective.prepare` gave, for these examples

    def __missing__(self, name: str) -> Tensor:
        raise MissingColumn(
            f"The loss asks for {name!r}, but inputs has {', '.join(self)}. "
            "A column is there if every row gives it as a list as long as its input_ids."
        )

    def sums(self, values: Tensor) -> Tensor:
        """From a value for each token to `[examples, branches]`."""
        return values.new_zeros(self.lengths.numel()).index_add(0, self._slots, values).view(self.lengths.shape)

    def by_token(self, values: Tensor) -> Tensor:
        """From a value for each example to one for each of its tokens."""
        return values[self._slots // self.lengths.shape[1]]


@dataclass(frozen=True)
class Loss:
    """Sums over a micro-batch. The Trainer divides them by the count of the whole step."""

    total: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)


class Teacher(NamedTuple):
    """A frozen model that runs on the same examples."""

    setting: str  # that names it
    model: str
    quantization: str | None
    head: Any  # a `heads.Head`
    stored_width: int  # above 0, the head gives this many values a target, and a run stores them before it trains


class Passes(Protocol):
    """The passes without gradients that an objective can ask for. Log-probs are `[examples, branches]`, on the host."""

    def sequence_log_probs(self, step: StepBatch) -> Tensor: ...

    def reference_log_probs(self, step: StepBatch) -> Tensor | None:
        """None while the model is still its own reference."""

    def teacher_values(self, step: StepBatch) -> tuple[Any, dict[int, Tensor]]:
        """The teacher's head, and what it gives for the examples that this rank computes, by their places."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A field made with `setting` becomes a setting. Any other field reads the setting of its name."""

    name: ClassVar[str] = ""  # the value of the setting `objective`
    title: ClassVar[str] = ""
    lesson: ClassVar[str] = ""  # what the model will learn, in a sentence for a newcomer
    legend: ClassVar[str] = ""  # what becomes of a preview's highlighted tokens, unless they are learned or avoided
    implied_by: ClassVar[str] = ""  # a setting that chooses it
    prefers: ClassVar[Literal["text", "chats"] | None] = "chats"  # how it reads a row that could be either
    continues_text: ClassVar[bool] = False  # its result continues documents, and does not answer chats
    learns_from_rewards: ClassVar[bool] = False  # its rows are prompts, and reward_funcs score what the model samples
    rows: ClassVar[tuple[str, ...]] = ()  # the kinds of row that it trains
    default_for: ClassVar[tuple[str, ...]] = ()  # the kinds that choose it
    chosen_only: ClassVar[bool] = False  # of preference data, it reads the good answers alone
    learning_rates: ClassVar[tuple[float, float]] = (1e-6, 5e-5)  # with all weights trained, and with LoRA
    dropout: ClassVar[bool] = False  # it would put noise into a difference between two passes
    compares: ClassVar[bool] = False  # answers with each other, or with a reference model's
    classifier: ClassVar[bool] = False  # the model gives a whole chat one score

    @property
    def equal_weights(self) -> bool:
        """Whether the loss weighs all of its head's values alike."""
        return False

    def count(self, tree: Tree) -> int:
        """What an example adds to the step's denominator."""
        return 1

    def head(self, step: StepBatch) -> Callable[..., Tensor] | None:
        """A `heads.Head` whose values the loss gets in place of the targets' log-probs."""
        return None

    def teacher(self, tokens: int) -> Teacher | None:
        """`tokens` is the size of the vocabulary that both models have."""
        return None

    def reference_views(self, step: StepBatch) -> list[StepBatch]:
        """What `prepare` will ask the reference model for, so that a run can score it all beforehand."""
        return []

    def prepare(self, step: StepBatch, passes: Passes) -> dict[str, Tensor]:
        """Values for each example that need the whole step, or another pass. Every rank calls this."""
        return {}

    def loss(self, log_probs: Tensor, inputs: Inputs) -> Loss:
        raise NotImplementedError

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        """An evaluation's metrics, with any that follow from their means."""
        return metrics
