"""The flags of Megatron-LM, and of the hand-written training scripts that follow it or Hugging Face's examples."""

from pathlib import Path

from truetune.config.dialects.qat import unsloth_qat_scheme
from truetune.config.dialects.translation import Raw, Rule, Translation, ignored, is_on, keys, later, refused


def _load(translation: Translation) -> None:
    """Scripts name one folder twice in order to resume, which truetune does by itself."""
    folder = translation.get("load")
    if not folder:
        return
    if Path(folder) == Path(translation.values.get("output_dir") or ""):
        translation.ignored.append("load")
    else:
        translation.set("model", folder)
        translation.replace("from_scratch", False)


def _micro_batch(translation: Translation) -> None:
    size = translation.get("micro_batch_size")
    if size and translation.values.get("batch_size"):
        translation.ignored.append(translation.key)
    elif size:
        translation.set("per_device_train_batch_size", size)


def _min_lr(translation: Translation) -> None:
    floor = translation.get("min_lr")
    if not is_on(floor):
        return
    rate = translation.values.get("learning_rate")
    if rate:
        translation.set("min_lr_ratio", float(floor) / rate)
    else:
        translation.refuse("give the learning rate beside it, or min_lr_ratio in its place")


def _decay_style(translation: Translation, value: Raw) -> None:
    names = {"constant": "constant_with_warmup", "inverse-square-root": "inverse_sqrt"}
    translation.set("lr_scheduler_type", names.get(value, value))


TABLE: dict[str, Rule] = {
    **keys(later, "load micro_batch_size min_lr"),
    "save": "output_dir",
    "qat_scheme": unsloth_qat_scheme,
    **keys("data", "train_data train_data_path dataset_path"),
    **keys("eval_data", "valid_data valid_data_path val_data"),
    "vocab_file": "tokenizer",
    "num_layers": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
    "max_seq_len": "max_length",
    "global_batch_size": "batch_size",
    "train_iters": "max_steps",
    "lr_decay_style": _decay_style,
    **keys("warmup_steps", "lr_warmup_iters lr_warmup_fraction"),
    "clip_grad": "max_grad_norm",
    "adam_eps": "adam_epsilon",
    "save_interval": "save_steps",
    "eval_interval": "eval_steps",
    "eval_iters": "eval_max_batches",
    **keys("gradient_checkpointing", "enable_gradient_checkpointing checkpoint_activations recompute_activations"),
    "tensor_model_parallel_size": "tensor_parallel_size",
    "pipeline_model_parallel_size": "pipeline_parallel_size",
    "expert_model_parallel_size": "expert_parallel_size",
    "deepspeed_config": "deepspeed",
    "lr_decay_iters": refused("the schedule spans the whole run"),
    **keys(ignored, "num_workers flash use_flash_attn log_interval merge_file distributed_backend data_impl"),
    **keys(ignored, "tensorboard_dir sequence_parallel use_distributed_optimizer overlap_* *_fusion"),
}
FINISH = (_load, _micro_batch, _min_lr)
