"""Tuned replacements for plain code. The start-up check tries each against its reference before a run relies on it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from truetune.model.scorer import Scorer

Undo = Callable[[], None]


class FastPath(NamedTuple):
    name: str
    apply: Callable[["Scorer"], Undo]


def assign(owner: object, name: str, value: Any) -> Undo:
    before = getattr(owner, name)
    setattr(owner, name, value)
    return lambda: setattr(owner, name, before)
