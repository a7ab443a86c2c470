"""Check `truetune eval` against a plain transformers loop over the same windows.

python -m benchmarks.perplexity --data wikitext2_raw_test.txt
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune

TOLERANCE = 0.001


def plain_perplexity(model_name: str, file: str, max_length: int) -> tuple[float, int]:
    """Perplexity over the file as one document, and the number of tokens predicted. Uses nothing of truetune."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).eval()
    text = Path(file).read_text(encoding="utf-8")
    stream = torch.tensor([*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id])
    total = 0.0
    count = 0
    with torch.no_grad():
        for window in stream[None].split(max_length, dim=1):
            targets = window.shape[1] - 1
            if targets:
                total += model(window, labels=window).loss.item() * targets
                count += targets
    return math.exp(total / count), count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--max_length", type=int, default=1024)
    parser.add_argument("--precision", help="truetune's; the plain loop is always fp32")
    options = parser.parse_args()
    ours = math.exp(truetune.evaluate(**vars(options))["eval_loss"])
    plain, count = plain_perplexity(options.model, options.data, options.max_length)
    gap = abs(ours / plain - 1)
    print(f"perplexity over {count:,} tokens: truetune {ours:.4f}, plain loop {plain:.4f}, {gap:.4%} apart")
    return 0 if gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
