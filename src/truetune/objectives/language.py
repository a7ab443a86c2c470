"""Pre-training and supervised fine-tuning."""

from truetune.objectives.objective import Answers, Loss
from truetune.settings import Settings


def likelihood(answers: Answers, settings: Settings) -> Loss:
    return Loss(-answers.log_probs.sum())
