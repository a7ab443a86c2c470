"""What a scheme loses of a fine-tune: rounded plainly, calibrated, and trained under with `qat`.

    python -m benchmarks.quantization --data instruction-data.json --out DIR

Both runs have the same settings and steps. Each export is scored by transformers, from its files, on
the held-out rows. What is in `--out` already is used again.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import truetune
from truetune.runs.probe import read_probe


@torch.no_grad()
def held_out_losses(model_name: str | Path, run: Path) -> list[torch.Tensor]:
    """Return a model's loss on each token of the answers, for each row that `run` held out."""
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
    return losses


def difference(losses: list[torch.Tensor], others: list[torch.Tensor]) -> str:
    """Return how much higher the first mean loss is, with a 95% interval from resampling the rows."""
    gaps = torch.stack([(own - other).sum() for own, other in zip(losses, others, strict=True)])
    tokens = torch.tensor([len(own) for own in losses])
    drawn = torch.randint(len(gaps), (10_000, len(gaps)), generator=torch.Generator().manual_seed(0))
    low, high = (gaps[drawn].sum(1) / tokens[drawn].sum(1)).quantile(torch.tensor([0.025, 0.975]))
    return f"{gaps.sum() / tokens.sum():+.4f} ({low:+.4f} to {high:+.4f})"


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

    losses = {}
    for way in options.ways:
        folder = options.out / f"{options.scheme}-{way}"
        if not folder.exists():
            source = run
            if way == "qat":
                source = truetune.train(**settings, qat=options.scheme, output_dir=f"{folder}-run").output_dir
            tokens = 0 if way == "plain" else None
            truetune.export(source, folder, quantize=options.scheme, calibration_tokens=tokens)
        losses[way] = held_out_losses(folder, run)
        print(f"{way}: {torch.cat(losses[way]).mean():.4f}", flush=True)
    if "qat" in losses and "calibrated" in losses:
        print(f"qat less calibrated: {difference(losses['qat'], losses['calibrated'])}")


if __name__ == "__main__":
    main()
