"""What the GPU benchmark trains: models with random weights in real shapes, on public rows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

from benchmarks.workloads import CHAT_MODEL, Row, alpaca_rows, long_pairs, token_windows

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 1 << 17,
}
MODELS: dict[str, dict[str, object]] = {
    "llama-1b": {
        **_LLAMA,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "llama-8b": {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "gemma-7b": {"model_type": "gemma"},
    "qwen3-30b-a3b-8-layers": {"model_type": "qwen3_moe", "num_hidden_layers": 8, "head_dim": 128},
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "gpt2": {"model_type": "gpt2"},
    "tiny": {
        "model_type": "llama",
        "vocab_size": 50_304,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
}
_LORA = {"lora_r": 16}
_QLORA = {"lora_r": 16, "load_in_4bit": True}
_QLORA_RECOMPUTED = {**_QLORA, "gradient_checkpointing": True}
_CHARACTERS_A_TOKEN = 4.2


@dataclass(frozen=True)
class Workload:
    model: str
    rows: str  # alpaca, chats, pairs, windows or long
    settings: dict[str, object] = field(default_factory=dict)
    peers: tuple[str, ...] = ("unsloth", "liger", "trl")
    batch_size: int = 16
    max_length: int = 2048
    steps: int = 12
    warm_up: int = 4  # steps that are not timed
    cap_gib: float | None = None  # of the device's memory


def _long(tokens: int, cap_gib: float | None = None) -> Workload:
    """One example a step."""
    return Workload("llama-8b", "long", _QLORA_RECOMPUTED, ("unsloth",), 1, tokens, 2, 1, cap_gib)


# The most telling come first.
WORKLOADS = {
    "8b-lora-chats": Workload("llama-8b", "chats", _LORA),
    "8b-qlora": Workload("llama-8b", "alpaca", _QLORA_RECOMPUTED),
    "8b-lora-alpaca": Workload("llama-8b", "alpaca", _LORA),
    "8b-dpo": Workload("llama-8b", "pairs", _LORA, steps=8, warm_up=2),
    "32k": _long(1 << 15),
    "1b-lora": Workload("llama-1b", "alpaca", _LORA),
    "1b-full": Workload("llama-1b", "chats"),
    "experts": Workload("qwen3-30b-a3b-8-layers", "alpaca", _QLORA, ("unsloth",)),
    "64k": _long(1 << 16, cap_gib=23),
    "128k": _long(1 << 17, cap_gib=23),
    "hybrid": Workload("qwen3.5-2b", "chats", _LORA, ("trl",), steps=6, warm_up=2),
    "gemma-dpo": Workload("gemma-7b", "pairs", _QLORA, steps=8, warm_up=2),
    "gemma-dpo-15gib": Workload("gemma-7b", "pairs", _QLORA_RECOMPUTED, steps=8, warm_up=2, cap_gib=15),
    "gpt2-4": Workload("gpt2", "windows", {}, ("plain",), 4, 1024),
    "gpt2-32": Workload("gpt2", "windows", {}, ("plain",), 32, 1024),
    "1b-full-kahan": Workload("llama-1b", "chats", {"optim": "adamw_kahan"}, ("liger",)),
    "1b-pretrain": Workload("llama-1b", "windows", {}, ("plain",), batch_size=32),
    "tiny": Workload("tiny", "pairs", _LORA, ("trl",), batch_size=2, max_length=1024, steps=3, warm_up=1),
}


def write_rows(workload: Workload, data: Path, file: Path) -> None:
    """Rows for the timed steps, and for one more that is profiled."""
    rows = islice(cycle(_rows(workload, data)), workload.batch_size * (workload.steps + 1))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_model(name: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL, model_max_length=1 << 17, pad_token="<|endoftext|>")
    special = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name], **special), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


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
        for pair in long_pairs(data):
            if pair["chosen"] == pair["rejected"]:
                continue
            yield pair if workload.rows == "pairs" else {"prompt": pair["prompt"], "completion": pair["chosen"]}
