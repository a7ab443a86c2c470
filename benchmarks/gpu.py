"""The GPU tests, then a random 1B Llama beside TRL: `python -m benchmarks.gpu`. It needs no network.

Without TRL the peer is `transformers.Trainer`, for SFT alone.
"""

import argparse
import gc
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import truetune
from benchmarks.workloads import COMMON, LORA
from truetune.runs.folder import RunFolder
from truetune.training.passes import PassRunner

VOCABULARY, CONTEXT, BATCH, STEPS, WARM_UP = 128_256, 2048, 32, 12, 4
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
PEAK_BF16_TFLOPS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312}  # dense, from NVIDIA's data sheets
SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)
SETTINGS = COMMON | {"batch_size": BATCH, "max_length": CONTEXT, "learning_rate": 1e-4}
TESTS = ["tests/test_cuda_paths.py", "tests/test_parallel_resume.py"]
WORKLOADS = {"sft": LORA | {"objective": "sft"}, "dpo": LORA | {"objective": "dpo", "beta": 0.1}, "pretrain": {}}
PEER_MICRO_BATCHES = {"sft": (8, 16), "dpo": (4, 8)}


def save_model(folder: Path) -> None:
    names = [*SPECIAL, "user", "assistant"]
    words = Tokenizer(
        models.WordLevel({w: i for i, w in enumerate([*names, *map(str, range(5, VOCABULARY))])}, "<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<|im_end|>", pad_token="<unk>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_key_value_heads=8, tie_word_embeddings=True, **LLAMA_1B
    )
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_rows(workload: str, path: Path) -> None:
    """Random words. Prompts and answers have log-normal lengths, with medians of 150 and 250 tokens."""
    rng = np.random.default_rng(0)

    def turn(role: str, median: int) -> list[dict[str, str]]:
        length = int(np.clip(rng.lognormal(np.log(median), 0.7), 4, CONTEXT // 2 - 8))
        return [{"role": role, "content": " " + " ".join(map(str, rng.integers(5, VOCABULARY, length)))}]

    def row() -> dict[str, Any]:
        if workload == "pretrain":
            return {"input_ids": rng.integers(5, VOCABULARY, CONTEXT).tolist()}
        answers = ("completion",) if workload == "sft" else ("chosen", "rejected")
        return {"prompt": turn("user", 150)} | {name: turn("assistant", 250) for name in answers}

    path.write_text("".join(json.dumps(row()) + "\n" for _ in range(BATCH * STEPS)))


def run_truetune(settings: dict[str, Any], compile: bool) -> float:
    """Returns the seconds a step that went to the reference pass, which comes before the steps."""
    passes, log_probs = [], PassRunner.sequence_log_probs

    def timed(runner: PassRunner, step: Any) -> torch.Tensor:
        start = time.perf_counter()
        found = log_probs(runner, step)
        passes.append(time.perf_counter() - start)
        return found

    with mock.patch.object(PassRunner, "sequence_log_probs", timed):
        truetune.train(**settings, compile=compile, nproc=1, sample_max_new_tokens=1)
    return statistics.mean(passes[WARM_UP - 1 :]) if passes else 0.0


def run_trl(settings: dict[str, Any], micro_batch: int) -> float:
    from benchmarks import peers

    tuning = {"dtype": "bfloat16", "attn_implementation": "sdpa", "per_device_train_batch_size": micro_batch}
    peers.train(settings, tuning | {"use_cpu": False, "bf16": True, "tf32": True, "gradient_checkpointing": False})
    return 0.0


def run_trainer(settings: dict[str, Any], micro_batch: int) -> float:
    import peft

    paths = [record["sequences"][0] for record in truetune.inspect(**settings).records()]
    rows = [{"input_ids": p["input_ids"], "labels": np.where(p["trained"], p["input_ids"], -100)} for p in paths]
    model = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype="bfloat16")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA["lora_r"], target_modules=LORA["lora_target_modules"])
    model = peft.get_peft_model(model, adapter)
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    arguments = transformers.TrainingArguments(
        settings["output_dir"], bf16=True, num_train_epochs=1, disable_tqdm=True, **sizes
    )
    collate = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(settings["model"]))
    ends, clock = [time.perf_counter()], transformers.TrainerCallback()
    clock.on_step_end = lambda *_, **__: ends.append(time.perf_counter())
    transformers.Trainer(model, arguments, collate, rows, callbacks=[clock]).train()
    RunFolder(settings["output_dir"]).write_lines("metrics.jsonl", [{"seconds": s} for s in np.diff(ends).tolist()])
    return 0.0


def measure(run: Any, settings: dict[str, Any], option: Any) -> dict[str, float] | None:
    gc.collect()
    torch._dynamo.reset()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        try:
            extra = run(settings | {"output_dir": folder}, option)
        except (torch.OutOfMemoryError, truetune.RunError) as error:
            print(error, file=sys.stderr)
            return None
        whole, lines = time.perf_counter() - start, RunFolder(folder).metrics()
    step = statistics.mean(line["seconds"] for line in lines[WARM_UP:]) + extra
    return {
        "step": step,
        "whole": whole,
        "memory": torch.cuda.max_memory_allocated() / 2**30,
        "loss": lines[0].get("loss", np.nan),
    }


def share_of_peak(step_seconds: float) -> str:
    """Six operations a weight a token, plus causal attention."""
    width, inner, layers = (LLAMA_1B[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    weights = layers * (2.5 * width**2 + 3 * width * inner) + VOCABULARY * width
    tflops = BATCH * (CONTEXT - 1) * 6 * (weights + layers * width * CONTEXT) / step_seconds / 1e12
    peak = next((peak for name, peak in PEAK_BF16_TFLOPS.items() if name in torch.cuda.get_device_name()), None)
    return f"{tflops:.0f} TFLOP/s" + (f", {tflops / peak:.0%} of peak" if peak else "")


def compare(workload: str, folder: Path, both: bool) -> list[str]:
    write_rows(workload, folder / "rows.jsonl")
    settings = SETTINGS | WORKLOADS[workload] | {"model": str(folder / "model"), "data": str(folder / "rows.jsonl")}
    has_trl = importlib.util.find_spec("trl") is not None
    peer, run_peer = ("TRL", run_trl) if has_trl else ("Trainer", run_trainer)
    sizes = PEER_MICRO_BATCHES.get(workload, ()) if has_trl or workload == "sft" else ()
    results = {f"{peer}, micro-batch {size}": measure(run_peer, settings, size) for size in sizes}
    best = min((result["step"] for result in results.values() if result), default=None)
    for compile in (False, True) if both else (workload == "pretrain",):  # compiling can take over two minutes
        results["truetune" + ", compile" * compile] = measure(run_truetune, settings, compile)
    rows = []
    for name, result in results.items():
        cells = "failed | | | |"
        if result:
            speed = (
                share_of_peak(result["step"])
                if workload == "pretrain"
                else f"{(best or np.nan) / result['step']:.2f} x"
            )
            cells = "{step:.3f} | {speed} | {whole:.0f} | {memory:.1f} | {loss:.4f}"
            cells = cells.format(speed=speed, **result)
        rows.append(f"| {workload} | {name} | {cells} |")
        print(rows[-1], file=sys.stderr, flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--both", action="store_true", help="time truetune both with and without compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", *TESTS]
    command += ["-n", "12"] * bool(importlib.util.find_spec("xdist"))
    tests = None if options.no_tests else subprocess.Popen(command)
    with tempfile.TemporaryDirectory() as scratch:
        save_model(Path(scratch, "model"))
        status = tests.wait() if tests else 0
        rows = [row for workload in options.workloads for row in compare(workload, Path(scratch), options.both)]
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(
        "| workload | trainer | seconds a step | speed | whole call, s | peak GiB | first loss |\n" + "|---" * 7 + "|"
    )
    print("\n".join(rows))
    return status


if __name__ == "__main__":
    sys.exit(main())
