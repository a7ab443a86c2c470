"""`truetune plan`'s estimate beside a run's measured peak memory: `python -m benchmarks.memory_plan`."""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

import truetune
from benchmarks.measure import measure
from truetune.config.build import to_command
from truetune.planning.hardware import GIB
from truetune.settings import build_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = {
    "full SFT": {},
    "LoRA SFT": {"lora_r": 16},
    "QLoRA SFT": {"lora_r": 16, "load_in_4bit": True},
    "full SFT, bf16": {"precision": "bf16"},
    "LoRA SFT, bf16": {"lora_r": 16, "precision": "bf16"},
    "LoRA SFT, checkpointing": {"lora_r": 16, "gradient_checkpointing": True},
    "LoRA SFT, no fast paths": {"lora_r": 16, "fast_paths": False},
    "full SFT, GPT-2": {"model": "openai-community/gpt2"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of alpaca_en_demo.json")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    rows = json.loads((options.data / "alpaca_en_demo.json").read_text(encoding="utf-8"))[:14]
    print("| run | plan, GiB | measured, GiB | error |\n|---|---|---|---|")
    for name in options.runs:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "rows.json")
            data.write_text(json.dumps(rows), encoding="utf-8")
            # The optimizer's state exists from the second step on.
            common = {"model": MODEL, "data": data, "batch_size": 7, "output_dir": f"{scratch}/run"}
            common |= {"device": "cpu", "precision": "fp32"}
            settings = build_settings(**common | RUNS[name])
            planned = truetune.plan(settings).peak
            measured = measure([sys.executable, "-m", *shlex.split(to_command(settings.to_config()))]).peak_bytes
        print(f"| {name} | {planned / GIB:.2f} | {measured / GIB:.2f} | {planned / measured - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    main()
