"""What is trained: the rows, in their order, and the hyperparameters that every contender gets."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

Row = dict[str, Any]

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2_MODEL = "openai-community/gpt2"
PAIR_TOKENS = 1024
TURNS_A_CHAT = 4
_DEFAULT_SYSTEM_TOKENS = 24  # the chat model's template adds a system turn where a chat has none
_TURN_MARKUP_TOKENS = 6
_ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def _load(path: Path) -> list[Row]:
    text = path.read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n") if line] if path.suffix == ".jsonl" else json.loads(text)


def _tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))


def _turn(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def _instruction(row: Row) -> list[Row]:
    return [_turn("user", "\n\n".join(part for part in (row["instruction"], row["input"]) if part))]


def alpaca_rows(data: Path) -> Iterator[Row]:
    for row in _load(data / "alpaca_en_demo.json"):
        yield {"prompt": _instruction(row), "completion": [_turn("assistant", row["output"])]}


def short_pairs(data: Path) -> Iterator[Row]:
    """The pairs whose answers differ: TRL would keep the others and truetune drop them."""
    for row in _load(data / "instruction-data-with-preference.json"):
        if row["chosen"] == row["rejected"]:
            continue
        yield {"prompt": _instruction(row)} | {side: [_turn("assistant", row[side])] for side in ("chosen", "rejected")}


def long_pairs(data: Path) -> Iterator[Row]:
    """The pairs that fit in `PAIR_TOKENS`, so that no contender's way of cutting enters the comparison."""
    tokenizer = _tokenizer(CHAT_MODEL)

    def length(turns: list[Row]) -> int:
        return sum(len(tokenizer.encode(turn["content"])) + _TURN_MARKUP_TOKENS for turn in turns)

    for row in _load(data / "dpo_en_demo.json"):
        prompt = [_turn(_ROLES[turn["from"]], turn["value"]) for turn in row["conversations"]]
        answers = {side: [_turn("assistant", row[side]["value"])] for side in ("chosen", "rejected")}
        if _DEFAULT_SYSTEM_TOKENS + length(prompt) + max(map(length, answers.values())) <= PAIR_TOKENS:
            yield {"prompt": prompt} | answers


def tool_chats(data: Path) -> Iterator[Row]:
    """Drone commands joined into chats. Tools and calls are written as text, which the model's template lacks."""
    rows = _load(data / "drone_training.jsonl")
    tools = "\n".join(json.dumps(tool["function"]) for tool in rows[0]["tools"])
    system = _turn("system", f"{rows[0]['messages'][0]['content']}\n\nFunctions:\n{tools}")
    # The file is sorted by function, so each chat takes its turns from all over it.
    chats = len(rows) // TURNS_A_CHAT
    for first in range(chats):
        messages = [system]
        for row in rows[first::chats][:TURNS_A_CHAT]:
            _, command, answer = row["messages"]
            call = answer["tool_calls"][0]["function"]
            messages += [_turn("user", command["content"]), _turn("assistant", f"{call['name']}({call['arguments']})")]
        yield {"messages": messages}


def token_windows(data: Path, model: str = GPT2_MODEL, length: int = 1024) -> Iterator[Row]:
    """Full windows of Wikipedia text, already tokenized."""
    ids = _tokenizer(model).encode((data / "wikitext2_raw_test.txt").read_text(encoding="utf-8")).ids
    for start in range(0, len(ids) - length + 1, length):
        yield {"input_ids": ids[start : start + length]}


@dataclass(frozen=True)
class Workload:
    """`settings` has truetune's names, and goes to every contender. `peer_best` is the peer's fastest known setup."""

    description: str
    source: Callable[[Path], Iterator[Row]]
    train_rows: int
    held_out_rows: int
    settings: dict[str, Any]
    peer_best: dict[str, Any] = field(default_factory=dict)

    def split(self, data: Path) -> tuple[list[Row], list[Row]]:
        """The first rows of the source, for training, and the rows after them, held out."""
        wanted = self.train_rows + self.held_out_rows
        rows = list(islice(self.source(data), wanted))
        if len(rows) < wanted:
            raise ValueError(f"{self.description}: needs {wanted} rows, and {data} gives {len(rows)}")
        return rows[: self.train_rows], rows[self.train_rows :]


COMMON = {
    "model": CHAT_MODEL,
    "batch_size": 16,
    "max_length": 1024,
    "num_train_epochs": 1,
    "shuffle": False,
    "seed": 42,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "optim": "adamw_torch_fused",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
}
LORA = {
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.0,
    "lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
}
FULL_SFT = COMMON | {"objective": "sft", "learning_rate": 5e-5}
LORA_SFT = FULL_SFT | LORA | {"learning_rate": 5e-4}
LORA_DPO = COMMON | LORA | {"objective": "dpo", "learning_rate": 1e-4, "beta": 0.1}
QLORA_SFT = LORA_SFT | {"load_in_4bit": True}
CHAT_SFT = LORA_SFT | {"batch_size": 4, "max_length": 2048}


def _gpt2(dropout: float) -> dict[str, Any]:
    return COMMON | {
        "model": GPT2_MODEL,
        "from_scratch": True,
        "model_config": dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout),
        "objective": "pretrain",
        "document_attention": False,
        "batch_size": 2,
        "learning_rate": 3e-4,
        "adam_beta2": 0.95,
    }


def _best(attention: str, micro_batch: int = 1) -> dict[str, Any]:
    """On a CPU, eager attention beats SDPA on short rows. On long ones it gains little and takes far more memory."""
    return {
        "dtype": "bfloat16",
        "attn_implementation": attention,
        "per_device_train_batch_size": micro_batch,
        "activation_checkpointing": False,
    }


# What changes in the peer's best setup on a CPU that has no bf16 instructions.
WITHOUT_BF16 = {"dtype": "float32", "bf16": False, "attn_implementation": "sdpa"}
UNSLOTH_BEST = {"dtype": "bfloat16", "per_device_train_batch_size": 1, "gradient_checkpointing": False}

WORKLOADS = {
    "sft-64": Workload("LoRA SFT, 64 Alpaca rows", alpaca_rows, 64, 16, LORA_SFT, _best("eager")),
    "dpo-16": Workload("LoRA DPO, 16 long pairs", long_pairs, 16, 8, LORA_DPO, _best("sdpa")),
    "short-dpo": Workload("LoRA DPO, 64 short pairs", short_pairs, 64, 32, LORA_DPO, _best("eager", 2)),
    "sft-96": Workload("LoRA SFT, 96 Alpaca rows", alpaca_rows, 96, 16, LORA_SFT, _best("eager")),
    "sft-128": Workload("LoRA SFT, 128 Alpaca rows", alpaca_rows, 128, 16, LORA_SFT, _best("eager")),
    "dpo-32": Workload("LoRA DPO, 32 long pairs", long_pairs, 32, 8, LORA_DPO, _best("sdpa")),
    "short-dpo-128": Workload("LoRA DPO, 128 short pairs", short_pairs, 128, 32, LORA_DPO, _best("eager", 2)),
    "chats": Workload("LoRA SFT, 8 chats with shared tools", tool_chats, 8, 2, CHAT_SFT, _best("eager")),
    "full-sft": Workload("Full SFT, 80 Alpaca rows", alpaca_rows, 80, 16, FULL_SFT, _best("eager")),
    "qlora": Workload("QLoRA SFT, 80 Alpaca rows", alpaca_rows, 80, 16, QLORA_SFT, _best("eager")),
    "gpt2": Workload("GPT-2 124M from scratch, no dropout", token_windows, 22, 2, _gpt2(0.0), _best("sdpa")),
    "gpt2-dropout": Workload("GPT-2 124M from scratch, dropout 0.1", token_windows, 10, 2, _gpt2(0.1), _best("sdpa")),
}


def write_rows(rows: list[Row], folder: Path) -> Path:
    """Write the file that every contender reads: Parquet for token ids, JSON lines for the rest."""
    if "input_ids" in rows[0]:
        import pyarrow
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")
        return folder / "train.parquet"
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return folder / "train.jsonl"
