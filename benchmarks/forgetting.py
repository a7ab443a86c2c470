"""A gentle run and an overtrained one on the same rows: what their verdicts say, and what those cost.

python -m benchmarks.forgetting FOLDER
"""

import json
import sys
import time
from pathlib import Path
from unittest.mock import patch

import truetune
from truetune.reporting.verdict import verdict_text
from truetune.training.run import Run
from truetune.training.verdict import RunVerdict

CHATS = list(map(json.loads, (Path(__file__).parents[1] / "examples" / "pirate.jsonl").read_text().splitlines()))
SHARED = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": CHATS[:4],
    "eval_data": CHATS[-8:],
    "lora_r": 16,
    "batch_size": 4,
    "eval_steps": 1000,
}
RUNS = {
    "overtrained": {"learning_rate": 1e-2, "max_steps": 14},
    "gentle": {"learning_rate": 2e-4, "max_steps": 4},
}


def timed(owner, name, seconds):
    """Patch a method, so that `seconds` gets the CPU time of its first call."""
    method = getattr(owner, name)

    def measured(*arguments):
        began = time.process_time()
        result = method(*arguments)
        seconds.setdefault(name, round(time.process_time() - began, 2))
        return result

    return patch.object(owner, name, measured)


def main(folder):
    for name, settings in RUNS.items():
        seconds = {}
        began = time.process_time()
        with (
            timed(Run, "evaluation", seconds),
            timed(RunVerdict, "assess_start", seconds),
            timed(RunVerdict, "give", seconds),
        ):
            result = truetune.train(**SHARED, **settings, output_dir=folder / name)
        print(f"{name}: {time.process_time() - began:.1f} CPU seconds, of which {seconds}")
        print(verdict_text(result.verdict), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
