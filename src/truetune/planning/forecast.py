"""A run on GPUs, on paper: a step's time and traffic, and the share of the run that saves and failures cost."""

import math
from collections import Counter
from dataclasses import dataclass

from truetune.config import RunConfig
from truetune.planning.estimate import Estimator
from truetune.planning.hardware import HOST_LINK, gibibytes
from truetune.planning.step_time import step_time, tokens_of_a_rank

# docs/memory.md states these assumptions.
_GPU_HOURS_A_FAILURE = 50_000
_STORAGE_BYTES_A_SECOND = 1e9  # of a machine
_RESTART_SECONDS = 300  # to notice a failure, meet again and check the kernels


@dataclass(frozen=True)
class Forecast:
    """What a run would take in time. It is an estimate from round figures, and leaves out sampling and evaluation.

    Attributes:
        step_seconds: A usual step.
        traffic_seconds: The part of it that goes on traffic, if none overlaps the arithmetic.
        traffic: The bytes that a GPU sends in a step: of "weights", "gradients" and "activations".
        checkpoint_bytes: The size of a checkpoint.
        host_bytes: The host memory in which a worker keeps its part of one, while that is written.
        lost_to_checkpoints: The share of the run's time that it waits for them.
        lost_to_failures: The share that goes on restarts, and on steps that are done again.
        seconds: The whole run, with both.
    """

    step_seconds: float
    traffic_seconds: float
    traffic: dict[str, int]
    checkpoint_bytes: int
    host_bytes: int
    lost_to_checkpoints: float
    lost_to_failures: float
    seconds: float

    def lines(self) -> list[tuple[str, str]]:
        """Return the labelled lines that `truetune plan` prints."""
        step = f"{_seconds(self.step_seconds)} a step, and {_duration(self.seconds)} in all"
        lines = [("time, on paper", f"{step}, without sampling or evaluation")]
        if self.host_bytes:
            lines.append(("host memory", f"{gibibytes(self.host_bytes)} a worker, for a checkpoint's copy"))
        if not self.traffic:
            return lines
        parts = ", ".join(f"{what} {size / 1e9:,.2f}" for what, size in self.traffic.items())
        sent = f"a GPU sends {sum(self.traffic.values()) / 1e9:,.2f} GB a step ({parts})"
        checkpoints = f"{self.lost_to_checkpoints:.1%} to checkpoints of {self.checkpoint_bytes / 1e9:,.1f} GB"
        return [
            *lines,
            ("traffic", f"{sent}, in {_seconds(self.traffic_seconds)}"),
            ("time lost", f"{checkpoints}, and {self.lost_to_failures:.1%} to failures"),
        ]


def make_forecast(run: Estimator, config: RunConfig, steps: int) -> Forecast:
    step = step_time(run, config, tokens_of_a_rank(run, config))
    traffic: Counter[str] = Counter()
    for exchange in step.exchanges:
        traffic[exchange.what] += int(exchange.sent)

    training = steps * step.seconds
    size = run.checkpoint_bytes(config)
    own_share = size // run.ranks  # ranks that hold the same tensors divide them too
    writing = size / (_STORAGE_BYTES_A_SECOND * math.ceil(run.ranks / run.machine_size))
    interval = min(config.output.steps_between_saves(step.seconds), steps) * step.seconds
    saving = 0.0
    if config.output.save_steps != 0 and interval:
        # A step waits for the copy to the host, and for the save before if that is still being written.
        saving = training / interval * (own_share / HOST_LINK + max(writing - interval, 0))

    failures = (training + saving) * run.ranks / (_GPU_HOURS_A_FAILURE * 3600)
    redone = interval / 2 + writing
    failing = failures * (redone + _RESTART_SECONDS + writing)  # a checkpoint is read as fast as it is written
    total = training + saving + failing
    return Forecast(
        step_seconds=step.seconds,
        traffic_seconds=step.traffic_seconds,
        traffic=dict(traffic),
        checkpoint_bytes=size,
        host_bytes=0 if config.output.save_steps == 0 else own_share,
        lost_to_checkpoints=saving / total,
        lost_to_failures=failing / total,
        seconds=total,
    )


def _duration(seconds: float) -> str:
    for unit, length in ("days", 86_400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return _seconds(seconds)


def _seconds(seconds: float) -> str:
    if seconds < 9.5:
        return f"{seconds:.2g} s"
    return f"{seconds:,.0f} s"
