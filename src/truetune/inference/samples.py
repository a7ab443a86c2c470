"""Text that the model writes during a run."""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune.core.prompting import PromptTokens
from truetune.data.images.placing import with_captions
from truetune.data.row_encoder import RowEncoder
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Prompt, Sampling
from truetune.inference.text import completion_text
from truetune.model.stop_tokens import model_stop_token_ids
from truetune.model.vision import Vision
from truetune.notices import notice

_TOKENS_THAT_REPAY_THE_CHECK = 64  # on a GPU, where the fast decoder captures graphs first


def encode_prompts(encoder: RowEncoder, prompts: Sequence[str]) -> list[PromptTokens]:
    """Return the tokens of each prompt.

    Each prompt is a user's turn, as training shows one. For a model that is no chat model, it starts a document.
    """
    if not encoder.tokenizer.chat_template:
        return [encoder.text_prompt(prompt) for prompt in prompts]
    return [encoder.chat_prompt([{"role": "user", "content": prompt}]) for prompt in prompts]


def write_samples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[PromptTokens],
    max_new_tokens: int,
    stop_token_ids: Sequence[int],
    vision: Vision | None = None,
    fast: bool = True,
) -> list[dict[str, str]]:
    """Return greedy answers. The model's modes and the random state are left as they were."""
    stops = model_stop_token_ids(model, tokenizer, stop_token_ids)
    repays_its_check = model.device.type == "cpu" or len(prompts) * max_new_tokens >= _TOKENS_THAT_REPAY_THE_CHECK
    sampler = Sampler(model, stops, fast=fast and repays_its_check, vision=vision)
    fitted = [_fitted(prompt, max_new_tokens, sampler.context_length) for prompt in prompts]
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        groups = sampler.sample(fitted, Sampling(max_new_tokens))
    finally:
        for module, training in modes.items():
            module.training = training
    return [
        {"prompt": _shown(prompt, tokenizer), "answer": completion_text(tokenizer, prompt.ids, completion.text_ids)}
        for prompt, (completion,) in zip(prompts, groups, strict=True)
    ]


def _shown(prompt: PromptTokens, tokenizer: PreTrainedTokenizerBase) -> str:
    return str(tokenizer.decode(with_captions(prompt.path(), tokenizer).tokens.tolist()))


def _fitted(prompt: PromptTokens, max_new_tokens: int, context: int | None) -> Prompt:
    """Keep only the end of a prompt that leaves too little room to answer."""
    if not context or prompt.images:
        return Prompt(prompt.ids, images=prompt.images)
    for_the_answer = min(max_new_tokens, max(1, context // 2))
    room = max(1, context - for_the_answer)
    if len(prompt.ids) > room:
        notice(
            "sample_prompt_cut", f"To leave room for a sample answer, the model sees a prompt's last {room:,} tokens."
        )
    return Prompt(prompt.ids[-room:])
