"""The arithmetic that a run cannot avoid, and the rate at which this machine multiplies matrices."""

import time
from dataclasses import dataclass

from benchmarks.workloads import Row

_SHAPES = ((1024, 576, 1536), (2048, 768, 3072), (2048, 2048, 2048))
_SECONDS_A_SHAPE = 0.4


@dataclass(frozen=True)
class Weights:
    """How many numbers a token is multiplied by."""

    blocks: int
    head: int
    adapters: int


def count_weights(settings: Row) -> Weights:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(settings["model"], **settings.get("model_config", {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    shapes = [layer.weight.shape for layer in model.base_model.modules() if isinstance(layer, linear)]
    return Weights(
        blocks=sum(rows * columns for rows, columns in shapes),
        head=model.get_output_embeddings().weight.numel(),
        adapters=settings.get("lora_r", 0) * sum(rows + columns for rows, columns in shapes),
    )


def useful_flops(weights: Weights, tokens: int, trained_tokens: int) -> int:
    """Products with weights only: no attention, no padding, the head at trained tokens, a pair's prompt once.

    A weight costs two operations a token for each of: the forward pass, the input's gradient, and its own gradient
    where it is trained. DPO's reference pass is left out, since it comes before the steps that are timed.
    """
    passes = 2 + (weights.adapters == 0)
    return 2 * passes * (weights.blocks * tokens + weights.head * trained_tokens) + 6 * weights.adapters * tokens


def cpu_has_bf16() -> bool:
    import torch

    from truetune.model.precision import has_fast_bf16

    return has_fast_bf16(torch.device("cpu"))


def matrix_product_rate() -> float:
    """Operations a second in the fastest product seen, over a few large shapes, in the formats that the CPU has."""
    import torch

    best = 0.0
    for dtype in [torch.bfloat16] * cpu_has_bf16() + [torch.float32]:
        for rows, depth, columns in _SHAPES:
            inputs, weight = torch.randn(rows, depth, dtype=dtype), torch.randn(columns, depth, dtype=dtype)
            output = torch.empty(rows, columns, dtype=dtype)
            deadline = time.perf_counter() + _SECONDS_A_SHAPE
            while time.perf_counter() < deadline:
                start = time.perf_counter()
                torch.mm(inputs, weight.T, out=output)
                best = max(best, 2 * rows * depth * columns / (time.perf_counter() - start))
    return best
