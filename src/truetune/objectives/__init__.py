"""What is learned. An objective is one file, and one line here. None imports torch until it computes."""

from truetune.objectives import distill, dpo, grpo, ipo, kto, likelihood, orpo, reward, simpo
from truetune.objectives.objective import Inputs, Loss, Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "pretrain": likelihood.Pretrain,
    "sft": likelihood.SFT,
    "dpo": dpo.DPO,
    "ipo": ipo.IPO,
    "simpo": simpo.SimPO,
    "orpo": orpo.ORPO,
    "kto": kto.KTO,
    "grpo": grpo.GRPO,
    "reward": reward.Reward,
    "distill": distill.Distill,
}


def objectives_for(kind: str) -> list[str]:
    """Those that can train a kind of row. The first is the default."""
    names = [name for name, objective in OBJECTIVES.items() if kind in objective.rows]
    return sorted(names, key=lambda name: (kind not in OBJECTIVES[name].default_for, len(OBJECTIVES[name].rows)))


__all__ = ["OBJECTIVES", "Inputs", "Loss", "Objective", "objectives_for"]
