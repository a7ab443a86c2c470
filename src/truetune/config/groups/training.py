"""Settings for the optimizer and evaluation."""

from dataclasses import dataclass
from typing import Literal

from truetune.config.groups.part import Part
from truetune.core.fields import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, setting

Precision = Literal["fp32", "bf16", "fp16", "fp8"]
OptimizerName = Literal[
    "adamw",
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_kahan",
    "adafactor",
    "muon",
    "sgd",
    "paged_adamw_32bit",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
]
ScheduleName = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "exponential",
    "warmup_stable_decay",
]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Part):
    """Training"""

    batch_size: PositiveInt | None = setting(None, "Examples a step, over all devices.", shown="16")
    batch_tokens: PositiveInt | None = setting(None, "Tokens a step, in whole examples, in place of `batch_size`.")
    batch_tokens_per_device: bool = setting(False, "`batch_tokens` is for each device, as in other trainers' packing.")
    per_device_train_batch_size: PositiveInt | None = setting(None, "Another way to give `batch_size`.")
    gradient_accumulation_steps: PositiveInt | None = setting(None, "Multiplies `per_device_train_batch_size`.")
    num_train_epochs: NonNegativeFloat = setting(
        1.0, "Passes over the data. 0 only evaluates.", aliases=("epochs", "num_epochs")
    )
    max_steps: PositiveInt | None = setting(None, "Steps to train, in place of `num_train_epochs`.")
    seed: NonNegativeInt = setting(42, "Fixes the data's order, new weights and dropout.")
    shuffle: bool = setting(True, "A new order for each epoch.")
    learning_rate: NonNegativeFloat | None = setting(
        None, "Peak learning rate.", shown="by objective and adapter", aliases=("lr",)
    )
    lr_scheduler_type: ScheduleName = setting("linear", "The learning rate's schedule.", aliases=("lr_scheduler",))
    warmup_steps: NonNegativeFloat | None = setting(
        None, "Warm-up steps; below 1, a share of all steps.", shown="5% of the steps", aliases=("warmup_ratio",)
    )
    min_lr_ratio: Fraction = setting(0.0, "The schedule's floor, as a share of the peak.", aliases=("min_lr_rate",))
    decay_steps: NonNegativeFloat = setting(
        0.2, "Length of `warmup_stable_decay`'s last phase; below 1, a share of all steps."
    )
    optim: OptimizerName | None = setting(
        None, "The optimizer.", shown="adamw; muon to pre-train from scratch in large steps", aliases=("optimizer",)
    )
    weight_decay: NonNegativeFloat | None = setting(
        None, "Not applied to norms and biases.", shown="0; 0.1 from scratch"
    )
    adam_beta1: Fraction = setting(0.9, "Adam's first-moment decay.")
    adam_beta2: Fraction | None = setting(None, "Adam's second-moment decay.", shown="0.999; 0.95 from scratch")
    adam_epsilon: PositiveFloat = setting(1e-8, "Adam's epsilon.")
    neftune_noise_alpha: NonNegativeFloat = setting(
        0.0, "NEFTune: the size of the noise that is added to the embeddings."
    )
    max_grad_norm: NonNegativeFloat = setting(1.0, "Gradients are clipped to this norm. 0 turns clipping off.")
    precision: Precision | None = setting(
        None,
        "Also `--bf16`, `--fp16`. Trained weights are kept in fp32. `fp8` is bf16 with FP8 linear layers.",
        shown="bf16 where supported; fp16 on a T4 or V100; else fp32",
    )

    @property
    def trains(self) -> bool:
        """False for a run that only evaluates."""
        return bool(self.max_steps or self.num_train_epochs)

    @property
    def step_size(self) -> str:
        if self.batch_tokens:
            return f"up to {self.batch_tokens:,} tokens"
        return f"{self.batch_size} examples"


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(Part):
    """Evaluation"""

    eval_steps: PositiveFloat | None = setting(
        None, "Steps between evaluations; below 1, a share of all steps.", shown="each epoch's end"
    )
    eval_on_start: bool = setting(False, "Also evaluate before the first step.")
    eval_max_batches: PositiveInt | None = setting(None, "Evaluate on at most this many times `batch_size` examples.")
    eval_tasks: tuple[str, ...] = setting(
        (), "lm-evaluation-harness tasks, by name or YAML file, to score before and after training."
    )
    load_best_model_at_end: bool = setting(
        False, "The result is the checkpoint with the lowest `eval_loss`, or GRPO's best reward."
    )
    early_stopping_patience: PositiveInt | None = setting(None, "Stop after this many evaluations with no new best.")
    sample_prompts: tuple[str, ...] = setting((), "Prompts that the model continues during the run.", free=True)
    sample_steps: PositiveInt | None = setting(None, "Steps between samples.", shown="at each evaluation", free=True)
    sample_max_new_tokens: PositiveInt = setting(64, "Length of a sample.", free=True)
