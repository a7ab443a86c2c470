"""The decoder's forward and backward passes as CUDA graphs, for micro-batches so small that the host sets their pace.

Padding brings a batch to one of a few shapes. The head and the loss stay outside, on the real targets alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from truetune.config.groups.layout import GRAPH_TOKENS
from truetune.core.batch import Batch, Segments
from truetune.errors import first_line
from truetune.kernels.cuda import attention, capture
from truetune.kernels.cuda.capture import Uncapturable
from truetune.kernels.cuda.indexing import varlen_plan
from truetune.kernels.fast_path import assign
from truetune.model.layers.attention import AttentionCall, TreeMask, attending
from truetune.model.layers.recurrence import is_recurrent
from truetune.model.scorer import Scorer
from truetune.notices import notice

_TOKEN_STEP = 256
_FEWEST_SEGMENTS = 32
_PER_TOKEN = ("input_ids", "position_ids", "attention_mask")


class Shape(NamedTuple):
    tokens: int
    keys: int
    segments: int


def shape_of(segments: Segments) -> Shape:
    """Return the shape to pad to. It has at least one token of padding, to own the keys that are left over."""
    real = int(segments.query_starts[-1])
    tokens = real + _TOKEN_STEP - real % _TOKEN_STEP
    keys = len(segments.key_index) + tokens - real
    keys += -keys % tokens
    return Shape(tokens, keys, max(1 << len(segments).bit_length(), _FEWEST_SEGMENTS))


def filled(segments: Segments, shape: Shape) -> Segments:
    """Add a segment of padding, and then empty ones. The kernel would set no gradient for a key of no segment."""
    own = np.arange(segments.query_starts[-1], shape.tokens)
    added = (0, shape.segments - len(segments))
    # Spread over the tokens, since the backward pass sums each token's copies one after another.
    spare = np.arange(shape.keys - len(segments.key_index) - len(own)) % shape.tokens
    return Segments(
        np.pad(segments.query_starts, added, constant_values=shape.tokens),
        np.pad(segments.key_starts, added, constant_values=shape.keys),
        np.concatenate([segments.key_index, spare, own]),
    )


def why_not(scorer: Scorer) -> str | None:
    """Say why this scorer's passes cannot be graphs, or return None."""
    kernel = scorer.plan.attention
    if not (scorer.packing.packed and isinstance(kernel, attention.FusedAttention) and kernel.packed and kernel.flash):
        return "it needs packed batches in 16 bits, on an NVIDIA GPU from Ampere on"
    if is_recurrent(scorer.base) or scorer.plan.balance is not None:
        return "the model has recurrent layers or a balance loss"
    return None


class GraphedDecoder:
    """Takes the place of the decoder's `forward`."""

    def __init__(self, scorer: Scorer) -> None:
        decoder = scorer.base.base_model
        self.scorer = scorer
        self.own: Callable[..., Any] = decoder.forward
        self._trained = [weight for weight in decoder.parameters() if weight.requires_grad]
        self._graphs: dict[tuple[Shape, bool], _Graph] = {}
        self._memory: _Memory | None = None
        self._undo = assign(decoder, "forward", self)

    def __call__(self, *ids: Tensor, **given: Any) -> Any:
        batch = self.scorer.batch
        inputs = dict(zip(["input_ids"], ids, strict=False)) | given
        if batch is None or batch.segments is None or batch.images or batch.tokens >= GRAPH_TOKENS:
            return self.own(*ids, **given)
        if not torch.is_grad_enabled():
            return self.own(*ids, **given)
        key = shape_of(batch.segments), self.scorer.drops
        graph = None
        try:
            graph = self._graphs.get(key) or self._captured(key, batch, inputs)
        except (Uncapturable, torch.OutOfMemoryError) as error:  # no smaller batch would free what the graphs hold
            notice("cuda_graphs_off", f"Training runs without CUDA graphs, which is slower: {first_line(error)}.")
            self._undo()
            self._forget()
        if graph is None:  # only now has the traceback let go of the capture's tensors
            return self.own(*ids, **given)
        return graph.output_type(last_hidden_state=graph(batch.segments, inputs))

    def _forget(self) -> None:
        self._graphs = {}
        self._memory = None

    def _captured(self, key: tuple[Shape, bool], batch: Batch, inputs: dict[str, Any]) -> "_Graph":
        """Capture a graph on padding alone, so whatever it wrongly holds fixed shows on the batch in hand."""
        if {name for name, value in inputs.items() if isinstance(value, Tensor)} != set(_PER_TOKEN):
            raise Uncapturable("the model's decoder takes other inputs than tokens and their positions")
        if self._memory is not None and key[0].tokens > self._memory.hidden.shape[1]:
            self._forget()  # a pool's smaller blocks would be of no use to this shape
        output_type, hidden, gradients = self._plain_pass(inputs)
        if self._memory is None:
            self._memory = _Memory(
                pool=capture.new_pool(),
                hidden=hidden.new_zeros(1, key[0].tokens, hidden.shape[2]),
                gradients=hidden.new_zeros(sum(weight.numel() for weight in gradients), dtype=torch.float32),
                weights=list(gradients),
            )
        graph = _Graph(self, key[0], batch, inputs, self._memory, output_type)
        assert batch.segments is not None
        found = graph(batch.segments, inputs)
        found_gradients = torch.autograd.grad(found, list(gradients), hidden.flip(2))
        pairs = [(found, hidden), (_flat(found_gradients), _flat(list(gradients.values())))]
        share = 1e-3 if self.scorer.dtype == torch.float32 else 0.1
        if not all((ours - theirs).float().norm() <= share * theirs.float().norm() for ours, theirs in pairs):
            raise Uncapturable("a replay differs from the plain pass")
        self._graphs[key] = graph
        return graph

    def _plain_pass(self, inputs: dict[str, Any]) -> tuple[type, Tensor, dict[Tensor, Tensor]]:
        """Return the output's class, its values and gradients. No autograd node, of another stream, may outlast it."""
        output = self.own(**inputs)
        hidden = output.last_hidden_state
        if not hidden.requires_grad:
            raise Uncapturable("no weight of the decoder is trained")
        found = torch.autograd.grad(hidden, self._trained, hidden.detach().flip(2), allow_unused=True)
        torch.clear_autocast_cache()
        pairs = zip(self._trained, found, strict=True)
        return type(output), hidden.detach(), {weight: each for weight, each in pairs if each is not None}


class _Memory(NamedTuple):
    """What all graphs share. So a pass must end, with its backward, before the next begins."""

    pool: capture.Pool
    hidden: Tensor  # the decoder's output, and then its gradient
    gradients: Tensor  # of `weights`, end to end
    weights: list[Tensor]


class _Graph:
    """One shape's forward and backward graphs, with the tensors that they read."""

    def __init__(
        self,
        decoder: GraphedDecoder,
        shape: Shape,
        batch: Batch,
        inputs: dict[str, Any],
        memory: _Memory,
        output_type: type,
    ) -> None:
        scorer = decoder.scorer
        self.shape = shape
        self.memory = memory
        self.output_type = output_type
        self.tokens = {name: inputs[name].new_ones(1, shape.tokens) for name in _PER_TOKEN}
        starts = np.zeros(1, dtype=np.int64)
        blank = filled(Segments(starts, starts, starts[:0]), shape)
        self.plan = blank.plans["varlen"] = varlen_plan(blank, scorer.device)  # so its bounds hold for any batch
        fixed = inputs | self.tokens
        mask = TreeMask(blank, _attention, scorer.dropout)
        ones = self.tokens["input_ids"]
        hidden = memory.hidden[:, : shape.tokens]
        batch = replace(batch, input_ids=ones, token_keys=ones, token_example=ones, segments=blank)
        outputs: list[Tensor] = []

        def forward() -> None:
            with scorer.running(batch), attending(mask):
                outputs.append(decoder.own(**fixed).last_hidden_state)
            hidden.copy_(outputs[0].detach())

        def backward() -> None:
            with torch.autocast(scorer.device.type, enabled=False):
                memory.gradients.copy_(_flat(torch.autograd.grad(outputs.pop(), memory.weights, hidden)))

        undo = assign(scorer.dropout, "offsets", _no_noise)
        try:  # a cast that autocast had kept would not follow the weights
            with torch.autocast(scorer.device.type, scorer.dtype, scorer.dtype != torch.float32, cache_enabled=False):
                self.forward, self.backward = capture.capture([forward, backward], memory.pool)
        finally:
            undo()

    def __call__(self, segments: Segments, inputs: dict[str, Any]) -> Tensor:
        count = inputs["input_ids"].shape[1]
        for name in _PER_TOKEN[:2]:
            self.tokens[name][:, :count].copy_(inputs[name])
        now = varlen_plan(filled(segments, self.shape), self.plan.query_starts.device)
        for fixed, values in zip(self.plan.tensors(), now.tensors(), strict=True):
            fixed.copy_(values)
        return _Replay.apply(self, count, *self.memory.weights)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, count: int, *weights: Tensor) -> Tensor:
        graph.forward()
        ctx.graph = graph
        return graph.memory.hidden[:, :count].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, hidden, gradients, weights = ctx.graph.memory
        hidden[:, : grad.shape[1]] = grad
        hidden[:, grad.shape[1] :] = 0
        ctx.graph.backward()
        parts = gradients.clone().split([weight.numel() for weight in weights])
        return None, None, *(part.view_as(weight) for part, weight in zip(parts, weights, strict=True))


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _attention(query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
    if not attention.is_stock(query, value, call):
        raise Uncapturable("the model's attention needs the tree kernel")
    return attention.varlen_attention(query, key, value, call)


def _no_noise(*_: object) -> NoReturn:
    raise Uncapturable("dropout and NEFTune change with the step")
