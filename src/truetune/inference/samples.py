"""Text that the model writes during a run."""

from collections.abc import Sequence
from typing import Any

from truetune.data.images.placing import with_captions
from truetune.data.images.prompt_ids import path_of, spans_of
from truetune.errors import InputError
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Prompt, Sampling
from truetune.inference.text import completion_text
from truetune.model.stop_tokens import model_stop_token_ids
from truetune.model.vision import Vision

_TOKENS_THAT_REPAY_THE_CHECK = 64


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
    model: Any,
    tokenizer: Any,
    prompts: list[list[int]],
    max_new_tokens: int,
    stop_token_ids: Sequence[int],
    vision: Vision | None = None,
    fast: bool = True,
) -> list[dict[str, str]]:
    """Greedy answers. The model's modes and the random state are left as they were."""
    stops = model_stop_token_ids(model, tokenizer, stop_token_ids)
    fast = fast and len(prompts) * max_new_tokens >= _TOKENS_THAT_REPAY_THE_CHECK
    sampler = Sampler(model, stops, fast=fast, vision=vision)
    fitted = [Prompt(_fitted(prompt, max_new_tokens, sampler.context_length)) for prompt in prompts]
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        groups = sampler.sample(fitted, Sampling(max_new_tokens))
    finally:
        for module, training in modes.items():
            module.training = training
    return [
        {"prompt": _shown(prompt, tokenizer), "answer": completion_text(tokenizer, prompt, completion.text_ids)}
        for prompt, (completion,) in zip(prompts, groups, strict=True)
    ]


def _shown(prompt: list[int], tokenizer: Any) -> str:
    return str(tokenizer.decode(with_captions(path_of(prompt), tokenizer).tokens.tolist()))


def _fitted(prompt: list[int], max_new_tokens: int, context: int | None) -> list[int]:
    """The end of a prompt that leaves too little room to answer."""
    if not context or spans_of(prompt):
        return prompt
    return prompt[-max(1, context - min(max_new_tokens, max(1, context // 2))) :]
