"""Whether `adamw_kahan` learns as fp32 weights do, on a real model: `python -m benchmarks.kahan`.

Both runs take the same steps. Each result is scored in fp32 arithmetic: with all the bits that its optimizer holds, and
rounded to bf16, as it would be served.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch

import truetune
from benchmarks.workloads import CHAT_MODEL, Row, short_pairs

BATCH, HELD_OUT = 8, 48


def held_out_loss(judge: Any, weights: list[torch.Tensor], rows: list[Row]) -> float:
    for own, weight in zip(judge.model.parameters(), weights, strict=True):
        own.data.copy_(weight)
    return -float(torch.cat(judge.log_probs(rows)).mean())


@contextmanager
def rounded_matrices(model: Any) -> Iterator[None]:
    """As bf16 products read them. A CPU with no bf16 instructions would read fp32 weights whole."""
    whole = {weight: weight.data for weight in model.parameters() if weight.dim() > 1}
    for weight, values in whole.items():
        weight.data = values.bfloat16().to(values.dtype)
    yield
    for weight, values in whole.items():
        weight.data = values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--optims", nargs="+", default=["adamw", "adamw_kahan"])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--learning_rate", type=float, default=1e-5)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the public data files")
    options = parser.parse_args()
    pairs = islice(short_pairs(options.data), HELD_OUT + BATCH * options.steps)
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    judge = truetune.Trainer(model=options.model, precision="fp32")
    print(f"Before: {-float(torch.cat(judge.log_probs(rows[:HELD_OUT])).mean()):.4f}\n")
    print("| optim | held-out loss | rounded to bf16 |\n|---|---|---|")
    for optim in options.optims:
        trainer = truetune.Trainer(model=options.model, optim=optim, precision="bf16")
        for start in range(HELD_OUT, len(rows), BATCH):
            with rounded_matrices(trainer.model):
                trainer.forward_backward(rows[start : start + BATCH])
            trainer.optim_step(options.learning_rate)
        state = trainer.engine.optimizer.state
        whole = [each.detach().float() + state[each].get("compensation", 0) for each in trainer.model.parameters()]
        losses = (held_out_loss(judge, each, rows[:HELD_OUT]) for each in (whole, [w.bfloat16() for w in whole]))
        print(f"| {optim} | {' | '.join(f'{loss:.4f}' for loss in losses)} |", flush=True)


if __name__ == "__main__":
    main()
