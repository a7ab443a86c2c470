"""Tuned replacements for plain code. The start-up check tries each against its twin before a run relies on it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer

Undo = Callable[[], None]


class FastPath(NamedTuple):
    name: str
    apply: Callable[["Scorer"], Undo]


def fast_paths_for(scorer: "Scorer") -> list[FastPath]:
    if scorer.device.type == "cpu":
        from truetune.model import cpu

        return getattr(cpu, "fast_paths", lambda _: [])(scorer)
    return []
