"""The start-up check's sequences, and one pass of them through the scorer."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from truetune.core.batch import Batch, Indices, Request, build_batch
from truetune.core.tree import REJECTED, TokenPath, Tree
from truetune.kernels.reference import PinnedRouting
from truetune.model.capabilities import has_experts
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.heads import HeadCall, OutputLayer
from truetune.model.scorer import Scorer
from truetune.model.wrappers import local

Part = Literal["sequence", "answer"]

_FIRST = 11  # tokens of the lone sequence
_PROMPT = 7
_CHOSEN = 8
_REJECTED = 7
LONGEST_PATH = _PROMPT + _CHOSEN
PADDED_ROWS = 3
TOKENS = PADDED_ROWS * LONGEST_PATH  # at most, in any layout

# Places among the probe's targets.
PAIR_TARGETS = slice(_FIRST - 1, None)
PROMPT_IN_CHOSEN = slice(_FIRST - 1, _FIRST + _PROMPT - 2)
PROMPT_IN_REJECTED = slice(_FIRST + LONGEST_PATH - 2, _FIRST + LONGEST_PATH + _PROMPT - 3)
_EQUALLY_WEIGHTED = 12  # the last ones, which take the head's shortcut for equal weights


class Outcome(NamedTuple):
    """What one pass gave."""

    log_probs: Tensor
    gradients: dict[str, Tensor]  # projections, by kind of weight


def probe_trees(vocabulary: int, changed: Part | None = None) -> list[Tree]:
    """Return a sequence, then a prompt with two answers. The `changed` part gets other tokens."""
    ends = np.cumsum([_FIRST, _PROMPT, _CHOSEN, _REJECTED])
    first, prompt, chosen, rejected, spare = np.split(_token_ids(vocabulary), ends)
    first[0], prompt[0] = sorted([first[0], prompt[0]], key=lambda token: token.tobytes())  # so it is packed first
    if changed == "sequence":
        first[1:] = spare[: _FIRST - 1]
    elif changed == "answer":
        chosen[:] = spare[:_CHOSEN]
    pair = (TokenPath.of([*prompt, *chosen]), TokenPath.of([*prompt, *rejected], branch=REJECTED))
    return [Tree((TokenPath.of(first),)), Tree(pair)]


def ballast_trees(vocabulary: int, lengths: Sequence[int]) -> list[Tree]:
    """Return sequences that bring a batch to a run's size. They start with token 0, so the probe is packed last."""
    generator = np.random.default_rng(1)
    ids = _token_ids(vocabulary)
    return [Tree((TokenPath.of([0, *generator.choice(ids, length - 1)]),)) for length in lengths]


def _token_ids(vocabulary: int) -> Indices:
    return np.random.default_rng(0).integers(min(vocabulary, 256) // 2, min(vocabulary, 4096), 64)


class Probe:
    """Runs the probe's sequences under a given plan, in training mode, and returns log-probs and gradients.

    The gradients of the first and last weight of each kind stand for the rest, which saves most of the work. With
    `all_weights` the others are formed too, so that compiled code sees what it will see in training.
    """

    def __init__(self, scorer: Scorer, trains: bool, dropout: bool, all_weights: bool) -> None:
        self.scorer = scorer
        self.vocabulary = scorer.base.config.get_text_config(decoder=True).vocab_size
        self.trees = probe_trees(self.vocabulary)
        self.routing = PinnedRouting() if has_experts(scorer.base) else None
        self._dropout = dropout

        trained = [weight for weight in scorer.parameters() if weight.requires_grad]  # a stage may have none
        # ZeRO 3 forms the weights' gradients only inside its own step. Attention's are still checked.
        self._has_gradients = trains and bool(trained) and not hasattr(trained[0], "ds_id")
        self._sampled: dict[str, list[nn.Parameter]] = {}
        self._resting: list[nn.Parameter] = []
        if self._has_gradients:
            for kind, weights in _trained_by_kind(scorer.base).items():
                self._sampled[kind] = weights[:1] + weights[1:][-1:]
                if not (all_weights or scorer.sharded):  # FSDP2 notes once which weights train
                    self._resting += weights[1:-1]

    def run(self, plan: ExecutionPlan, offset: int = 0, ballast: Sequence[Tree] = ()) -> Outcome:
        """Make a forward and a backward pass.

        Args:
            plan: How the pass is computed.
            offset: The position at which the probe's sequences start.
            ballast: Examples that come first in the batch. They weigh nothing, so the outcome must not change.
        """
        batch = self._batch(plan, [*ballast, *self.trees])
        with self._passing(plan, batch), self._shifted(batch, offset, len(ballast)) as shifted:
            log_probs = self.scorer(shifted).log_probs
            log_probs = log_probs[sum(tree.target_count for tree in ballast) :]
            gradients = self._gradients(log_probs) if self._has_gradients else {}
        return Outcome(log_probs.detach(), gradients)

    def log_probs(self, plan: ExecutionPlan, trees: Sequence[Tree]) -> Tensor:
        """Make a forward pass. Gradients are on as in `run`, since some layers pick their kernel by that."""
        batch = self._batch(plan, trees)
        with self._passing(plan, batch):
            log_probs = self.scorer(batch).log_probs
            if self._has_gradients and self.scorer.sharded:  # FSDP2 expects the backward pass
                self._gradients(log_probs)
        return log_probs.detach()

    def abandon_pass(self) -> None:
        """Tell FSDP2 of a pass that ended midway."""
        reset = getattr(self.scorer, "reset_iter_state", None)
        if reset is not None:
            reset()

    def _batch(self, plan: ExecutionPlan, trees: Sequence[Tree]) -> Batch:
        batch = build_batch(trees, plan.packing)
        if plan.transform is not None and self.scorer.head.predicts_tokens:
            batch = replace(batch, request=Request(head=_head_both_ways))
        return batch.to(self.scorer.device)

    @contextmanager
    def _passing(self, plan: ExecutionPlan, batch: Batch) -> Iterator[None]:
        scorer = self.scorer
        with ExitStack() as stack:
            stack.enter_context(scorer.trying(plan))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            scorer.train(self._has_gradients, self._dropout)
            stack.callback(scorer.eval)
            stack.callback(scorer.zero_grad)
            for weight in self._resting:
                weight.requires_grad_(False)
                stack.callback(weight.requires_grad_, True)
            if self.routing is not None:
                stack.enter_context(self.routing.over(scorer, batch))
            yield

    @contextmanager
    def _shifted(self, batch: Batch, offset: int, first_example: int) -> Iterator[Batch]:
        """Move the positions of the examples from `first_example` on."""
        if not offset:
            yield batch
            return
        if batch.segments is not None:
            yield replace(batch, position_ids=batch.position_ids + offset * (batch.token_example >= first_example))
            return
        # A padded batch is given no positions. These have the shape of the model's own, for compiled code's sake.
        places = torch.arange(batch.input_ids.shape[1], device=self.scorer.device)
        positions = offset + places.clamp(max=LONGEST_PATH - 1)[None]

        def give_positions(
            _model: nn.Module, arguments: object, keywords: dict[str, Any]
        ) -> tuple[Any, dict[str, Any]]:
            return arguments, keywords | {"position_ids": positions}

        with self.scorer.model.register_forward_pre_hook(give_positions, with_kwargs=True):
            yield batch

    def _gradients(self, log_probs: Tensor) -> dict[str, Tensor]:
        upstream = torch.randn(len(log_probs), generator=torch.Generator().manual_seed(0)) / 16
        upstream[-_EQUALLY_WEIGHTED:] = -1 / 16
        loss = (log_probs * upstream.to(log_probs.device)).sum()
        if self.routing is not None:
            self.routing.recomputing = True

        weights = [weight for kept in self._sampled.values() for weight in kept]
        gradients: Sequence[Tensor | None]
        if hasattr(self.scorer, "reshard"):
            loss.backward()  # FSDP2 hands each rank its shard of the gradients
            gradients = [weight.grad for weight in weights]
        else:  # this way, DeepSpeed's hooks take no part
            gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        projections = iter([_projected(weight, gradient) for weight, gradient in zip(weights, gradients, strict=True)])
        return {kind: torch.cat([next(projections) for _ in kept]) for kind, kept in self._sampled.items()}


def _trained_by_kind(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Group the trained weights by their names, less the numbers of their layers."""
    kinds: dict[str, list[nn.Parameter]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            kinds.setdefault(re.sub(r"\.\d+\b", ".*", name), []).append(weight)
    return kinds


def _head_both_ways(hidden: Tensor, layer: OutputLayer, batch: Batch) -> Tensor:
    """Compute the last targets with the shortcut for equal weights, and the others without."""
    parts = []
    for rows, equal_weights in (slice(-_EQUALLY_WEIGHTED), False), (slice(-_EQUALLY_WEIGHTED, None), True):
        targets = batch.target_tokens[rows]
        if len(targets):
            parts.append(layer.log_probs(hidden[rows], HeadCall(targets, layer.transform, equal_weights)))
    return torch.cat(parts)


def _projected(weight: Tensor, gradient: Tensor | None) -> Tensor:
    """Return randomly weighted sums of a gradient's rows and of its columns: few, and every value counts in them."""
    if gradient is None:
        values = torch.zeros_like(local(weight))
    else:
        values = local(gradient)
    if values.dim() < 2 or not values.numel():
        return torch.cat([values.flatten().float().cpu(), torch.zeros(1)])  # a shard may be empty
    matrix = values.flatten(0, -2).float()
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, 2, generator=generator).to(matrix.device) / size**0.5 for size in matrix.shape)
    return torch.cat([(left.T @ matrix).flatten(), (matrix @ right).flatten()]).cpu()
