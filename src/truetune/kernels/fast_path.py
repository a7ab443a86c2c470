"""Tuned replacements for plain code. The start-up check tries each against its twin before a run relies on it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from truetune.settings import Settings

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer

Undo = Callable[[], None]


class FastPath(NamedTuple):
    name: str
    apply: Callable[["Scorer"], Undo]


def fast_paths_for(scorer: "Scorer", settings: Settings) -> list[FastPath]:
    """Other devices, such as Apple's MPS, take the portable path."""
    from truetune.kernels import compiled, cpu, cuda

    tuned = {"cpu": cpu.fast_paths, "cuda": cuda.fast_paths}.get(scorer.device.type)
    paths = tuned(scorer) if tuned and settings.fast_paths else []
    return [*paths, FastPath("compiled blocks", compiled.compile_blocks)] if settings.compile else paths


def assign(owner: object, name: str, value: Any) -> Undo:
    before = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, before)
