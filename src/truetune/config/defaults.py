"""Defaults that depend on the objective, the adapter and the length of the run.

A run's open settings are filled in stages, each a function from a `RunConfig` to a `RunConfig`: what a resumed run
chose earlier (`runs/resume.py`), what the model brings (`runs/setup.py`, `open_start`), `for_objective` and
`for_length` here, and last what fits the machine (`planning/memory.py`).
"""

import hashlib
import json
import math
import re
from pathlib import Path

from truetune.config.build import check_declared
from truetune.config.groups.objective import DECLARED, ObjectiveName
from truetune.config.paths import with_absolute_paths
from truetune.config.run_config import FIELDS, RunConfig
from truetune.notices import notice
from truetune.objectives import OBJECTIVES, objective_class

DEFAULT_BATCH_SIZE = 16
_WARMUP_SHARE = 0.05
_MUON_TOKENS_BY_WIDTH = 16
_SCRATCH_RATES = {"muon": 2e-3, "other": 6e-4}


def for_objective(config: RunConfig, objective: ObjectiveName, data_ranks: int = 1, width: int = 0) -> RunConfig:
    """Fill in what follows from the objective. `width` is the model's hidden size."""
    check_declared(config.objective, objective)
    config = with_step_size(config.updated(objective=objective), step_size_per_device(config) * data_ranks)
    optim = config.training.optim or _default_optimizer(config, width)
    if config.model.from_scratch:
        rate = _SCRATCH_RATES.get(optim, _SCRATCH_RATES["other"])
        config = config.with_defaults(learning_rate=rate, weight_decay=0.1, adam_beta2=0.95)
    else:
        rate = OBJECTIVES[objective].learning_rates[bool(config.adapter.lora_r)]
        config = config.with_defaults(learning_rate=rate, weight_decay=0.0, adam_beta2=0.999)
    if optim == "adamw_kahan":
        config = config.with_defaults(precision="bf16")
    if config.adapter.quantized:
        config = config.with_defaults(quantize_experts=True)
    if config.adapter.lora_r:
        config = config.with_defaults(lora_alpha=2.0 * config.adapter.lora_r)
    declared = {name: users[objective].default for name, users in DECLARED.items() if objective in users}
    return config.with_defaults(optim=optim, **declared)


def step_size_per_device(config: RunConfig) -> int:
    """Return the examples or tokens of a step that the settings give for each device, or 0 if they give a total."""
    training = config.training
    if training.batch_tokens:
        if training.batch_tokens_per_device:
            return training.batch_tokens
        return 0
    if not training.changed("per_device_train_batch_size", "gradient_accumulation_steps"):
        return 0
    per_device = training.per_device_train_batch_size or 8  # Hugging Face's default
    return per_device * (training.gradient_accumulation_steps or 1)


def with_step_size(config: RunConfig, total: int) -> RunConfig:
    """Put `batch_size` or `batch_tokens`, which are over all devices, in the place of sizes for each device."""
    config = config.updated(per_device_train_batch_size=None, gradient_accumulation_steps=None)
    if not config.training.batch_tokens:
        return config.with_defaults(batch_size=total or DEFAULT_BATCH_SIZE)
    return config.updated(batch_tokens=total or config.training.batch_tokens, batch_tokens_per_device=False)


def for_length(config: RunConfig, total_steps: int) -> RunConfig:
    """Fill in the warm-up, and turn shares of the run into numbers of steps."""
    if config.training.lr_scheduler_type == "constant":
        config = config.with_defaults(warmup_steps=0)
    config = config.with_defaults(warmup_steps=math.floor(_WARMUP_SHARE * total_steps))
    steps: dict[str, int | None] = {}
    for name in config.changed("warmup_steps", "eval_steps", "save_steps"):
        value = config.value(name)
        if value < 1:
            steps[name] = math.ceil(round(value * total_steps, 9))
        else:
            steps[name] = int(value)
    steps["eval_steps"] = steps.get("eval_steps") or None
    return config.updated(**steps)


def default_output_dir(config: RunConfig, loss: str = "") -> str:
    """Return a folder that the same settings always get, so that the same command resumes."""
    plain = with_absolute_paths(config).to_plain(only_changed=True)
    fixed = {name: value for name, value in plain.items() if not FIELDS[name].metadata["free"]}
    for name in ("load_in_4bit", "load_in_8bit"):  # false was their default when stored runs got their names
        if fixed.get(name) is False:
            del fixed[name]
    digest = hashlib.sha256((json.dumps(fixed, sort_keys=True) + loss).encode()).hexdigest()[:6]
    model = Path(str(config.model.model)).name
    data = Path(config.data.sources[0].path).name.partition(".")[0]
    words = [re.sub(r"[^\w.-]+", "", word)[:32] for word in (model, data)]
    return str(Path("runs", "-".join([*words, digest])))


def _default_optimizer(config: RunConfig, width: int) -> str:
    """Muon learns faster from scratch, but its update has a fixed cost that only a large enough step repays."""
    training = config.training
    step_tokens = training.batch_tokens or (training.batch_size or 0) * (config.data.max_length or 0)
    is_large = step_tokens >= _MUON_TOKENS_BY_WIDTH * max(width, 1)
    pretrains = config.model.from_scratch and objective_class(config.objective.objective).continues_text
    if not (pretrains and is_large):
        return "adamw"
    if config.layout.deepspeed:
        text = "optim is adamw, where other layouts would use muon: DeepSpeed cuts up the matrices it needs."
        notice("no_muon", text, settings=["optim", "deepspeed"])
        return "adamw"
    return "muon"
