"""A reward model and on-policy distillation beside TRL: `python -m benchmarks.heads reward distill`.

Each contender trains LoRA in a process of its own, on the same rows in the same order. One function, on plain
transformers, then scores each result on held-out rows. Keep the machine otherwise idle.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from benchmarks.workloads import CHAT_MODEL, Row, short_pairs

STUDENT = "HuggingFaceTB/SmolLM2-135M"  # the chat model, its teacher, has the same tokenizer
BATCH, NEW_TOKENS, RANK = 16, 32, 16
SHARED = {"learning_rate": 5e-4, "lr_scheduler_type": "constant", "num_train_epochs": 1, "seed": 0}
SAMPLING = {"max_completion_length": NEW_TOKENS, "temperature": 1.0, "beta": 1.0}


def rows_for(workload: str, data: Path, count: int, held_out: int) -> tuple[list[Row], list[Row]]:
    rows = list(islice(short_pairs(data), count + held_out))
    if workload == "distill":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    return rows[:count], rows[count:]


def train_truetune(workload: str, rows: list[Row], folder: Path, _micro_batch: int) -> float:
    import truetune

    settings: dict[str, Any] = {"model": CHAT_MODEL, "objective": "reward"}
    if workload == "distill":
        settings = {"model": STUDENT, "tokenizer": CHAT_MODEL, "teacher_model": CHAT_MODEL, "lmbda": 1} | SAMPLING
    settings |= SHARED | {"lora_r": RANK, "batch_size": BATCH, "shuffle": False, "save_steps": 0}
    result = truetune.train(**settings, data=rows, output_dir=folder, sample_max_new_tokens=1)
    return sum(line["seconds"] for line in result.metrics)


def train_trl(workload: str, rows: list[Row], folder: Path, micro_batch: int) -> float:
    import torch
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer

    from truetune.model.precision import has_fast_bf16

    on_cpu = not torch.cuda.is_available()
    half = has_fast_bf16(torch.device("cpu" if on_cpu else "cuda"))
    loading = {"dtype": "bfloat16" if half else "float32"}
    options = SHARED | {"output_dir": str(folder), "use_cpu": on_cpu, "bf16": half, "model_init_kwargs": loading}
    options |= {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    options |= {"gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    task = "SEQ_CLS" if workload == "reward" else "CAUSAL_LM"
    adapter = LoraConfig(task_type=task, r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    shared = {"peft_config": adapter, "processing_class": AutoTokenizer.from_pretrained(CHAT_MODEL)}
    if workload == "reward":
        config = trl.RewardConfig(**options, train_sampling_strategy="sequential")
        trainer = trl.RewardTrainer(CHAT_MODEL, config, train_dataset=Dataset.from_list(rows), **shared)
    else:
        config = trl.DistillationConfig(**options, **SAMPLING, shuffle_dataset=False, teacher_model_init_kwargs=loading)
        prompts = Dataset.from_list([{"prompt": row["prompt"]} for row in rows])
        trainer = trl.DistillationTrainer(
            STUDENT, teacher_model=CHAT_MODEL, args=config, train_dataset=prompts, **shared
        )
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    trainer.save_model(str(folder))
    return seconds


def score(workload: str, folder: Path, rows: list[Row]) -> float:
    """A reward model's accuracy, or a student's reverse KL from its teacher on the rows' answers."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)

    def encoded(chat: list[Row], **options: Any) -> torch.Tensor:
        return tokenizer.apply_chat_template(chat, return_tensors="pt", **options)["input_ids"]

    with torch.no_grad():
        if workload == "reward":
            base = AutoModelForSequenceClassification.from_pretrained(CHAT_MODEL, num_labels=1, dtype=torch.float32)
            model = PeftModel.from_pretrained(base, folder)
            sides = [
                [model(encoded(row["prompt"] + row[side])).logits for side in ("chosen", "rejected")] for row in rows
            ]
            return sum(float(chosen > rejected) for chosen, rejected in sides) / len(rows)
        base, teacher = (
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (STUDENT, CHAT_MODEL)
        )
        models, divergences = (PeftModel.from_pretrained(base, folder), teacher), []
        for row in rows:
            ids, start = (
                encoded(row["prompt"] + row["completion"]),
                encoded(row["prompt"], add_generation_prompt=True).shape[1],
            )
            ours, theirs = (model(ids).logits[0, start - 1 : -2].log_softmax(1) for model in models)
            divergences.append((ours.exp() * (ours - theirs)).sum(1))
        return float(torch.cat(divergences).mean())


CONTENDERS = {"truetune": train_truetune, "TRL": train_trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=["reward", "distill"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the public data files")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--held_out", type=int, default=32)
    parser.add_argument("--micro_batch", type=int, default=4, help="TRL's; 4 is its fastest on two cores")
    parser.add_argument("--only", nargs=2, metavar=("CONTENDER", "FOLDER"), help="train one, in this process")
    flags = parser.parse_args()
    for workload in flags.workloads:
        rows, held_out = rows_for(workload, flags.data, flags.rows, flags.held_out)
        if flags.only:
            folder = Path(flags.only[1])
            seconds = CONTENDERS[flags.only[0]](workload, rows, folder / "result", flags.micro_batch)
            (folder / "seconds.json").write_text(json.dumps(seconds))
            continue
        for name in CONTENDERS:
            with tempfile.TemporaryDirectory() as scratch:
                sizes = ["--data", flags.data, "--rows", str(flags.rows), "--micro_batch", str(flags.micro_batch)]
                cost = measure([sys.executable, "-m", __spec__.name, workload, *sizes, "--only", name, scratch])
                steps = json.loads(Path(scratch, "seconds.json").read_text())
                quality = score(workload, Path(scratch, "result"), held_out)
            print(
                f"{workload:8} {name:9} steps {steps:6.1f} s  process {cost.wall_seconds:6.1f} s  "
                f"CPU {cost.cpu_seconds:6.1f} s  {cost.peak_bytes / 1e9:.2f} GB  held-out {quality:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
