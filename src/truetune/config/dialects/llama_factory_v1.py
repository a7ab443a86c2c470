"""The configs of LLaMA-Factory's v1 trainer, which has sections, and defaults of its own."""

from pathlib import Path
from typing import Any

from truetune.config.dialects import llama_factory
from truetune.config.dialects import training_arguments as base
from truetune.config.dialects.sources import named_template
from truetune.config.dialects.translation import (
    Dialect,
    Raw,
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


def _converter(translation: Translation, value: Raw) -> None:
    if value not in ("alpaca", "sharegpt", "pair"):
        translation.refuse("the converters are alpaca, sharegpt and pair", "data")


def _resume(translation: Translation, value: Raw) -> None:
    translation.apply(translation.key, ignored if value == "auto" else base.TABLE["resume_from_checkpoint"], value)


def _engine(translation: Translation, value: Raw) -> None:
    if value == "fsdp2":
        translation.set("fsdp", True)


def _model_class(translation: Translation, value: Raw) -> None:
    if value == "cls":
        translation.set("objective", "reward")
    else:
        ignored(translation, value)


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
    "name": _engine,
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


def _peft(translation: Translation) -> None:
    config = base.mapping(translation, translation.get("peft_config", {}))
    if not config:
        return
    translation.section("peft_config", config, _PEFT)
    earlier = by_commas(config.get("adapter_name_or_path") or "")
    if config.get("name") == "freeze":
        llama_factory.freeze(translation, {key: value for key, value in config.items() if value is not None})
    elif config.get("name") != "lora":
        translation.refuse("its name can be lora or freeze")
    elif earlier:
        translation.default(lora_r=8)
        llama_factory.continue_last(translation, earlier)
    else:
        translation.default(lora_r=8, lora_alpha=16, lora_dropout=0.05)


def _sources(translation: Translation, name: str) -> list[dict[str, Any]]:
    """`name` is the data itself, or a YAML file that lists data sets."""
    if not name.endswith(".yaml"):
        return [{"path": str(translation.find(Path(name)))}]
    sources = []
    file = translation.find(Path(name))
    for title, entry in read_yaml(file).items():
        if not isinstance(entry, dict) or not entry.get("path"):
            raise InputError(f"{translation.key}: {title} has no path in {file}.")
        translation.section(title, entry, _DATASET)
        source: dict[str, Any] = {"path": entry["path"]}
        if entry.get("source") == "local":
            source["path"] = str(translation.find(Path(entry["path"])))
        else:
            source["split"] = entry.get("split", "train")
        if entry.get("size"):
            translation.note(f"size takes the first rows of {title}, and repeats none")
            source["max_samples"] = entry["size"]
        if entry.get("converter") == "alpaca":
            source |= _ALPACA
        sources.append(source)
    return sources


def _data(translation: Translation) -> None:
    for key, setting in {"train_dataset": "data", "eval_dataset": "eval_data"}.items():
        name = translation.get(key)
        if name and setting not in translation.fixed:
            translation.set(setting, _sources(translation, name))
    named_template(translation, translation.get("template", "qwen3_nothink"), {})


def _steps(translation: Translation) -> None:
    translation.default(max_length=2048, learning_rate=1e-4, lr_scheduler_type="constant", weight_decay=0.01)
    if not is_on(translation.get("bf16", True)):
        translation.default(precision="fp32")
    strategy = translation.get("batching_strategy", "normal")
    if strategy not in ("normal", "padding_free", "dynamic_batching", "dynamic_padding_free"):
        translation.refuse(f"truetune has nothing like {strategy}")
    elif strategy == "dynamic_batching":
        translation.note("padding does not count towards a step's tokens, so a step may hold more rows")
    in_tokens = strategy.startswith("dynamic")
    total = translation.get("global_batch_size")
    if total:
        translation.drop("per_device_train_batch_size")
        if in_tokens:
            translation.set("batch_tokens", int(total) * translation.values["max_length"])
        else:
            translation.set("batch_size", total)
    else:
        translation.default(per_device_train_batch_size=1)
        translation.packs = in_tokens


TABLE: dict[str, Rule] = {
    **keys(later, "train_dataset eval_dataset template peft_config batching_strategy global_batch_size"),
    "quant_config": lambda translation, value: translation.section(
        translation.key, base.mapping(translation, value), _QUANT
    ),
    "dist_config": lambda translation, value: translation.section(
        translation.key, base.mapping(translation, value), _DIST
    ),
    "model_class": _model_class,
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
    (_peft, _data, _steps, *base.LAST_STEPS),
)
