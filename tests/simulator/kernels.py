"""The kernels that only a GPU has, with the demands that the real ones make of their inputs."""

import functools
import os
import threading
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulator import graphs

_native = torch.ops.simulator
_aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_HALF = (torch.float16, torch.bfloat16)
# One kernel each on a GPU. A CPU build would break them into several, or into some that it lacks.
_WHOLE = (
    *("aten::logsumexp", "aten::logsumexp.out", "aten::convolution", "aten::convolution_backward"),
    *("bitsandbytes::quantize_4bit", "bitsandbytes::dequantize_4bit"),
    *("bitsandbytes::quantize_blockwise", "bitsandbytes::dequantize_blockwise"),
    *("bitsandbytes::int8_vectorwise_quant", "bitsandbytes::int8_vectorwise_dequant"),
)
_LARGE = torch.empty(1 << 30, device="meta")
_interpreter_lock = threading.Lock()


def install():
    _interpret_triton()
    with mock.patch("torch.compile", lambda function=None, **options: function):  # it would compile for each shape
        from truetune.model.quantization import import_bitsandbytes

        import_bitsandbytes()  # before there is a GPU, so that it takes its portable kernels
    on_lists = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")]
    for name in (*_WHOLE, *on_lists):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            _native.run_whole(name)

    _library.impl("mm.dtype", _product_in, "CUDA")
    _library.impl("histc", _histogram, "CUDA")
    _library.impl("_grouped_mm", _grouped_product, "CUDA")
    for name in "_softmax", "_log_softmax":
        backward = f"{name}_backward_data"
        _library.impl(name, functools.partial(_softmax, getattr(_aten, name)), "CUDA")
        _library.impl(backward, functools.partial(_softmax_backward, getattr(_aten, backward)), "CUDA")
    _library.impl("_flash_attention_forward", _flash_forward, "CUDA")
    _library.impl("_flash_attention_backward", _flash_backward, "CUDA")
    _library.impl("_efficient_attention_forward", _efficient_forward, "CUDA")
    _library.impl("_efficient_attention_backward", _efficient_backward, "CUDA")
    for key in "CUDA", "AutogradCUDA":
        _library.impl("scaled_dot_product_attention", _dense_attention, key)


def host(tensor):
    """Return the same memory as a tensor of the CPU's, on which nothing is counted."""
    return _native.on_host(tensor.detach())


def _launch(name, *tensors):
    """Count a kernel, and return whether it is to be computed."""
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got one on the CPU")
    _native.count(f"operation {name}", 1)
    return not any(map(_native.is_left_out, tensors))


def _computes():
    """With no arithmetic, the few small tensors are zeros too, and the interpreter would take minutes over them."""
    return not _native.is_left_out(_LARGE)


def _generation():
    return torch.cuda.get_device_capability()[0]


# Triton


def _interpret_triton():
    """Triton's interpreter runs each kernel, while the code that launches it sees a compiler."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton
        import triton.language
        from triton.runtime import interpreter

    class Kernel(interpreter.InterpretedFunction):
        def run(self, *arguments, **options):
            with _disable_current_modes():
                tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
                if _launch(f"triton {self.fn.__name__}", *tensors) and _computes():
                    work = functools.partial(_interpret, super().run, arguments, options)
                    work()
                    graphs.record(work)

    def jit(function=None, **options):
        return Kernel if function is None else Kernel(function)

    def patch_language_for_good(function):
        """The interpreter rewrites `triton.language` around every call, which is most of its time."""
        if function.__module__ not in patched:
            patch_language(function)
            patched.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    patched = set()
    patch_language = interpreter._patch_lang
    interpreter._patch_lang = patch_language_for_good
    _remember_types(triton.language.core, interpreter)
    triton.jit = jit
    triton.runtime.driver.set_active(mock.Mock())  # the real one builds a launcher against CUDA's library
    triton.knobs.runtime.interpret = False


def _remember_types(language, interpreter):
    """Half of the interpreter's time goes on working out the same few types again, for every value."""
    new_type, new_tensor, numpy_type = language.block_type.__init__, language.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_types = {}, {}, {}

    def known_type(self, element_ty, shape):
        key = (element_ty.name, *map(int, shape))
        if key not in types:
            new_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def known_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    language.block_type.__init__ = known_type
    language.tensor.__init__ = known_tensor
    interpreter._get_np_dtype = known_numpy_type


def _interpret(run, arguments, options):
    """NumPy has no bf16, so such tensors are widened for the kernel, and rounded after it."""
    from triton import knobs

    widened = {}

    def on_host(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensor = host(value)
        if tensor.dtype != torch.bfloat16:
            return tensor
        whole = tensor.as_strided([tensor.untyped_storage().nbytes() // 2], [1], 0)
        _, wide = widened.setdefault(whole.data_ptr(), (whole, whole.float()))
        return wide.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    with _interpreter_lock, knobs.runtime.scope():
        knobs.runtime.interpret = True
        run(*map(on_host, arguments), **options)
    for whole, wide in widened.values():
        whole.copy_(wide)


# Products, counts and softmax


def _product_in(left, right, dtype):
    assert left.dtype == right.dtype and left.shape[1] == right.shape[0]
    result = left.new_empty(len(left), right.shape[1], dtype=dtype)
    if _launch("aten::mm", left, right):
        host(result).copy_(host(left).float() @ host(right).float())
    return result


def _grouped_product(left, right, offs=None, bias=None, out_dtype=None):
    """torch has a kernel for bf16 on Hopper. Otherwise it reads the offsets, and makes a product for each group."""
    assert _generation() >= 8 and left.dtype == right.dtype and offs.dtype == torch.int32
    shape = _aten._grouped_mm(left.to("meta", torch.bfloat16), right.to("meta", torch.bfloat16), offs.to("meta"))
    result = left.new_empty_strided(shape.shape, shape.stride())
    if _generation() < 9 or left.dtype != torch.bfloat16:
        _native.wait_for_device()
        _native.count("operation aten::mm", len(offs))
    if _launch("aten::_grouped_mm", left, right, offs):
        host(result).copy_(_aten._grouped_mm(host(left), host(right), host(offs)))
    return result


def _histogram(values, bins=100, min=0, max=0):
    """The CPU's kernel takes no integers."""
    result = values.new_empty(bins)
    if _launch("aten::histc", values):
        host(result).copy_(host(values).double().histc(bins, min, max))
    return result


def _softmax(operator, values, dim, half_to_float):
    """The CPU's kernel cannot widen its result."""
    result = values.new_empty(values.shape, dtype=torch.float32 if half_to_float else values.dtype)
    if _launch(operator.default.name(), values):
        host(result).copy_(operator(host(values).to(result.dtype), dim, False))
    return result


def _softmax_backward(operator, upstream, output, dim, input_dtype):
    result = output.new_empty(output.shape, dtype=input_dtype)
    if _launch(operator.default.name(), upstream, output):
        host(result).copy_(operator(host(upstream), host(output), dim, output.dtype))
    return result


# Attention


def _dense_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """A fused kernel holds no scores. The CPU's has the same property, and stands in for them."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    is_fused = query.dim() == 4 and query.shape[-1] == value.shape[-1] and not dropout_p
    if is_fused and torch.backends.cuda.flash_sdp_enabled() and not (attn_mask is not None and attn_mask.requires_grad):
        fused = _aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    plain = _aten._scaled_dot_product_attention_math
    return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


class _Sequences:
    """Causal attention over `[tokens, heads, size]`, with each sequence's queries as the last of its keys."""

    def __init__(self, query, key, value, bounds, scale, window=None, used_keys=None, causal=True):
        query_starts, key_starts, most_queries, most_keys = bounds
        assert query.dtype == key.dtype == value.dtype and query_starts.dtype == key_starts.dtype == torch.int32
        assert all(part.stride(-1) == 1 and part.shape[-1] % 4 == 0 for part in (query, key, value))
        self.inputs = (query, key, value)
        self.computes = _launch("attention", query, key, value, query_starts, key_starts)
        self.causal = causal
        self.scale = scale or query.shape[-1] ** -0.5
        self.window = window if window is not None and window >= 0 else len(key)
        self.queries = [slice(*ends) for ends in pairwise(host(query_starts).tolist())]
        self.keys = [slice(*ends) for ends in pairwise(host(key_starts).tolist())]
        if used_keys is not None:
            counts = host(used_keys).tolist()
            self.keys = [slice(keys.start, keys.start + count) for keys, count in zip(self.keys, counts, strict=True)]
        assert all(rows.stop - rows.start <= most_queries and rows.stop <= len(query) for rows in self.queries)
        assert all(rows.stop - rows.start <= most_keys and rows.stop <= len(key) for rows in self.keys)

    def forward(self):
        query = self.inputs[0]
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
        for queries, _, _, _, value, scores in self._each():
            host(output)[queries] = (scores.softmax(-1).nan_to_num() @ value).transpose(0, 1)
            host(log_sums)[:, queries] = scores.logsumexp(-1)
        return output, log_sums

    def backward(self, upstream):
        gradients = [part.new_empty(part.shape) for part in self.inputs]
        by_query, by_key, by_value = map(host, gradients)
        for queries, keys, query, key, value, scores in self._each():
            weights = scores.softmax(-1).nan_to_num()
            by_output = host(upstream)[queries].float().transpose(0, 1)
            by_weights = by_output @ value.mT
            by_scores = weights * (by_weights - (by_weights * weights).sum(-1, keepdim=True)) * self.scale
            by_query[queries] = (by_scores @ key).transpose(0, 1)
            for total, by_head in (by_key, by_scores.mT @ query), (by_value, weights.mT @ by_output):
                total[keys] = by_head.unflatten(0, (total.shape[1], -1)).sum(1).transpose(0, 1)
        return gradients

    def _each(self):
        """Yield each sequence's rows, its inputs as `[heads, tokens, size]`, and its masked scores."""
        if not self.computes:
            return
        query, key, value = (host(part).float().transpose(0, 1) for part in self.inputs)
        key, value = (part.repeat_interleave(len(query) // len(key), 0) for part in (key, value))
        for queries, keys in zip(self.queries, self.keys, strict=True):
            scores = query[:, queries] @ key[:, keys].mT * self.scale
            _, rows, columns = scores.shape
            behind = torch.arange(columns - rows, columns)[:, None] - torch.arange(columns)
            hidden = ((behind < 0) & self.causal) | (behind > self.window)
            scores = scores.masked_fill(hidden, -torch.inf)
            yield queries, keys, query[:, queries], key[:, keys], value[:, keys], scores


def _flash_forward(query, key, value, *arguments, scale=None, window_size_left=None, seqused_k=None, **options):
    if _generation() < 8 or query.dtype not in _HALF or query.shape[-1] > 256 or query.shape[-1] % 8:
        raise RuntimeError("FlashAttention takes Ampere or later, 16 bits, and heads of up to 256 in multiples of 8")
    *bounds, dropout, is_causal, _ = arguments
    right = options.get("window_size_right")
    assert not dropout and right in (None, -1, 0)
    results = _Sequences(
        query, key, value, bounds, scale, window_size_left, seqused_k, is_causal or right == 0
    ).forward()
    return *results, *(query.new_empty(0) for _ in range(3))


def _flash_backward(upstream, query, key, value, output, sums, *arguments, scale=None, window_size_left=None, **_):
    # The real kernel sums the queries' gradient in fp32, and has those of keys and values for every query head.
    scratch = [query.new_empty(query.shape, dtype=torch.float32)]
    if key.shape[1] != query.shape[1]:
        scratch.append(query.new_empty(2, len(key), *query.shape[1:]))
    return tuple(_Sequences(query, key, value, arguments[:4], scale, window_size_left).backward(upstream))


def _efficient_forward(query, key, value, bias, *arguments, scale=None, **_):
    assert bias is None and query.shape[2] == key.shape[2], "it takes no grouped heads"
    assert _generation() >= 8 or query.dtype != torch.bfloat16
    bounds = arguments[:4]
    output, sums = _Sequences(query[0], key[0], value[0], bounds, scale).forward()
    return output[None], sums, query.new_empty(0), query.new_empty(0), *bounds[2:]


def _efficient_backward(upstream, query, key, value, bias, output, *arguments, scale=None, **_):
    gradients = _Sequences(query[0], key[0], value[0], arguments[:4], scale).backward(upstream[0])
    return *(gradient[None] for gradient in gradients), None
