"""A data set, or a stream, as a source of steps."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from truetune.core.step import SourceState, StepBatch
from truetune.core.tree import Examples
from truetune.data.order import StepPlan
from truetune.data.stamps import FileStamps
from truetune.data.stream import Example, Stream
from truetune.errors import InputError
from truetune.runs.folder import SKIPPED, RunFolder
from truetune.runs.setup import RunSetup


class BadStream(InputError):
    """Every rank meets this error at the same step, so a checkpoint can still be saved."""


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
        """Return the steps, until their examples begin to repeat."""
        return [StepBatch(self.examples, indices, self.name) for indices in self.plan.groups()]

    def state(self, done: int) -> SourceState:
        if not self.stamps.stored:
            return {}
        return {"stamps": self.stamps.stored}

    def restore(self, done: int, state: SourceState) -> None:
        self.stamps.check(state.get("stamps", ()))


class StreamSteps:
    """Every rank reads the whole stream, and so makes the same steps."""

    prefetches = True

    def __init__(self, stream: Stream, examples: int, tokens: int, skipped: Callable[[dict[str, Any]], None]) -> None:
        """A step has up to `tokens` tokens, or if that is 0, `examples` examples. `skipped` gets malformed rows."""
        self._stream = stream
        self._examples = examples
        self._tokens = tokens
        self._skipped = skipped
        self._states = {0: stream.state()}  # after each of the latest steps, since one may be made ahead
        self._error: InputError | None = None

    def step(self, number: int) -> StepBatch | None:
        taken, metrics = self._take_examples()
        self._states = {done: state for done, state in self._states.items() if done >= number - 2}
        self._states[number] = self._stream.state()
        last = False
        with suppress(BadStream):  # it is the next step's
            last = self._peek() is None
        for row in self._stream.newly_skipped():
            self._skipped(row)
        if not taken:
            return None
        trees, origins, rows = zip(*taken, strict=True)
        return StepBatch.of(trees, origins, labels=rows, metrics=metrics, last=last)

    def _take_examples(self) -> tuple[list[Example], dict[str, float]]:
        """Take as many as fit, and at least one. Returns them with the stream's metrics after the last."""
        taken: list[Example] = []
        metrics: dict[str, float] = {}
        room = self._tokens or self._examples
        while room > 0:
            example = self._peek()
            if example is None:
                break
            room -= example.tree.size if self._tokens else 1
            if room < 0 and taken:
                break
            self._stream.take()
            taken.append(example)
            metrics = self._stream.metrics()
        return taken, metrics

    def _peek(self) -> Example | None:
        if self._error is None:
            try:
                return self._stream.peek()
            except InputError as error:
                self._error = error
        raise BadStream.from_notice(self._error.notice)

    def distinct_steps(self) -> list[StepBatch]:
        """Return no steps, since none is known beforehand."""
        return []

    def state(self, done: int) -> SourceState:
        return self._states[done]

    def restore(self, done: int, state: SourceState) -> None:
        self._stream.restore(state)
        self._states = {done: state}


def training_steps(setup: RunSetup, writes: bool) -> DatasetSteps | StreamSteps:
    """Return the run's training rows as steps. The rank that `writes` lists the rows that a stream skips."""
    if setup.data.stream is None:
        return DatasetSteps("train", setup.data.train, setup.plan, setup.data.stamps)
    folder = RunFolder(str(setup.config.output.output_dir))

    def skipped(row: dict[str, Any]) -> None:
        if writes:
            folder.append(SKIPPED, row)

    return StreamSteps(setup.data.stream, setup.plan.batch_size, setup.config.training.batch_tokens or 0, skipped)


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
