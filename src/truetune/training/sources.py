"""A data set, or a stream, as a source of steps."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from truetune.core.step import StepBatch
from truetune.core.tree import Examples
from truetune.data.order import StepPlan
from truetune.data.stamps import FileStamps
from truetune.data.stream import Example, Stream
from truetune.errors import InputError
from truetune.runs.folder import SKIPPED, RunFolder
from truetune.runs.setup import RunSetup


class BadStream(InputError):
    """Every rank meets this fault at the same step, so a checkpoint can still be saved."""


@dataclass(frozen=True)
class DatasetSteps:
    """A step's examples follow from its number, so the only state is that of files which are read as it goes."""

    name: str
    examples: Examples
    plan: StepPlan
    stamps: FileStamps = field(default_factory=FileStamps)
    prefetches = True

    def step(self, number: int) -> StepBatch:
        return StepBatch(self.examples, self.plan.examples(number), self.name)

    def distinct_steps(self) -> list[StepBatch]:
        """The steps, until their examples begin to repeat."""
        return [StepBatch(self.examples, indices, self.name) for indices in self.plan.groups()]

    def state(self, done: int) -> dict[str, Any]:
        return {"stamps": self.stamps.stored} if self.stamps.stored else {}

    def restore(self, done: int, state: dict[str, Any]) -> None:
        self.stamps.check(state.get("stamps", ()))


class StreamSteps:
    """Every rank reads the whole stream, and so makes the same steps."""

    prefetches = True

    def __init__(self, stream: Stream, examples: int, tokens: int, skipped: Callable[[dict[str, Any]], None]) -> None:
        """A step has up to `tokens` tokens, or if that is 0, `examples` examples. `skipped` gets malformed rows."""
        self._stream, self._examples, self._tokens, self._skipped = stream, examples, tokens, skipped
        self._states = {0: stream.state()}
        self._fault: InputError | None = None

    def step(self, number: int) -> StepBatch | None:
        taken: list[Example] = []
        room, metrics = self._tokens or self._examples, {}
        while example := self._peek():
            if (room := room - (example.tree.size if self._tokens else 1)) < 0 and taken:
                break
            self._stream.take()
            taken.append(example)
            metrics = self._stream.metrics()
            if room <= 0:
                break
        self._states = {done: self._states[done] for done in self._states if done >= number - 2}
        self._states[number], last = self._stream.state(), False
        with suppress(BadStream):  # it is the next step's
            last = self._peek() is None
        for row in self._stream.newly_skipped():
            self._skipped(row)
        if not taken:
            return None
        trees, origins, rows = zip(*taken, strict=True)
        return StepBatch.of(trees, origins, labels=rows, metrics=metrics, last=last)

    def _peek(self) -> Example | None:
        if self._fault is None:
            try:
                return self._stream.peek()
            except InputError as error:
                self._fault = error
        raise BadStream(str(self._fault))

    def distinct_steps(self) -> list[StepBatch]:
        """None is known beforehand."""
        return []

    def state(self, done: int) -> dict[str, Any]:
        return self._states[done]

    def restore(self, done: int, state: dict[str, Any]) -> None:
        self._stream.restore(state)
        self._states = {done: state}


def training_steps(setup: RunSetup, writes: bool) -> DatasetSteps | StreamSteps:
    if setup.data.stream is None:
        return DatasetSteps("train", setup.data.train, setup.plan, setup.data.stamps)
    folder = RunFolder(str(setup.settings.output_dir))

    def skipped(row: dict[str, Any]) -> None:
        if writes:
            folder.append(SKIPPED, row)

    return StreamSteps(setup.data.stream, setup.plan.batch_size, setup.settings.batch_tokens or 0, skipped)


def held_out_steps(setup: RunSetup) -> list[DatasetSteps]:
    """Return the sets that a run is evaluated on, each named with the prefix of its metrics."""
    data = setup.data
    sets: dict[str, Examples | None] = {}
    if data.named_eval:  # their sums make up the whole set's, so nothing is computed twice
        sets = {f"eval_{name}" if name else "eval": part for name, part in data.named_eval.items()}
    elif data.eval is None and not setup.plan.total_steps:
        sets["eval"] = data.train
    else:
        sets["eval"] = data.eval
    sets["test"] = data.test
    return [DatasetSteps(name, examples, setup.eval_plan(len(examples))) for name, examples in sets.items() if examples]
