"""An export's peak memory as the model grows: `python -m benchmarks.export_memory`."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from benchmarks.measure import measure

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20


def save_adapter_and_base(folder: Path, layers: int, width: int) -> int:
    """A random Llama in bf16. Returns its size in bytes."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=width // 64, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, adapter).save_pretrained(folder / "adapter")
    return (folder / "base" / "model.safetensors").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 64])
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--formats", nargs="+", default=["merged", "gguf"])
    options = parser.parse_args()
    print("| layers | base, MiB | format | peak, MiB |\n|---|---|---|---|")
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            size = save_adapter_and_base(folder, layers, options.width)
            for name in options.formats:
                export = ["export", folder / "adapter", "--to", folder / name, "--format", name]
                peak = measure([sys.executable, "-m", "truetune", *export]).peak_bytes
                print(f"| {layers} | {size / MIB:,.0f} | {name} | {peak / MIB:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
