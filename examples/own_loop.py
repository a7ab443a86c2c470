"""A training loop of one's own. Run it with python, or with torchrun on several devices: own_loop.py MODEL FOLDER"""

import json
import random
import sys
from pathlib import Path

import truetune

model, folder = sys.argv[1:]
rows = [json.loads(line) for line in Path(__file__).with_name("pirate.jsonl").read_text().splitlines()]
held_out, rows = rows[:4], rows[4:]
trainer = truetune.Trainer(model=model, lora_r=16)
order, steps = random.Random(0), 6

for step in range(steps):
    for _ in range(2):  # gradients add up over calls
        trainer.forward_backward(order.sample(rows, 4))
    metrics = trainer.optim_step(learning_rate=1e-3 * (1 - step / steps))
    log_probs = trainer.log_probs(held_out)
    held_out_loss = -sum(row.sum() for row in log_probs) / sum(map(len, log_probs))
    print(f"step {step + 1}  loss {metrics['loss']:.3f}  held-out loss {held_out_loss:.3f}")

trainer.save(folder)
