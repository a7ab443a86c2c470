"""TRL's configs: `ModelConfig`, `ScriptArguments`, and those of its trainers."""

from typing import Any

from truetune.config.dialects import training_arguments as base
from truetune.config.dialects.qat import unsloth_qat_scheme
from truetune.config.dialects.sources import hub_sources
from truetune.config.dialects.translation import (
    Dialect,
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
    unless_usual,
    words,
)

_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo", "kto": "kto"}
_LACKING = "truetune's objective does not have this variant"


def _loss_type(translation: Translation, value: Raw) -> None:
    names = words(value)
    weights = [float(weight) for weight in words(translation.given.get("loss_weights", []))]
    weighted = dict(zip(names, weights or [1.0] * len(names), strict=True))
    if len(names) == 2 and "sft" in names:
        translation.set("sft_weight", weighted.pop("sft"))
    (name, weight), *others = weighted.items()
    if others or weight != 1:
        translation.refuse("one loss, of weight 1, can be joined by an sft term only")
    elif name in _LOSSES:
        translation.set("objective", _LOSSES[name])
    elif name not in ("nll", "chunked_nll"):
        translation.set("loss_type", name)


def own_loss_type(translation: Translation) -> None:
    """Let `loss_type` in truetune's own files and flags take DPO's names, beside `objective: dpo` or alone."""
    value = translation.get("loss_type")
    if value is None:
        return
    variants = {"ipo", "simpo"} & set(words(value))
    if variants and translation.values.get("objective") == "dpo":
        translation.replace("objective", min(variants))
    translation.apply("loss_type", _loss_type, value)


def reward_funcs(translation: Translation, value: Raw) -> None:
    """Translate each dotted path, `package.module.name`, into `package.module:name`."""
    names = []
    for name in words(value):
        if name == "accuracy_reward":
            translation.note("the built-in math reward stands in for accuracy_reward")
            names.append("math")
        elif "/" in name or ":" in name:
            names.append(name)
        else:
            names.append(":".join(name.rsplit(".", 1)))
    translation.set("reward_funcs", names)


def _datasets(translation: Translation, value: Raw) -> None:
    table: dict[str, Rule] = {
        **keys(later, "path name split data_files"),
        "columns": differs("the columns that fit a shape are used, and the summary names them"),
        "fraction": refused("give each source of `data` a weight", setting="data"),
    }
    for entry in value:
        translation.section("datasets", entry, table)
    translation.replace("data", [source for entry in value for source in hub_sources(entry)])


def _data(translation: Translation) -> None:
    translation.apply("datasets", _datasets, translation.get("datasets"))
    evaluates = is_on(translation.get("eval_strategy", translation.given.get("evaluation_strategy")))
    if evaluates and translation.values.get("data") and not translation.has("eval_data", "eval_fraction"):
        source = {"path": translation.values["data"][0].path, "split": translation.get("dataset_test_split", "test")}
        translation.set("eval_data", [source | {"config": translation.values.get("dataset_config")}])
    if not evaluates:
        translation.drop("eval_steps")
    field = translation.get("dataset_text_field", "text")
    if field != "text":
        translation.set("columns", {"text": field})
    elif "dataset_text_field" in translation.given:  # TRL reads no label beside it, and still reads chats
        translation.set("columns", {"label": ""})
    translation.packs = boolean(translation, translation.get("packing", False))


def _model(translation: Translation) -> None:
    if boolean(translation, translation.get("use_peft", False)):
        base.add_target_parameters(translation, translation.get("lora_target_parameters"))
        translation.default(lora_r=16, lora_alpha=32, lora_dropout=0.05, lora_target_modules="peft-default")
    else:
        translation.drop(*base.ADAPTER)
    if translation.values.get("load_in_4bit"):
        translation.default(bnb_4bit_use_double_quant=False)
    if not is_on(translation.get("bf16", True)):
        translation.default(precision="fp32")


def _objective(translation: Translation) -> None:
    """A file does not name its trainer. Where no key gives it away, the data's shape decides."""
    if "center_rewards_coefficient" in translation.given or translation.get("lora_task_type") == "SEQ_CLS":
        translation.set("objective", "reward")
    elif "teacher_model" in translation.values:
        translation.set("objective", "distill")
        translation.default(lmbda=1, beta=1)
    elif translation.has("reward_funcs", "num_generations"):
        translation.set("objective", "grpo")
        in_prompts(translation)
    if translation.values.get("objective") == "simpo":
        translation.default(beta=0.1, sft_weight=1)


def _length_and_rate(translation: Translation) -> None:
    """The defaults of the trainer that the objective stands for."""
    if "max_length" in translation.blank and "max_length" not in translation.values:
        translation.key = "max_length"
        translation.note(
            "rows are cut at truetune's default length. To keep them whole, give a length that holds the longest"
        )
    elif translation.values.get("objective") not in ("grpo", "distill"):
        translation.default(max_length=1024)
    if translation.values.get("objective", "sft") not in ("sft", "pretrain") or "beta" in translation.values:
        translation.default(learning_rate=1e-4 if translation.values.get("objective") == "reward" else 1e-6)
        return
    translation.default(learning_rate=2e-5)
    if not boolean(translation, translation.get("assistant_only_loss", False)):
        translation.default(
            train_on="completions" if boolean(translation, translation.get("completion_only_loss", True)) else "all"
        )


def in_prompts(translation: Translation) -> None:
    """TRL's batch counts completions, and truetune's counts prompts."""
    if {"batch_size", "per_device_train_batch_size"} & translation.fixed.keys() or "batch_size" in translation.values:
        return
    completions = translation.values.pop("per_device_train_batch_size", 8) * translation.values.get(
        "gradient_accumulation_steps", 1
    )
    translation.values.pop("gradient_accumulation_steps", None)
    group = translation.values.get("num_generations") or 8
    translation.key = "per_device_train_batch_size"
    prompts = max(completions // group, 1)
    translation.set("per_device_train_batch_size", prompts)
    translation.note(f"a step has {completions} completions a device, taken as {prompts} x {group}")


def _as_given(translation: Translation, name: str, default: int) -> int:
    """Return a whole number from the command line, or else from the config."""
    return int(translation.fixed.get(name) or translation.given.get(name, default))


def steps_per_generation(translation: Translation, value: Raw) -> None:
    """Accept only TRL's default, at which a batch of rollouts serves one update, as it does here."""
    accumulation = _as_given(translation, "gradient_accumulation_steps", 1)
    if int(value) != accumulation:
        translation.refuse(
            f"a step samples for itself alone, so it must equal gradient_accumulation_steps, {accumulation}"
        )


def _generation_batch_size(translation: Translation, value: Raw) -> None:
    per_device = _as_given(translation, "per_device_train_batch_size", 8) * _as_given(
        translation, "gradient_accumulation_steps", 1
    )
    step = per_device * _as_given(translation, "nproc", 1)
    if int(value) != step:
        translation.refuse(f"a step samples for itself alone, so it must equal the completions of a step, {step}")


def vllm_server(translation: Translation, config: dict[str, Any], mode: str) -> None:
    """Translate the keys that name a vLLM server. `mode` is the other trainer's default for `vllm_mode`."""
    if is_on(config.get("use_vllm")) and (config.get("vllm_mode") or mode) == "server":
        host = str(config.get("vllm_server_host") or "0.0.0.0").replace("0.0.0.0", "127.0.0.1")
        translation.default(vllm_server_base_url=f"http://{host}:{config.get('vllm_server_port') or 8000}")
    else:
        translation.drop("vllm_server_base_url")


def _vllm(translation: Translation) -> None:
    vllm_server(translation, translation.given, "colocate")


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
    "dataset_train_split": unless_usual("dataset_split", "train"),
    "dataset_streaming": "streaming",
    "test_split_size": base.held_out,
    "chat_template_path": "chat_template",
    "eos_token": lambda translation, value: translation.set("special_tokens", {"eos_token": value}),
    "qat_scheme": unsloth_qat_scheme,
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
        _data,
        _model,
        _objective,
        _length_and_rate,
        _vllm,
        *base.LAST_STEPS,
    ),
    own_flags=("packing", "loss_type"),
)
