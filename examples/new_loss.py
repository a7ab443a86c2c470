"""A new loss, with checkpoints, resuming and the report of any other run: new_loss.py MODEL FOLDER"""

import sys
from pathlib import Path

import truetune


def focal_loss(log_probs, inputs):
    """Tokens that the model already predicts count for less. It returns a sum; truetune divides by the tokens."""
    return -((1 - log_probs.exp()) ** 2 * log_probs).sum()


model, folder = sys.argv[1:]
result = truetune.train(
    model=model,
    data=Path(__file__).with_name("pirate.jsonl"),
    lora_r=16,
    output_dir=folder,
    loss=focal_loss,
    callbacks=[lambda line: line.get("loss", 1) < 0.05],  # True ends the run
)
print(f"{result.steps} steps, last loss {result.loss:.3f}")
