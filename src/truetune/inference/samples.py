"""Text that the model writes during a run."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from truetune.errors import InputError


def encode_prompts(tokenizer: Any, prompts: Sequence[str], chat: bool) -> list[list[int]]:
    """With `chat`, each prompt is a user's turn. Otherwise it is the start of a document."""
    return [_encode(tokenizer, prompt, chat) for prompt in prompts]


def _encode(tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if chat:
        turn = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False))
    ids = list(tokenizer.encode(prompt))
    if ids[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(tokenizer.eos_token):
        ids.pop()  # this tokenizer closes every text
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if not ids and start is None:
        raise InputError("sample_prompts holds an empty prompt, and the tokenizer has no token to start from.")
    return ids or [start]


def write_samples(
    model: Any, tokenizer: Any, prompts: list[list[int]], max_new_tokens: int, stop_token_ids: Sequence[int]
) -> list[dict[str, str]]:
    """Greedy answers. The model's modes and the random state are left as they were."""
    stops = sorted({*stop_token_ids, tokenizer.eos_token_id} - {None})
    device = next(model.parameters()).device
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([] if device.type != "cuda" else [device]):
            answers = [_continue(model, prompt, max_new_tokens, stops) for prompt in prompts]
    finally:
        for module, training in modes.items():
            module.training = training
    return [
        {"prompt": tokenizer.decode(prompt), "answer": _text_after(tokenizer, prompt, answer)}
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def _continue(model: Any, prompt: list[int], max_new_tokens: int, stops: list[int]) -> list[int]:
    if limit := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        max_new_tokens = min(max_new_tokens, max(1, limit - len(prompt), limit // 2))
        prompt = prompt[-max(1, limit - max_new_tokens) :]
    ids = torch.tensor([prompt], device=model.device)
    config = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
    )
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=config)
    answer: list[int] = output[0, len(prompt) :].tolist()
    return answer[:-1] if answer and answer[-1] in stops else answer


def _text_after(tokenizer: Any, prompt: list[int], answer: list[int]) -> str:
    """Decoded alone, an answer can lose its first space."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
    return str(whole[len(before) :] if whole.startswith(before) else tokenizer.decode(answer))
