"""All settings, flat, and the rules that tie one to another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from truetune.config.groups.data import DataSettings
from truetune.config.groups.layout import LayoutSettings
from truetune.config.groups.model import AdapterSettings, ModelSettings
from truetune.config.groups.objective import ObjectiveSettings
from truetune.config.groups.output import OutputSettings
from truetune.config.groups.rewards import RewardSettings, check_rewards
from truetune.config.groups.sampling import SamplingSettings
from truetune.config.groups.training import EvaluationSettings, TrainingSettings
from truetune.config.run_config import ALIASES as ALIASES
from truetune.config.run_config import FIELDS as FIELDS
from truetune.config.run_config import GROUPS as GROUPS
from truetune.config.run_config import RunConfig
from truetune.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings(
    OutputSettings,
    LayoutSettings,
    SamplingSettings,
    EvaluationSettings,
    TrainingSettings,
    RewardSettings,
    ObjectiveSettings,
    AdapterSettings,
    DataSettings,
    ModelSettings,
):
    """A run's settings. `None` stands for a default that depends on the model, the data or the machine."""

    def to_config(self) -> RunConfig:
        """Divide the settings into the parts that the rest of the package reads."""
        return RunConfig.of(**vars(self))


# Settings that mean nothing without another one.
DEPENDENT = {
    "lora_r": (
        "lora_alpha",
        "lora_dropout",
        "lora_target_modules",
        "modules_to_save",
        "use_dora",
        "use_rslora",
        "loraplus_lr_ratio",
    ),
    "load_in_4bit": ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant"),
    "trainable_layers": ("spread_trainable_layers",),
    "batch_tokens": ("batch_tokens_per_device",),
    "streaming": ("stream_buffer",),
    "fsdp": ("fsdp_cpu_offload",),
    "hub_model_id": ("push_to_hub",),
    "sample_prompts": ("sample_steps",),
    "reward_funcs": ("reward_weights",),
    "vllm_server_base_url": ("vllm_server_timeout",),
}
_EXCLUSIVE = (
    ("load_in_4bit", "load_in_8bit"),
    ("batch_size", "per_device_train_batch_size"),
    ("batch_size", "gradient_accumulation_steps"),
    *(("batch_tokens", name) for name in ("batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")),
    ("eval_data", "eval_fraction"),
    ("split", "eval_fraction"),
    *(("streaming", name) for name in ("eval_fraction", "reward_funcs", "environment_factory", "lmbda")),
    *(("streaming", name) for name in ("teacher_top_k", "deduplicate")),
    ("router_bias_update_rate", "lora_r"),
    ("router_bias_update_rate", "deepspeed"),
    *product(("trainable_layers", "trainable_parameters"), ("lora_r", "router_bias_update_rate", "from_scratch")),
    ("from_scratch", "lora_r"),
    ("from_scratch", "load_in_4bit"),
    ("from_scratch", "load_in_8bit"),
)


def conflicts(settings: Settings) -> Iterator[str]:
    for first, second in _EXCLUSIVE:
        if len(settings.changed(first, second)) == 2:
            yield f"{first} and {second} cannot be used together. Leave one out."


def inconsistencies(settings: Settings) -> Iterator[str]:
    """Settings that would be ignored, or that contradict each other."""
    for needed, dependents in DEPENDENT.items():
        if not getattr(settings, needed) and (given := settings.changed(*dependents)):
            yield f"{given[0]} has no effect without {needed}. Set {needed}, or leave {given[0]} out."
    yield from conflicts(settings)
    for name in ("warmup_steps", "decay_steps", "eval_steps", "save_steps"):
        if (steps := getattr(settings, name) or 0) > 1 and steps != int(steps):
            yield f"{name}: {steps} is neither a whole number of steps nor a share below 1."
    if (held := settings.eval_fraction) == 1 or (held > 1 and held != int(held)):
        yield f"eval_fraction: {held:g} is neither a share below 1 nor a whole number of examples above 1."
    if "" in settings.trainable_parameters:
        yield "trainable_parameters has an empty pattern, which would match every weight."
    for pattern in settings.trainable_parameters:
        try:
            re.compile(pattern)
        except re.error as error:
            yield f"trainable_parameters: {pattern} is not a regular expression: {error}."
    if settings.max_steps and not settings.num_train_epochs:
        yield "num_train_epochs 0 only evaluates, but max_steps asks for training. Leave one out."
    if settings.gradient_checkpointing is False and (settings.checkpointed_layers or settings.offload_checkpoints):
        yield "checkpointed_layers and offload_checkpoints need gradient_checkpointing, which is off."
    if settings.optim == "adamw_kahan" and (
        settings.precision not in (None, "bf16") or settings.lora_r or settings.deepspeed
    ):
        yield "optim adamw_kahan trains all weights in bf16, so it takes no other precision, lora_r or deepspeed."
    if settings.optim == "adafactor" and (sharding := settings.changed("fsdp", "tensor_parallel_size", "deepspeed")):
        yield f"optim adafactor needs whole matrices, and {sharding[0]} divides them. Use optim adamw."
    try:
        check_rewards(settings, settings.changed)
    except InputError as error:
        yield str(error)
    if settings.seed >= 2**32:
        yield f"seed must be below {2**32:,}."
    if settings.label_smoothing >= 0.5:
        yield "label_smoothing must be below 0.5: from there on, DPO learns nothing or the opposite."
