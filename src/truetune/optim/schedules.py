"""The learning rate as a function of the step, so that a resumed run has no scheduler state to restore."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from truetune.console import notice
from truetune.errors import InputError

_POLYNOMIAL_END = 1e-7  # Hugging Face's `lr_end`
_INVERSE_SQRT_TIMESCALE = 10_000  # Hugging Face's, when there is no warm-up
_EXPONENTIAL_END = 0.01  # an exponential never gets to 0

Factor = Callable[[int], float]


@dataclass(frozen=True)
class ScheduleConfig:
    lr_scheduler_type: str = "linear"
    learning_rate: float = 0.0
    warmup_steps: float = 0  # a whole number by now
    min_lr_ratio: float = 0.0
    decay_steps: float = 0.2


def learning_rate_schedule(config: ScheduleConfig, total_steps: int) -> Callable[[int], float]:
    """The learning rate of each step, counted from 1. As in `transformers.Trainer`, a warm-up starts at 0."""
    name, peak = config.lr_scheduler_type, config.learning_rate
    warmup = int(config.warmup_steps)
    _say_what_is_ignored(config, warmup, total_steps)
    if name == "constant":
        return lambda step: peak
    decay = _decay(config, warmup, total_steps)
    start = config.min_lr_ratio if name == "warmup_stable_decay" else 0.0

    def learning_rate(step: int) -> float:
        done = step - 1
        return peak * (start + (1 - start) * done / warmup if done < warmup else decay(done - warmup))

    return learning_rate


def _decay(config: ScheduleConfig, warmup: int, total_steps: int) -> Factor:
    """The share of the peak, by steps since the warm-up ended."""
    name, floor = config.lr_scheduler_type, config.min_lr_ratio
    length = max(1, total_steps - warmup)
    if name == "constant_with_warmup":
        return lambda done: 1.0
    if name == "inverse_sqrt":
        timescale = warmup or _INVERSE_SQRT_TIMESCALE
        return lambda done: max(floor, math.sqrt(timescale / (done + timescale)))
    if name == "exponential":
        return lambda done: (floor or _EXPONENTIAL_END) ** min(1.0, done / length)
    if name == "warmup_stable_decay":
        falling = _falling_steps(config, warmup, total_steps)
        return lambda done: floor + (1 - floor) * _cosine(max(0, done - length + falling) / max(1, falling))
    if name == "polynomial" and not floor and config.learning_rate:
        floor = min(1.0, _POLYNOMIAL_END / config.learning_rate)
    if name in ("linear", "polynomial"):
        return lambda done: floor + (1 - floor) * max(0.0, 1 - done / length)
    return lambda done: floor + (1 - floor) * _cosine(done / length)


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * min(1.0, progress)))


def _falling_steps(config: ScheduleConfig, warmup: int, total_steps: int) -> int:
    given, room = config.decay_steps, max(0, total_steps - warmup)
    steps = int(given) if given >= 1 else math.ceil(round(given * total_steps, 6))
    if steps > room > 0 and config.decay_steps != ScheduleConfig.decay_steps:
        raise InputError(
            f"warmup_steps ({warmup}) and decay_steps ({steps}) do not fit in the run's {total_steps} steps. "
            "Lower one of them."
        )
    return min(steps, room)


def _say_what_is_ignored(config: ScheduleConfig, warmup: int, total_steps: int) -> None:
    name = config.lr_scheduler_type
    if name == "constant" and warmup:
        notice("lr_scheduler_type constant has no warm-up, so warmup_steps is ignored. Use constant_with_warmup.")
    elif warmup >= total_steps > 0:
        notice(f"The learning rate never gets to its peak: the run has {total_steps} steps, and the warm-up {warmup}.")
    if name.startswith("constant") and config.min_lr_ratio:
        notice(f"min_lr_ratio is ignored: lr_scheduler_type {name} does not decay.")
    if name != "warmup_stable_decay" and config.decay_steps != ScheduleConfig.decay_steps:
        notice(f"decay_steps is ignored: it belongs to lr_scheduler_type warmup_stable_decay, not {name}.")
    if name == "cosine_with_restarts":
        notice("cosine_with_restarts runs one cycle, as in Hugging Face by default, so it equals cosine.")
    if name == "exponential" and not config.min_lr_ratio:
        notice(f"The exponential schedule ends at {_EXPONENTIAL_END:.0%} of the peak. min_lr_ratio sets another end.")
