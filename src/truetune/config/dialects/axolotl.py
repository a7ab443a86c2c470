"""Axolotl's configs."""

import os
import re

from truetune.config.combinations import FOUR_BIT_OPTIONS
from truetune.config.dialects import training_arguments as base
from truetune.config.dialects import trl
from truetune.config.dialects.axolotl_datasets import datasets
from truetune.config.dialects.qat import axolotl_qat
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
    nested,
    refused,
    switch,
    words,
)

_HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "expert_parallel", "lm_eval")
_GRPO = """beta max_completion_length reward_weights num_generations importance_sampling_level scale_rewards temperature
top_p top_k chat_template_kwargs num_iterations epsilon epsilon_high loss_type mask_truncated_completions"""


def _plugins(translation: Translation, value: Raw) -> None:
    for plugin in words(value):
        if plugin.removeprefix("axolotl.integrations.").partition(".")[0] in _HARMLESS_PLUGINS:
            translation.ignored.append(plugin.rpartition(".")[2])
        else:
            translation.refuse(f"truetune runs no plugins, and {plugin} changes what is learned")


def _special_tokens(translation: Translation, value: Raw) -> None:
    if "pad_token" in value:
        translation.ignored.append(f"{translation.key}.pad_token")
    named = {role: value[role] for role in ("bos_token", "eos_token", "unk_token") if value.get(role)}
    if named:
        translation.set("special_tokens", named)


def _min_sample_len(translation: Translation, value: Raw) -> None:
    if is_on(value):
        translation.set("min_length", value)
    else:
        ignored(translation, value)


def _model_config(translation: Translation, value: Raw) -> None:
    rest = {key: entry for key, entry in base.mapping(translation, value).items() if key != "output_router_logits"}
    if rest:
        translation.set("model_config", rest)


def _default_system_message(translation: Translation, value: Raw) -> None:
    """Axolotl reads it for this one template."""
    if translation.given.get("chat_template") == "chatml":
        translation.set("system_prompt", value)
    else:
        ignored(translation, value)


def _eaft(translation: Translation, value: Raw) -> None:
    if boolean(translation, value):
        translation.set("loss_type", "eaft")
        translation.note(
            "the entropy is divided by 3, as in the paper, so the loss and the gradient's norm are that much smaller"
        )


def _unfrozen(translation: Translation) -> None:
    """Axolotl matches from a name's start, and reads a dot as itself, except in `.+`."""
    given = translation.get("unfrozen_parameters", [])
    patterns = [given] if isinstance(given, str) else given
    named = {re.sub(r"^\^?(model\.)?|\.?\*$", "", pattern) for pattern in patterns}
    if named - {"embed_tokens"} == {"language_model", "lm_head"}:  # all but a vision tower, which stays frozen
        translation.ignored.append(translation.key)
    elif named and translation.values.get("lora_r"):
        translation.refuse("beside an adapter, name whole modules in lora_modules_to_save")
    elif any(re.search(r".\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
        translation.refuse("a weight is trained whole, not by a range of its rows", "trainable_parameters")
    elif named:
        literal = (re.sub(r"\.(?!\+)", r"\\.", pattern.removeprefix("^")) for pattern in patterns)
        translation.set("trainable_parameters", [f"^(?:{each})" if "|" in each else f"^{each}" for each in literal])


def _new_tokens(translation: Translation) -> None:
    tokens = translation.get("tokens", [])
    if not isinstance(tokens, list):
        translation.ignored.append("tokens")  # as Axolotl, which reads only a list here
        tokens = []
    special = translation.get("special_tokens", {}).get("additional_special_tokens") or []
    if tokens or special:
        translation.set("new_tokens", [*tokens, *special])


def _precision_and_sharding(translation: Translation) -> None:
    if not is_on(translation.get("bf16", "auto")):
        translation.default(precision="fp32")
    if "fsdp_config" in translation.given:
        translation.replace("fsdp", True)


def _adapter(translation: Translation) -> None:
    adapter = translation.get("adapter")
    if not is_on(adapter):
        translation.drop(*base.ADAPTER)
        return
    if adapter not in ("lora", "qlora"):
        translation.refuse("the adapters are lora and qlora")
    if adapter == "qlora":
        translation.default(load_in_4bit=True)
    all_linear = is_on(translation.get("lora_target_linear"))
    if all_linear and translation.values.get("lora_target_modules"):
        translation.replace("lora_target_modules", ["all-linear", *translation.values["lora_target_modules"]])
    parameters = translation.get("lora_target_parameters")
    if not all_linear:
        base.add_target_parameters(translation, parameters)
    earlier = translation.get("lora_model_dir")
    if earlier:
        base.continue_adapter(translation, earlier)
    if not translation.has("lora_r"):
        translation.key = "adapter"
        translation.refuse("it needs lora_r")


def _objective(translation: Translation) -> None:
    method = translation.get("rl")
    if method in ("dpo", "ipo", "kto", "orpo", "simpo", "grpo"):
        translation.set("objective", method)
    elif is_on(method):
        translation.refuse(f"truetune has no objective like {method}")
    if is_on(translation.get("reward_model")):
        translation.set("objective", "reward")
    if method == "simpo":
        translation.default(beta=0.1, sft_weight=1)
    if method == "grpo":
        translation.section("trl", translation.get("trl", {}), trl.SAMPLING | {name: name for name in _GRPO.split()})
        trl.vllm_server(translation, translation.get("trl", {}), "server")
    elif "trl" in translation.given:
        translation.section("trl", translation.get("trl"), {"beta": "beta", "*": ignored})
    for key, setting, reader in (("orpo_alpha", "beta", "orpo"), ("cpo_alpha", "sft_weight", "simpo")):
        value = translation.get(key)
        if value is not None and method == reader:
            translation.replace(setting, value)
        elif value is not None:
            translation.ignored.append(key)


def _steps(translation: Translation) -> None:
    total = translation.get("batch_size")  # a device's examples in a step
    if total:
        translation.replace("per_device_train_batch_size", total)
        translation.drop("gradient_accumulation_steps")
    translation.default(per_device_train_batch_size=1, max_length=512, lr_scheduler_type="cosine", warmup_steps=0.03)
    translation.default(num_train_epochs=1, save_total_limit=4, output_dir="model-out")
    if translation.values.get("objective") == "grpo":
        trl.in_prompts(translation)


def _packing(translation: Translation) -> None:
    if translation.values.get("objective") != "pretrain":
        translation.default(too_long="drop")
    elif not is_on(translation.get("pretrain_multipack_attn", True)):
        translation.set("document_attention", False)
    translation.packs = translation.values.get("objective") == "sft" and boolean(
        translation, translation.get("sample_packing", False)
    )
    if translation.values.get("objective") == "pretrain" and not is_on(translation.get("sample_packing")):
        translation.note("documents are joined into full windows, so a step may hold more tokens than Axolotl's")


def _intervals(translation: Translation) -> None:
    for key, name in {"evals_per_epoch": "eval_steps", "saves_per_epoch": "save_steps"}.items():
        count = float(translation.get(key, 0)) * translation.values["num_train_epochs"]
        if count > 1:
            translation.replace(name, 1 / count)
    held_out = translation.values.get("eval_data") or translation.values.get("eval_fraction")
    if held_out and is_on(translation.get("eval_strategy", translation.values.get("eval_steps"))):
        translation.default(eval_on_start=True)


def _streaming(translation: Translation) -> None:
    if translation.get("pretraining_dataset") and not translation.values.get("eval_fraction"):
        translation.default(streaming=True)
    if translation.values.get("streaming"):  # Axolotl does not deduplicate a stream either
        translation.drop("deduplicate")


def _outputs(translation: Translation) -> None:
    if translation.values.get("hub_model_id"):
        translation.default(push_to_hub=True)
    trackers = []
    if _logs_to_wandb(translation):
        trackers.append("wandb")
    if is_on(translation.given.get("use_mlflow") or translation.given.get("mlflow_experiment_name")):
        trackers.append("mlflow")
    if is_on(translation.get("use_tensorboard")):
        trackers.append("tensorboard")
    if trackers:
        translation.replace("report_to", trackers)


def _logs_to_wandb(translation: Translation) -> bool:
    mode = translation.get("wandb_mode", "online")
    if not is_on(translation.given.get("wandb_project") or translation.given.get("use_wandb")) or mode == "disabled":
        return False
    if mode != "online" and os.environ.get("WANDB_MODE") != mode:
        translation.note(f"nothing is logged to Weights & Biases unless WANDB_MODE={mode} is in the environment")
        return False
    return True


def _in_environment(translation: Translation, value: Raw) -> None:
    translation.note(f"set {translation.key.upper()} in the environment, where the tracker reads it")


_LORA_VARIANT = refused("truetune has plain LoRA, DoRA, rsLoRA and LoRA+, with one rank")
_LOSS_VARIANT = refused("truetune's objective does not have this variant")
TABLE: dict[str, Rule] = {
    **keys(later, "datasets test_datasets pretraining_dataset chat_template chat_template_jinja tokens adapter"),
    **keys(later, "lora_target_linear lora_target_parameters lora_model_dir rl trl reward_model orpo_alpha cpo_alpha"),
    **keys(later, "batch_size sample_packing evals_per_epoch saves_per_epoch pretrain_multipack_attn"),
    **keys(later, "use_wandb wandb_mode use_mlflow use_tensorboard"),
    "revision_of_model": "model_revision",
    "tokenizer_config": "tokenizer",
    "special_tokens": _special_tokens,
    **keys(_model_config, "model_config overrides_of_model_config"),
    "reinit_weights": "from_scratch",
    "plugins": _plugins,
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
    "bnb_config_kwargs": nested({**{name: name for name in FOUR_BIT_OPTIONS}, "*": ignored}),
    "val_set_size": base.held_out,
    "train_on_inputs": switch(train_on="all"),
    "default_system_message": _default_system_message,
    "excess_length_strategy": lambda translation, value: translation.set(
        "too_long", "error" if value == "raise" else value
    ),
    "curriculum_sampling": switch(shuffle=False),
    "micro_batch_size": "per_device_train_batch_size",
    "optimizer": base.optimizer,
    "cosine_min_lr_ratio": lambda translation, value: translation.set("min_lr_ratio", min(float(value), 1 - 1e-9)),
    "gradient_checkpointing": lambda translation, value: translation.set("gradient_checkpointing", is_on(value)),
    "bfloat16": switch(precision="bf16"),
    "float32": switch(precision="fp32"),
    "context_parallel": nested({"size": "context_parallel_size", "*": ignored}),
    "sequence_parallel_degree": "context_parallel_size",
    **keys("beta", "rl_beta dpo_beta"),
    "dpo_label_smoothing": "label_smoothing",
    "dpo_loss_type": refused("set rl to dpo, ipo, simpo, orpo or kto", unless=("sigmoid", ["sigmoid"])),
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
    **keys("run_name", "wandb_name mlflow_run_name"),
    **keys(_in_environment, "wandb_project wandb_entity mlflow_tracking_uri mlflow_experiment_name"),
    "fp8": differs("the run computes in bf16, which is more exact. `precision=fp8` takes FP8 products"),
    "quantize_moe_experts": "quantize_experts",
    "min_sample_len": _min_sample_len,
    "use_dft": switch(loss_type="dft"),
    "use_eaft": _eaft,
    "eaft_k": refused("EAFT takes the entropy of the 20 likeliest tokens", unless=(20,)),
    "balance_labels": refused("rows go into steps in their shuffled order"),
    **keys(refused("slice the split, as in train[:10%]", setting="data"), "dataset_shard_num dataset_shard_idx"),
    "pretraining_sample_concatenation": refused("documents are always joined into windows", unless=(True,)),
    "role_boundaries": refused("the answers are found from the chat template"),
    "noisy_embedding_alpha": "neftune_noise_alpha",
    "fix_untrained_tokens": differs("the embeddings start as they are in the checkpoint"),
    **keys(differs("images are sized by the model's own processor"), "image_size image_resize_algorithm"),
    "merge_lora": refused("use truetune export"),
    **keys(refused("truetune does not change the architecture"), "s2_attention shrink_embeddings"),
    **keys(
        refused("give the model's values in model_config", setting="model_config"),
        "rope_scaling overrides_of_model_kwargs",
    ),
    **keys(later, "unfrozen_parameters"),
    "added_tokens_overrides": refused(
        "rename those tokens in a copy of the tokenizer, and pass it", setting="tokenizer"
    ),
    "num_labels": refused("a reward model has one score", unless=(1,)),
    "model_quantization_config": refused("truetune quantises with bitsandbytes only", unless=("Mxfp4Config",)),
    **keys(refused("truetune quantises with bitsandbytes only"), "gptq use_onebitllms nvfp4_*"),
    "qat": axolotl_qat,
    **keys(_LORA_VARIANT, "peft peft_layer* peft_init_lora_weights peft_trainable_token_indices"),
    **keys(_LORA_VARIANT, "lora_rank_pattern lora_alpha_pattern relora relora_steps lisa_n_layers"),
    **keys(_LOSS_VARIANT, "ebft dpo_use_weighting dpo_ld_alpha process_reward_model"),
    **keys(_LOSS_VARIANT, "diffusion diffusion_* trainer_cls use_pose scaling_softmax dpo_loss_weights dpo_norm_loss"),
    **keys(
        refused("all weights follow one of the schedules of lr_scheduler_type"),
        "embedding_lr embedding_lr_scale lr_groups lr_quadratic_warmup cosine_constant_lr_ratio jagged_restart_steps",
    ),
    **keys(
        ignored,
        """
        strict model_type type_of_model tokenizer_type processor_type base_model_config base_model_ignore_patterns
        cls_model_config is_*_derived_model tokenizer_use_* tokenizer_legacy tokenizer_save_jinja_files eot_tokens
        resize_token_embeddings_to_32x mean_resizing_embeddings embeddings_skip_upcast torch_dtype
        float16 hf_use_auth_token dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory
        skip_prepare_dataset push_dataset_to_hub shuffle_merged_datasets shuffle_before_merging_datasets
        sample_packing_* eval_sample_packing pad_to_sequence_len pad_to_multiple_of max_packed_sequence_len
        multipack_real_batches batch_flattening *_multipack_buffer_size max_prompt_len eval_batch_size eval_sequence_len
        eval_table_* eval_max_new_tokens eval_causal_lm_metrics do_causal_lm_eval do_bench_eval bench_* generate_samples
        generation_* num_generation_samples *_attention flash_attn_* flash_optimum flex_attn_* *_attn_impl *_kernel
        use_kernels use_*_kernels use_scattermoe use_sonicmoe experts_implementation llama4_linearized_experts liger_*
        unsloth_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* activation_offloading layer_offloading
        selective_checkpointing ple_cpu_offload autotune_* moe_bnb_fast moe_dequant_chunk_size nf4_backend gc_*
        model_quantization_config_kwargs experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu
        lora_fan_in_fan_out lora_fp32_gradients peft_autocast_adapter_dtype peft_ensure_weight_tying freeze_mm_modules
        device_map max_memory gpu_memory_limit ddp world_size dp_shard_size dp_replicate_size fsdp_version
        fsdp_final_state_dict_type deepcompile heads_k_stride ring_attn_func expert_parallel_* fp8_* use_ray ray_*
        resources_per_worker vllm precompute_ref_log_probs dpo_padding_free auto_resume_from_checkpoints save_first_step
        loss_watchdog_* profiler_* include_tkps wandb_* swanlab_* use_swanlab comet_* use_comet use_trackio otel_*
        total_num_tokens total_supervised_tokens eta_min adam_eps dsv4_* loraplus_lr_embedding
        use_otel_metrics hf_mlflow_log_artifacts gradio_* torchdistx_path gptq_* relora_* lisa_* jagged_*
        merge_method quantization export dynamic_checkpoint num_dataset_shards_to_save label_balance_* pose_* fp32_norm*
        fa_varlen_kwargs_in_collator sdpa_varlen scaling_softmax_* sync_profiler_* is_preprocess preprocess_iterable
        axolotl_config_path lr_div_factor adam_epsilon2 adam_beta3 dion_* qgalore_* dpo_use_logits_to_keep
        dpo_generate_during_eval
        """,
    ),
}
DIALECT = Dialect(
    "Axolotl",
    base.IN_A_CONFIG | TABLE,
    (
        _objective,
        _new_tokens,
        _precision_and_sharding,
        _adapter,
        _unfrozen,
        base.loraplus,
        datasets,
        _steps,
        _packing,
        _intervals,
        _streaming,
        _outputs,
        *base.LAST_STEPS,
    ),
)
