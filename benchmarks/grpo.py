"""Time GRPO beside TRL's GRPOTrainer without vLLM, and print a Markdown table.

Each side runs alone in a process of its own, on the same prompts with the same rewards and hyperparameters. Their
samples differ, since their random draws do. `truetune eval` then scores each result on held-out prompts, greedily,
outside the timed process. Keep the machine otherwise idle.

    python -m benchmarks.grpo --short
    python -m benchmarks.grpo
    python -m benchmarks.grpo --task gsm8k --device cuda --set model=Qwen/Qwen2.5-1.5B-Instruct
    python -m benchmarks.grpo --short --peer use_transformers_continuous_batching=true
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import options, records
from benchmarks.measure import CommandFailed, measure

Row = dict[str, Any]
EXAMPLES = Path(__file__).parents[1] / "examples"
SHARED: Row = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "lora_r": 16,
    "num_generations": 8,
    "lr_scheduler_type": "constant",
    "seed": 42,
}
TASKS: dict[str, Row] = {
    "sums": {
        "reward_funcs": [f"{EXAMPLES / 'sums.py'}:correct", f"{EXAMPLES / 'sums.py'}:brief"],
        **{"batch_size": 4, "max_completion_length": 24, "max_steps": 15, "learning_rate": 3e-4},
    },
    "gsm8k": {
        "reward_funcs": ["math"],
        **{"batch_size": 16, "max_completion_length": 512, "max_steps": 30, "learning_rate": 2e-5},
    },
}
SHORT_STEPS, HELD_OUT = 5, 48


def rows_of(task: str, data: Path) -> list[Row]:
    file = EXAMPLES / "sums.jsonl" if task == "sums" else data / "gsm8k_train.jsonl"
    rows = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    return [{"prompt": row.get("prompt") or row["question"], "answer": str(row["answer"])} for row in rows]


def run_side(side: str, job: Row) -> None:
    """In the measured process. Writes the model, and each step's seconds and reward."""
    import torch

    steps = (_train_truetune if side == "truetune" else _train_trl)(job["settings"], job["tuning"])
    gpu = torch.cuda.max_memory_reserved() if job["settings"]["device"] == "cuda" else None
    Path(job["settings"]["output_dir"], "measured.json").write_text(json.dumps({"steps": steps, "gpu_bytes": gpu}))


def _train_truetune(settings: Row, tuning: Row) -> list[Row]:
    import truetune

    return [line for line in truetune.train(**settings, shuffle=False, nproc=1).metrics if "loss" in line]


def _train_trl(settings: Row, tuning: Row) -> list[Row]:
    import time

    import peft
    import transformers
    import trl
    from datasets import Dataset

    from benchmarks.arithmetic import cpu_has_bf16
    from truetune.rl.rewards.functions import load_reward_functions
    from truetune.settings import build_settings

    def as_trl_reward(reward: Any) -> Any:
        def function(completions: list[Any], completion_ids: list[Any], answer: list[str], **_: Any) -> Any:
            given = {"completions": [turns[0]["content"] for turns in completions], "completion_ids": completion_ids}
            given |= {"answer": answer, "reference": answer}
            return reward.function(**{name: given[name] for name in reward.named})

        function.__name__ = reward.name
        return function

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    ends: list[float] = []
    on_cpu = settings["device"] == "cpu"
    completions = settings["batch_size"] * settings["num_generations"]
    bf16 = not on_cpu or cpu_has_bf16()
    best = {
        "bf16": bf16,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": min(completions, 8 if on_cpu else 32),
    }
    best |= {"dtype": "bfloat16" if bf16 else "float32", "attn_implementation": "sdpa"} | tuning
    loading = {name: best.pop(name) for name in ("dtype", "attn_implementation")}
    same = ("output_dir", "num_generations", "max_completion_length", "max_steps", "learning_rate", "lr_scheduler_type")
    config = trl.GRPOConfig(
        **{name: settings[name] for name in (*same, "seed")},
        **{"use_cpu": on_cpu, "shuffle_dataset": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        gradient_accumulation_steps=completions // best["per_device_train_batch_size"],
        model_init_kwargs=loading,
        **best,
    )
    rows = map(json.loads, Path(settings["data"]).read_text(encoding="utf-8").splitlines())
    rank = settings["lora_r"]
    trainer = trl.GRPOTrainer(
        settings["model"],
        list(map(as_trl_reward, load_reward_functions(build_settings(reward_funcs=settings["reward_funcs"])))),
        config,
        Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]),
        peft_config=rank and peft.LoraConfig("CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
    lines = [line for line in trainer.state.log_history if "reward" in line]
    return [
        {"seconds": end - start, "reward": line["reward"], "completion_length": line["completions/mean_length"]}
        for line, start, end in zip(lines, ends[:-1], ends[1:], strict=True)
    ]


def measured(side: str, settings: Row, tuning: Row, folder: Path) -> Row:
    result = folder / side
    job = folder / f"{side}.json"
    job.write_text(json.dumps({"settings": settings | {"output_dir": str(result)}, "tuning": tuning}))
    cost = measure([sys.executable, "-m", "benchmarks.grpo", "--side", side, "--job", job])
    return vars(cost) | json.loads((result / "measured.json").read_text())


def held_out_reward(model: str | Path, settings: Row, rows: list[Row]) -> float:
    import truetune

    kept = {name: settings[name] for name in ("reward_funcs", "max_completion_length", "device")}
    return float(truetune.evaluate(model=model, data=rows, objective="grpo", nproc=1, **kept)["eval_reward"])


def table(results: dict[str, Row]) -> str:
    columns = "seconds in steps", "speed-up", "seconds in all", "peak GiB", "mean length", "last reward", "held out"
    lines = [f"| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    seconds = {side: sum(step["seconds"] for step in result["steps"]) for side, result in results.items()}
    for side, result in results.items():
        steps = result["steps"]
        cells = (
            f"{seconds[side]:.1f}",
            f"{seconds['trl'] / seconds[side]:.2f}" if "trl" in seconds else "",
            f"{result['wall_seconds']:.1f}",
            f"{(result['gpu_bytes'] or result['peak_bytes']) / 2**30:.2f}",
            f"{fmean(step['completion_length'] for step in steps):.1f}",
            f"{fmean(step['reward'] for step in steps[-max(len(steps) // 4, 1) :]):.3f}",
            f"{result['held_out']:.3f}" if "held_out" in result else "",
        )
        lines.append(f"| {side} | {' | '.join(cells)} |")
    return "\n".join(lines)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", choices=TASKS, default="sums")
    parser.add_argument("--short", action="store_true", help=f"{SHORT_STEPS} steps, and no held-out scoring")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--sides", nargs="+", choices=("trl", "truetune"), default=("trl", "truetune"))
    parser.add_argument("--data", type=Path, default="../shared/data", help="folder of gsm8k_train.jsonl")
    parser.add_argument("--log", type=Path, default=records.FOLDER / "grpo.jsonl", help="where measurements are kept")
    options.add_assignments(parser, "--set", "change a setting of both sides, such as max_steps=20")
    options.add_assignments(parser, "--peer", "change TRL's best settings, such as per_device_train_batch_size=4")
    for name in ("--side", "--job"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    flags = parse(arguments)
    if flags.side:
        run_side(flags.side, json.loads(Path(flags.job).read_text()))
        return 0
    settings = SHARED | TASKS[flags.task] | {"device": flags.device}
    settings |= ({"max_steps": SHORT_STEPS} if flags.short else {}) | dict(flags.set)
    rows, results = rows_of(flags.task, flags.data), {}
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows[HELD_OUT:]), encoding="utf-8")
        for side in flags.sides:
            print(f"{flags.task}: {side}", file=sys.stderr)
            try:
                results[side] = measured(side, settings | {"data": str(data)}, dict(flags.peer), Path(name))
            except CommandFailed as error:
                print(error, file=sys.stderr)
                return 1
        for side in () if flags.short else flags.sides:
            results[side]["held_out"] = held_out_reward(Path(name, side), settings, rows[:HELD_OUT])
    records.append(flags.log, {"task": flags.task, "settings": settings, "peer": dict(flags.peer), **results})
    print(table(results))
    if not flags.short:
        print(f"\nHeld out, before training: {held_out_reward(settings['model'], settings, rows[:HELD_OUT]):.3f}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
