"""Whether `adamw_kahan` learns as fp32 weights do, on a real model: `python -m benchmarks.kahan`.

All runs take the same steps, with bf16 arithmetic. The control drops the compensation after each one, as plain bf16
weights would.
"""

import argparse
from itertools import islice
from pathlib import Path
from typing import Any

import torch

import truetune
from benchmarks.workloads import CHAT_MODEL, Row, short_pairs

BATCH, HELD_OUT = 8, 48
RUNS = {"adamw, fp32 weights": "adamw", "adamw_kahan": "adamw_kahan", "no compensation": "adamw_kahan"}


def held_out_loss(trainer: Any, rows: list[Row]) -> float:
    return -float(torch.cat(trainer.log_probs(rows)).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the public data files")
    options = parser.parse_args()
    pairs = islice(short_pairs(options.data), HELD_OUT + BATCH * options.steps)
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    print("| run | held-out loss before | after |\n|---|---|---|")
    for name, optim in RUNS.items():
        trainer = truetune.Trainer(model=options.model, optim=optim, precision="bf16")
        before = held_out_loss(trainer, rows[:HELD_OUT])
        for start in range(HELD_OUT, len(rows), BATCH):
            trainer.forward_backward(rows[start : start + BATCH])
            trainer.optim_step(options.learning_rate)
            for state in trainer.engine.optimizer.state.values() if name == "no compensation" else ():
                state["compensation"].zero_()
        print(f"| {name} | {before:.4f} | {held_out_loss(trainer, rows[:HELD_OUT]):.4f} |", flush=True)


if __name__ == "__main__":
    main()
