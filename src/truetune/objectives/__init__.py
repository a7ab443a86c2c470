"""Pure functions from log-probabilities to a summed loss."""

from truetune.objectives import language, preference
from truetune.objectives.objective import Answers, Loss, Objective

OBJECTIVES = {
    "pretrain": Objective(language.likelihood, per_token=True),
    "sft": Objective(language.likelihood, per_token=True),
    "dpo": Objective(preference.dpo, needs_reference=True),
    "ipo": Objective(preference.ipo, needs_reference=True),
    "simpo": Objective(preference.simpo),
    "orpo": Objective(preference.orpo),
    "kto": Objective(preference.kto, needs_reference=True, needs_baseline=True),
}

__all__ = ["OBJECTIVES", "Answers", "Loss", "Objective"]
