"""What a Python caller gives a run besides settings. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from truetune.objectives.custom import CustomLoss

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class Hooks:
    loss: CustomLoss | None = None
    callbacks: Sequence[Callback] = ()
    model: Any = None  # loaded already
    notices: Sequence[str] = ()  # given while the settings were read


def asks_to_stop(callbacks: Sequence[Callback], line: dict[str, Any]) -> bool:
    """All are called. Only a boolean counts, since a callback may end in a call that returns a count."""
    answers = [callback(dict(line)) for callback in callbacks]
    return any(answer is True or ("bool" in str(getattr(answer, "dtype", "")) and answer) for answer in answers)
