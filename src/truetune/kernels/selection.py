"""Which fast paths a device offers."""

from truetune.kernels import compiled, cpu, cuda
from truetune.kernels.fast_path import FastPath
from truetune.model.scorer import Scorer
from truetune.settings import Settings


def fast_paths_for(scorer: Scorer, settings: Settings) -> list[FastPath]:
    """Other devices, such as Apple's MPS, take the portable path."""
    tuned = {"cpu": cpu.fast_paths, "cuda": cuda.fast_paths}.get(scorer.device.type)
    paths = tuned(scorer) if tuned and settings.fast_paths else []
    return [*paths, FastPath("compiled blocks", compiled.compile_blocks)] if settings.compile else paths
