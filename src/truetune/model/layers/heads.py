"""Heads: from the hidden states at the targets to what a loss reads, in chunks, so that logits are never held whole."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truetune.compat import assert_on_device
from truetune.core.batch import Batch
from truetune.core.head import DistributionLoss, LastLayer

_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 29}
COPIES = 4  # of a chunk's logits, in a loss on distributions: two of those are held at once, with their terms


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: a scale, then a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        return logits


class HeadCall(NamedTuple):
    """All that a head's kernel needs besides the hidden states and the weights."""

    targets: Tensor
    transform: LogitTransform
    # The loss weighs all targets alike, so the weight's gradient is known, up to a factor, in the forward pass.
    equal_weights: bool
    copies: int = 1  # a softmax that holds so many times the usual memory gets that many times fewer rows


class OutputLayer(NamedTuple):
    """The model's last layer, inside its hooks, where sharded weights are whole."""

    module: nn.Module
    logits: Callable[[Tensor], Tensor]  # before `transform`
    transform: LogitTransform
    vocabulary: int
    log_probs: Callable[[Tensor, HeadCall], Tensor]  # of the targets, by the plan's kernel
    distribution_loss: Callable[[Tensor, DistributionLoss], Tensor]  # of hidden states
    sharded: bool

    def target_log_probs(self, hidden: Tensor, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Compute the log-probs of the batch's targets."""
        # To divide the logits is to divide their scale and their cap, so every kernel serves at any temperature.
        cap = self.transform.cap
        transform = LogitTransform(self.transform.scale / temperature, cap and cap / temperature)
        return self.log_probs(hidden, HeadCall(batch.target_tokens, transform, batch.request.equal_weights))


def score_head(hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
    """Compute a reward model's one score."""
    return layer.logits(hidden)[:, 0].float()


def vocabulary_head(hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
    """Return each target's log-prob. This is the head of a batch that asks for no other."""
    return layer.target_log_probs(hidden, batch)


# (raw logits [rows, vocabulary], targets, transform, wants gradient) -> fp32 log-probs, and the gradient of the raw
# logits in the logits' dtype. It may overwrite the logits.
SoftmaxKernel = Callable[[Tensor, Tensor, LogitTransform, bool], tuple[Tensor, Tensor | None]]
# (hidden [targets, width], weight, bias, call) -> fp32 log-probs
HeadKernel = Callable[[Tensor, Tensor, Tensor | None, HeadCall], Tensor]
# `_sweep`, without its softmax argument
Sweep = Callable[..., tuple[Tensor, tuple[Tensor | None, ...]]]


def plain_softmax(
    logits: Tensor, targets: Tensor, transform: LogitTransform, wants_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Serve as the portable `SoftmaxKernel`, and the reference for every faster one."""
    shaped = transform(logits.float())
    all_log_probs = shaped.log_softmax(1)
    log_probs = all_log_probs.gather(1, targets[:, None])[:, 0]
    if not wants_gradient:
        return log_probs, None
    grad_logits = all_log_probs.exp_().neg_().scatter_add_(1, targets[:, None], torch.ones_like(log_probs)[:, None])
    if transform.cap:
        grad_logits *= 1 - (shaped / transform.cap).square()
    if transform.scale != 1:
        grad_logits *= transform.scale
    return log_probs, grad_logits.to(logits.dtype)


def linear_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall, softmax: SoftmaxKernel = plain_softmax
) -> Tensor:
    """Compute the targets' log-probs under a head that is one matrix."""
    return swept_head(hidden, weight, bias, call, partial(_sweep, softmax=softmax))


def swept_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall, sweep: Sweep) -> Tensor:
    """Do as `linear_head` does, with another way through the chunks."""
    kind = hidden.device.type
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    else:
        dtype = weight.dtype
    with torch.autocast(kind, enabled=False):
        return _LinearHead.apply(hidden.to(dtype), weight, bias, call, sweep, torch.is_grad_enabled())


def module_head(hidden: Tensor, head: Callable[[Tensor], Tensor], vocabulary: int, call: HeadCall) -> Tensor:
    """Run a head that is more than a matrix, such as one with an adapter. Its logits are redone in the backward."""

    def chunk(rows: Tensor, targets: Tensor) -> Tensor:
        return pick(call.transform(head(rows).float()), targets)

    size = chunk_rows(vocabulary, hidden.device)
    pieces = zip(hidden.split(size), call.targets.split(size), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])


def pick(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's log-prob of its target."""
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def chunk_rows(vocabulary: int, device: torch.device) -> int:
    """Return how many targets' logits are held at once: a multiple of 64."""
    return max(64, _CHUNK_LOGITS.get(device.type, 1 << 26) // vocabulary // 64 * 64)


def zero_gradients(weight: Tensor, bias: Tensor | None, wanted: bool) -> tuple[Tensor | None, Tensor | None]:
    """Return fp32 zeros in which the chunks add up the gradients of a head's weight and bias, if those are wanted."""
    if not wanted:
        return None, None
    by_weight = torch.zeros_like(weight, dtype=torch.float32)
    if bias is None:
        return by_weight, None
    return by_weight, torch.zeros_like(bias, dtype=torch.float32)


def distribution_head(
    module: nn.Module,
    logits: Callable[[Tensor], Tensor],
    vocabulary: int,
    hidden: Tensor,
    loss: DistributionLoss,
    call: HeadCall,
) -> Tensor:
    """Compute `loss` for each row of `hidden`. `module` is the output layer, and `logits` calls it."""
    rows = torch.arange(len(hidden), device=hidden.device)
    kernel = partial(_through_transform, loss)
    if type(module) is nn.Linear:
        return linear_head(hidden, module.weight, module.bias, call._replace(targets=rows, copies=COPIES), kernel)

    def chunk(states: Tensor, places: Tensor) -> Tensor:
        raw = logits(states).float()
        with torch.autocast(raw.device.type, enabled=False):
            values, gradient = kernel(raw.detach().clone(), places, call.transform, raw.requires_grad)
        if gradient is None:
            return values
        return values + ((raw - raw.detach()) * gradient).sum(1)  # adds zero, whose gradient is the known one

    size = chunk_rows(vocabulary * COPIES, hidden.device)
    pieces = zip(hidden.split(size), rows.split(size), strict=True)
    return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])


class _LinearHead(torch.autograd.Function):
    """A log-prob's gradient by its hidden state is formed while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        call: HeadCall,
        sweep: Sweep,
        recording: bool,
    ) -> Tensor:
        trained = recording and any(ctx.needs_input_grad[1:3])
        # In fp16 the sum over the targets can overflow, so it waits for the loss scale, which can then be lowered.
        ctx.redo = trained and (not call.equal_weights or hidden.dtype == torch.float16)
        if ctx.redo:
            ctx.call = call
            ctx.sweep = sweep
            ctx.save_for_backward(hidden, weight, bias)
        gradients_now = recording and not ctx.redo
        log_probs, ctx.gradients = sweep(hidden, weight, bias, call, gradients_now, gradients_now and trained)
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.redo:
            hidden, weight, bias = ctx.saved_tensors
            _, (by_hidden, *by_head) = ctx.sweep(hidden, weight, bias, ctx.call, True, True, upstream)
        else:
            by_hidden, *by_head = ctx.gradients
            if any(gradient is not None for gradient in by_head):
                unequal = (upstream - upstream[0]).abs().gt(0).any()
                assert_on_device(~unequal, "The objective asks for equal_weights, but weighs its tokens unequally.")
            by_head = [None if gradient is None else gradient.mul_(upstream[0]) for gradient in by_head]
        ctx.gradients = None
        assert by_hidden is not None
        return (by_hidden * upstream[:, None]).to(by_hidden.dtype), *by_head, None, None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    call: HeadCall,
    for_hidden: bool,
    for_head: bool,
    upstream: Tensor | None = None,
    *,
    softmax: SoftmaxKernel,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Log-probs; each one's gradient by its hidden state; and the head's gradients, weighted by `upstream`."""
    matrix = weight.to(hidden.dtype)
    offset = None if bias is None else bias.to(hidden.dtype)
    log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
    by_hidden = torch.empty_like(hidden) if for_hidden else None
    by_weight, by_bias = zero_gradients(weight, bias, for_head)
    size = chunk_rows(len(weight) * call.copies, hidden.device)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = torch.nn.functional.linear(hidden[rows], matrix, offset)
        log_probs[rows], grad_logits = softmax(logits, call.targets[rows], call.transform, for_hidden)
        if grad_logits is None or by_hidden is None:
            continue
        by_hidden[rows] = grad_logits @ matrix
        if by_weight is not None:
            if upstream is not None:
                grad_logits.mul_(upstream[rows, None])
            _add_product(by_weight, grad_logits.T, hidden[rows])
            if by_bias is not None:
                by_bias += grad_logits.sum(0, dtype=torch.float32)
    return log_probs, (by_hidden, by_weight, by_bias)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _through_transform(
    loss: DistributionLoss, raw: Tensor, rows: Tensor, transform: LogitTransform, wants_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    shaped = transform(raw.float())
    steepness = None
    if transform.cap and wants_gradient:  # now, since the loss may overwrite the logits
        steepness = 1 - (shaped / transform.cap).square()
    values, gradient = loss(shaped, rows, wants_gradient)
    if gradient is None:
        return values, None
    if steepness is not None:
        gradient *= steepness
    if transform.scale != 1:
        gradient *= transform.scale
    return values, gradient.to(raw.dtype)
