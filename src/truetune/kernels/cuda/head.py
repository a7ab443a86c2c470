"""The chunked head with a fused softmax, which holds no fp32 logits, on products that tensor cores can align."""

import torch
from torch import Tensor

from truetune.kernels.cuda.jit import softmax as kernels
from truetune.kernels.cuda.jit.launch import launch, power_of_two
from truetune.kernels.fast_path import falls_back_to
from truetune.model.layers.heads import HeadCall, LogitTransform, chunk_rows, plain_softmax, swept_head, zero_gradients

_ALIGNED = 64  # an odd vocabulary, such as GPT-2's, sends all three products to kernels several times slower
_MOST_COLUMNS = 8192


def fused_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall) -> Tensor:
    return swept_head(hidden, weight, bias, call, _sweep)


def _plain_softmax(
    logits: Tensor, targets: Tensor, transform: LogitTransform, vocabulary: int, gradient: bool
) -> Tensor:
    log_probs, grad_logits = plain_softmax(logits[:, :vocabulary], targets, transform, gradient)
    if grad_logits is not None:
        logits[:, :vocabulary] = grad_logits
        logits[:, vocabulary:] = 0
    return log_probs


@falls_back_to(_plain_softmax, "the head")
def softmax(logits: Tensor, targets: Tensor, transform: LogitTransform, vocabulary: int, gradient: bool) -> Tensor:
    """Return the targets' log-probs. With `gradient`, the logits are replaced by theirs."""
    rows, width = logits.shape
    log_probs = logits.new_empty(rows, dtype=torch.float32)
    arguments = (log_probs, logits, targets.contiguous(), int(gradient))
    launch(
        kernels.softmax,
        (rows,),
        *arguments,
        VOCABULARY=vocabulary,
        WIDTH=width,
        SCALE=float(transform.scale),
        CAP=transform.cap or None,
        COLUMNS=min(power_of_two(width), _MOST_COLUMNS),
        num_warps=16,
    )
    return log_probs


def _aligned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """With rows of zeros added, for this pass only. A multiple of 8 is aligned well enough to need no copy."""
    if len(tensor) % 8 == 0:
        return tensor.to(dtype)
    padded = tensor.new_empty(len(tensor) + -len(tensor) % _ALIGNED, *tensor.shape[1:], dtype=dtype)
    padded[: len(tensor)].copy_(tensor)
    padded[len(tensor) :].zero_()
    return padded


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: HeadCall,
    for_hidden: bool,
    for_head: bool,
    upstream: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Go through the rows in chunks. Returns the log-probs, and the gradients by hidden state, weight and bias."""
    vocabulary = len(weight)
    matrix = _aligned(weight, hidden.dtype)
    offset = None if bias is None else _aligned(bias, hidden.dtype)
    log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
    by_hidden = hidden.new_empty(hidden.shape) if for_hidden else None
    by_weight, by_bias = zero_gradients(weight, bias, for_head)
    size = chunk_rows(vocabulary, hidden.device)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = torch.nn.functional.linear(hidden[rows], matrix, offset)
        log_probs[rows] = softmax(logits, call.targets[rows], call.transform, vocabulary, for_hidden)
        if by_hidden is not None:
            torch.mm(logits, matrix, out=by_hidden[rows])
        if by_weight is not None:
            if upstream is not None:
                logits.mul_(upstream[rows, None])
            by_weight += (logits.T @ hidden[rows])[:vocabulary]
            if by_bias is not None:
                by_bias += logits.sum(0, dtype=torch.float32)[:vocabulary]
        del logits  # or two chunks would be held at once
    return log_probs, (by_hidden, by_weight, by_bias)
