"""The names of `transformers.TrainingArguments`, present and past. The other dialects build on them."""

import json
import typing
from contextlib import suppress
from pathlib import Path
from typing import Any

from truetune.config.combinations import LORA_OPTIONS
from truetune.config.dialects.translation import (
    Raw,
    Rule,
    Translation,
    boolean,
    differs,
    ignored,
    is_on,
    keys,
    later,
    refused,
    secret,
    switch,
    words,
)
from truetune.config.run_config import FIELDS
from truetune.config.yaml_file import parse_value, read_yaml
from truetune.errors import InputError

ADAPTER = ("lora_r", *LORA_OPTIONS)
_SAME_ADAMW = ("adamw_hf", "adamw_apex_fused", "adamw_torch_xla", "adamw_torch_npu_fused", "adamw_anyprecision")


def mapping(translation: Translation, value: Raw) -> dict[str, Any]:
    """Read a mapping, which a flag gives as JSON or YAML text."""
    return dict(parse_value(translation.key, value) if isinstance(value, str) else value)


def _precision(name: str) -> Rule:
    def rule(translation: Translation, value: Raw) -> None:
        if value != "auto" and boolean(translation, value):
            translation.set("precision", name)

    return rule


def _sampling_strategy(translation: Translation, value: Raw) -> None:
    if value == "sequential":
        translation.set("shuffle", False)
    else:
        ignored(translation, value)


def _warmup_ratio(translation: Translation, value: Raw) -> None:
    translation.set("warmup_steps", value)
    if (
        translation.values.get("warmup_steps") or 0
    ) >= 1 and "warmup_steps" not in translation.given.keys() | translation.fixed.keys():
        raise InputError(f"warmup_ratio must be below 1; got {value!r}. For a number of steps, use warmup_steps.")


def _fsdp(translation: Translation, value: Raw) -> None:
    asked = {word.lower() for word in words(value)}
    if not asked or asked & {"full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard"}:
        value = bool(asked) and "no_shard" not in asked
    translation.set("fsdp", value)
    if "offload" in asked:
        translation.set("fsdp_cpu_offload", True)


def _fsdp_config(translation: Translation, value: Raw) -> None:
    if isinstance(value, str) and not value.startswith("{"):
        config = read_yaml(value)
    else:
        config = mapping(translation, value)
    config = {key.removeprefix("fsdp_"): entry for key, entry in config.items()}
    if is_on(config.get("offload_params") or config.get("cpu_offload")):
        translation.set("fsdp_cpu_offload", True)
    translation.note("FSDP2 shards each block, and only the offloading is taken from here")


def _optim_args(translation: Translation, value: Raw) -> None:
    names = value if isinstance(value, dict) else [pair.partition("=")[0] for pair in words(value)]
    if set(names) <= {"bf16_stochastic_round", "foreach", "fused"}:  # trained weights are kept in fp32
        translation.ignored.append(translation.key)
    else:
        translation.refuse("an optimizer takes only adam_beta1, adam_beta2, adam_epsilon and weight_decay")


def _resume(translation: Translation, value: Raw) -> None:
    if is_on(value) and str(value).lower() != "true" and not (Path(value).parent.parent / "run.yaml").is_file():
        translation.refuse(
            f"truetune resumes its own runs only. To start from those weights, pass --model {value}", "model"
        )
    else:
        translation.ignored.append(translation.key)


def _min_lr(translation: Translation, value: Raw) -> None:
    rate = translation.values.get("learning_rate")
    if rate:
        translation.set("min_lr_ratio", float(value) / rate)
    else:
        translation.refuse("give learning_rate beside it, or min_lr_ratio in its place")


def _schedule_kwargs(translation: Translation) -> None:
    table: dict[str, Rule] = {
        **keys("min_lr_ratio", "min_lr_rate min_lr_ratio"),
        **keys(_min_lr, "min_lr lr_end"),
        "num_decay_steps": "decay_steps",
        "num_cycles": refused("schedules run one cycle", unless=(0.5, 1)),
        "power": refused("the polynomial is linear", unless=(1, 1.0)),
        "decay_type": refused("warmup_stable_decay ends in a cosine", unless=("cosine",)),
    }
    translation.section("lr_scheduler_kwargs", mapping(translation, translation.get("lr_scheduler_kwargs", {})), table)


def _eval_strategy(translation: Translation) -> None:
    evaluation = str(translation.get("eval_strategy", translation.given.get("evaluation_strategy", ""))).lower()
    if evaluation == "steps" and not translation.values.get("eval_steps"):
        translation.replace("eval_steps", translation.given.get("logging_steps", 500))
    elif evaluation and evaluation != "steps":
        translation.drop("eval_steps")
        translation.set("eval_steps", None)


def _save_strategy(translation: Translation) -> None:
    saving = str(translation.get("save_strategy", "steps")).lower()
    epochs = translation.values.get("num_train_epochs", 1)
    if saving != "steps":
        translation.drop("save_steps")
    if not is_on(saving):
        translation.set("save_steps", 0)
    elif saving == "epoch" and epochs > 1 and not translation.values.get("max_steps"):
        translation.set("save_steps", 1 / epochs)
    elif saving != "steps":
        translation.ignored.append(translation.key)


def _do_train(translation: Translation) -> None:
    if not is_on(translation.get("do_train", True)):
        translation.drop("max_steps")
        translation.replace("num_train_epochs", 0)


def _best_model(translation: Translation) -> None:
    if translation.values.get("load_best_model_at_end") or translation.values.get("early_stopping_patience"):
        why = "the best checkpoint is the one with the lowest eval_loss"
        translation.apply(
            "metric_for_best_model",
            refused(why, unless=("loss", "eval_loss")),
            translation.get("metric_for_best_model"),
        )
        translation.apply("greater_is_better", refused(why), translation.get("greater_is_better"))
    else:
        translation.ignored += [
            key for key in ("metric_for_best_model", "greater_is_better") if key in translation.given
        ]


TABLE: dict[str, Rule] = {
    "bf16": _precision("bf16"),
    "fp16": _precision("fp16"),
    "warmup_ratio": _warmup_ratio,
    "fsdp": _fsdp,
    "fsdp_config": _fsdp_config,
    "resume_from_checkpoint": _resume,
    "push_to_hub_model_id": "hub_model_id",
    **keys(switch(device="cpu"), "use_cpu no_cuda"),
    "use_mps_device": switch(device="mps"),
    **keys(later, "lr_scheduler_kwargs eval_strategy evaluation_strategy save_strategy do_train"),
    **keys(later, "metric_for_best_model greater_is_better"),
    **keys(secret("HF_TOKEN"), "token hub_token hf_token hf_hub_token push_to_hub_token"),
    "wandb_api_key": secret("WANDB_API_KEY"),
    "dataloader_drop_last": differs("an epoch's last, shorter step is trained too"),
    "label_smoothing_factor": refused("truetune does not smooth the next-token loss"),
    "optim_args": _optim_args,
    "optim_target_modules": refused("truetune has no low-rank optimizer. Use LoRA"),
    "parallelism_config": refused("use fsdp, tensor_parallel_size and pipeline_parallel_size"),
    "hub_revision": refused("results are pushed to the main branch", unless=("main",)),
    **keys(refused("use truetune generate on the result"), "do_predict predict_with_generate"),
    "train_sampling_strategy": _sampling_strategy,
    **keys(
        ignored,
        """
        logging_* log_level log_level_replica log_on_each_node disable_tqdm project trackio_* debug skip_memory_metrics
        include_num_input_tokens_seen include_tokens_per_second include_for_metrics include_inputs_for_metrics
        do_eval eval_delay per_device_eval_batch_size prediction_loss_only eval_do_concat_batches batch_eval_metrics
        eval_use_gather_object eval_accumulation_steps bf16_full_eval fp16_full_eval
        save_only_model save_on_each_node save_safetensors enable_jit_checkpoint overwrite_output_dir ignore_data_skip
        restore_callback_states_from_checkpoint hub_strategy hub_always_push
        activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_compile_* use_liger_kernel
        liger_kernel_config use_cache torch_empty_cache_steps auto_find_batch_size half_precision_backend fp16_opt_level
        dataloader_* remove_unused_columns label_names length_column_name group_by_length data_seed full_determinism
        average_tokens_across_devices accelerator_config ddp_* local_rank fsdp_min_num_params
        fsdp_transformer_layer_cls_to_wrap attn_implementation low_cpu_mem_usage cache_dir overwrite_cache
        preprocessing_num_workers use_fast_tokenizer
        """,
    ),
}
FINISH = (_schedule_kwargs, _eval_strategy, _save_strategy, _do_train, _best_model)


def optimizer(translation: Translation, value: Raw) -> None:
    """Translate the name of an optimizer into `optim`."""
    if value in ("adamw_torch_8bit", "adamw_torch_4bit"):
        translation.note(
            f"adamw_8bit stands in for {value}. The update is the same, and its moments are kept in 8 bits"
        )
        value = "adamw_8bit"
    translation.set("optim", "adamw" if value in _SAME_ADAMW else value)


def trackers(translation: Translation, value: Raw) -> None:
    """Translate `report_to`, ignoring the trackers that truetune does not have."""
    known = typing.get_args(typing.get_args(FIELDS["report_to"].type)[0])
    translation.set("report_to", [name for name in words(value) if name in known])
    translation.ignored += [f"report_to {name}" for name in words(value) if name not in known]


def _deepspeed(translation: Translation, value: Raw) -> None:
    if isinstance(value, dict):
        translation.refuse("save these keys as a JSON file, and name that", "deepspeed")
        return
    file = translation.find(Path(value)) if is_on(value) else None
    with suppress(OSError, ValueError, LookupError, TypeError):  # the run reads it again, and names the error
        if file and json.loads(file.read_bytes())["zero_optimization"]["stage"] == 0:
            translation.note("ZeRO stage 0 is plain data parallel, which needs no DeepSpeed")
            file = None
    translation.set("deepspeed", file)


def _warmup(translation: Translation, value: Raw) -> None:
    """Steps, if above 0, win over a ratio."""
    steps_win = is_on(translation.given.get("warmup_steps")) or "warmup_ratio" not in translation.given
    if translation.key == "warmup_steps" and steps_win:
        translation.set("warmup_steps", value)
    elif translation.key != "warmup_steps" and not steps_win:
        _warmup_ratio(translation, value)
    else:
        translation.ignored.append(translation.key)


# In a whole config of another trainer, these names also take values that truetune's own settings do not.
IN_A_CONFIG: dict[str, Rule] = TABLE | {
    "optim": optimizer,
    "report_to": trackers,
    "deepspeed": _deepspeed,
    **keys(_warmup, "warmup_steps warmup_ratio"),
}


def trainer_defaults(translation: Translation) -> None:
    """Take the defaults of `TrainingArguments` where truetune has others. A dialect's own come first."""
    if not translation.has("batch_size", "batch_tokens"):
        translation.default(per_device_train_batch_size=8)
    if not translation.values.get("max_steps"):
        translation.default(num_train_epochs=3)
    translation.default(learning_rate=5e-5, warmup_steps=0)
    if translation.values.get("from_scratch"):
        translation.default(optim="adamw", weight_decay=0, adam_beta2=0.999)
    if translation.values.get("push_to_hub") and translation.values.get("output_dir"):
        translation.default(hub_model_id=Path(translation.values["output_dir"]).name)
    if (
        translation.packs
        and not translation.values.get("max_length")
        and not translation.has("batch_size", "batch_tokens")
    ):
        translation.key = "max_length"
        translation.refuse("with packing it sets the size of a step, so it needs a number")


def without_unused(translation: Translation) -> None:
    """Leave out the settings that this run would not use.

    The other trainers pass over what truetune's own files may not hold.
    """
    if not translation.values.get("load_in_4bit"):
        translation.drop("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")
    if not (translation.values.get("load_in_4bit") or translation.values.get("load_in_8bit")):
        translation.drop("quantize_experts")
    if translation.values.get("loss_type") != "eaft":
        translation.drop("eaft_alpha")
    if not translation.values.get("fsdp"):
        translation.drop("fsdp_cpu_offload")
    if not (translation.values.get("eval_data") or translation.values.get("eval_fraction")):
        translation.drop("eval_steps", "eval_on_start", "load_best_model_at_end", "early_stopping_patience")
    if translation.values.get("max_steps") and translation.values.get("num_train_epochs"):
        translation.drop("num_train_epochs")


LAST_STEPS = (trainer_defaults, *FINISH, without_unused)  # of every dialect of a whole config


def add_target_parameters(translation: Translation, parameters: Raw) -> None:
    """peft lists the experts' stacked weights apart from modules. Here they are targets like any other."""
    if parameters:
        translation.replace(
            "lora_target_modules", [*translation.values.get("lora_target_modules", ()), *words(parameters)]
        )


def continue_adapter(translation: Translation, adapter: str) -> None:
    """Make an earlier adapter the run's model.

    The other trainers go on with the adapter as it was made, whatever the config says of a new one.
    """
    if "model" in translation.fixed:
        return
    key = translation.key
    translation.replace("model", adapter)
    with suppress(OSError, ValueError, LookupError, TypeError):  # one on the Hub, or an error that the run names
        saved = json.loads(Path(adapter, "adapter_config.json").expanduser().read_bytes())
        kept = {"lora_r": saved["r"], "lora_dropout": saved.get("lora_dropout", 0)}
        translation.drop(*(name for name in ADAPTER if name != "loraplus_lr_ratio"))
        for name, value in kept.items():
            translation.set(name, value)
        translation.note(
            f"the run goes on with that adapter's own settings, and its base, {saved['base_model_name_or_path']}"
        )
    if translation.values.get("objective") in ("dpo", "ipo", "kto") and "ref_model" not in translation.values:
        translation.key = key
        translation.note("the reference model has this adapter. For the base model alone, name that as ref_model")


def loraplus(translation: Translation) -> None:
    """Refuse LoRA+ together with an adapter on the embedding."""
    targets = translation.values.get("lora_target_modules", ())
    if "loraplus_lr_ratio" in translation.values and any("embed" in name or "wte" in name for name in targets):
        translation.key = "loraplus_lr_ratio"
        translation.refuse("truetune has no separate learning rate for an adapter on the embedding")


def held_out(translation: Translation, value: Raw) -> None:
    """Translate a share or a number of rows to evaluate on, where 0 is none."""
    if float(value):
        translation.set("eval_fraction", value)
