"""Distillation: the student learns the teacher's whole distribution at each token."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from annotated_types import Ge, Le

from truetune.core.fields import NonNegativeFloat, PositiveInt, setting
from truetune.errors import InputError
from truetune.objectives.interfaces import FrozenSpec, Inputs, Loss, Passes, StepSources
from truetune.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from truetune.core.head import Head
    from truetune.core.step import StepBatch, StepSource
    from truetune.core.tree import Tree

Share = Annotated[float, Ge(0), Le(1)]
_SERVED_TOP_K = 20  # the most that vLLM gives, unless it is started otherwise


@dataclass(frozen=True, kw_only=True)
class Distill(Objective):
    """The divergence from a teacher, on the data's answers or on the student's own."""

    teacher_model: str | None = setting(None, "The model to distil.", aliases=("teacher_model_name_or_path",))
    teacher_base_url: str | None = setting(
        None, "Distil the model that vLLM or `truetune serve` has at this address.", free=True
    )
    teacher_quantization: Literal["4bit", "8bit"] | None = setting(None, "Keep the teacher's weights quantised.")
    teacher_top_k: PositiveInt | None = setting(
        None,
        "Store the teacher's k likeliest tokens before training, and do not keep it in memory. "
        "A served teacher is asked for that many at each step.",
        shown=f"all; {_SERVED_TOP_K} if served",
    )
    beta: NonNegativeFloat = setting(
        1.0, "Distillation: 0 is forward KL, 1 is reverse KL, and between them is their mixture."
    )
    lmbda: Share = setting(0.0, "Distillation: the share of answers that the student samples.")
    sft_weight: NonNegativeFloat = setting(0.0, "Weight of an SFT term on the chosen answer.", aliases=("rpo_alpha",))
    temperature: float = 1.0

    name = "distill"
    title = "distillation"
    lesson = "The model will learn to predict each token as its teacher does."
    goal = "To imitate a teacher (distillation)"
    legend = "It learns to predict the highlighted text as its teacher does. It only reads the rest."
    rows = ("chats", "text", "tokens", "preference pairs", "labelled answers")
    implied_by = ("teacher_model", "teacher_base_url")
    frozen_setting = "teacher_model"
    imitates = True
    prefers = None
    chosen_only = True
    learning_rates = (2e-5, 2e-4)
    dropout = True
    equal_weights = True

    def __post_init__(self) -> None:
        if self.beta > 1:
            text = f"beta must be from 0 (forward KL) to 1 (reverse KL) for distill; got {self.beta}."
            raise InputError(text, settings=["beta"])

    @property
    def writes_answers(self) -> bool:
        return self.lmbda > 0

    @property
    def frozen(self) -> FrozenSpec:
        return FrozenSpec(
            role="teacher",
            setting=self.frozen_setting,
            model=self.teacher_model,
            stored=bool(self.teacher_top_k) and not self.teacher_base_url,
            quantization=self.teacher_quantization,
            head=self._teacher_head,
            url=self.teacher_base_url,
        )

    def training_steps(self, sources: StepSources) -> "StepSource":
        if self.lmbda:
            return sources.own_answers(self.lmbda)
        return sources.as_given()

    def evaluation_steps(self, sources: StepSources) -> "StepSource":
        if self.lmbda and not sources.has_answers:
            return sources.own_answers(1.0)
        return sources.as_given()

    def count(self, tree: "Tree") -> int:
        return tree.target_count

    def head(self, step: "StepBatch", passes: Passes) -> "Head":
        from truetune.objectives.divergence import Divergence, TopKTeacher, WholeTeacher

        teacher = passes.frozen_model(self.frozen)
        assert isinstance(teacher.head, TopKTeacher | WholeTeacher)
        return Divergence(teacher.head, teacher.own_values(step), self.beta, self.temperature, self.sft_weight)

    def loss(self, log_probs: "Tensor", inputs: Inputs) -> Loss:
        return Loss(log_probs.sum())  # this head gives each token's loss

    def _teacher_head(self, shared_tokens: int) -> "Head":
        from truetune.objectives.divergence import TopKTeacher, WholeTeacher

        if self.teacher_top_k or self.teacher_base_url:
            return TopKTeacher(min(self.teacher_top_k or _SERVED_TOP_K, shared_tokens), self.temperature, shared_tokens)
        return WholeTeacher()
