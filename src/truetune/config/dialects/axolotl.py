"""Axolotl's configs."""

import os
import re
from typing import Any

from truetune.config.dialects import training_arguments as base
from truetune.config.dialects import trl
from truetune.config.dialects.axolotl_datasets import datasets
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
    switch,
    words,
)

_HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "expert_parallel", "lm_eval")
_GRPO = """beta max_completion_length reward_weights num_generations importance_sampling_level scale_rewards temperature
top_p top_k chat_template_kwargs num_iterations epsilon epsilon_high loss_type mask_truncated_completions"""


def _plugins(t: Translation, value: Any) -> None:
    for plugin in words(value):
        if plugin.removeprefix("axolotl.integrations.").partition(".")[0] in _HARMLESS_PLUGINS:
            t.ignored.append(plugin.rpartition(".")[2])
        else:
            t.refuse(f"truetune runs no plugins, and {plugin} changes what is learned")


def _special_tokens(t: Translation, value: Any) -> None:
    t.ignored += [f"{t.key}.pad_token"] if "pad_token" in value else []
    if named := {role: value[role] for role in ("bos_token", "eos_token", "unk_token") if value.get(role)}:
        t.set("special_tokens", named)


def _model_config(t: Translation, value: Any) -> None:
    if rest := {key: entry for key, entry in base.mapping(t, value).items() if key != "output_router_logits"}:
        t.set("model_config", rest)


def _default_system_message(t: Translation, value: Any) -> None:
    """Axolotl reads it for this one template."""
    t.set("system_prompt", value) if t.given.get("chat_template") == "chatml" else ignored(t, value)


def _eaft(t: Translation, value: Any) -> None:
    if boolean(t, value):
        t.set("loss_type", "eaft")
        t.note(
            "the entropy is divided by 3, as in the paper, so the loss and the gradient's norm are that much smaller"
        )


def _unfrozen(t: Translation) -> None:
    """Axolotl matches from a name's start, and reads a dot as itself, except in `.+`."""
    given = t.get("unfrozen_parameters", [])
    patterns = [given] if isinstance(given, str) else given
    named = {re.sub(r"^\^?(model\.)?|\.?\*$", "", pattern) for pattern in patterns}
    if named - {"embed_tokens"} == {"language_model", "lm_head"}:  # all but a vision tower, which stays frozen
        t.ignored.append(t.key)
    elif named and t.values.get("lora_r"):
        t.refuse("beside an adapter, name whole modules in lora_modules_to_save")
    elif any(re.search(r".\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
        t.refuse("a weight is trained whole, not by a range of its rows", "trainable_parameters")
    elif named:
        literal = (re.sub(r"\.(?!\+)", r"\\.", pattern.removeprefix("^")) for pattern in patterns)
        t.set("trainable_parameters", [f"^(?:{each})" if "|" in each else f"^{each}" for each in literal])


def _model(t: Translation) -> None:
    if not isinstance(tokens := t.get("tokens", []), list):
        t.ignored.append("tokens")  # as Axolotl, which reads only a list here
        tokens = []
    if tokens := [*tokens, *(t.get("special_tokens", {}).get("additional_special_tokens") or [])]:
        t.set("new_tokens", tokens)
    if not is_on(t.get("bf16", "auto")):
        t.default(precision="fp32")
    if "fsdp_config" in t.given:
        t.replace("fsdp", True)
    if not is_on(adapter := t.get("adapter")):
        t.drop(*base.ADAPTER)
        return
    if adapter not in ("lora", "qlora"):
        t.refuse("the adapters are lora and qlora")
    if adapter == "qlora":
        t.default(load_in_4bit=True)
    if is_on(t.get("lora_target_linear")) and (named := t.values.get("lora_target_modules")):
        t.replace("lora_target_modules", ["all-linear", *named])
    if (parameters := t.get("lora_target_parameters")) and not is_on(t.given.get("lora_target_linear")):
        t.replace("lora_target_modules", [*t.values.get("lora_target_modules", ()), *words(parameters)])
    if earlier := t.get("lora_model_dir"):
        base.continue_adapter(t, earlier)
    if "lora_r" not in t.values:
        t.get("adapter")
        t.refuse("it needs lora_r")


def _objective(t: Translation) -> None:
    if (method := t.get("rl")) in ("dpo", "ipo", "kto", "orpo", "simpo", "grpo"):
        t.set("objective", method)
    elif is_on(method):
        t.refuse(f"truetune has no objective like {method}")
    if is_on(t.get("reward_model")):
        t.set("objective", "reward")
    if method == "simpo":
        t.default(beta=0.1, sft_weight=1)
    if method == "grpo":
        t.section("trl", t.get("trl", {}), trl.SAMPLING | {name: name for name in _GRPO.split()})
        trl.vllm_server(t, t.get("trl", {}), "server")
    elif "trl" in t.given:
        t.section("trl", t.get("trl"), {"beta": "beta", "*": ignored})
    for key, (name, methods) in {
        "orpo_alpha": ("beta", ("orpo",)),
        "cpo_alpha": ("sft_weight", ("simpo",)),
    }.items():
        if (value := t.get(key)) is not None:
            t.replace(name, value) if method in methods else t.ignored.append(key)


def _steps(t: Translation) -> None:
    if total := t.get("batch_size"):  # a device's examples in a step
        t.replace("per_device_train_batch_size", total)
        t.drop("gradient_accumulation_steps")
    t.default(per_device_train_batch_size=1, max_length=512, lr_scheduler_type="cosine", warmup_steps=0.03)
    t.default(num_train_epochs=1, save_total_limit=4, output_dir="model-out")
    if t.values.get("objective") == "grpo":
        trl.in_prompts(t)
    if t.values.get("objective") != "pretrain":
        t.default(too_long="drop")
    elif not is_on(t.get("pretrain_multipack_attn", True)):
        t.set("document_attention", False)
    t.packs = t.values.get("objective") == "sft" and boolean(t, t.get("sample_packing", False))
    if t.values.get("objective") == "pretrain" and not is_on(t.get("sample_packing")):
        t.note("documents are joined into full windows, so a step may hold more tokens than Axolotl's")
    for key, name in {"evals_per_epoch": "eval_steps", "saves_per_epoch": "save_steps"}.items():
        if (count := float(t.get(key, 0)) * t.values["num_train_epochs"]) > 1:
            t.replace(name, 1 / count)
    held_out = t.values.get("eval_data") or t.values.get("eval_fraction")
    if held_out and is_on(t.get("eval_strategy", t.values.get("eval_steps"))):
        t.default(eval_on_start=True)
    if t.get("pretraining_dataset") and not t.values.get("eval_fraction"):
        t.default(streaming=True)
    if t.values.get("streaming"):  # Axolotl does not deduplicate a stream either
        t.drop("deduplicate")


def _outputs(t: Translation) -> None:
    if t.values.get("hub_model_id"):
        t.default(push_to_hub=True)
    mode = t.get("wandb_mode", "online")
    wandb = is_on(t.given.get("wandb_project") or t.given.get("use_wandb")) and mode != "disabled"
    if wandb and mode != "online" and os.environ.get("WANDB_MODE") != mode:
        t.note(f"nothing is logged to Weights & Biases unless WANDB_MODE={mode} is in the environment")
        wandb = False
    mlflow = t.given.get("use_mlflow") or t.given.get("mlflow_experiment_name")
    asked = {"wandb": wandb, "mlflow": is_on(mlflow), "tensorboard": is_on(t.get("use_tensorboard"))}
    if any(asked.values()):
        t.replace("report_to", [name for name in asked if asked[name]])


def _in_environment(t: Translation, value: Any) -> None:
    t.note(f"set {t.key.upper()} in the environment, where the tracker reads it")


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
    "bnb_config_kwargs": lambda t, value: t.section(
        t.key, value, {name: name for name in ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant")} | {"*": ignored}
    ),
    "val_set_size": base.held_out,
    "train_on_inputs": switch(train_on="all"),
    "default_system_message": _default_system_message,
    "excess_length_strategy": lambda t, value: t.set("too_long", "error" if value == "raise" else value),
    "curriculum_sampling": switch(shuffle=False),
    "micro_batch_size": "per_device_train_batch_size",
    "optimizer": base.optimizer,
    "cosine_min_lr_ratio": lambda t, value: t.set("min_lr_ratio", min(float(value), 1 - 1e-9)),
    "gradient_checkpointing": lambda t, value: t.set("gradient_checkpointing", is_on(value)),
    "bfloat16": switch(precision="bf16"),
    "float32": switch(precision="fp32"),
    "context_parallel": lambda t, value: t.section(t.key, value, {"size": "context_parallel_size", "*": ignored}),
    "sequence_parallel_degree": "context_parallel_size",
    **keys("beta", "rl_beta dpo_beta"),
    "dpo_label_smoothing": "label_smoothing",
    "dpo_loss_type": refused("set rl to dpo, ipo, simpo, orpo or kto", unless=("sigmoid", ["sigmoid"])),
    "kto_desirable_weight": "desirable_weight",
    "kto_undesirable_weight": "undesirable_weight",
    **keys("run_name", "wandb_name mlflow_run_name"),
    **keys(_in_environment, "wandb_project wandb_entity mlflow_tracking_uri mlflow_experiment_name"),
    "fp8": differs("the run computes in bf16, which is more exact"),
    "quantize_moe_experts": "quantize_experts",
    "min_sample_len": lambda t, value: t.set("min_length", value) if is_on(value) else ignored(t, value),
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
    **keys(refused("truetune quantises with bitsandbytes only, and not for QAT"), "gptq qat use_onebitllms nvfp4_*"),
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
        _model,
        _unfrozen,
        base.loraplus,
        datasets,
        _steps,
        _outputs,
        base.trainer_defaults,
        *base.FINISH,
        base.without_unused,
    ),
)
