"""Context parallel, after DeepSpeed-Ulysses: each rank takes an equal run of a packed batch's tokens.

Only attention looks across tokens. Around it the ranks trade tokens for heads, so the usual kernel sees the whole
batch, with its trees and windows, for a share of the heads. Every rank then gets all the log-probs, takes the same
loss over whole examples, and passes back the gradient of its own targets.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from truetune.core.batch import Batch, build_batch
from truetune.core.head import Head, LastLayer
from truetune.distributed.collectives import all_reduce, all_to_all, differentiable, identity
from truetune.distributed.world import Axis
from truetune.errors import first_line
from truetune.kernels.probe import probe_trees
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.attention import AttentionCall, Kernel
from truetune.model.layers.recurrence import is_recurrent
from truetune.model.scorer import Scorer, Scores

_PER_TOKEN = ("input_ids", "position_ids", "token_example", "token_keys")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
Receive = Callable[[Batch, Scores], Any]


def why_not(config: PretrainedConfig, ranks: int) -> str | None:
    """Say why the model cannot divide its tokens among `ranks`: the context ranks, times the tensor ranks."""
    config = config.get_text_config(decoder=True)
    kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if kinds:
        return f"its {', '.join(sorted(kinds))} layers need all of a sequence on one device"
    heads = getattr(config, "num_attention_heads", 0)
    if heads < ranks:
        return f"it has {heads} attention heads, and each of {ranks} ranks needs one"
    return None


class ContextParallel:
    """Divides a scorer's batches among the ranks of one axis."""

    def __init__(self, scorer: Scorer, axis: Axis) -> None:
        self._scorer = scorer
        self._axis = axis

    def divided(self, plan: ExecutionPlan) -> ExecutionPlan:
        """Return the plan, which has passed the start-up check, for batches whose tokens the ranks divide."""
        return replace(
            plan,
            packing=replace(plan.packing, multiple=math.lcm(plan.packing.multiple, self._axis.size)),
            attention=torch.compiler.disable(partial(self._attend, plan.attention)),
            balance=plan.balance and replace(plan.balance, over_ranks=self.sum),
        )

    def why_results_differ(self) -> str | None:
        """Say why this model gives other results when its tokens are divided. All the context ranks call this."""
        scorer = self._scorer.eval()
        packing = replace(scorer.packing, fixed=None)
        if is_recurrent(scorer.base):
            return "its recurrent layers need all of a sequence on one device"
        if not packing.packed:
            return "it divides packed batches, and this run's are padded"
        if packing.alone_above:
            return f"the model rescales its positions above {packing.alone_above:,} tokens, which max_length exceeds"
        trees = probe_trees(scorer.base.config.get_text_config(decoder=True).vocab_size)
        whole = build_batch(trees, packing).to(scorer.device)
        padded = build_batch(trees, replace(packing, packed=False)).to(scorer.device)
        with torch.no_grad():
            expected = scorer(whole).log_probs
            rounding = (scorer(padded).log_probs - expected).abs().mean()
            (share,), receive = self.split([whole], lambda _, scores: scores.log_probs)
            try:
                error = (receive(share, scorer(share)) - expected).abs().mean()
            except (RuntimeError, ValueError, IndexError) as failure:
                return f"the model fails on a part of a batch ({first_line(failure)})"
        limit = 4 * rounding + max(1e-4, torch.finfo(scorer.dtype).eps)
        if error <= limit:
            return None
        return "the model looks across tokens outside its attention"

    def split(self, batches: Sequence[Batch], receive: Receive) -> tuple[list[Batch], Receive]:
        """This rank's share of each batch, and a function that gives `receive` the whole batch and its scores."""
        wholes = {}
        for batch in batches:
            share, own = self._share(batch)
            wholes[share] = batch, own

        def gathered(share: Batch, scores: Scores) -> Any:
            batch, own = wholes[share]
            return receive(batch, scores._replace(log_probs=self.sum(_in_place(scores.log_probs, own, batch))))

        return list(wholes), gathered

    def _share(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Return this rank's tokens of a batch, and the places of their targets among the batch's."""
        length = batch.tokens // self._axis.size
        start = self._axis.rank * length
        own = (batch.target_index // length == self._axis.rank).nonzero()[:, 0]
        # A rank with no target still makes the backward pass, for its keys. It scores one that weighs nothing.
        scored = own if len(own) else own.new_zeros(1)
        tokens = {name: getattr(batch, name)[..., start : start + length].contiguous() for name in _PER_TOKEN}
        share = replace(batch, **tokens, target_index=batch.target_index[scored] % length)
        if batch.request.head is None:
            return replace(share, target_tokens=batch.target_tokens[scored], target_slot=batch.target_slot[scored]), own
        whole = replace(batch, request=replace(batch.request, equal_weights=False))  # other ranks' targets weigh 0
        head = partial(self._whole_head, batch.request.head, whole, own, scored)
        return replace(share, request=replace(whole.request, head=head)), own

    def _whole_head(
        self, head: Head, batch: Batch, own: Tensor, scored: Tensor, hidden: Tensor, layer: LastLayer, _: Batch
    ) -> Tensor:
        """An objective's own head may read anything of whole examples, so each rank runs it on all the targets."""
        hidden = differentiable(_in_place(hidden, own, batch), all_reduce, all_reduce, self._axis)
        return head(hidden, layer, batch)[scored]

    def sum(self, values: Tensor) -> Tensor:
        """Sum over the context ranks a value that each goes on to use alike."""
        return differentiable(values, all_reduce, identity, self._axis)

    def _attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        if query.shape[2] == call.segments.query_starts[-1]:  # a batch that was not split
            return kernel(query, key, value, call)
        axis = self._axis
        heads = query.shape[1]
        bounds = [heads * rank // axis.size for rank in range(axis.size + 1)]
        counts = [stop - start for start, stop in pairwise(bounds)]
        own = slice(bounds[axis.rank], bounds[axis.rank + 1])
        # A key head is repeated as far as is needed for no rank to share one with another.
        group = math.gcd(heads // key.shape[1], *bounds)
        copies = heads // group // key.shape[1]
        if copies > 1:
            key = key.repeat_interleave(copies, 1)
            value = value.repeat_interleave(copies, 1)
        query = self._all_tokens(query[0], counts)[None]
        key_counts = [count // group for count in counts]
        key = self._all_tokens(key[0], key_counts)[None]
        value = self._all_tokens(value[0], key_counts)[None]
        if call.sinks is not None:
            call = replace(call, sinks=call.sinks[own])
        if call.dropout:
            call = replace(call, dropout=call.dropout._replace(offsets=self._all_tokens(call.dropout.offsets, counts)))
        output = kernel(query, key, value, call)[0].unflatten(0, (axis.size, -1)).transpose(1, 2).flatten(0, 1)
        return all_to_all(output, [counts[axis.rank]] * axis.size, counts, axis).transpose(0, 1).contiguous()[None]

    def _all_tokens(self, values: Tensor, counts: list[int]) -> Tensor:
        """`[heads, own tokens, ...]` to `[own heads, tokens, ...]`, stored token by token, as the kernels like it."""
        received = all_to_all(values, counts, [counts[self._axis.rank]] * self._axis.size, self._axis)
        return received.unflatten(0, (self._axis.size, -1)).transpose(1, 2).flatten(0, 1).transpose(0, 1)


def _in_place(values: Tensor, own: Tensor, batch: Batch) -> Tensor:
    """A row for each of the batch's targets, zero for those of other ranks."""
    return values.new_zeros(len(batch.target_index), *values.shape[1:]).index_copy(0, own, values[: len(own)])
