"""What sampling needs beside the weights."""

from truetune.inference.sampling import default_rows, prefill_tokens
from truetune.planning.model_sizes import ModelSizes

_LOGIT_BYTES = {"cpu": 4, "cuda": 18}  # a GPU draws from all rows at once, through a few fp32 copies


def sampler_bytes(
    sizes: ModelSizes,
    device_type: str,
    element: int,
    *,
    prompts: int,
    num_generations: int,
    prompt_length: int,
    max_completion_length: int,
    max_rows: int | None = None,
) -> int:
    """The most that one rank takes for `prompts` of its own, with `element` bytes a number.

    With less memory than this, the sampler writes fewer completions at once.
    """
    rows = min(prompts * num_generations, max_rows or default_rows(device_type))
    slots = min(prompts, rows) * prompt_length + rows * max_completion_length
    tokens = max(min(prompts * prompt_length, prefill_tokens(device_type)), prompt_length)
    activations = 2 * tokens * (4 * sizes.hidden + sizes.attention_width + sizes.mlp_width) * element
    casts = sizes.parameters * element if element < 4 and sizes.trained == sizes.parameters else 0  # autocast's
    logits = rows * sizes.vocabulary * _LOGIT_BYTES.get(device_type, _LOGIT_BYTES["cuda"])
    return slots * sizes.layers * sizes.kv_width * element + activations + logits + casts
