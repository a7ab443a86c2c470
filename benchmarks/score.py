"""Score a trained model on held-out rows with plain transformers, in fp32: `python -m benchmarks.score JOB.json`.

Every contender's result goes through this one scorer, which shares no code with any of them.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.workloads import Row

Sequence = tuple[list[int], list[int]]  # token ids, and the positions of those that are scored


def chat_sequence(tokenizer: Any, messages: list[Row], first_scored_turn: int) -> Sequence:
    """Score each answer from `first_scored_turn` on, up to and with the token that ends it."""

    def ids_of(turns: list[Row], **options: Any) -> list[int]:
        return tokenizer.apply_chat_template(turns, return_dict=True, **options)["input_ids"]

    ids, scored = ids_of(messages), []
    for index in range(first_scored_turn, len(messages)):
        if messages[index]["role"] == "assistant":
            start = len(ids_of(messages[:index], add_generation_prompt=True))
            scored += range(start, ids.index(tokenizer.eos_token_id, start) + 1)
    return ids, scored


def sequences(tokenizer: Any, row: Row) -> list[Sequence]:
    """One sequence for a row, or the chosen and the rejected one for a pair."""
    if "input_ids" in row:
        return [(row["input_ids"], list(range(1, len(row["input_ids"]))))]
    if "messages" in row:
        return [chat_sequence(tokenizer, row["messages"], 0)]
    answers = [row[name] for name in ("completion", "chosen", "rejected") if name in row]
    return [chat_sequence(tokenizer, row["prompt"] + answer, len(row["prompt"])) for answer in answers]


@torch.no_grad()
def log_probability(model: torch.nn.Module, sequence: Sequence) -> float:
    ids, scored = (torch.tensor(part) for part in sequence)
    logits = model(ids[None], logits_to_keep=scored - 1, use_cache=False).logits[0]
    return -torch.nn.functional.cross_entropy(logits, ids[scored], reduction="sum").item()


def _round_to_nf4(model: transformers.PreTrainedModel) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = quantize_4bit(layer.weight.data, quant_type="nf4", compress_statistics=True)
            layer.weight.data = dequantize_4bit(*packed)


def load(settings: Row, result: str | None) -> torch.nn.Module:
    """The trained model in `result`, or the one that training starts from. An adapter sits on the base it saw."""
    is_adapter = "lora_r" in settings
    source = settings["model"] if is_adapter or result is None else result
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if settings.get("load_in_4bit"):
        _round_to_nf4(model)
    if is_adapter and result is not None:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, result).merge_and_unload()
    return model.eval()


def score(settings: Row, result: str | None, rows: list[Row]) -> Row:
    """Each sequence's summed log-probability, by row, and the count of tokens scored."""
    model, tokenizer = load(settings, result), transformers.AutoTokenizer.from_pretrained(settings["model"])
    by_row = [sequences(tokenizer, row) for row in rows]
    return {
        "log_probs": [[log_probability(model, sequence) for sequence in row] for row in by_row],
        "tokens": sum(len(scored) for row in by_row for _, scored in row),
    }


if __name__ == "__main__":
    job = Path(sys.argv[1])
    job.with_name("score.json").write_text(json.dumps(score(**json.loads(job.read_text()))))
