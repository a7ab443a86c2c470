"""Train one workload with TRL, or with `transformers.Trainer` for pre-training: `python -m benchmarks.peers JOB.json`.

A job has `settings`, in truetune's names, and `tuning`: the weights' `dtype`, the `attn_implementation`, and any of
the trainer's own arguments. Empty tuning leaves the peer at its defaults.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset

_SAME_NAME = (
    "output_dir",
    "num_train_epochs",
    "seed",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "optim",
    "adam_beta1",
    "adam_beta2",
)
_MODEL_OPTIONS = ("dtype", "attn_implementation")
_DEFAULT_MICRO_BATCH = 8

# TRL finds a chat's answers by these marks. For a chat with a system turn, the text equals the model's own template's.
MARKED_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ turn.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class StepTimer(transformers.TrainerCallback):
    """Each step's wall time."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def trainer_arguments(settings: dict[str, Any], tuning: dict[str, Any]) -> dict[str, Any]:
    batch_size = settings["batch_size"]
    micro_batch = tuning.get("per_device_train_batch_size", min(_DEFAULT_MICRO_BATCH, batch_size))
    if batch_size % micro_batch:
        raise ValueError(f"a micro-batch of {micro_batch} does not divide the step's {batch_size} examples")
    return (
        {name: settings[name] for name in _SAME_NAME}
        | {
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": batch_size // micro_batch,
            "train_sampling_strategy": "random" if settings["shuffle"] else "sequential",
            "use_cpu": True,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        | {name: value for name, value in tuning.items() if name not in _MODEL_OPTIONS}
    )


def nf4(compute_dtype: torch.dtype) -> transformers.BitsAndBytesConfig:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute_dtype,
    )


def _model(settings: dict[str, Any], tuning: dict[str, Any]) -> transformers.PreTrainedModel:
    # TRL loads float32 weights when it is given a model's name.
    options = {"dtype": "float32"} | {name: tuning[name] for name in _MODEL_OPTIONS if name in tuning}
    if settings.get("from_scratch"):
        config = transformers.AutoConfig.from_pretrained(settings["model"], **settings["model_config"])
        return transformers.AutoModelForCausalLM.from_config(config, **options)
    if settings.get("load_in_4bit"):
        compute_dtype = torch.bfloat16 if tuning.get("bf16", True) else torch.float32
        options |= {"quantization_config": nf4(compute_dtype), "device_map": "cpu"}
    return transformers.AutoModelForCausalLM.from_pretrained(settings["model"], **options)


def _pretrainer(settings: dict[str, Any], tuning: dict[str, Any]) -> transformers.Trainer:
    import pyarrow.parquet

    windows = pyarrow.parquet.read_table(settings["data"])["input_ids"].to_pylist()
    return transformers.Trainer(
        model=_model(settings, tuning),
        args=transformers.TrainingArguments(**trainer_arguments(settings, tuning)),
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in windows],
    )


def _tuner(settings: dict[str, Any], tuning: dict[str, Any]) -> transformers.Trainer:
    import peft

    adapter = None
    if "lora_r" in settings:
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=settings["lora_r"],
            lora_alpha=settings["lora_alpha"],
            lora_dropout=settings["lora_dropout"],
            target_modules=settings["lora_target_modules"],
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    return trl_trainer(settings, tuning, _model(settings, tuning), tokenizer, adapter)


def trl_trainer(
    settings: dict[str, Any],
    tuning: dict[str, Any],
    model: torch.nn.Module,
    tokenizer: transformers.PreTrainedTokenizerBase,
    adapter: object = None,
) -> transformers.Trainer:
    """Return TRL's trainer for the workload. `adapter` is a peft config, if TRL is to add the adapter."""
    import trl

    rows = [json.loads(line) for line in Path(settings["data"]).read_text(encoding="utf-8").splitlines()]
    arguments = trainer_arguments(settings, tuning) | {"max_length": settings["max_length"]}
    if "messages" in rows[0]:
        tokenizer.chat_template = MARKED_CHATML
        arguments["assistant_only_loss"] = True
    parts = {
        "model": model,
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
        "peft_config": adapter,
    }
    if settings["objective"] == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(beta=settings["beta"], **arguments), **parts)
    return trl.SFTTrainer(args=trl.SFTConfig(**arguments), **parts)


def train_and_save(trainer: transformers.Trainer, settings: dict[str, Any]) -> None:
    """Train, then save the result beside a `metrics.jsonl` with each step's loss and seconds."""
    timer = StepTimer()
    trainer.add_callback(timer)
    trainer.train()
    trainer.save_model()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    lines = [json.dumps(line | {"seconds": seconds}) + "\n" for line, seconds in zip(steps, timer.seconds, strict=True)]
    Path(settings["output_dir"], "metrics.jsonl").write_text("".join(lines))


def train(settings: dict[str, Any], tuning: dict[str, Any]) -> None:
    transformers.set_seed(settings["seed"])
    make_trainer = _pretrainer if settings["objective"] == "pretrain" else _tuner
    train_and_save(make_trainer(settings, tuning), settings)


if __name__ == "__main__":
    train(**json.loads(Path(sys.argv[1]).read_text()))
