"""One trainer on one GPU workload, in this process. `benchmarks.gpu` starts it, and reads the JSON that it writes."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.gpu_workloads import WORKLOADS, Workload

LEARNING_RATE = 1e-4
_PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


class Clock:
    """When each step ended, after the device has caught up."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.ends: list[float] = []

    def tick(self, *_: Any, **__: Any) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() - self.began)


class KernelTime:
    """The seconds for which the device works in one step."""

    def __init__(self) -> None:
        import torch

        self.seconds = 0.0
        self._profile = torch.profiler.profile(activities=torch.profiler.supported_activities())

    def around(self, wanted: int, ended: int) -> None:
        if ended == wanted - 1:
            self._profile.start()
        elif ended == wanted:
            self._profile.stop()
            on_device = (event for event in self._profile.events() if event.device_type.name == "CUDA")
            self.seconds = (
                sum(event.time_range.elapsed_us() for event in on_device if not event.is_user_annotation) / 1e6
            )


def with_truetune(workload: Workload, model: str, rows: Path, folder: Path, clock: Clock) -> dict[str, Any]:
    import torch

    import truetune
    from truetune.runs.folder import RunFolder

    sizes = {"batch_size": workload.batch_size, "max_length": workload.max_length}
    settings = workload.settings | sizes | {"model": model, "data": rows, "learning_rate": LEARNING_RATE, "nproc": 1}
    profiler, last = KernelTime(), workload.steps * workload.passes
    callbacks = [clock.tick, lambda line: profiler.around(last, line["step"])] if workload.steps > 6 else [clock.tick]
    result = truetune.train(**settings, shuffle=False, save_steps=0, output_dir=folder, callbacks=callbacks)
    *before, profiled = result.metrics[-workload.steps // 2 :]
    lengths = [later - earlier for earlier, later in pairwise(clock.ends)][-len(before) - 1 : -1]
    seconds_a_token = sum(lengths) / sum(line["tokens"] for line in before)
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    plan, tokens = truetune.plan(result.settings), sum(line["tokens"] for line in result.metrics)
    return {
        "first_loss": result.metrics[0]["loss"],
        "operations": _operations(workload, model, plan.parameters) * tokens / result.steps,
        "reference_seconds": RunFolder(folder).state().reference_seconds / max(result.steps - 1, 1),
        "busy": profiler.seconds / (profiled["tokens"] * seconds_a_token),
        "planned": peak and (plan.peak - plan.parts["runtime"]) / peak,
    }


def _operations(workload: Workload, model: str, parameters: int) -> int:
    """For a token: 6 a weight, or 4 under LoRA, and causal attention's where the rows are all `max_length` long."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model)
    looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    length = workload.max_length if workload.rows in ("windows", "long") else 0
    attention = 6 * config.num_hidden_layers * config.hidden_size * length
    return (4 if "lora_r" in workload.settings else 6) * (parameters - looked_up) + attention


def with_trl(
    workload: Workload, model: str, rows: Path, folder: Path, clock: Clock, name: str, micro_batch: int
) -> dict[str, Any]:
    if name == "unsloth":
        from unsloth import FastLanguageModel  # it patches TRL, so it comes first
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from benchmarks.peers import nf4

    rank, quantized = workload.settings.get("lora_r"), bool(workload.settings.get("load_in_4bit"))
    recompute, on_gpu = bool(workload.settings.get("gradient_checkpointing")), torch.cuda.is_available()
    parts: dict[str, Any] = {}
    if name == "unsloth":
        saving = {"use_gradient_checkpointing": recompute and "unsloth"}
        loading = {"max_seq_length": workload.max_length, "load_in_4bit": quantized, "full_finetuning": not rank}
        network, tokenizer = FastLanguageModel.from_pretrained(model, dtype=torch.bfloat16, **loading, **saving)
        if rank:
            network = FastLanguageModel.get_peft_model(network, rank, _PROJECTIONS, lora_alpha=2 * rank, **saving)
    else:
        loading = {"quantization_config": nf4(torch.bfloat16)} if quantized else {}
        loading |= {"dtype": torch.bfloat16 if on_gpu else torch.float32, "device_map": "cuda" if on_gpu else "cpu"}
        network = transformers.AutoModelForCausalLM.from_pretrained(model, **loading)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        if rank:
            parts["peft_config"] = peft.LoraConfig(
                task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
            )
    config, trainer = (trl.DPOConfig, trl.DPOTrainer) if workload.rows == "pairs" else (trl.SFTConfig, trl.SFTTrainer)
    options = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.batch_size // micro_batch,
    }
    options |= {"learning_rate": LEARNING_RATE, "num_train_epochs": 1, "max_length": workload.max_length}
    options |= {"bf16": on_gpu, "use_cpu": not on_gpu, "gradient_checkpointing": recompute}
    options |= {"train_sampling_strategy": "sequential", "use_liger_kernel": name == "liger"}
    arguments = config(output_dir=str(folder), logging_steps=1, save_strategy="no", report_to="none", **options)
    ticking = transformers.TrainerCallback()
    ticking.on_step_end = clock.tick
    table = datasets.Dataset.from_list(_read(rows))
    run = trainer(
        model=network, args=arguments, train_dataset=table, processing_class=tokenizer, callbacks=[ticking], **parts
    )
    run.train()
    return {"first_loss": run.state.log_history[0]["loss"]}


def with_plain_loop(workload: Workload, model: str, rows: Path, clock: Clock, micro_batch: int) -> dict[str, Any]:
    """Compiled, with the vocabulary rounded up, autocast and fused AdamW."""
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).cuda().train()
    network.resize_token_embeddings(pad_to_multiple_of=128)
    compiled, optimizer = torch.compile(network), torch.optim.AdamW(network.parameters(), LEARNING_RATE, fused=True)
    losses = []
    for step in torch.tensor([row["input_ids"] for row in _read(rows)]).cuda().split(workload.batch_size):
        for ids in step.split(micro_batch):
            with torch.autocast("cuda", torch.bfloat16):
                loss = compiled(input_ids=ids, labels=ids).loss
            (loss * len(ids) / len(step)).backward()
            losses.append(loss.detach())
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()
    return {"first_loss": float(losses[0])}


def _read(rows: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in rows.read_text(encoding="utf-8").split("\n") if line]


def main(workload_name: str, name: str, micro_batch: str, model: str, rows: str, scratch: str) -> None:
    import torch

    workload, folder, clock = WORKLOADS[workload_name], Path(scratch, "run"), Clock()
    if workload.cap_gib:
        torch.cuda.set_per_process_memory_fraction(min(workload.cap_gib * 2**30 / torch.cuda.mem_get_info()[1], 1.0))
    if name == "truetune":
        found = with_truetune(workload, model, Path(rows), folder, clock)
    elif name == "plain":
        found = with_plain_loop(workload, model, Path(rows), clock, int(micro_batch))
    else:
        found = with_trl(workload, model, Path(rows), folder, clock, name, int(micro_batch))
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    Path(scratch, "result.json").write_text(json.dumps(found | {"ends": clock.ends, "peak_bytes": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
