"""A DeepSpeed config, read and checked against the settings. Nothing here imports DeepSpeed."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune.config import RunConfig, combinations
from truetune.config.rules import Known
from truetune.errors import InputError, first_line
from truetune.notices import send

# Values that are settings too, by their place in the config.
_SETTINGS = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_OPTIMIZERS = {"adam": "adam", "adamw": "adam", "fusedadam": "adam", "sgd": "sgd"}  # a word in the setting's value
_SECTIONS = ("zero_optimization", "optimizer", "scheduler", "fp16", "bf16", "data_types")
# Read here, and then carried out by the training loop.
_OURS = ("optimizer", "scheduler", "train_batch_size", "fp16", "bf16", "bfloat16", "gradient_clipping")
_OTHER_ENGINES = ("amp", "torch_autocast", "pipeline", "tensor_parallel", "elasticity", "autotuning", "hybrid_engine")


def read_zero_config(path: str) -> dict[str, Any]:
    """Read a DeepSpeed config, or refuse it with the cause."""
    try:
        config = json.loads(Path(path).read_bytes().rstrip(b"\x1a"), object_pairs_hook=_each_key_once)
    except OSError as error:
        raise InputError(f"deepspeed: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"deepspeed: {path} is not valid JSON: {first_line(error)}") from None
    stage = _value(config, "zero_optimization.stage")
    if type(stage) is not int or stage not in (1, 2, 3):
        raise InputError(
            f"{path}: zero_optimization.stage must be 1, 2 or 3, not {stage!r:.40}. Without ZeRO, use nproc alone."
        )
    for name in _SECTIONS:
        if not isinstance(config.get(name, {}), dict):
            raise InputError(f"{path}: {name} must be an object.")
    for name in _OTHER_ENGINES:
        if config.get(name) and _value(config, f"{name}.enabled") not in (False, "auto"):
            raise InputError(f"{path}: {name} is not supported; deepspeed runs ZeRO alone. Remove it.")
    return dict(config)


def zero_stage(path: str) -> int:
    """Return the ZeRO stage of the config at this path."""
    return int(read_zero_config(path)["zero_optimization"]["stage"])


def check_agrees(config: RunConfig, processes: int) -> None:
    """Refuse a value of DeepSpeed's config that contradicts a setting. Settings that are still open pass."""
    path = str(config.layout.deepspeed)
    zero_config = read_zero_config(path)

    def compare(key: str, name: str, same: Callable[[Any, Any], bool]) -> None:
        theirs = _value(zero_config, key)
        ours = config.value(name)
        if theirs in (None, "auto") or ours is None or same(theirs, ours):
            return
        raise InputError(
            f"{path} sets {key} to {json.dumps(theirs):.80}, but {name} is {ours}.",
            settings=["deepspeed"],
            remedy=f'Change `{name}`, or write "auto" there.',
        )

    warmup_is_a_share = 0 < (config.training.warmup_steps or 0) < 1
    for key, name in _SETTINGS.items():
        if not (name == "warmup_steps" and warmup_is_a_share):
            compare(key, name, lambda theirs, ours: isinstance(theirs, int | float) and math.isclose(theirs, ours))
    compare("fp16.enabled", "precision", lambda enabled, precision: enabled == (precision == "fp16"))
    for key in ("bf16.enabled", "bfloat16.enabled"):
        compare(key, "precision", lambda enabled, precision: enabled == (precision == "bf16"))
    compare("optimizer.type", "optim", lambda theirs, ours: _OPTIMIZERS.get(str(theirs).lower(), "?") in ours)
    compare("scheduler.type", "lr_scheduler_type", lambda theirs, ours: _SCHEDULES.get(str(theirs)) == ours)
    compare("scheduler.params.warmup_min_lr", "lr_scheduler_type", lambda theirs, _: theirs == 0)
    steps = zero_config.get("gradient_accumulation_steps")
    if type(steps) is int:
        compare("train_micro_batch_size_per_gpu", "batch_size", lambda each, total: each * steps * processes == total)


def with_able_engine(config: RunConfig, known: Known) -> RunConfig:
    """Where DeepSpeed's engine cannot take a run, choose the layout that saves as much memory as its config asks for.

    Below stage 3 the frozen weights stay whole, and an adapter's own state is too small to be worth sharding.
    """
    reason = combinations.why_set_aside(config, known)
    if reason is None:
        return config
    zero_config = read_zero_config(str(config.layout.deepspeed))
    for precision in ("bf16", "fp16"):  # no later check could tell that the machine's default contradicts it
        if _value(zero_config, f"{precision}.enabled") is True:
            config = config.with_defaults(precision=precision)
    zero = zero_config["zero_optimization"]
    has_large_state = config.trains and not config.adapter.lora_r
    offloads_weights = zero["stage"] == 3 and _is_offloaded(zero, "offload_param")
    offloads = offloads_weights or (has_large_state and _is_offloaded(zero, "offload_optimizer"))
    shards = config.layout.fsdp or zero["stage"] == 3 or has_large_state
    layout = "plain data parallel"
    if shards:
        layout = "FSDP2"
        if offloads:
            layout = "FSDP2, with its shards in host memory"
    send(replace(reason, text=f"{reason.text} In place of ZeRO {zero['stage']}, the same update is made by {layout}."))
    return config.updated(deepspeed=None, fsdp=shards, fsdp_cpu_offload=offloads or config.layout.fsdp_cpu_offload)


def _is_offloaded(zero: dict[str, Any], part: str) -> bool:
    return _value(zero, f"{part}.device") in ("cpu", "nvme")


def engine_config(path: str, precision: str, hidden_size: int) -> dict[str, Any]:
    """Return the engine's config. It takes a micro-batch for one example, and is told where a step ends."""
    config = read_zero_config(path)
    sizes = {
        "reduce_bucket_size": hidden_size**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    zero = config["zero_optimization"]
    zero.update({name: size for name, size in sizes.items() if zero.get(name) == "auto"})
    kept = _without_auto({name: value for name, value in config.items() if name not in _OURS})
    return kept | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "loss_scale": 1},
        "data_types": {"grad_accum_dtype": "fp32"} | kept.get("data_types", {}),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def _value(config: object, key: str) -> Any:
    """Look up a dotted key, in which a number is a place in a list. None where there is nothing."""
    for part in key.split("."):
        if isinstance(config, list):
            config = {str(place): item for place, item in enumerate(config)}
        if not isinstance(config, dict):
            return None
        config = config.get(part)
    return config


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Leave out every "auto", so that DeepSpeed's own defaults stand."""
    values = {name: value for name, value in section.items() if value != "auto"}
    return {name: _without_auto(value) if isinstance(value, dict) else value for name, value in values.items()}


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError(f"{next(name for name in values if names.count(name) > 1)} is given twice")
    return values
