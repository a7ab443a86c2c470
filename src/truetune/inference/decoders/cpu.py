"""Decoding on the native CPU kernels."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.compat import has_forward_hooks
from truetune.inference.decoders.attention import Rows, gathered_attention
from truetune.inference.decoders.kv_cache import KVCache, Place
from truetune.inference.decoders.passes import DecoderPasses, Step
from truetune.kernels.cpu import native
from truetune.kernels.cpu.native import Matrix
from truetune.kernels.cpu.projection import dense, supported
from truetune.kernels.matching import Projection, activation_curve, read_inner
from truetune.model.layers.attention import AttentionCall

_LARGEST_HEAD = 512  # as in decode.c
_LLAMA_LIKE = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model", "SmolLM3Model")


def native_decoding(
    query: Tensor, key: Tensor, value: Tensor, cache: KVCache, layer: int, rows: Rows, call: AttentionCall
) -> Tensor:
    """Attend from each row's new token to the cache, in plain code where the kernel cannot."""
    if not (all(map(native.supports, (query, key, value))) and _takes(cache, layer)):
        return gathered_attention(query, key, value, cache, layer, rows, call)
    by_row = [native.rows(x[0].transpose(0, 1).flatten(1)) for x in (query, key, value)]
    out = query.new_empty(query.shape[2], query.shape[1] * value.shape[3])
    native.call("decode_attention", out, *by_row, *_attention_arguments(cache, layer, rows.places, call))
    return out.view(1, len(out), query.shape[1], -1)


def _takes(cache: KVCache, layer: int) -> bool:
    return all(native.supports(x) and x.shape[2] <= _LARGEST_HEAD for x in (cache.keys[layer], cache.values[layer]))


def _attention_arguments(cache: KVCache, layer: int, places: Tensor, call: AttentionCall) -> tuple[Any, ...]:
    if call.sinks is None:
        sinks = None
    else:
        sinks = call.sinks.detach().float().contiguous()
    options = float(call.scale), float(call.softcap or 0), int(call.window or 0), int(call.chunk or 0)
    return cache.keys[layer].flatten(0, 1), cache.values[layer].flatten(0, 1), places, sinks, *options


def fused_step(passes: DecoderPasses, cache: KVCache, max_rows: int) -> Step:
    """Return a `FusedStep` where the model, as it is just now, allows it."""
    try:
        return FusedStep(passes.model, cache, max_rows)
    except NotImplementedError:
        return passes.eager_step(cache, max_rows)


class FusedStep:
    """A Llama's whole step as a list of kernel calls, made once. They read the weights in place, and work in fp32.

    The model's modules would spend as long in Python as the kernels take for a few rows.
    """

    def __init__(self, model: PreTrainedModel, cache: KVCache, max_rows: int) -> None:
        stack = model.get_decoder()
        layers = cache.layers
        if type(stack).__name__ not in _LLAMA_LIKE or len(stack.layers) != len(layers):
            raise NotImplementedError
        if any(has_forward_hooks(module) for module in stack.modules()):
            raise NotImplementedError
        self._stack = stack
        self._head = model.get_output_embeddings()
        self._cache = cache
        self._max_rows = max_rows
        self._calls: list[Callable[[], object]] = []
        self._kept: list[Any] = []  # what the calls point to
        self._buffers: dict[tuple[str, int], Tensor] = {}
        self._views: dict[tuple[str, int, int], Matrix] = {}
        self._places = torch.zeros(max_rows, len(Place._fields), dtype=torch.int64)
        self._width = len(stack.norm.weight)
        self._head_size = layers[0].key_size
        residual = self._view("residual", self._width)
        normed = self._view("normed", self._width)
        for number, block in enumerate(stack.layers):
            self._norm(normed, residual, block.input_layernorm)
            self._attention(block.self_attn, number, normed)
            self._norm(normed, residual, block.post_attention_layernorm)
            gate = self._project("gate", normed, block.mlp.gate_proj)
            up = self._project("up", normed, block.mlp.up_proj)
            curve = activation_curve(block.mlp.act_fn)
            if curve is None:
                raise NotImplementedError
            self._add("activate", gate, gate, up, *curve)
            self._project("residual", gate, block.mlp.down_proj)
        self._norm(normed, residual, stack.norm)
        self._vocabulary = 0  # where the head is left to its own module
        if supported(read_inner(self._head)):
            self._vocabulary = self._project("logits", normed, self._head).columns

    def __call__(self, places: Sequence[Place]) -> Tensor:
        count = len(places)
        rows = self._places[:count].copy_(torch.from_numpy(np.array(places, dtype=np.int64)))
        embedded = self._stack.embed_tokens(rows[:, 0])
        residual = self._buffers["residual", self._width][:count].copy_(embedded)
        for name, values in zip(("cos", "sin"), self._stack.rotary_emb(residual, rows[None, :, 1]), strict=True):
            self._buffers[name, self._head_size][:count] = values[0]
        for (_, _, parts), view in self._views.items():
            view.rows = count * parts
        for call in self._calls:
            call()
        if self._vocabulary:
            return self._buffers["logits", self._vocabulary][:count]
        logits: Tensor = self._head(self._buffers["normed", self._width][:count].to(embedded.dtype))
        return logits

    def _attention(self, module: Any, number: int, x: Matrix) -> None:
        layer = self._cache.layers[number]
        if not _takes(self._cache, number) or layer.key_size != self._head_size:
            raise NotImplementedError
        query, key, value = (self._project(name, x, getattr(module, f"{name}_proj")) for name in "qkv")
        angles = self._view("cos", layer.key_size), self._view("sin", layer.key_size)
        for name, part, heads in (("q", query, layer.heads), ("k", key, layer.key_heads)):
            norm = getattr(module, f"{name}_norm", None)
            if norm:
                by_head = self._view(name, part.columns, heads)
                self._norm(by_head, by_head, norm)
            if getattr(module, "use_rope", True):
                self._add("rotate", part, part, *angles, False)
        out = self._view("attended", layer.heads * layer.value_size)
        arguments = _attention_arguments(self._cache, number, self._places, layer.call)
        self._add("decode_attention", out, query, key, value, *arguments)
        self._project("residual", out, module.o_proj)

    def _norm(self, out: Matrix, x: Matrix, module: Any) -> None:
        if not native.supports(module.weight):
            raise NotImplementedError
        statistics = self._view("statistics", 2 * self._cache.layers[0].heads, self._cache.layers[0].heads)
        self._add("norm", out, statistics, x, module.weight, None, float(module.variance_epsilon), False)

    def _project(self, name: str, x: Matrix, module: nn.Module) -> Matrix:
        """Add a linear layer that writes the buffer of that name, or adds to the residual."""
        layer = read_inner(module)
        if not supported(layer) or layer.transposed:
            raise NotImplementedError
        narrow = None
        if layer.lora_a is not None:
            narrow = self._view("narrow", len(layer.lora_a))
            self._add("thin_product", narrow, x, layer.lora_a, None, None, None, float(layer.scale), False)
        out = self._view(name, (layer.weight if layer.quant_state is None else layer.quant_state).shape[0])
        rest = layer.bias, narrow, layer.lora_b, 1.0, name == "residual"
        if layer.quant_state is None:
            self._add("thin_product", out, x, layer.weight, *rest)
        else:
            self._calls.append(partial(_quantized_product, out, x, layer, rest))
        return out

    def _view(self, name: str, width: int, parts: int = 1) -> Matrix:
        """Return a buffer, with each row cut in `parts`. All its calls share this object, whose rows each step sets."""
        if (name, width) not in self._buffers:
            self._buffers[name, width] = torch.empty(self._max_rows, width, dtype=torch.float32)
        view = native.matrix(self._buffers[name, width].view(-1, width // parts))
        return self._views.setdefault((name, width, parts), view)

    def _add(self, kernel: str, *arguments: object) -> None:
        self._kept.append(arguments)
        self._calls.append(partial(getattr(native.library(), kernel), *map(_converted, arguments)))


def _quantized_product(out: Matrix, x: Matrix, layer: Projection, rest: tuple[object, ...]) -> None:
    native.call("thin_product", out, x, dense(layer, torch.float32), *rest)


def _converted(value: object) -> object:
    if isinstance(value, Tensor) and value.is_floating_point():
        return native.matrix(torch.atleast_2d(value))
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return Matrix() if value is None else value
