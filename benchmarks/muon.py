"""Muon beside AdamW, each at its best learning rate, by CPU time to the same validation loss.

python -m benchmarks.muon --data PREFIX --tokenizer vocab.json

It runs on one thread and counts process time, so other load on the machine matters little. The target is the final
loss of the weaker optimizer's best run. The stronger one is timed at its first evaluation under that loss, before
its learning rate has decayed, which understates its lead.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import truetune
from benchmarks import records
from truetune.runs.folder import RunFolder

SETTINGS = {
    "model": "llama",
    "from_scratch": True,
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "max_length": 128,
    "batch_size": 16,
    "split": "98,2",
    "eval_max_batches": 2,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0.1,
    "save_steps": 0,
    "device": "cpu",
}
LEARNING_RATES = {"adamw": (1.5e-3, 3e-3, 6e-3), "muon": (3e-3, 6e-3, 1.2e-2)}


@dataclass(frozen=True)
class Curve:
    optim: str
    learning_rate: float
    step_seconds: float
    losses: dict[int, float]  # on the validation split, by step

    @property
    def final_loss(self) -> float:
        return self.losses[max(self.losses)]

    def steps_to(self, loss: float) -> int:
        return min(step for step, reached in self.losses.items() if reached <= loss)


def run(optim: str, learning_rate: float, **settings: object) -> Curve:
    stamps: list[float] = []
    hook = register_optimizer_step_post_hook(lambda *_: stamps.append(time.process_time()))
    with hook, tempfile.TemporaryDirectory() as folder:
        truetune.train(**SETTINGS, **settings, optim=optim, learning_rate=learning_rate, output_dir=folder)
        losses = {line["step"]: line["eval_loss"] for line in RunFolder(Path(folder)).metrics() if "eval_loss" in line}
    # The median leaves out the steps that an evaluation came before.
    return Curve(optim, learning_rate, statistics.median(b - a for a, b in pairwise(stamps)), losses)


def report(curves: list[Curve]) -> str:
    lines = [
        f"{c.optim:6} lr {c.learning_rate:<7g} final loss {c.final_loss:.3f}  {c.step_seconds:.3f} s a step"
        for c in curves
    ]
    best = [min((c for c in curves if c.optim == optim), key=lambda c: c.final_loss) for optim in LEARNING_RATES]
    target = max(curve.final_loss for curve in best)
    for curve in best:
        steps, rates = curve.steps_to(target), LEARNING_RATES[curve.optim]
        edge = " (the end of the rates tried)" if curve.learning_rate in (rates[0], rates[-1]) else ""
        lines.append(
            f"{curve.optim} at {curve.learning_rate:g}{edge}: loss {target:.3f} "
            f"after {steps} steps, {steps * curve.step_seconds:.1f} s"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a Megatron prefix")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--max_steps", type=int, default=200)
    parser.add_argument("--eval_steps", type=int, default=10)
    options = vars(parser.parse_args())
    torch.set_num_threads(1)
    curves = [run(optim, rate, **options) for optim, rates in LEARNING_RATES.items() for rate in rates]
    settings = SETTINGS | options | {name: Path(options[name]).name for name in ("data", "tokenizer")}
    records.append(records.FOLDER / "muon.jsonl", {"settings": settings, "curves": [vars(curve) for curve in curves]})
    print(report(curves))


if __name__ == "__main__":
    main()
