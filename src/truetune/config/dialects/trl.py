"""TRL's configs: `ModelConfig`, `ScriptArguments`, and those of its trainers."""

from typing import Any

from truetune.config.dialects import training_arguments as base
from truetune.config.dialects.sources import hub_sources
from truetune.config.dialects.translation import (
    Dialect,
    Rule,
    Translation,
    boolean,
    differs,
    ignored,
    is_on,
    keys,
    later,
    refused,
    words,
)

_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo", "kto": "kto"}
_LACKING = "truetune's objective does not have this variant"


def _loss_type(t: Translation, value: Any) -> None:
    names, weights = words(value), [float(weight) for weight in words(t.given.get("loss_weights", []))]
    weighted = dict(zip(names, weights or [1.0] * len(names), strict=True))
    if len(names) == 2 and "sft" in names:
        t.set("sft_weight", weighted.pop("sft"))
    (name, weight), *others = weighted.items()
    if others or weight != 1:
        t.refuse("one loss, of weight 1, can be joined by an sft term only")
    elif name in _LOSSES:
        t.set("objective", _LOSSES[name])
    elif name not in ("nll", "chunked_nll"):
        t.set("loss_type", name)


def own_loss_type(t: Translation) -> None:
    """In truetune's own files and flags, `loss_type` also takes DPO's names, beside `objective: dpo` or alone."""
    if (value := t.get("loss_type")) is not None:
        if t.values.get("objective") == "dpo" and (kin := {"ipo", "simpo"} & {*words(value)}):
            t.replace("objective", min(kin))
        t.apply("loss_type", _loss_type, value)


def reward_funcs(t: Translation, value: Any) -> None:
    """A dotted path, `package.module.name`, is `package.module:name` here."""
    dotted = [name if {"/", ":"} & set(name) else ":".join(name.rsplit(".", 1)) for name in words(value)]
    if "accuracy_reward" in dotted:
        t.note("the built-in math reward stands in for accuracy_reward")
    t.set("reward_funcs", ["math" if name == "accuracy_reward" else name for name in dotted])


def _datasets(t: Translation, value: Any) -> None:
    table: dict[str, Rule] = {
        **keys(later, "path name split data_files"),
        "columns": differs("the columns that fit a shape are used, and the summary names them"),
        "fraction": refused("give each source of `data` a weight", setting="data"),
    }
    for entry in value:
        t.section("datasets", entry, table)
    t.replace("data", [source for entry in value for source in hub_sources(entry)])


def _data(t: Translation) -> None:
    t.apply("datasets", _datasets, t.get("datasets"))
    evaluates = is_on(t.get("eval_strategy", t.given.get("evaluation_strategy")))
    if evaluates and t.values.get("data") and not {"eval_data", "eval_fraction"} & t.values.keys():
        source = {"path": t.values["data"][0].path, "split": t.get("dataset_test_split", "test")}
        t.set("eval_data", [source | {"config": t.values.get("dataset_config")}])
    if not evaluates:
        t.drop("eval_steps")
    if (field := t.get("dataset_text_field", "text")) != "text":
        t.set("columns", {"text": field})
    t.packs = boolean(t, t.get("packing", False))


def _model(t: Translation) -> None:
    if boolean(t, t.get("use_peft", False)):
        if parameters := t.get("lora_target_parameters"):
            t.replace("lora_target_modules", [*t.values.get("lora_target_modules", ()), *words(parameters)])
        t.default(lora_r=16, lora_alpha=32, lora_dropout=0.05, lora_target_modules="peft-default")
    else:
        t.drop(*base.ADAPTER)
    if t.values.get("load_in_4bit"):
        t.default(bnb_4bit_use_double_quant=False)
    if not is_on(t.get("bf16", True)):
        t.default(precision="fp32")


def _objective(t: Translation) -> None:
    """A file does not name its trainer. Where no key gives it away, the data's shape decides."""
    if "center_rewards_coefficient" in t.given or t.get("lora_task_type") == "SEQ_CLS":
        t.set("objective", "reward")
    elif "teacher_model" in t.values:
        t.set("objective", "distill")
        t.default(lmbda=1, beta=1)
    elif {"reward_funcs", "num_generations"} & t.values.keys():
        t.set("objective", "grpo")
        in_prompts(t)
    if t.values.get("objective") == "simpo":
        t.default(beta=0.1, sft_weight=1)
    if "max_length" in t.blank and "max_length" not in t.values:
        t.get("max_length")
        t.note("rows are cut at truetune's default length. To keep them whole, give a length that holds the longest")
    elif t.values.get("objective") not in ("grpo", "distill"):
        t.default(max_length=1024)
    if t.values.get("objective", "sft") not in ("sft", "pretrain") or "beta" in t.values:
        t.default(learning_rate=1e-4 if t.values.get("objective") == "reward" else 1e-6)
        return
    t.default(learning_rate=2e-5)
    if not boolean(t, t.get("assistant_only_loss", False)):
        t.default(train_on="completions" if boolean(t, t.get("completion_only_loss", True)) else "all")


def in_prompts(t: Translation) -> None:
    """TRL's batch counts completions, and truetune's counts prompts."""
    if {"batch_size", "per_device_train_batch_size"} & t.fixed.keys() or "batch_size" in t.values:
        return
    completions = t.values.pop("per_device_train_batch_size", 8) * t.values.get("gradient_accumulation_steps", 1)
    t.values.pop("gradient_accumulation_steps", None)
    group = t.values.get("num_generations") or 8
    t.key = "per_device_train_batch_size"
    t.set("per_device_train_batch_size", max(completions // group, 1))
    t.note(f"a step has {completions} completions a device, taken as {max(completions // group, 1)} x {group}")


def _as_given(t: Translation, name: str, default: int) -> int:
    """Return a whole number from the command line, or else from the config."""
    return int(t.fixed.get(name) or t.given.get(name, default))


def steps_per_generation(t: Translation, value: Any) -> None:
    """At TRL's default, a batch of rollouts serves one update, as it does here."""
    accumulation = _as_given(t, "gradient_accumulation_steps", 1)
    if int(value) != accumulation:
        t.refuse(f"a step samples for itself alone, so it must equal gradient_accumulation_steps, {accumulation}")


def _generation_batch_size(t: Translation, value: Any) -> None:
    per_device = _as_given(t, "per_device_train_batch_size", 8) * _as_given(t, "gradient_accumulation_steps", 1)
    step = per_device * _as_given(t, "nproc", 1)
    if int(value) != step:
        t.refuse(f"a step samples for itself alone, so it must equal the completions of a step, {step}")


def vllm_server(t: Translation, config: dict[str, Any], mode: str) -> None:
    if is_on(config.get("use_vllm")) and (config.get("vllm_mode") or mode) == "server":
        host = str(config.get("vllm_server_host") or "0.0.0.0").replace("0.0.0.0", "127.0.0.1")
        t.default(vllm_server_base_url=f"http://{host}:{config.get('vllm_server_port') or 8000}")
    else:
        t.drop("vllm_server_base_url")


# Sampling and GRPO, which Axolotl nests under `trl`.
SAMPLING: dict[str, Rule] = {
    "reward_funcs": reward_funcs,
    **keys(later, "use_vllm vllm_mode vllm_server_host vllm_server_port"),
    "repetition_penalty": refused("the sampler has no repetition penalty", unless=(1, 1.0)),
    "top_entropy_quantile": refused(_LACKING, unless=(1, 1.0)),
    "multi_objective_aggregation": refused(_LACKING, unless=("sum_then_normalize",)),
    **keys(refused("the sampler has only temperature, top_p and top_k"), "min_p generation_kwargs"),
    "steps_per_generation": steps_per_generation,
    "generation_batch_size": _generation_batch_size,
    **keys(refused(_LACKING), "delta entropy_coef use_adaptive_entropy off_policy_mask_threshold sync_ref_model"),
    **keys(refused("the sampler follows no grammar"), "vllm_structured_outputs_regex vllm_guided_decoding_regex"),
    **keys(ignored, "log_completions num_completions_to_print use_liger_loss vllm_server_timeout"),
    **keys(ignored, "vllm_enable_sleep_mode ref_model_mixup_alpha ref_model_sync_steps"),
}
TABLE: dict[str, Rule] = {
    **SAMPLING,
    **keys(later, "use_peft lora_target_parameters lora_task_type datasets dataset_test_split dataset_text_field"),
    **keys(later, "packing assistant_only_loss completion_only_loss loss_weights"),
    "loss_type": _loss_type,
    "dataset_train_split": lambda t, value: None if value == "train" else t.set("dataset_split", value),
    "dataset_streaming": "streaming",
    "test_split_size": base.held_out,
    "chat_template_path": "chat_template",
    "eos_token": lambda t, value: t.set("special_tokens", {"eos_token": value}),
    "use_bnb_nested_quant": "bnb_4bit_use_double_quant",
    "cpo_alpha": "sft_weight",
    "teacher_model_name_or_path": "teacher_model",
    "reward_model_name_or_path": "reward_funcs",
    "use_liger": ignored,
    "env": differs("set these variables in the shell; a file does not change the environment"),
    "max_prompt_length": differs("a row is cut at max_length only"),
    "truncation_mode": refused("a long row keeps its start", unless=("keep_start",)),
    "f_divergence_type": refused(_LACKING, unless=("reverse_kl",)),
    "teacher_model_revision": refused("download that revision, and name its folder", unless=("main",)),
    **keys(refused(_LACKING), "ld_alpha use_weighting reference_free"),
    **keys(refused("use model_config and model_revision"), "model_init_kwargs teacher_model_init_kwargs"),
    **keys(
        ignored,
        """
        dtype torch_dtype bnb_4bit_quant_storage dataset_num_proc dataset_kwargs shuffle_dataset packing_strategy
        eval_packing padding_free pad_to_multiple_of pad_token activation_offloading ignore_bias_buffers disable_dropout
        precompute_ref_* f_alpha_divergence_coef discopop_tau cast_lm_head_to_fp32 num_generations_eval
        ds3_gather_for_generation cache_implementation vllm_* sapo_* vespo_* entropy_* use_bias_correction_kl
        log_multimodal log_unique_prompts log_completions_hub_repo use_transformers_* transformers_continuous_*
        """,
    ),
}
DIALECT = Dialect(
    "TRL",
    base.IN_A_CONFIG | TABLE,
    (
        *(_data, _model, _objective, lambda t: vllm_server(t, t.given, "colocate")),
        *(base.trainer_defaults, *base.FINISH, base.without_unused),
    ),
    own_flags=("packing", "loss_type"),
)
