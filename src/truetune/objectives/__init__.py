"""What is learned. An objective is one file, and one line here. None imports torch until it computes.

Code outside this package asks an objective for what it needs to know, and never compares its name.
"""

from collections.abc import Callable

from truetune.objectives import distill, dpo, grpo, ipo, kto, likelihood, orpo, reward, simpo
from truetune.objectives.interfaces import Inputs, Loss
from truetune.objectives.objective import Objective

_REGISTERED: tuple[type[Objective], ...] = (
    likelihood.Pretrain,
    likelihood.SFT,
    likelihood.Classify,
    dpo.DPO,
    ipo.IPO,
    simpo.SimPO,
    orpo.ORPO,
    kto.KTO,
    grpo.GRPO,
    reward.Reward,
    distill.Distill,
)
OBJECTIVES = {objective.name: objective for objective in _REGISTERED}
# The settings that name a second model.
FROZEN_SETTINGS = tuple(dict.fromkeys(each.frozen_setting for each in _REGISTERED if each.frozen_setting))


class Undecided(Objective):
    """Answers for the objective while nothing has chosen one."""

    prefers = None


def objective_class(name: str | None) -> type[Objective]:
    """Return the objective of this name, or `Undecided` for None.

    Examples:
        >>> objective_class("pretrain").continues_text
        True
    """
    return OBJECTIVES[name] if name else Undecided


def objectives_for(kind: str) -> list[str]:
    """Return the names of the objectives that can train a kind of row. The first is the default."""
    able = [objective for objective in OBJECTIVES.values() if kind in objective.rows]
    able.sort(key=lambda objective: (kind not in objective.default_for, len(objective.rows)))
    return [objective.name for objective in able]


def implied_objective(is_classifier: bool, is_set: Callable[[str], object]) -> str | None:
    """Return the objective that the model's head or a setting calls for, whatever the rows are."""
    if is_classifier:
        return next(objective.name for objective in OBJECTIVES.values() if objective.classifier)
    for objective in OBJECTIVES.values():
        if any(map(is_set, objective.implied_by)):
            return objective.name
    return None


__all__ = [
    "FROZEN_SETTINGS",
    "OBJECTIVES",
    "Inputs",
    "Loss",
    "Objective",
    "implied_objective",
    "objective_class",
    "objectives_for",
]
