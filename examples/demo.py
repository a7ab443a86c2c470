"""Teach a small chat model to talk like a pirate, and find out whether that worked and what it cost.

The 48 chats in pirate.jsonl are model-written. Twelve of them are held out.
"""

import textwrap
from pathlib import Path

import truetune
from truetune.console import printable
from truetune.reporting.verdict import verdict_text

if __name__ == "__main__":
    result = truetune.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=Path(__file__).with_name("pirate.jsonl"),
        eval_fraction=12,
        lora_r=16,
        learning_rate=1e-3,
        batch_size=6,
        num_train_epochs=3,
        output_dir="runs/pirate-demo",
    )
    verdict = truetune.compare(result.output_dir)  # as the run's own, but with time for every answer

    print("\nThe held-out rows that improved most")
    for row in verdict["improved"]:
        for label, key in (("asked", "prompt"), ("before", "baseline_answer"), ("after", "candidate_answer")):
            print(f"  {label:7}{printable(textwrap.shorten(row[key], 160))}")
        print()
    print(f"Talk to it: .venv/bin/truetune chat {result.output_dir}\n")
    print(verdict_text(verdict))
