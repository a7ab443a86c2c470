"""The configs of LLaMA-Factory's v1 trainer, which has sections, and defaults of its own."""

from pathlib import Path
from typing import Any

from truetune.config.dialects import llama_factory
from truetune.config.dialects import training_arguments as base
from truetune.config.dialects.sources import named_template
from truetune.config.dialects.translation import (
    Dialect,
    Rule,
    Translation,
    by_commas,
    ignored,
    is_on,
    keys,
    later,
    refused,
)
from truetune.config.yaml_file import read_yaml
from truetune.errors import InputError

TELLING = {"template", "model_class", "peft_config", "dist_config", "kernel_config", "quant_config", "cutoff_len"}


def _converter(t: Translation, value: Any) -> None:
    if value not in ("alpaca", "sharegpt", "pair"):
        t.refuse("the converters are alpaca, sharegpt and pair", "data")


def _resume(t: Translation, value: Any) -> None:
    t.apply(t.key, ignored if value == "auto" else base.TABLE["resume_from_checkpoint"], value)


_PEFT: dict[str, Rule] = {
    **keys(later, f"name adapter_name_or_path {llama_factory.FREEZE}"),
    **{name: name for name in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora", "modules_to_save")},
    "r": "lora_r",
    "target_modules": llama_factory.TABLE["lora_target"],
    "cast_trainable_params_to_fp32": ignored,
}
_QUANT: dict[str, Rule] = {
    "name": refused("truetune quantises with bitsandbytes only", unless=("bnb", "auto")),
    "quantization_bit": llama_factory.quantize,
    **{name: llama_factory.TABLE[name] for name in ("quantization_type", "double_quantization")},
    "compute_dtype": ignored,
}
_DIST: dict[str, Rule] = {
    "name": lambda t, value: t.set("fsdp", True) if value == "fsdp2" else None,
    "config_file": base.IN_A_CONFIG["deepspeed"],
    "cp_size": "context_parallel_size",
    "offload_params": "fsdp_cpu_offload",
    "*": ignored,
}
_DATASET: dict[str, Rule] = {
    **keys(later, "path source split size"),
    "converter": _converter,
    "weight": refused("give each source of `data` its share as a weight", unless=(1, 1.0), setting="data"),
    "streaming": "streaming",
}
_ALPACA = {
    "columns": {"completion": "output", "history": "", "tools": "", "label": ""},
    "prompt_format": ["{instruction}{input}", "{input}", "{instruction}"],
}


def _peft(t: Translation) -> None:
    if not (config := base.mapping(t, t.get("peft_config", {}))):
        return
    t.section("peft_config", config, _PEFT)
    if config.get("name") == "freeze":
        llama_factory.freeze(t, {key: value for key, value in config.items() if value is not None})
    elif config.get("name") != "lora":
        t.refuse("its name can be lora or freeze")
    elif earlier := by_commas(config.get("adapter_name_or_path") or ""):
        t.default(lora_r=8)
        llama_factory.continue_last(t, earlier)
    else:
        t.default(lora_r=8, lora_alpha=16, lora_dropout=0.05)


def _sources(t: Translation, name: str) -> list[dict[str, Any]]:
    """`name` is the data itself, or a YAML file that lists data sets."""
    if not name.endswith(".yaml"):
        return [{"path": str(t.find(Path(name)))}]
    sources = []
    for title, entry in read_yaml(file := t.find(Path(name))).items():
        if not isinstance(entry, dict) or not entry.get("path"):
            raise InputError(f"{t.key}: {title} has no path in {file}.")
        t.section(title, entry, _DATASET)
        local = entry.get("source") == "local"
        source = {"path": str(t.find(Path(entry["path"]))) if local else entry["path"]}
        source |= {} if local else {"split": entry.get("split", "train")}
        if size := entry.get("size"):
            t.note(f"size takes the first rows of {title}, and repeats none")
            source["max_samples"] = size
        sources.append(source | (_ALPACA if entry.get("converter") == "alpaca" else {}))
    return sources


def _data(t: Translation) -> None:
    for key, setting in {"train_dataset": "data", "eval_dataset": "eval_data"}.items():
        if (name := t.get(key)) and setting not in t.fixed:
            t.set(setting, _sources(t, name))
    named_template(t, t.get("template", "qwen3_nothink"), {})


def _steps(t: Translation) -> None:
    t.default(max_length=2048, learning_rate=1e-4, lr_scheduler_type="constant", weight_decay=0.01)
    if not is_on(t.get("bf16", True)):
        t.default(precision="fp32")
    strategy = t.get("batching_strategy", "normal")
    if strategy not in ("normal", "padding_free", "dynamic_batching", "dynamic_padding_free"):
        t.refuse(f"truetune has nothing like {strategy}")
    elif strategy == "dynamic_batching":
        t.note("padding does not count towards a step's tokens, so a step may hold more rows")
    in_tokens = strategy.startswith("dynamic")
    if total := t.get("global_batch_size"):
        t.drop("per_device_train_batch_size")
        t.set(*(("batch_tokens", int(total) * t.values["max_length"]) if in_tokens else ("batch_size", total)))
    else:
        t.default(per_device_train_batch_size=1)
        t.packs = in_tokens


TABLE: dict[str, Rule] = {
    **keys(later, "train_dataset eval_dataset template peft_config batching_strategy global_batch_size"),
    "quant_config": lambda t, value: t.section(t.key, base.mapping(t, value), _QUANT),
    "dist_config": lambda t, value: t.section(t.key, base.mapping(t, value), _DIST),
    "model_class": lambda t, value: t.set("objective", "reward") if value == "cls" else ignored(t, value),
    "resume_from_checkpoint": _resume,
    "micro_batch_size": "per_device_train_batch_size",
    "enable_activation_checkpointing": "gradient_checkpointing",
    "optim_config": refused("set optim in its place", setting="optim"),
    "lr_scheduler_config": refused("set lr_scheduler_type in its place", setting="lr_scheduler_type"),
    **keys(ignored, "kernel_config init_config flash_attn batching_workers save_epochs save_ckpt_as_hf"),
    **keys(ignored, "sample_backend max_new_tokens"),
}
DIALECT = Dialect(
    "LLaMA-Factory v1",
    base.IN_A_CONFIG | TABLE,
    (_peft, _data, _steps, base.trainer_defaults, *base.FINISH, base.without_unused),
)
