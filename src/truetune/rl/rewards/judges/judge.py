"""Put questions to a judge. Each is asked once: replies that could be read are kept in the cache."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

from truetune.data.cache.eviction import JUDGE_REPLIES
from truetune.data.wording import quoted
from truetune.files import cache_dir
from truetune.notices import Tally, notice

Value = TypeVar("Value")


@dataclass(frozen=True)
class Question:
    """One request to a judge.

    Attributes:
        messages: The chat that it answers.
        schema: The JSON Schema of its reply.
        model: The model that a grader names. `judge_model` comes first.
        sampling: Fields of a chat completion, such as `temperature`. With none, the judge is greedy.
    """

    messages: list[dict[str, str]]
    schema: Mapping[str, object]
    model: str | None = None
    sampling: Mapping[str, object] = field(default_factory=dict)

    def with_format_stated(self) -> list[dict[str, str]]:
        """Return the messages for a judge that nothing holds to `schema`."""
        *earlier, last = self.messages
        wanted = f"Reply with one JSON object of this schema, and nothing else: {json.dumps(self.schema)}"
        if last["role"] != "user":
            return [*self.messages, {"role": "user", "content": wanted}]
        return [*earlier, {"role": "user", "content": f"{last['content']}\n\n{wanted}"}]


@dataclass(frozen=True)
class NoReply:
    """The judge did not answer one question, though it may answer others."""

    cause: str


class JudgeModel(ABC):
    """The model that judges: a local one, or one behind an endpoint."""

    title: str  # for a run's summary

    @property
    def parameters(self) -> int:
        """How many weights it holds in this process."""
        return 0

    @property
    def digest(self) -> str:
        """A digest of its weights, where those are known."""
        return ""

    @abstractmethod
    def identity(self, question: Question) -> str:
        """Return what tells this judge from any other, for the cache."""

    @abstractmethod
    def replies(self, questions: Sequence[Question]) -> Iterator[str | NoReply]:
        """Yield a reply to each question, in order."""


class Judge:
    """Asks a model, and counts what cannot be read."""

    def __init__(self, model: JudgeModel) -> None:
        self.model = model
        self._unread = Tally()
        self._own_keys: set[str] = set()

    def ask(self, questions: Sequence[Question], read: Callable[[str], Value | None]) -> list[Value | None]:
        """Return what `read` makes of each question's reply. That is None where there is nothing to read."""
        keys = [self._key(question) for question in questions]
        distinct = dict(zip(keys, questions, strict=True))
        values = {key: self._cached(key, read) for key in distinct}
        missing = [key for key, value in values.items() if value is None]
        cause = ""
        for key, reply in zip(missing, self.model.replies([distinct[key] for key in missing]), strict=True):
            if isinstance(reply, NoReply):
                cause = cause or reply.cause
                continue
            values[key] = read(reply)
            if values[key] is None:
                cause = cause or f"it replied {quoted(reply)}"
            else:
                self._keep(key, reply)
        found = [values[key] for key in keys]
        if self._unread.add(sum(value is None for value in found), among=len(found)):
            notice(
                "judge_unread",
                f"{self._unread.count:,} of the judge's {self._unread.total:,} replies so far cannot be read. Those "
                f"answers get no score, and count in no mean. In one case, {cause}.",
                settings=["judge_model"],
            )
        return found

    def _key(self, question: Question) -> str:
        request = json.dumps([self.model.identity(question), asdict(question)], sort_keys=True)
        return hashlib.sha256(request.encode()).hexdigest()

    def _cached(self, key: str, read: Callable[[str], Value | None]) -> Value | None:
        try:
            reply = str(json.loads(_file(key).read_bytes()))
        except (OSError, ValueError):  # half of a JSON string is never valid
            return None
        if key not in self._own_keys:
            text = "Some of the judge's replies are taken from the cache, since it has had the same questions before."
            notice("judge_cached", f"{text} If another model now has its name, run: truetune cache --clear")
        return read(reply)

    def _keep(self, key: str, reply: str) -> None:
        self._own_keys.add(key)
        file = _file(key)
        with suppress(OSError):  # it is only asked again
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(reply))


def _file(key: str) -> Path:
    return cache_dir() / JUDGE_REPLIES / key[:2] / key[2:]
