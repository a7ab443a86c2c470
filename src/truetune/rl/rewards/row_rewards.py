"""Rewards that a file describes: OpenAI's graders, and a judge with a rubric. They read an answer's whole row."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import RowEncoder
from truetune.data.schemas.rows import Message
from truetune.errors import InputError

LogMetric = Callable[[str, float], None]
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Sample:
    """One answer, with the row that asked for it."""

    row: PromptRow
    last_turn: str  # with its reasoning
    tool_calls: tuple[Message, ...] = ()  # those that a rollout has read already

    def __deepcopy__(self, memo: object) -> "Sample":
        return self  # no code of the user's sees it


class RowReward(ABC):
    """A reward function that takes `samples` in place of TRL's lists.

    Attributes:
        name: What its metrics are called.
        digest: Changes with its file, so that a run does not resume under another reward.
    """

    name: str
    digest: str

    def prepare(self, rows: Sequence[PromptRow], encoder: RowEncoder) -> None:  # noqa: B027
        """Refuse rows that it could not score. No weights have loaded yet."""

    @abstractmethod
    def __call__(self, samples: list[Sample], log_metric: LogMetric) -> list[float | None]: ...


def read_reward_file(path: str) -> str:
    """Return the text of a grader's file or a rubric."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if len(raw) > _LARGEST_FILE:
            problem = "is over 1 MB"
        elif raw.strip():
            return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
        else:
            problem = "is empty"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text. Save it as UTF-8"
    raise InputError(f"reward_funcs: {path} {problem}.", settings=["reward_funcs"])
