"""What a scheme loses of a fine-tune: rounded plainly, calibrated, and trained under with `qat`.

    python -m benchmarks.quantization --data instruction-data.json --out DIR

Both runs have the same settings and steps. Each export is also scored by transformers, from its files, on
the held-out rows. What is in `--out` already is used again.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import truetune
from truetune.runs.probe import read_probe


@torch.no_grad()
def held_out_loss(model_name: str | Path, run: Path) -> float:
    """Return a model's mean loss on the answers of the rows that `run` held out."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    if hasattr(model, "hf_quantizer"):
        model.hf_quantizer.compressor.decompress_model(model)
        torch.nn.Module.float(model)
    probe = read_probe(run, model.config.vocab_size)
    assert probe is not None
    losses = []
    for path, _ in probe.signed_paths():
        ids = torch.from_numpy(path.tokens)
        targets = torch.from_numpy(path.targets)
        logits = model(ids[None], logits_to_keep=targets - 1).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[targets], reduction="none"))
    return float(torch.cat(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scheme", default="w4a16")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--ways", nargs="+", default=["plain", "calibrated", "qat"])
    options = parser.parse_args()
    settings = {"model": options.model, "data": options.data, "eval_fraction": 0.055, "max_steps": options.steps}
    settings |= {"lora_r": 16, "learning_rate": 1e-3, "batch_size": 16, "sample_max_new_tokens": 1}
    run = truetune.train(**settings, output_dir=options.out / "run").output_dir

    for way in options.ways:
        folder = options.out / f"{options.scheme}-{way}"
        if folder.exists():
            continue
        started = time.process_time()
        source = run
        if way == "qat":
            source = truetune.train(**settings, qat=options.scheme, output_dir=f"{folder}-run").output_dir
        tokens = 0 if way == "plain" else None
        result = truetune.export(source, folder, quantize=options.scheme, calibration_tokens=tokens)
        line = {"way": way, "cpu_seconds": round(time.process_time() - started), **dict(result.lines())}
        print(json.dumps(line | {"loss_in_transformers": held_out_loss(folder, run)}), flush=True)


if __name__ == "__main__":
    main()
