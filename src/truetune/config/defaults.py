"""Defaults that depend on the objective, the adapter and the length of the run."""

import hashlib
import json
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from truetune import console
from truetune.config.build import check_declared, to_plain
from truetune.config.groups.objective import DECLARED, ObjectiveName
from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.schema import FIELDS, Settings
from truetune.objectives import OBJECTIVES

DEFAULT_BATCH_SIZE = 16
BUILT_IN_TEMPLATES = ("chatml", "plain", "raw")
_WARMUP_SHARE = 0.05
_MUON_TOKENS_BY_WIDTH = 16
_SCRATCH_RATES = {"muon": 2e-3, "other": 6e-4}


def for_objective(settings: Settings, objective: ObjectiveName, data_ranks: int = 1, width: int = 0) -> Settings:
    """`width` is the model's hidden size."""
    check_declared(settings, objective)
    scratch = settings.from_scratch
    rate = OBJECTIVES[objective].learning_rates[bool(settings.lora_r)]
    batch_size = DEFAULT_BATCH_SIZE
    if settings.changed("per_device_train_batch_size", "gradient_accumulation_steps"):
        per_device = settings.per_device_train_batch_size or 8  # Hugging Face's default
        batch_size = per_device * (settings.gradient_accumulation_steps or 1) * data_ranks
    if settings.batch_tokens and settings.batch_tokens_per_device:
        settings = replace(settings, batch_tokens=settings.batch_tokens * data_ranks, batch_tokens_per_device=False)
    step_tokens = settings.batch_tokens or (settings.batch_size or batch_size) * (settings.max_length or 0)
    optim = settings.optim or _default_optimizer(settings, objective, step_tokens / max(width, 1))
    return _filled(
        replace(settings, objective=objective, per_device_train_batch_size=None, gradient_accumulation_steps=None),
        batch_size=None if settings.batch_tokens else batch_size,
        optim=optim,
        precision="bf16" if optim == "adamw_kahan" else None,
        quantize_experts=settings.quantized or None,
        learning_rate=_SCRATCH_RATES.get(optim, _SCRATCH_RATES["other"]) if scratch else rate,
        weight_decay=0.1 if scratch else 0.0,
        adam_beta2=0.95 if scratch else 0.999,
        lora_alpha=2.0 * settings.lora_r if settings.lora_r else None,
        **{name: users[objective].default for name, users in DECLARED.items() if objective in users},
    )


def for_length(settings: Settings, total_steps: int) -> Settings:
    warmup = settings.warmup_steps
    if warmup is None:
        warmup = 0 if settings.lr_scheduler_type == "constant" else math.floor(_WARMUP_SHARE * total_steps)
    shares = {"warmup_steps": warmup} | {
        name: getattr(settings, name) for name in settings.changed("eval_steps", "save_steps")
    }
    steps: dict[str, Any] = {
        name: math.ceil(round(value * total_steps, 9)) if value < 1 else int(value) for name, value in shares.items()
    }
    steps["eval_steps"] = steps.get("eval_steps") or None
    return replace(settings, **steps)


def with_absolute_paths(settings: Settings) -> Settings:
    """So that run.yaml and the saved adapter work from any folder. Hub ids stay as they are."""
    paths: dict[str, Any] = {
        name: _absolute(value)
        for name in ("model", "ref_model", "teacher_model", "tokenizer", "chat_template", "deepspeed")
        if (value := getattr(settings, name)) and not (name == "chat_template" and _is_template(value))
    }
    for name in ("data", "eval_data"):
        paths[name] = tuple(replace(source, path=_absolute(source.path, True)) for source in getattr(settings, name))
    for name in CODE_SETTINGS:
        paths[name] = tuple(code.with_absolute_path() for code in getattr(settings, name))
    return replace(settings, **paths)


def default_output_dir(settings: Settings, loss: str = "") -> str:
    """The same settings give the same folder, so the same command resumes."""
    plain = to_plain(with_absolute_paths(settings), only_changed=True)
    fixed = {name: value for name, value in plain.items() if not FIELDS[name].metadata["free"]}
    digest = hashlib.sha256((json.dumps(fixed, sort_keys=True) + loss).encode()).hexdigest()[:6]
    words = Path(str(settings.model)).name, Path(settings.data[0].path).name.partition(".")[0]
    return str(Path("runs", "-".join([*(re.sub(r"[^\w.-]+", "", word)[:32] for word in words), digest])))


def _default_optimizer(settings: Settings, objective: ObjectiveName, tokens_by_width: float) -> str:
    """Muon learns faster from scratch, but its update has a fixed cost that only a large enough step repays."""
    if not (settings.from_scratch and objective == "pretrain" and tokens_by_width >= _MUON_TOKENS_BY_WIDTH):
        return "adamw"
    if settings.deepspeed:
        console.notice("optim is adamw, where other layouts would use muon: DeepSpeed cuts up the matrices it needs.")
    return "adamw" if settings.deepspeed else "muon"


def _is_template(value: str) -> bool:
    return value in BUILT_IN_TEMPLATES or "{{" in value or "{%" in value


def _absolute(name: str, may_be_glob: bool = False) -> str:
    """Only what is there is a path. `os.path` takes any text, where `Path` fails on a long one."""
    path = os.path.expanduser(name)  # noqa: PTH111
    pattern = may_be_glob and "://" not in name and any(mark in name for mark in "*?[")
    local = name and (pattern or any(map(os.path.exists, (path, f"{path}.idx"))))
    return os.path.abspath(path) if local else name  # noqa: PTH100 - a link keeps its name, which tells its format


def _filled(settings: Settings, **defaults: Any) -> Settings:
    return replace(settings, **{name: value for name, value in defaults.items() if getattr(settings, name) is None})
