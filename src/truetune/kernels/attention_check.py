"""An attention kernel alone, on a sequence that spans several of its blocks. The whole model would cost too much."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from truetune.core.batch import Packing, build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.model.layers.attention import AttentionCall, Kernel, plain_attention
from truetune.model.layers.dropout import AttentionDropout
from truetune.model.scorer import Scorer

ERROR_FACTOR = 3  # a kernel may be this many times as far from the truth as its reference implementation is
_FP32_ERROR = 1e-4
_PROMPT, _ANSWERS, _OTHER = 150, (245, 21), 37  # blocks hold up to 128 queries and 384 keys
_LENGTH = 515  # of equal windows
_WINDOW = 100  # in place of a model's own, where that is too long to take effect
_PARTS = ("output", "gradient of the queries", "gradient of the keys", "gradient of the values", "gradient of sinks")


class _Layer(NamedTuple):
    shapes: tuple[tuple[int, int], ...]  # heads and head size, of queries, keys and values
    dtype: torch.dtype
    scale: float
    window: int | None
    chunk: int | None
    softcap: float | None
    sinks: bool


class AttentionCheck:
    def __init__(self, scorer: Scorer, gradients: bool) -> None:
        """Runs the model on two tokens, to see which kinds of attention it asks for."""
        self.device, self.gradients = scorer.device, gradients
        self.layers: dict[_Layer, None] = {}
        self.multiple = scorer.packing.multiple
        config = scorer.base.config.get_text_config(decoder=True)
        dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", None)
        self.dropouts = [0.0, dropout] if gradients and dropout else [0.0]
        undo = scorer.replan(attention=self._note)
        with torch.no_grad(), suppress(Exception):  # a model that cannot be packed: the whole check says why
            scorer(build_batch([Tree((TokenPath.of([5, 6, 7]),))], scorer.packing).to(self.device))
        undo()

    def _note(self, query: Tensor, key: Tensor, value: Tensor, call: AttentionCall) -> Tensor:
        shapes = tuple((part.shape[1], part.shape[3]) for part in (query, key, value))
        window, chunk = (length and min(length, _WINDOW) for length in (call.window, call.chunk))
        self.layers[_Layer(shapes, query.dtype, call.scale, window, chunk, call.softcap, call.sinks is not None)] = None
        return plain_attention(query, key, value, call)

    def fault(self, kernel: Kernel) -> str | None:
        if kernel is plain_attention:
            return None
        paths = tuple(TokenPath.of([1] * _PROMPT + [2 + at] * length) for at, length in enumerate(_ANSWERS))
        tree = [Tree((TokenPath.of([0] * _OTHER),)), Tree(paths)]
        trials = [(tree, layer, dropout) for layer in self.layers for dropout in self.dropouts]
        if getattr(kernel, "dense", False):  # it has a kernel for equal windows, apart or with one start
            for starts in (0, 1), (0, 0):
                windows = [Tree((TokenPath.of([start] + [at] * _LENGTH),)) for at, start in enumerate(starts)]
                trials += [(windows, layer._replace(window=None), 0.0) for layer in self.layers]
        return next(filter(None, (self._fault(kernel, *trial) for trial in trials)), None)

    def _fault(self, kernel: Kernel, trees: list[Tree], layer: _Layer, dropout: float) -> str | None:
        batch = build_batch(trees, Packing(multiple=self.multiple))
        assert batch.segments is not None
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(self.device, layer.dtype)

        (heads, size), _, (_, value_size) = layer.shapes
        inputs = [draw(1, batch.tokens, *shape).transpose(1, 2) for shape in layer.shapes]
        inputs[0] *= 2 / (layer.scale * size**0.5)  # logits of a trained model's size
        inputs += [draw(heads)] if layer.sinks else []
        upstream = draw(1, batch.tokens, heads, value_size)
        call = AttentionCall(batch.segments, layer.scale, layer.window, layer.chunk, layer.softcap)
        if dropout:
            pool = torch.rand(4096, generator=generator) >= dropout
            offsets = torch.randint(2048, (heads, batch.tokens), generator=generator)
            call = replace(call, dropout=AttentionDropout(dropout, pool.to(self.device), offsets.to(self.device)))

        def run(attend: Kernel, dtype: torch.dtype) -> list[Tensor]:
            leaves = [part.detach().to(dtype).requires_grad_(self.gradients) for part in inputs]
            query, key, value, *sinks = leaves
            with torch.set_grad_enabled(self.gradients):
                output = attend(query, key, value, replace(call, sinks=sinks[0] if sinks else None))
            gradients = torch.autograd.grad(output, leaves, upstream.to(output.dtype)) if self.gradients else ()
            return [part.detach().float() for part in (output, *gradients)]

        exact, found = run(plain_attention, torch.float32), run(kernel, layer.dtype)
        own = exact if layer.dtype == torch.float32 else run(plain_attention, layer.dtype)
        least = max(_FP32_ERROR, torch.finfo(layer.dtype).eps)
        for name, truth, ours, plain in zip(_PARTS, exact, found, own, strict=False):
            error, own_error = (float((part - truth).norm() / truth.norm()) for part in (ours, plain))
            if not error <= max(ERROR_FACTOR * own_error, least * (ERROR_FACTOR if truth.dim() == 1 else 1)):
                case = "with dropout" if dropout else f"over {batch.tokens} tokens"
                return f"{case}, its attention's {name} differs from the reference by {error:.2%}"
        return None
