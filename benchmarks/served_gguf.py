"""What llama.cpp's small types keep of a real run, and what `truetune verify` says of right and wrong servers.

    python -m benchmarks.served_gguf --folder runs/served

llama.cpp's programs must be on PATH. What is in the folder already is used again.
"""

import argparse
from pathlib import Path

import truetune
from tests.helpers.local_servers import llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--types", nargs="+", default=["q4_k_m"])
    options = parser.parse_args()
    folder = options.folder
    run = folder / "run"
    settings = {"lora_r": 16, "max_steps": 12, "batch_size": 4, "learning_rate": 5e-4, "eval_fraction": 0.2}
    truetune.train(model=MODEL, data="examples/pirate.jsonl", output_dir=run, precision="fp32", **settings)

    def exported(source: str | Path, name: str, format: str = "gguf", **details: object) -> Path:
        if not (folder / name).exists():
            result = truetune.export(source, folder / name, format, **details)
            print(name, dict(result.lines()), flush=True)
        return next((folder / name).glob("*.gguf"))

    servers = {}
    for dtype in options.types:
        exported(run, f"{dtype}-plain", dtype=dtype, calibration_tokens=0)
        servers[dtype] = [exported(run, dtype, dtype=dtype)]
    base = exported(MODEL, "base")
    adapter = exported(run, "adapter", "gguf_adapter")
    servers["f16 base and adapter"] = [base, "--lora", adapter]
    servers["the adapter at half its scale"] = [base, "--lora-scaled", f"{adapter}:0.5"]
    servers["the base"] = [base]
    for name, arguments in servers.items():
        with llama_server(*arguments) as call:
            result = truetune.verify(run, call.url, prompts=4, max_new_tokens=32)
        print(f"{name}: {'passes' if result else 'fails'}. {result.checks[-1].text}", flush=True)


if __name__ == "__main__":
    main()
