"""Which fast paths a device offers."""

from truetune.kernels import compiled, cpu, cuda, tf32, token_rows
from truetune.kernels.config import KernelConfig
from truetune.kernels.fast_path import FastPath
from truetune.model.experts.routed import has_stacked_adapter, route_tokens
from truetune.model.scorer import Scorer
from truetune.notices import notice


def fast_paths_for(scorer: Scorer, config: KernelConfig) -> list[FastPath]:
    """List the paths to try, in the order in which they are applied."""
    paths = []
    if config.tf32 and scorer.device.type == "cuda":
        paths.append(tf32.FAST_PATH)
    if config.fast_paths:
        paths += token_rows.fast_paths(scorer)
        paths += _device_paths(scorer)
        if any(has_stacked_adapter(module) for module in scorer.modules()):
            paths.append(FastPath("LoRA on routed tokens", lambda scorer: route_tokens(scorer.model)))
    if config.compile and _can_compile(scorer):
        paths.append(compiled.FAST_PATH)
    return [path for path in paths if path.name not in config.rejected]


def _can_compile(scorer: Scorer) -> bool:
    """On a GPU, the compiler writes Triton kernels."""
    reason = cuda.why_no_triton() if scorer.device.type == "cuda" else None
    if reason is not None:
        notice("compile_failed", f"The model is not compiled: {reason}.", settings=["compile"])
    return reason is None


def _device_paths(scorer: Scorer) -> list[FastPath]:
    if scorer.device.type == "cpu":
        return cpu.fast_paths(scorer)
    if scorer.device.type == "cuda":
        return cuda.fast_paths(scorer)
    return []  # other devices, such as Apple's MPS, take the portable code
