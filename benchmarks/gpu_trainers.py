"""A worker of `benchmarks.gpu`. It imports one trainer, reads a `Trial` on its standard input, and runs it.

It ends with the last step that it needs, so no time goes on saving a model.
"""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

from benchmarks.gpu_workloads import WORKLOADS, Workload, write_model
from benchmarks.workloads import Row

LEARNING_RATE = 1e-4
_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@dataclass(frozen=True)
class Trial:
    workload: str
    micro_batch: int  # 0: the trainer chooses
    model: str
    rows: str
    folder: str  # for the run, and for result.json


@dataclass
class Result:
    seconds: float = 0.0  # the mean of the timed steps
    first_step: float = 0.0  # seconds from the imports' end to the first step's
    first_loss: float = 0.0
    peak_bytes: int = 0
    tokens: float | None = None  # a timed step's mean
    busy: float | None = None  # the share of a step for which the GPU works
    kernels: int | None = None  # in a step
    planned: float | None = None  # the plan's peak over the memory that torch reserved


class Clock:
    """When each step ended, after the device has caught up."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.began = time.perf_counter()
        self.ends: list[float] = []

    def tick(self) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() - self.began)

    @property
    def done(self) -> bool:
        return len(self.ends) >= self.workload.steps

    def result(self, first_loss: float) -> Result:
        import torch

        ends = self.ends[self.workload.warm_up - 1 : self.workload.steps]
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        return Result((ends[-1] - ends[0]) / (len(ends) - 1), self.ends[0], first_loss, peak)


def finish(trial: Trial, result: Result) -> NoReturn:
    Path(trial.folder, "result.json").write_text(json.dumps(asdict(result)))
    sys.stdout.flush()
    os._exit(0)


def with_truetune(trial: Trial, workload: Workload) -> None:
    import torch

    import truetune
    from truetune.runs.folder import RunFolder

    folder = Path(trial.folder, "run")
    settings = {
        **workload.settings,
        "model": trial.model,
        "data": trial.rows,
        "batch_size": workload.batch_size,
        "max_length": workload.max_length,
        "learning_rate": LEARNING_RATE,
        "shuffle": False,
        "nproc": 1,
    }
    clock = Clock(workload)
    lines = []
    results: list[Result] = []
    activity = torch.profiler.ProfilerActivity
    profile = torch.profiler.profile(activities=[activity.CUDA if torch.cuda.is_available() else activity.CPU])
    profiles = workload.rows != "long"  # one more of those steps would take up to a minute

    def measured() -> Result:
        result = clock.result(lines[0]["loss"])
        timed = lines[workload.warm_up : workload.steps]
        result.tokens = sum(line["tokens"] for line in timed) / len(timed)
        if profiles:
            profile.stop()
            events = [event for event in profile.events() if event.device_type.name == "CUDA"]
            working = sum(event.time_range.elapsed_us() for event in events) / 1e6
            result.busy = working / (lines[-1]["tokens"] * result.seconds / result.tokens)
            result.kernels = len(events)
            print(
                profile.key_averages().table(sort_by="self_device_time_total", row_limit=30, max_name_column_width=90)
            )
        if torch.cuda.is_available():
            reserved = torch.cuda.max_memory_reserved()
            plan = truetune.plan(**settings)
            result.planned = (plan.peak - plan.parts["runtime"]) / reserved
        return result

    def after_step(line: dict[str, float]) -> None:
        clock.tick()
        lines.append(line)
        if len(lines) == workload.steps and profiles:
            profile.start()
        elif clock.done:
            results.append(measured())
            if workload.rows != "pairs":
                finish(trial, results[0])

    truetune.train(**settings, save_steps=0, output_dir=folder, callbacks=[after_step])
    # The reference model scores all steps but the first ahead of time, and the peers pay for that in each step.
    results[0].seconds += RunFolder(folder).state().reference_seconds / workload.steps
    finish(trial, results[0])


def with_trl(trial: Trial, workload: Workload, name: str) -> None:
    """TRL's trainers: alone, with Liger's kernels, or as Unsloth has patched them."""
    import datasets
    import torch
    import transformers
    import trl

    clock = Clock(workload)
    losses = []

    class Timing(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            clock.tick()
            losses.append(float(logs["loss"]))
            if clock.done:
                finish(trial, clock.result(losses[0]))

    config, trainer = (trl.SFTConfig, trl.SFTTrainer)
    if workload.rows == "pairs":
        config, trainer = (trl.DPOConfig, trl.DPOTrainer)
    model = _unsloth_model(trial, workload) if name == "unsloth" else _transformers_model(trial, workload)
    arguments = config(
        output_dir=trial.folder,
        per_device_train_batch_size=trial.micro_batch,
        gradient_accumulation_steps=workload.batch_size // trial.micro_batch,
        learning_rate=LEARNING_RATE,
        num_train_epochs=1,
        max_length=workload.max_length,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=bool(workload.settings.get("gradient_checkpointing")),
        train_sampling_strategy="sequential",
        use_liger_kernel=name == "liger",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list(_read(trial.rows))
    trainer(args=arguments, train_dataset=rows, callbacks=[Timing()], **model).train()


def _unsloth_model(trial: Trial, workload: Workload) -> dict[str, object]:
    import torch
    from unsloth import FastLanguageModel

    rank = workload.settings.get("lora_r")
    checkpointing = "unsloth" if workload.settings.get("gradient_checkpointing") else False
    model, tokenizer = FastLanguageModel.from_pretrained(
        trial.model,
        dtype=torch.bfloat16,
        max_seq_length=workload.max_length,
        load_in_4bit=bool(workload.settings.get("load_in_4bit")),
        full_finetuning=not rank,
        use_gradient_checkpointing=checkpointing,
    )
    if rank:
        model = FastLanguageModel.get_peft_model(
            model, r=rank, target_modules=_PROJECTIONS, lora_alpha=2 * rank, use_gradient_checkpointing=checkpointing
        )
    return {"model": model, "processing_class": tokenizer}


def _transformers_model(trial: Trial, workload: Workload) -> dict[str, object]:
    import peft
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.peers import nf4

    loading: dict[str, object] = {"dtype": torch.float32}
    if torch.cuda.is_available():
        loading = {"dtype": torch.bfloat16, "device_map": "cuda"}
    if workload.settings.get("load_in_4bit"):
        loading["quantization_config"] = nf4(torch.bfloat16)
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(trial.model, **loading),
        "processing_class": AutoTokenizer.from_pretrained(trial.model),
    }
    rank = workload.settings.get("lora_r")
    if rank:
        parts["peft_config"] = peft.LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
    return parts


def with_plain_loop(trial: Trial, workload: Workload) -> None:
    """Compiled, with the vocabulary rounded up, autocast and fused AdamW."""
    import torch
    from transformers import AutoModelForCausalLM

    clock = Clock(workload)
    model = AutoModelForCausalLM.from_pretrained(trial.model, dtype=torch.float32).cuda().train()
    model.resize_token_embeddings(pad_to_multiple_of=128)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    losses = []
    for step in torch.tensor([row["input_ids"] for row in _read(trial.rows)]).cuda().split(workload.batch_size):
        for ids in step.split(trial.micro_batch):
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(input_ids=ids, labels=ids).loss
            (loss * len(ids) / len(step)).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()
        if clock.done:
            finish(trial, clock.result(float(losses[0])))


def _read(rows: str) -> list[Row]:
    return [json.loads(line) for line in Path(rows).read_text(encoding="utf-8").split("\n") if line]


def main(trainer: str) -> None:
    """The trainer `model` writes the trial's model, and trains nothing."""
    if trainer == "unsloth":
        import unsloth  # noqa: F401  # it patches TRL, so it comes first
    import peft  # noqa: F401
    import torch

    trial = Trial(**json.loads(sys.stdin.readline()))
    workload = WORKLOADS[trial.workload]
    if trainer == "model":
        write_model(workload.model, Path(trial.model))
        finish(trial, Result())
    if workload.cap_gib:
        share = workload.cap_gib * 2**30 / torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    if trainer == "truetune":
        with_truetune(trial, workload)
    elif trainer == "plain":
        with_plain_loop(trial, workload)
    else:
        with_trl(trial, workload, trainer)


if __name__ == "__main__":
    main(sys.argv[1])
