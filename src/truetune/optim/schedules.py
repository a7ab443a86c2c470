"""The learning rate as a function of the step, so that a resumed run has no scheduler state to restore."""

import math
from collections.abc import Callable

from truetune.config import TrainingSettings
from truetune.errors import InputError
from truetune.notices import notice

_POLYNOMIAL_END = 1e-7  # Hugging Face's `lr_end`
_INVERSE_SQRT_TIMESCALE = 10_000  # Hugging Face's, when there is no warm-up
_EXPONENTIAL_END = 0.01  # an exponential never gets to 0

Factor = Callable[[int], float]


def learning_rate_schedule(training: TrainingSettings, total_steps: int) -> Callable[[int], float]:
    """Return the learning rate of each step, counted from 1. As in `transformers.Trainer`, a warm-up starts at 0."""
    name = training.lr_scheduler_type
    peak = training.learning_rate or 0.0
    warmup = int(training.warmup_steps or 0)  # a whole number by now
    _say_what_is_ignored(training, warmup, total_steps)
    if name == "constant":
        return lambda step: peak
    decay = _decay(training, warmup, total_steps)
    start = training.min_lr_ratio if name == "warmup_stable_decay" else 0.0

    def learning_rate(step: int) -> float:
        done = step - 1
        if done < warmup:
            return peak * (start + (1 - start) * done / warmup)
        return peak * decay(done - warmup)

    return learning_rate


def _decay(training: TrainingSettings, warmup: int, total_steps: int) -> Factor:
    """The share of the peak, by steps since the warm-up ended."""
    name = training.lr_scheduler_type
    floor = training.min_lr_ratio
    length = max(1, total_steps - warmup)
    if name == "constant_with_warmup":
        return lambda done: 1.0
    if name == "inverse_sqrt":
        timescale = warmup or _INVERSE_SQRT_TIMESCALE
        return lambda done: max(floor, math.sqrt(timescale / (done + timescale)))
    if name == "exponential":
        return lambda done: (floor or _EXPONENTIAL_END) ** min(1.0, done / length)
    if name == "warmup_stable_decay":
        falling = _falling_steps(training, warmup, total_steps)
        return lambda done: floor + (1 - floor) * _cosine(max(0, done - length + falling) / max(1, falling))
    if name == "polynomial" and not floor and training.learning_rate:
        floor = min(1.0, _POLYNOMIAL_END / training.learning_rate)
    if name in ("linear", "polynomial"):
        return lambda done: floor + (1 - floor) * max(0.0, 1 - done / length)
    return lambda done: floor + (1 - floor) * _cosine(done / length)


def _cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * min(1.0, progress)))


def _falling_steps(training: TrainingSettings, warmup: int, total_steps: int) -> int:
    given = training.decay_steps
    room = max(0, total_steps - warmup)
    if given >= 1:
        steps = int(given)
    else:
        steps = math.ceil(round(given * total_steps, 6))
    if steps > room > 0 and training.changed("decay_steps"):
        raise InputError(
            f"warmup_steps ({warmup}) and decay_steps ({steps}) do not fit in the run's {total_steps} steps.",
            remedy="Lower `warmup_steps` or `decay_steps`.",
        )
    return min(steps, room)


def _say_what_is_ignored(training: TrainingSettings, warmup: int, total_steps: int) -> None:
    name = training.lr_scheduler_type
    if name == "constant" and warmup:
        text = "lr_scheduler_type constant has no warm-up, so warmup_steps is ignored."
        notice(
            "settings_unused", text, settings=["warmup_steps"], remedy="Use `lr_scheduler_type=constant_with_warmup`."
        )
    elif warmup >= total_steps > 0:
        text = f"The learning rate never gets to its peak: the run has {total_steps} steps, and the warm-up {warmup}."
        notice("warmup_too_long", text, settings=["warmup_steps"])
    if name.startswith("constant") and training.min_lr_ratio:
        text = f"min_lr_ratio is ignored: lr_scheduler_type {name} does not decay."
        notice("settings_unused", text, settings=["min_lr_ratio"])
    if name != "warmup_stable_decay" and training.changed("decay_steps"):
        text = f"decay_steps is ignored: it belongs to lr_scheduler_type warmup_stable_decay, not {name}."
        notice("settings_unused", text, settings=["decay_steps"])
    if name == "cosine_with_restarts":
        text = "cosine_with_restarts runs one cycle, as in Hugging Face by default, so it equals cosine."
        notice("schedule_one_cycle", text, settings=["lr_scheduler_type"])
    if name == "exponential" and not training.min_lr_ratio:
        text = f"The exponential schedule ends at {_EXPONENTIAL_END:.0%} of the peak."
        notice("schedule_end", text, remedy="`min_lr_ratio` sets another end.")
