"""What a Python caller gives a run besides settings. Nothing here imports torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetune.notices import Notice
from truetune.objectives.custom import CustomLoss
from truetune.runs.folder import Line

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Callback = Callable[[Line], object]


@dataclass(frozen=True)
class Hooks:
    """The objects of one call, which no settings file can hold."""

    loss: CustomLoss | None = None
    callbacks: Sequence[Callback] = ()
    model: "PreTrainedModel | None" = None  # loaded already
    notices: Sequence[Notice] = ()  # given while the settings were read


def asks_to_stop(callbacks: Sequence[Callback], line: Line) -> bool:
    """Give the line to every callback, and return whether one asked to end the run."""
    answers = [callback(dict(line)) for callback in callbacks]
    return any(map(_is_true, answers))


def _is_true(answer: object) -> bool:
    """Only a boolean counts, NumPy's and torch's too, since a callback may end in a call that returns a count."""
    is_boolean = isinstance(answer, bool) or "bool" in str(getattr(answer, "dtype", ""))
    return is_boolean and bool(answer)
