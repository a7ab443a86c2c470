"""What the GPU benchmark trains: models with random weights in real shapes, on public rows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.workloads import CHAT_MODEL, Row, alpaca_rows, long_pairs, token_windows

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 1 << 17}
MODELS: dict[str, dict[str, Any]] = {
    "llama-1b": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "llama-8b": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "gemma-7b": {"model_type": "gemma"},
    "qwen3-30b-a3b-8-layers": {"model_type": "qwen3_moe", "num_hidden_layers": 8, "head_dim": 128},
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
    }
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True},
    "gpt2": {"model_type": "gpt2"},
    "tiny": {"model_type": "llama", "vocab_size": 50_304, "hidden_size": 16, "intermediate_size": 32}
    | {"num_hidden_layers": 1, "num_attention_heads": 2},
}
_LORA, _QLORA = {"lora_r": 16}, {"lora_r": 16, "load_in_4bit": True}
_RECOMPUTE, _GRAPHS = {"gradient_checkpointing": True}, {"cuda_graphs": True}
_CHARACTERS_A_TOKEN = 4.2


@dataclass(frozen=True)
class Workload:
    model: str
    rows: str  # alpaca, chats, pairs, windows or long
    settings: dict[str, Any] = field(default_factory=dict)
    peers: tuple[str, ...] = ("unsloth", "trl", "liger")
    batch_size: int = 16
    max_length: int = 2048
    steps: int = 12
    cap_gib: float | None = None  # of the device's memory
    passes: int = 1  # over the same rows. The last is timed, so graphs can be captured before it.


def _long(tokens: int, cap_gib: float | None = None) -> Workload:
    return Workload("llama-8b", "long", _QLORA | _RECOMPUTE, ("unsloth",), 1, tokens, 3, cap_gib)


WORKLOADS = {
    "8b-lora-alpaca": Workload("llama-8b", "alpaca", _LORA),
    "8b-lora-chats": Workload("llama-8b", "chats", _LORA),
    "8b-qlora": Workload("llama-8b", "alpaca", _QLORA | _RECOMPUTE),
    "8b-qlora-graphs": Workload("llama-8b", "alpaca", _QLORA | _RECOMPUTE | _GRAPHS, (), passes=3),
    "8b-dpo": Workload("llama-8b", "pairs", _LORA),
    "gemma-dpo": Workload("gemma-7b", "pairs", _QLORA),
    "gemma-dpo-15gib": Workload("gemma-7b", "pairs", _QLORA | _RECOMPUTE, max_length=1536, cap_gib=15),
    "32k": _long(1 << 15),
    "64k": _long(1 << 16, 23),
    "128k": _long(1 << 17, 23),
    "1b-lora": Workload("llama-1b", "alpaca", _LORA),
    "1b-lora-graphs": Workload("llama-1b", "alpaca", _LORA | _GRAPHS, (), passes=3),
    "1b-full": Workload("llama-1b", "chats"),
    "1b-full-kahan": Workload("llama-1b", "chats", {"optim": "adamw_kahan"}, ("liger",)),
    "1b-pretrain": Workload("llama-1b", "windows", {"compile": True}, ("plain",), batch_size=32),
    "experts": Workload("qwen3-30b-a3b-8-layers", "alpaca", _QLORA, ("unsloth",)),
    "hybrid": Workload("qwen3.5-2b", "chats", _LORA, ("trl",)),
    "gpt2-4": Workload("gpt2", "windows", {}, ("plain",), 4, 1024),
    "gpt2-32": Workload("gpt2", "windows", {}, ("plain",), 32, 1024),
    "tiny": Workload("tiny", "pairs", _LORA, ("trl",), batch_size=2, max_length=1024, steps=7),  # to try the harness
}


def write_rows(workload: Workload, data: Path, file: Path) -> None:
    rows = islice(cycle(_rows(workload, data)), workload.batch_size * workload.steps)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows) * workload.passes, encoding="utf-8")


def write_model(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    words = AutoTokenizer.from_pretrained(CHAT_MODEL, model_max_length=1 << 17)
    special = {f"{role}_token_id": getattr(words, f"{role}_token_id") for role in ("bos", "eos")}
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name], **special), dtype=torch.bfloat16)
    for part in (model, words):
        part.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def _rows(workload: Workload, data: Path) -> Iterator[Row]:
    if workload.rows == "alpaca":
        yield from alpaca_rows(data)
    elif workload.rows == "windows":
        yield from token_windows(data, CHAT_MODEL, workload.max_length)
    elif workload.rows == "long":  # a little too long, so that every trainer cuts it to max_length
        text = (data / "wikitext2_raw_test.txt").read_text(encoding="utf-8")
        answer = {"role": "assistant", "content": text[: int(1.2 * workload.max_length * _CHARACTERS_A_TOKEN)]}
        yield {"prompt": [{"role": "user", "content": "Continue."}], "completion": [answer]}
    else:
        for pair in (pair for pair in long_pairs(data) if pair["chosen"] != pair["rejected"]):
            yield pair if workload.rows == "pairs" else {"prompt": pair["prompt"], "completion": pair["chosen"]}
