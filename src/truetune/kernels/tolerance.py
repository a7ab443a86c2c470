"""How far a result may be from the truth: a few times as far as the reference itself is, in the same precision."""

import statistics
from typing import NamedTuple

import torch

from truetune.kernels.probe import Outcome

ERROR_FACTOR = 3
_FACTOR_PAST_CEILING = 1.5


class Errors(NamedTuple):
    """How far a result is from the truth."""

    value: float  # mean error of a log-prob
    gradients: dict[str, float]  # relative error, by kind of weight


class Bounds(NamedTuple):
    """A limit on the error of a log-prob, and one on that of a gradient."""

    value: float
    gradient: float


# The reference's own error can be nothing by chance, so a limit is never below a few roundings.
FLOORS = {torch.float32: Bounds(1e-4, 2e-3), torch.float16: Bounds(1e-3, 4e-3), torch.bfloat16: Bounds(8e-3, 0.016)}
# Past these, a result may be only a little worse than the reference, which must always pass.
CEILINGS = {torch.float32: Bounds(1e-2, 0.05), torch.float16: Bounds(0.2, 0.4), torch.bfloat16: Bounds(0.6, 0.7)}


class Expectation:
    """The reference's outcome for one input, and the limits within which another outcome counts as the same."""

    def __init__(self, own: Outcome, exact: Outcome | None, precision: torch.dtype) -> None:
        """`own` is the reference's outcome in `precision`, and `exact` that in fp32, where that is more exact."""
        self.own = own
        self.has_exact = exact is not None
        self._truth = exact or own
        self._precision = precision
        self.limits = self._limits_for(self.errors(own))

    def errors(self, found: Outcome) -> Errors:
        value = float((found.log_probs - self._truth.log_probs).abs().mean())
        exact = self._truth.gradients
        overflowed = not all(sample.isfinite().all() for sample in self.own.gradients.values())
        if not exact or overflowed:  # fp16 can overflow, which the loss scale deals with
            return Errors(value, {})
        sizes = torch.stack([sample.square().mean().sqrt() for sample in exact.values()])
        errors = torch.stack([(found.gradients[kind] - exact[kind]).square().mean().sqrt() for kind in exact])
        # Some gradients are nothing but noise, such as a key bias's, so none counts as far below the usual size.
        smallest = max(float(sizes.median()) / 10, float(sizes.max()) / 1000, 1e-20)
        errors /= sizes.clamp(min=smallest)
        return Errors(value, dict(zip(exact, errors.tolist(), strict=True)))

    def mismatch(self, found: Outcome) -> str | None:
        """Say how `found` differs from the truth, if it is past a limit. NaN is past every limit."""
        errors = self.errors(found)
        if not errors.value <= self.limits.value:
            return f"its log-probs differ from the model's own by {errors.value:.2g}"
        for kind, error in errors.gradients.items():
            if not error <= self.limits.gradients[kind]:
                return f"its gradients for {kind} differ from the model's own by {error:.1%}"
        return None

    def holds_for(self, own: Outcome) -> bool:
        """Tell whether the reference's outcome for another input is as near this truth as its own error explains."""
        return self.has_exact and self.errors(own).value <= self.limits.value / 2 and self.mismatch(own) is None

    def allow_noise(self, noisy: Outcome) -> None:
        """Take the reference's own error from an outcome that it gave with a rounding's worth of noise."""
        self.limits = self._limits_for(self.errors(noisy))

    def allow_the_most(self) -> None:
        ceiling = CEILINGS[self._precision]
        gradients = {kind: max(limit, ceiling.gradient) for kind, limit in self.limits.gradients.items()}
        self.limits = Errors(max(self.limits.value, ceiling.value), gradients)

    @property
    def is_loose(self) -> bool:
        """Whether the limit on log-probs, or on most gradients, is so wide that only gross errors exceed it."""
        ceiling = CEILINGS[self._precision]
        usual = statistics.median(self.limits.gradients.values() or [0.0])
        return self.limits.value >= ceiling.value or usual >= ceiling.gradient

    def _limits_for(self, own: Errors) -> Errors:
        floor = FLOORS[self._precision]
        ceiling = CEILINGS[self._precision]
        # One kind's error is one draw, which may be small by chance.
        usual = statistics.median(own.gradients.values() or [0.0])
        gradients = {
            kind: _limit(max(error, usual), floor.gradient, ceiling.gradient) for kind, error in own.gradients.items()
        }
        return Errors(_limit(own.value, floor.value, ceiling.value), gradients)


def _limit(own_error: float, floor: float, ceiling: float) -> float:
    return min(max(floor, ERROR_FACTOR * own_error), max(ceiling, _FACTOR_PAST_CEILING * own_error))
