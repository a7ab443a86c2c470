"""LLaMA-Factory's configs."""

import re
from collections.abc import Mapping
from typing import Any

from truetune.config.dialects import scripts
from truetune.config.dialects import training_arguments as base
from truetune.config.dialects.dataset_info import datasets
from truetune.config.dialects.sources import ALPACA_ALONE, llama3, named_template, turns
from truetune.config.dialects.translation import (
    Dialect,
    Raw,
    Rule,
    Translation,
    boolean,
    by_commas,
    differs,
    ignored,
    is_on,
    keys,
    later,
    refused,
    switch,
    unless_usual,
    words,
)

_STAGES = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "orpo": "orpo", "kto": "kto"}
_PREFERENCE_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}
# For each key, its setting and the objectives that read it.
_PREFERENCE = {
    "pref_beta": ("beta", "dpo ipo orpo simpo kto"),
    "pref_ftx": ("sft_weight", "dpo ipo simpo"),
    "dpo_label_smoothing": ("label_smoothing", "dpo"),
    "simpo_gamma": ("simpo_gamma", "simpo"),
    "kto_chosen_weight": ("desirable_weight", "kto"),
    "kto_rejected_weight": ("undesirable_weight", "kto"),
    "ref_model": ("ref_model", "dpo ipo kto"),
}
FREEZE = "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules"
_NEW_TOKENS = "add_tokens add_special_tokens new_special_tokens"
_PREAMBLE = ALPACA_ALONE + "\n\n"
_TEMPLATES = {
    "chatml": "chatml",
    "llama3": llama3(),
    "default": turns("Human: %s</s>\n", "Assistant:%s</s>\n", "System: %s</s>\n"),
    "alpaca": turns(
        "### Instruction:\n%s\n\n",
        "### Response:\n%s</s>\n\n",
        "%s",
        f"{{% if messages[0].role != 'system' %}}{{{{ {_PREAMBLE!r} }}}}{{% endif %}}",
    ),
    "empty": "raw",
}


def _objective(translation: Translation) -> None:
    stage = translation.get("stage", "sft")
    objective = _STAGES.get(stage)
    if objective is None:
        translation.refuse(f"truetune has no objective like {stage}. For reinforcement learning, it has grpo")
    if objective == "dpo":
        objective = _PREFERENCE_LOSSES.get(translation.get("pref_loss", "sigmoid"))
        if objective is None:
            translation.refuse(f"the preference losses are {', '.join(_PREFERENCE_LOSSES)}")
    translation.set("objective", objective)
    _preference_keys(translation, objective)
    if objective == "sft":  # the other stages do not read these
        for name in ("dft", "eaft"):
            if boolean(translation, translation.get(f"use_{name}_loss", False)):
                translation.set("loss_type", name)
    if objective == "simpo":
        translation.default(beta=0.1)


def _preference_keys(translation: Translation, objective: str | None) -> None:
    for key, (name, users) in _PREFERENCE.items():
        value = translation.get(key)
        if value is None:
            continue
        if translation.values.get("objective") in users.split():
            translation.set(name, value)
        elif key == "pref_ftx" and objective in ("orpo", "kto") and is_on(value):
            translation.refuse(f"{objective} takes no further SFT term")
        else:
            translation.ignored.append(key)


def _model(translation: Translation) -> None:
    method = translation.get("finetuning_type", "lora")
    if method == "lora":
        translation.default(lora_r=8)
    elif method in ("full", "freeze"):
        translation.drop(*base.ADAPTER)
    else:
        translation.refuse(f"truetune trains all weights (full), some (freeze) or LoRA (lora), not {method}")
    earlier = by_commas(translation.get("adapter_name_or_path", ""))
    if earlier:
        continue_last(translation, earlier)
    quantize(translation, translation.get("quantization_bit"))
    tokens = [token for key in _NEW_TOKENS.split() for token in by_commas(translation.get(key, ""))]
    if tokens:
        translation.set("new_tokens", tokens)
    if is_on(translation.get("pure_bf16")):
        translation.replace("precision", "bf16")
        translation.note("the run computes in bf16, and keeps the trained weights in fp32")
    translation.default(precision="fp32", max_length=2048)


def continue_last(translation: Translation, adapters: list[str]) -> None:
    """Go on training the one adapter that is named, and refuse several."""
    if len(adapters) > 1:
        translation.refuse("merge all but the last adapter first", "model")
    else:
        base.continue_adapter(translation, adapters[0])


def quantize(translation: Translation, bits: Raw) -> None:
    """Translate a number of bits into `load_in_4bit` or `load_in_8bit`."""
    if str(bits) in ("4", "8"):
        translation.set(f"load_in_{bits}bit", True)
    elif is_on(bits):
        translation.refuse("it can be 4 or 8")


def freeze(translation: Translation, config: Mapping[str, Any]) -> None:
    """Translate the keys of `finetuning_type: freeze`, which `config` holds."""
    count = int(config.get("freeze_trainable_layers", 2))
    if not count:
        translation.refuse(
            "the layers cannot be 0. To train no layer, train the full model and name trainable_parameters"
        )
    translation.set("trainable_layers", count)
    inside = words(config.get("freeze_trainable_modules", "all"))
    outside = words(config.get("freeze_extra_modules", []))
    if inside != ["all"] or outside:
        patterns = [r"\.\d+\." + ("" if name == "all" else re.escape(name)) for name in inside]
        translation.set("trainable_parameters", [*patterns, *map(re.escape, outside)])


def _freeze(translation: Translation) -> None:
    if translation.get("finetuning_type") == "freeze":
        translation.key = "freeze_trainable_layers"
        freeze(translation, translation.given)
    if boolean(translation, translation.get("use_llama_pro", False)):
        if translation.values.get("lora_r"):
            translation.refuse("name the new layers' modules in lora_target, or use finetuning_type freeze")
        if translation.values.get("trainable_layers"):
            translation.set("spread_trainable_layers", True)
        else:
            translation.ignored.append(translation.key)


def _template(translation: Translation) -> None:
    template = translation.get("template")
    if template and translation.values.get("objective") == "pretrain":
        translation.ignored.append("template")
    elif template:
        tools = any((source.columns or {}).get("tools") for source in translation.values.get("data", ()))
        named_template(translation, template, {"chatml": "chatml"} if tools else _TEMPLATES)


def _packing(translation: Translation) -> None:
    pretrains = translation.values.get("objective") == "pretrain"
    neat = boolean(translation, translation.get("neat_packing", False))
    packs = neat or boolean(translation, translation.get("packing", pretrains))
    translation.packs = packs and translation.values.get("objective") == "sft"
    if pretrains and packs:
        translation.default(document_attention=False)
    elif pretrains:
        translation.note("documents are joined into full windows, so a step may hold more tokens than LLaMA-Factory's")
    elif translation.packs and not neat:
        translation.note("rows do not attend to one another, as with neat_packing")


def _evaluation(translation: Translation) -> None:
    if not is_on(translation.get("eval_strategy", translation.given.get("evaluation_strategy"))):
        translation.drop("eval_steps")
    if is_on(translation.given.get("do_eval")):  # a run trains only if it is asked to
        translation.given.setdefault("do_train", False)
        if not is_on(translation.get("do_train")):
            translation.note("it is not set, so the run only evaluates")


def _targets(translation: Translation, value: Raw) -> None:
    if words(value) != ["all"]:
        translation.set("lora_target_modules", value)


_OPTIMIZER = refused("truetune does not have this optimizer. To save memory, use LoRA or adamw_8bit")
_LORA_VARIANT = refused("truetune has plain LoRA, DoRA, rsLoRA and LoRA+")
_LOSS_VARIANT = refused("truetune's objective does not have this variant")
TABLE: dict[str, Rule] = {
    **keys(later, f"stage pref_loss finetuning_type adapter_name_or_path quantization_bit {_NEW_TOKENS}"),
    **keys(later, "dataset eval_dataset dataset_dir max_samples mix_strategy interleave_probs eval_on_each_dataset"),
    **keys(later, "template packing neat_packing pure_bf16 " + " ".join(_PREFERENCE)),
    **{key: rule for key, rule in scripts.TABLE.items() if "parallel" in key or "*" in key},
    **keys(later, FREEZE),
    "train_from_scratch": "from_scratch",
    "model_revision": unless_usual("model_revision", "main"),
    "lora_target": _targets,
    "additional_target": "modules_to_save",
    "quantization_type": "bnb_4bit_quant_type",
    "double_quantization": "bnb_4bit_use_double_quant",
    "quantization_method": refused("truetune quantises with bitsandbytes only", unless=("bnb", "bitsandbytes")),
    "val_size": base.held_out,
    "train_on_prompt": switch(train_on="all"),
    "mask_history": switch(train_on="last"),
    "default_system": "system_prompt",
    "enable_thinking": lambda translation, value: translation.set(
        "chat_template_kwargs", {"enable_thinking": boolean(translation, value)}
    ),
    "disable_shuffling": switch(shuffle=False),
    "disable_gradient_checkpointing": switch(gradient_checkpointing=False),
    "use_muon": switch(optim="muon"),
    "early_stopping_steps": "early_stopping_patience",
    "moe_aux_loss_coef": "router_aux_loss_coef",
    "fp8": differs("the run computes in bf16, which is more exact. `precision=fp8` takes FP8 products"),
    "tool_format": differs("tools are written as the chat template writes them"),
    **keys(differs("images are sized by the model's own processor"), "image_max_pixels image_min_pixels"),
    **keys(differs("images are cut by the model's own processor"), "image_do_pan_and_scan crop_to_patches"),
    "preserve_thinking": differs("the chat template decides whether earlier reasoning is kept"),
    "split_special_tokens": refused("the template's special tokens stay whole"),
    "adapter_folder": refused("download the adapter, and name that folder in adapter_name_or_path", setting="model"),
    **keys(_OPTIMIZER, "use_galore use_apollo use_badam use_adam_mini"),
    **keys(later, "use_dft_loss use_eaft_loss use_llama_pro"),
    "pissa_init": _LORA_VARIANT,
    **keys(_LOSS_VARIANT, "use_asft_loss pref_bco_weight ld_alpha"),
    **keys(refused("truetune does not change the architecture"), "mixture_of_depths shift_attn"),
    "rope_scaling": refused("give the model's rope parameters in model_config", setting="model_config"),
    "create_new_adapter": refused("merge the earlier adapter with truetune export, and name the result"),
    "new_special_tokens_config": refused("list the tokens in add_tokens"),
    "freeze_language_model": refused("the language model is what truetune trains"),
    "freeze_multi_modal_projector": lambda translation, value: translation.note(
        "the projector is frozen or trained with the vision tower"
    ),
    **keys(refused("merge the adapter with truetune export, and name it as ref_model"), "ref_model_adapters"),
    "export_dir": refused("use truetune export"),
    **keys(
        ignored,
        """
        plot_loss flash_attn use_unsloth use_unsloth_gc use_reentrant_gc enable_liger_kernel use_v1_kernels use_kv_cache
        resize_vocab upcast_* offload_folder quantization_device_map ref_model_quantization_bit print_param_status
        infer_* preprocessing_batch_size buffer_size tokenized_path data_shared_file_system media_dir visual_inputs
        ignore_pad_token_for_loss compute_accuracy include_effective_tokens_per_second use_swanlab swanlab_* ray_*
        resources_per_worker placement_strategy master_addr master_port use_kt kt_optimize_rule cpu_infer chunk_size
        use_mca moe_grouped_gemm moe_token_dispatcher_type recompute_granularity use_distributed_optimizer fp8_*
        enable_torch_profiler profiler_* video_* vllm_* sglang_* export_* galore_* apollo_* badam_* pissa_* oft_*
        loraplus_lr_embedding asft_alpha ppo_* reward_model*
        do_sample temperature top_p top_k num_beams eval_num_beams max_length max_new_tokens repetition_penalty
        length_penalty skip_special_tokens init_special_tokens ms_hub_token om_hub_token use_audio_in_video audio_* kt_*
        module_dropout use_hyper_parallel hyper_parallel_args profile_modules
        """,
    ),
}
DIALECT = Dialect(
    "LLaMA-Factory",
    base.IN_A_CONFIG | TABLE,
    (
        _objective,
        _model,
        _freeze,
        base.loraplus,
        datasets,
        _template,
        _packing,
        _evaluation,
        *base.LAST_STEPS,
    ),
    own_flags=("dataset", "eval_dataset", "packing", "max_samples"),
)
