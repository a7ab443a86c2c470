"""The learning rate as a function of the step, so that a resumed run has no scheduler state to restore."""

import math
from collections.abc import Callable

from truetune.console import notice
from truetune.errors import InputError
from truetune.settings import Settings

_POLYNOMIAL_END = 1e-7  # Hugging Face's `lr_end`
_INVERSE_SQRT_TIMESCALE = 10_000  # Hugging Face's, when there is no warm-up
_EXPONENTIAL_END = 0.01  # an exponential never gets to 0

Factor = Callable[[int], float]


def learning_rate_schedule(settings: Settings, total_steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1. As in `transformers.Trainer`, a warm-up starts at 0."""
    name, peak = settings.lr_scheduler_type, settings.learning_rate or 0.0
    warmup = int(settings.warmup_steps or 0)
    _say_what_is_ignored(settings, warmup, total_steps)
    if name == "constant":
        return lambda step: peak
    decay = _decay(settings, warmup, total_steps)
    start = settings.min_lr_ratio if name == "warmup_stable_decay" else 0.0

    def rate(step: int) -> float:
        done = step - 1
        return peak * (start + (1 - start) * done / warmup if done < warmup else decay(done - warmup))

    return rate


def _decay(settings: Settings, warmup: int, total_steps: int) -> Factor:
    """The share of the peak, by steps since the warm-up ended."""
    name, floor = settings.lr_scheduler_type, settings.min_lr_ratio
    length = max(1, total_steps - warmup)
    if name == "constant_with_warmup":
        return lambda done: 1.0
    if name == "inverse_sqrt":
        timescale = warmup or _INVERSE_SQRT_TIMESCALE
        return lambda done: max(floor, math.sqrt(timescale / (done + timescale)))
    if name == "exponential":
        return lambda done: (floor or _EXPONENTIAL_END) ** min(1.0, done / length)
    if name == "warmup_stable_decay":
        falling = _falling_steps(settings, warmup, total_steps)
        return lambda done: floor + (1 - floor) * _cosine(max(0, done - length + falling) / max(1, falling))
    if name == "polynomial" and not floor and settings.learning_rate:
        floor = min(1.0, _POLYNOMIAL_END / settings.learning_rate)
    if name in ("linear", "polynomial"):
        return lambda done: floor + (1 - floor) * max(0.0, 1 - done / length)
    return lambda done: floor + (1 - floor) * _cosine(done / length)


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * min(1.0, progress)))


def _falling_steps(settings: Settings, warmup: int, total_steps: int) -> int:
    given, room = settings.decay_steps, max(0, total_steps - warmup)
    steps = int(given) if given >= 1 else math.ceil(round(given * total_steps, 6))
    if steps > room > 0 and settings.changed("decay_steps"):
        raise InputError(
            f"warmup_steps ({warmup}) and decay_steps ({steps}) do not fit in the run's {total_steps} steps. "
            "Lower one of them."
        )
    return min(steps, room)


def _say_what_is_ignored(settings: Settings, warmup: int, total_steps: int) -> None:
    name = settings.lr_scheduler_type
    if name == "constant" and warmup:
        notice("lr_scheduler_type constant has no warm-up, so warmup_steps is ignored. Use constant_with_warmup.")
    elif warmup >= total_steps > 0:
        notice(f"The run's {total_steps} steps end within the {warmup} warm-up steps: the rate never gets to its peak.")
    if name.startswith("constant") and settings.min_lr_ratio:
        notice(f"min_lr_ratio is ignored: lr_scheduler_type {name} does not decay.")
    if name != "warmup_stable_decay" and settings.changed("decay_steps"):
        notice(f"decay_steps is ignored: it belongs to lr_scheduler_type warmup_stable_decay, not {name}.")
    if name == "cosine_with_restarts":
        notice("cosine_with_restarts runs one cycle, as in Hugging Face by default, so it equals cosine.")
    if name == "exponential" and not settings.min_lr_ratio:
        notice(f"The exponential schedule ends at {_EXPONENTIAL_END:.0%} of the peak. min_lr_ratio sets another end.")
