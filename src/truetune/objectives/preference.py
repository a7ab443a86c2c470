"""Preference losses."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from truetune.objectives.objective import Answers, Loss
from truetune.settings import Settings
from truetune.tree import CHOSEN, REJECTED


def dpo(answers: Answers, settings: Settings) -> Loss:
    """Rafailov et al., 2023. With label smoothing, conservative DPO."""
    rewards = _beta(settings) * (answers.log_probs - answers.reference)
    margin, smoothing = _margin(rewards), settings.label_smoothing
    losses = -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)
    return _paired(losses, rewards, answers, settings.sft_weight)


def ipo(answers: Answers, settings: Settings) -> Loss:
    """Azar et al., 2023, on log-ratios averaged over each answer's tokens."""
    ratios = answers.log_probs - answers.reference
    losses = (_margin(ratios / answers.lengths) - 1 / (2 * _beta(settings))).square()
    return _paired(losses, _beta(settings) * ratios, answers, settings.sft_weight)


def simpo(answers: Answers, settings: Settings) -> Loss:
    """Meng et al., 2024."""
    rewards = _beta(settings) * answers.log_probs / answers.lengths
    return _paired(-logsigmoid(_margin(rewards) - settings.simpo_gamma), rewards, answers, settings.sft_weight)


def orpo(answers: Answers, settings: Settings) -> Loss:
    """Hong et al., 2024: SFT on the chosen answer, plus `beta` times the odds-ratio loss."""
    means = (answers.log_probs / answers.lengths).clamp(max=-1e-7)  # certainty has infinite odds
    log_odds = means - torch.log(-torch.expm1(means))
    return _paired(-_beta(settings) * logsigmoid(_margin(log_odds)), _beta(settings) * means, answers, sft_weight=1.0)


def kto(answers: Answers, settings: Settings) -> Loss:
    """Ethayarajh et al., 2024, on unpaired rows."""
    ratios = (answers.log_probs - answers.reference)[:, CHOSEN]
    sign = torch.where(answers.desirable, 1.0, -1.0)
    weights = torch.where(answers.desirable, settings.desirable_weight, settings.undesirable_weight)
    losses = weights * torch.sigmoid(-sign * _beta(settings) * (ratios - answers.baseline))
    margins = sign * _beta(settings) * ratios
    figures = {"reward_margin": margins.sum(), "accuracy": (margins > 0).sum(), "kl": answers.baseline * len(ratios)}
    return Loss(losses.sum(), figures)


def _beta(settings: Settings) -> float:
    assert settings.beta is not None
    return settings.beta


def _margin(values: Tensor) -> Tensor:
    return values[:, CHOSEN] - values[:, REJECTED]


def _paired(losses: Tensor, rewards: Tensor, answers: Answers, sft_weight: float) -> Loss:
    # Dividing by the step's mean length makes the SFT term a mean over all the step's chosen tokens.
    sft = -answers.log_probs[:, CHOSEN].sum() / answers.chosen_length
    figures = {
        "reward_chosen": rewards[:, CHOSEN].sum(),
        "reward_rejected": rewards[:, REJECTED].sum(),
        "reward_margin": _margin(rewards).sum(),
        "accuracy": (_margin(rewards) > 0).sum(),
    }
    return Loss(losses.sum() + sft_weight * sft, figures)
