"""An attention kernel alone, on sequences that span many of its blocks. The whole model would cost too much."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from truetune.core.batch import Packing, Segments, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.kernels.tf32 import exact_products
from truetune.kernels.tolerance import ERROR_FACTOR
from truetune.model.execution import ExecutionPlan
from truetune.model.layers.attention import AttentionCall, Kernel, plain_attention
from truetune.model.layers.dropout import AttentionDropout
from truetune.model.scorer import Scorer

_FP32_ERROR = 1e-4
# A tree. The kernels' blocks hold up to 128 queries and 384 keys.
_PROMPT = 150
_ANSWERS = (245, 21)
_OTHER = 37
_EQUAL_LENGTH = 515  # of pre-training's windows
_SHORT_WINDOW = 100  # in place of a model's own, where that is too long to take effect
_LAST_QUERIES = 64  # of a long sequence: the reference computes these alone
_PARTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values", "gradient of sinks")


@dataclass(frozen=True)
class _Layer:
    """A kind of attention that the model asks for."""

    shapes: tuple[tuple[int, int], ...]  # heads and head size, of queries, keys and values
    dtype: torch.dtype
    scale: float
    window: int | None
    chunk: int | None
    softcap: float | None
    sinks: bool

    def shortened(self) -> "_Layer":
        window = self.window and min(self.window, _SHORT_WINDOW)
        chunk = self.chunk and min(self.chunk, _SHORT_WINDOW)
        return replace(self, window=window, chunk=chunk)


@dataclass(frozen=True)
class _Case:
    trees: list[Tree]
    layer: _Layer
    dropout: float = 0.0
    last_queries_only: bool = False  # for one long sequence


class AttentionCheck:
    """Tries attention kernels on the kinds of attention that one model asks for."""

    def __init__(self, scorer: Scorer, plan: ExecutionPlan, gradients: bool, precision: torch.dtype) -> None:
        """Run the model on two tokens under the packed `plan`, to see which kinds of attention it asks for."""
        self._device = scorer.device
        self._gradients = gradients
        self._precision = precision
        self._packing = Packing(multiple=plan.packing.multiple)
        self._layers: list[_Layer] = []
        config = scorer.base.config.get_text_config(decoder=True)
        dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", None)
        self._dropout = dropout if gradients else None

        batch = build_batch([Tree((TokenPath.of([5, 6, 7]),))], plan.packing).to(self._device)
        # A model that cannot be packed fails here, and the check of the whole model says why.
        with scorer.trying(replace(plan, attention=self._note)), torch.no_grad(), suppress(Exception):
            scorer(batch)

    def mismatch(self, kernel: Kernel) -> str | None:
        """Compare the kernel with the reference on a tree, and on equal windows if it has a kernel for those."""
        return self._first_mismatch(kernel, list(self._short_cases(kernel)))

    def mismatch_at_length(self, kernel: Kernel, length: int) -> str | None:
        """Compare them on one sequence of `length` tokens, with the model's own windows."""
        if length <= _PROMPT + max(_ANSWERS):
            return None
        trees = [Tree((TokenPath.of([1] * (length + 1)),))]
        return self._first_mismatch(kernel, [_Case(trees, layer, last_queries_only=True) for layer in self._layers])

    def _note(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        shapes = tuple((part.shape[1], part.shape[3]) for part in (query, key, value))
        layer = _Layer(shapes, query.dtype, call.scale, call.window, call.chunk, call.softcap, call.sinks is not None)
        if layer not in self._layers:
            self._layers.append(layer)
        return plain_attention(query, key, value, call)

    def _short_cases(self, kernel: Kernel) -> Iterator[_Case]:
        answers = tuple(TokenPath.of([1] * _PROMPT + [2 + at] * length) for at, length in enumerate(_ANSWERS))
        tree = [Tree((TokenPath.of([0] * _OTHER),)), Tree(answers)]
        for layer in dict.fromkeys(layer.shortened() for layer in self._layers):
            yield _Case(tree, layer)
            if self._dropout:
                yield _Case(tree, layer, self._dropout)
            if not getattr(kernel, "dense", False):
                continue
            for starts in (0, 1), (0, 0):  # apart, and with one first token
                windows = [Tree((TokenPath.of([start] + [at] * _EQUAL_LENGTH),)) for at, start in enumerate(starts)]
                yield _Case(windows, replace(layer, window=None))

    def _first_mismatch(self, kernel: Kernel, cases: list[_Case]) -> str | None:
        if kernel is plain_attention:
            return None
        for case in cases:
            mismatch = self._compare(kernel, case)
            if mismatch is not None:
                return mismatch
        return None

    def _compare(self, kernel: Kernel, case: _Case) -> str | None:
        inputs = _Inputs(case, self._packing, self._device, self._gradients)
        dtype = case.layer.dtype
        with exact_products():
            exact = inputs.through_reference(torch.float32)
        if self._precision == torch.float32:
            own = exact
        else:
            own = inputs.through_reference(dtype)
        found = inputs.through(kernel)

        rounding = max(_FP32_ERROR, torch.finfo(dtype).eps, torch.finfo(self._precision).eps)
        for name, truth, ours, plain in zip(_PARTS, exact, found, own, strict=False):
            size = truth.norm().clamp(min=1e-20)  # two results that are all zeros agree
            error = float((ours - truth).norm() / size)
            own_error = float((plain - truth).norm() / size)
            floor = rounding * ERROR_FACTOR if truth.dim() == 1 else rounding  # the sinks are few, so chance counts
            if not error <= max(ERROR_FACTOR * own_error, floor):
                if case.dropout:
                    where = "with dropout"
                else:
                    where = f"over {inputs.tokens:,} tokens"
                return f"{where}, its attention's {name} differs from the reference by {error:.2%}"
        return None


class _Inputs:
    """Random queries, keys and values for a case, and a random gradient for the output."""

    def __init__(self, case: _Case, packing: Packing, device: torch.device, gradients: bool) -> None:
        batch = build_batch(case.trees, packing)
        assert batch.segments is not None
        layer = case.layer
        self.tokens = batch.tokens
        self._gradients = gradients
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            # A long sequence repeats the draws of a short one, which costs the host much less.
            count = int(np.prod(shape))
            values = torch.randn(min(count, 1_000_003), generator=generator).to(device, layer.dtype)
            return values.repeat(-(-count // len(values)))[:count].view(shape)

        heads, size = layer.shapes[0]
        self._tensors = [draw(1, self.tokens, *shape).transpose(1, 2) for shape in layer.shapes]
        self._tensors[0] *= 2 / (layer.scale * size**0.5)  # logits of a trained model's size
        if layer.sinks:
            self._tensors.append(draw(heads))

        self._call = AttentionCall(batch.segments, layer.scale, layer.window, layer.chunk, layer.softcap)
        if case.dropout:
            pool = torch.rand(4096, generator=generator) >= case.dropout
            offsets = torch.randint(2048, (heads, self.tokens), generator=generator)
            self._call = replace(
                self._call, dropout=AttentionDropout(case.dropout, pool.to(device), offsets.to(device))
            )

        self._queries = slice(0, self.tokens)
        self._reference_call = self._call
        if case.last_queries_only:
            length = int(batch.segments.query_starts[1])
            self._queries = slice(length - _LAST_QUERIES, length)
            last = Segments(np.array([0, _LAST_QUERIES]), np.array([0, length]), np.arange(length))
            self._reference_call = replace(self._call, segments=last)
        self._upstream = draw(1, self._queries.stop - self._queries.start, heads, layer.shapes[2][1])

    def through(self, kernel: Kernel) -> list[Tensor]:
        """Return the kernel's output for the compared queries, and the gradient of each input."""
        leaves = self._leaves(self._tensors[0].dtype)
        query, key, value, *sinks = leaves
        with torch.set_grad_enabled(self._gradients):
            output = kernel(query, key, value, replace(self._call, sinks=sinks[0] if sinks else None))
            return self._with_gradients(output[:, self._queries], leaves)

    def through_reference(self, dtype: torch.dtype) -> list[Tensor]:
        leaves = self._leaves(dtype)
        query, key, value, *sinks = leaves
        call = replace(self._reference_call, sinks=sinks[0] if sinks else None)
        with torch.set_grad_enabled(self._gradients):
            return self._with_gradients(plain_attention(query[:, :, self._queries], key, value, call), leaves)

    def _leaves(self, dtype: torch.dtype) -> list[Tensor]:
        return [tensor.detach().to(dtype).requires_grad_(self._gradients) for tensor in self._tensors]

    def _with_gradients(self, output: Tensor, leaves: list[Tensor]) -> list[Tensor]:
        results = [output.detach()]
        if self._gradients:
            results += torch.autograd.grad(output, leaves, self._upstream.to(output.dtype))
        return [result.float() for result in results]
