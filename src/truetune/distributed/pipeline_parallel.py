"""Pipeline parallel: a stage of a model, and the one-forward-one-backward schedule.

A stage runs the model's own forward, with placeholders for what the other stages hold. That makes it a small language
model of its own, so the start-up check runs on it with no word between stages.

torch.distributed.pipelining builds its schedule for a fixed number of micro-batches, and its receive buffers from the
shapes of the first. Packed steps vary in both. Here every stage builds the same batches and so knows each one's shape,
and nothing is padded.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn
from transformers import PretrainedConfig, PreTrainedModel

from truetune.core.batch import Batch
from truetune.distributed.world import Axis
from truetune.model.capabilities import output_layer
from truetune.model.layers.blocks import block_lists, replace_module
from truetune.model.scorer import Scorer, Scores

_PREVIOUS = -1
_NEXT = 1
Receive = Callable[[Batch, Scores], object]
_PLACEHOLDER_TOKENS = 61
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_SHARED_BETWEEN_LAYERS = ("num_kv_shared_layers", "hidden_size_per_layer_input")


def why_not(config: PretrainedConfig, stages: int) -> str | None:
    """Say why the model cannot be cut into so many stages."""
    plan = getattr(config, "base_model_pp_plan", None) or {}
    if config.model_type != "gpt2" and list(plan.get("layers", ((), ()))[1]) != ["hidden_states"]:
        return "transformers has no pipeline plan for it"
    if any(getattr(config, name, None) for name in _EXPERTS):
        return "the balance loss of its experts needs every layer"
    if any(getattr(config, name, None) for name in _SHARED_BETWEEN_LAYERS):
        return "its layers share more than their hidden states"
    if config.num_hidden_layers < stages:
        return f"it has {config.num_hidden_layers} layers"
    return None


def layers_of(stage: Axis, count: int) -> range:
    """Return a stage's even share of the layers. Earlier stages take the rest, since the last has the head."""
    return range(math.ceil(count * stage.rank / stage.size), math.ceil(count * (stage.rank + 1) / stage.size))


@dataclass
class Link:
    """The hidden states that enter and leave this stage, in the pass in hand."""

    width: int
    dtype: torch.dtype
    active: bool = False
    entering: Tensor | None = None
    leaving: Tensor | None = None

    def as_output(self, *_: object) -> Tensor | None:
        """Serve as the root's forward hook, since FSDP2 learns of a backward pass from the root's output."""
        leaving = self.leaving
        self.entering = None
        self.leaving = None
        return leaving


def keep_stage(model: PreTrainedModel, stage: Axis) -> Link:
    """Replace the other stages' blocks, embedding and head, in the model without peft's wrapper."""
    (blocks,) = block_lists(model)
    embedding = model.get_input_embeddings()
    head = output_layer(model)
    with torch.no_grad():
        sample = embedding(torch.zeros(1, 1, dtype=torch.long, device=next(embedding.parameters()).device))
    link = Link(model.config.hidden_size, sample.dtype)
    own = layers_of(stage, len(blocks))
    for number, block in enumerate(blocks):
        if number not in own:
            blocks[number] = _AbsentBlock(block, link, enters=number == own.start - 1, leaves=number == own.stop)
    if stage.rank > 0:
        replace_module(model, embedding, _AbsentEmbedding(link))
    if not stage.is_last:
        replace_module(model, head, _AbsentHead(link, model.config.vocab_size))
    return link


class _AbsentBlock(nn.Module):
    """Stands in for another stage's block. Those next to this stage's own hand over the hidden states."""

    def __init__(self, block: nn.Module, link: Link, enters: bool, leaves: bool) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(block).items() if isinstance(value, str)})  # its kind
        self.link = link
        self.enters = enters
        self.leaves = leaves

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor | None:
        if self.link.active and self.leaves:
            self.link.leaving = hidden_states.to(self.link.dtype)
        if self.link.active and self.enters:
            return self.link.entering
        return hidden_states


class _AbsentEmbedding(nn.Module):
    table: Tensor

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.register_buffer("table", _table(link), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table[tokens % len(self.table)]


class _AbsentHead(_AbsentEmbedding):
    def __init__(self, link: Link, vocabulary: int) -> None:
        super().__init__(link)
        self.vocabulary = vocabulary

    def forward(self, hidden: Tensor) -> Tensor:
        logits = hidden.to(self.table.dtype) @ self.table.T * self.table.shape[1] ** -0.5
        return logits[..., torch.arange(self.vocabulary, device=hidden.device) % len(self.table)]


def _table(link: Link) -> Tensor:
    return torch.randn(_PLACEHOLDER_TOKENS, link.width, generator=torch.Generator().manual_seed(0)).to(link.dtype)


class _Pass(NamedTuple):
    batch: Batch
    entering: Tensor | None
    result: Tensor  # the hidden states, or on the last stage the loss


class Pipeline:
    """Runs micro-batches through this rank's stage."""

    def __init__(self, scorer: Scorer, link: Link, stage: Axis) -> None:
        self.scorer = scorer
        self.link = link
        self.stage = stage

    def train(self, batches: Sequence[Batch], loss_of: Receive, before_last: Callable[[], None]) -> None:
        """Run the batches forward and backward. `before_last` is called before this stage's last backward pass.

        A stage runs ahead by as many batches as there are stages after it, then alternates, then catches up.
        """
        ahead = min(self.stage.size - 1 - self.stage.rank, len(batches))
        waiting: deque[_Pass] = deque()
        for batch in batches[:ahead]:
            entering = self._swap(_PREVIOUS, None, batch)
            waiting.append(self._forward(batch, entering, loss_of))
            self._swap(_NEXT, waiting[-1].result, None)
        returning = None
        for number, batch in enumerate(batches[ahead:], ahead + 1):
            entering = self._swap(_PREVIOUS, returning, batch)
            waiting.append(self._forward(batch, entering, loss_of))
            gradient = self._swap(_NEXT, waiting[-1].result, waiting[0].batch)
            if number == len(batches) and len(waiting) == 1:
                before_last()
            returning = self._backward(waiting.popleft(), gradient)
        self._swap(_PREVIOUS, returning, None)
        while waiting:
            gradient = self._swap(_NEXT, None, waiting[0].batch)
            if len(waiting) == 1:
                before_last()
            returning = self._backward(waiting.popleft(), gradient)
            self._swap(_PREVIOUS, returning, None)

    def score(self, batches: Sequence[Batch], receive: Receive) -> None:
        for batch in batches:
            entering = self._swap(_PREVIOUS, None, batch)
            done = self._forward(batch, entering, receive)
            self._swap(_NEXT, done.result, None)

    def _forward(self, batch: Batch, entering: Tensor | None, receive: Receive) -> _Pass:
        self.link.active = True
        self.link.entering = entering
        if entering is not None:
            entering.requires_grad_(torch.is_grad_enabled())
        if self.stage.is_last:
            return _Pass(batch, entering, receive(batch, self.scorer(batch)))  # type: ignore[arg-type]
        with self.scorer.head_replaced(lambda _, hidden: hidden[..., :1], lambda unread: unread):
            return _Pass(batch, entering, self.scorer(batch, raw=True))

    def _backward(self, done: _Pass, gradient: Tensor | None) -> Tensor | None:
        if done.result.requires_grad:
            done.result.backward(gradient)
        if done.entering is None:
            return None
        return done.entering.grad

    def _swap(self, direction: int, outgoing: Tensor | None, incoming: Batch | None) -> Tensor | None:
        """Send to a neighbour and receive from it at once, since it is doing the same."""
        neighbour = self.stage.rank + direction
        if not 0 <= neighbour < self.stage.size:
            return None
        peer = self.stage.members[neighbour]
        group = self.stage.group
        operations = []
        received = None
        if outgoing is not None:
            operations.append(distributed.P2POp(distributed.isend, outgoing.detach().contiguous(), peer, group))
        if incoming is not None:
            received = incoming.input_ids.new_empty(*incoming.input_ids.shape, self.link.width, dtype=self.link.dtype)
            operations.append(distributed.P2POp(distributed.irecv, received, peer, group))
        if operations:
            for request in distributed.batch_isend_irecv(operations):
                request.wait()
        return received
