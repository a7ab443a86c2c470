"""Dynamic loss scaling, for fp16."""

from dataclasses import dataclass

_FIRST_FP16_SCALE = 2.0**14
_STEPS_TO_DOUBLE_SCALE = 1000


@dataclass
class LossScale:
    """fp16 gradients underflow unless the loss is scaled up, and overflow if it is scaled too far."""

    value: float = _FIRST_FP16_SCALE
    good_steps: int = 0

    def overflowed(self) -> None:
        self.value /= 2
        self.good_steps = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps % _STEPS_TO_DOUBLE_SCALE == 0:
            self.value *= 2
