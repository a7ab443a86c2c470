"""Compiles the Triton kernels for three GPUs, which need not be here, as launches with real models' shapes ask.

    TRITON_INTERPRET=0 python -m tests.helpers.triton_builds [--all]

Each kernel is built for each GPU. Without `--all`, the GPUs divide a kernel's variants between them.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from truetune.kernels.cuda import experts, feed_forward, head, norms, projection, rotary
from truetune.kernels.fast_path import forget_failures
from truetune.kernels.matching import Norm
from truetune.model.layers.heads import LogitTransform

CAPABILITIES = 75, 80, 90


def launch_everything(dtype, tokens, chosen):
    def half(*shape):
        return torch.empty(tokens, *shape, dtype=dtype)

    rms, layer = Norm(1e-5), Norm(1e-5, centred=True)
    for x, norm, trained in chosen((half(128), rms, True), (half(768).float(), layer, True), (half(4096), rms, False)):
        weight, update = x[0].clone(), x.to(dtype)
        norms.norm_forward(x, update, weight, weight if norm.centred else None, norm, dtype)
        norms.norm_backward(update, x, x, weight, norm, trained)
    for turned, interleaved, backward in chosen((96, False, True), (64, True, True), (128, False, False)):
        rotary.rotated(half(32, 128)[None], half(turned)[None], half(turned)[None], interleaved, backward)
    for arguments in chosen(
        (half(3072), [half(3072)], "gelu_tanh", False, None),
        (None, [half(16384)], "gelu", True, half(8192)),
        (half(14336), [half(14336), half(14336)], "silu", False, half(14336)),
    ):
        feed_forward.activate(*arguments)
    for width, vocabulary, cap in chosen((50304, 50257, None), (256000, 256000, 30.0), (128256, 128256, None)):
        head.softmax(half(width), torch.arange(tokens), LogitTransform(1.0, cap), vocabulary, True)
    codes, floats = torch.empty(256, dtype=torch.uint8), torch.empty(256)
    inner = SimpleNamespace(code=floats, absmax=floats, blocksize=256)
    for scales in chosen(codes, floats, codes):
        state = {"shape": (tokens, 64), "blocksize": 64, "code": floats, "absmax": scales, "offset": floats[0]}
        projection.dequantize(codes, SimpleNamespace(nested=scales is codes, state2=inner, **state), dtype)

    ends = torch.zeros(128, dtype=torch.int32)
    for inputs, outputs in chosen((2048, 16), (2048, 1536), (16, 768)):
        stack = torch.empty(128, outputs, inputs, dtype=dtype)
        experts.product(half(inputs), stack.mT, ends)
        experts.product(half(outputs), stack, ends)
        experts.weight_gradient(half(inputs), half(outputs), ends)


def build_for(capability, every_variant):
    target, builds = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)

    def build(kernel, grid):
        def without_running(*arguments, **constants):
            built = kernel.warmup(*arguments, grid=grid, **constants)
            builds[built.hash] = built.name, built.metadata.shared, len(built.asm["cubin"])

        return without_running

    def chosen(*variants):
        return variants if every_variant else [variants[CAPABILITIES.index(capability)]]

    triton.JITFunction.__getitem__ = build
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    launch_everything(dtype, 64, chosen)
    first = len(builds)
    launch_everything(dtype, 3, chosen)
    return {"builds": list(builds.values()), "rebuilt": len(builds) - first, "failures": forget_failures()}


if __name__ == "__main__":
    print(json.dumps({capability: build_for(capability, "--all" in sys.argv) for capability in CAPABILITIES}))
