"""What sampling needs beside the weights."""

from truetune.planning.model_sizes import ModelSizes

_LOGIT_BYTES = {"cpu": 4, "cuda": 18}  # a GPU draws from all rows at once, through a few fp32 copies


def default_rows(device_type: str) -> int:
    """Completions that a device writes at once."""
    return 256 if device_type == "cuda" else 64


def prefill_tokens(device_type: str) -> int:
    """Prompt tokens in one pass, unless a single prompt is longer."""
    return 16384 if device_type == "cuda" else 1024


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
    """The most that one rank takes for `prompts` of its own, with `element` bytes a number. It is freed afterwards.

    With less memory than this, the sampler writes fewer completions at once.
    """
    rows = min(prompts * num_generations, max_rows or default_rows(device_type))
    slots = min(prompts, rows) * prompt_length + rows * max_completion_length
    tokens = max(min(prompts * prompt_length, prefill_tokens(device_type)), prompt_length)
    activations = 2 * tokens * (4 * sizes.hidden + sizes.attention_width + sizes.mlp_width) * element
    casts = sizes.parameters * element if element < 4 and sizes.trained == sizes.parameters else 0  # autocast's
    logits = rows * sizes.vocabulary * _LOGIT_BYTES.get(device_type, _LOGIT_BYTES["cuda"])
    return slots * sizes.layers * sizes.kv_width * element + activations + logits + casts
