"""Train one workload with Unsloth's CPU back end: `python -m benchmarks.unsloth_peer JOB.json`.

It runs in an environment of its own, since Unsloth holds transformers and TRL to older versions. The job is that of
`benchmarks.peers`. Unsloth is called as its documentation shows, and is only measured.
"""

import unsloth  # isort: skip  # it patches transformers and TRL, so it comes first

import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks import peers
from benchmarks.workloads import Row


def train(settings: Row, tuning: Row) -> None:
    if settings["objective"] == "pretrain":
        raise ValueError("Unsloth does not train a model from scratch")
    transformers.set_seed(settings["seed"])
    has_adapter = "lora_r" in settings
    model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
        settings["model"],
        max_seq_length=settings["max_length"],
        dtype=getattr(torch, tuning["dtype"]),
        load_in_4bit=settings.get("load_in_4bit", False),
        full_finetuning=not has_adapter,
        use_gradient_checkpointing=False,
        use_exact_model_name=True,
    )
    if has_adapter:
        model = unsloth.FastLanguageModel.get_peft_model(
            model,
            r=settings["lora_r"],
            lora_alpha=settings["lora_alpha"],
            lora_dropout=settings["lora_dropout"],
            target_modules=settings["lora_target_modules"],
            use_gradient_checkpointing=False,
        )
    peers.train_and_save(peers.trl_trainer(settings, tuning, model, tokenizer), settings)


if __name__ == "__main__":
    train(**json.loads(Path(sys.argv[1]).read_text()))
