"""Which fast paths a device offers."""

import sys
from dataclasses import dataclass

from truetune.kernels import compiled, cpu, cuda
from truetune.kernels.fast_path import FastPath
from truetune.model.experts.routed import has_stacked_adapter, route_tokens
from truetune.model.scorer import Scorer


@dataclass(frozen=True)
class KernelConfig:
    """The settings that the start-up check and the choice of kernels read."""

    model: str = "The model"
    trains: bool = True
    packing: bool = True
    fast_paths: bool = True
    compile: bool = False
    max_length: int = sys.maxsize
    router_aux_loss_coef: float | None = None  # None: the model's own


def fast_paths_for(scorer: Scorer, config: KernelConfig) -> list[FastPath]:
    """Other devices, such as Apple's MPS, take the portable path."""
    tuned = {"cpu": cpu.fast_paths, "cuda": cuda.fast_paths}.get(scorer.device.type)
    paths = tuned(scorer) if tuned and config.fast_paths else []
    if config.fast_paths and any(map(has_stacked_adapter, scorer.modules())):
        paths.append(FastPath("LoRA on routed tokens", lambda scorer: route_tokens(scorer.model)))
    return [*paths, FastPath("compiled blocks", compiled.compile_blocks)] if config.compile else paths
