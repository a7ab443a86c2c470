"""The general prompts, put to the model that a Trainer holds: its distributions, and their KL from a baseline's."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from truetune.core.batch import Batch
from truetune.core.head import LastLayer
from truetune.core.prompting import PromptTokens
from truetune.core.step import StepBatch
from truetune.core.tree import TokenPath, Tree, shared_length
from truetune.errors import InputError
from truetune.evaluation.general import PROMPTS, Distributions, GeneralPrompt, divergence
from truetune.objectives.divergence import TopKTeacher
from truetune.training.trainer import Trainer

_LIKELIEST = 32  # tokens that are kept of each distribution


class GeneralPasses:
    """Every rank makes each call.

    Attributes:
        prompts: The tokens of each question that the model has room for. A new model and a reward model get none.
    """

    def __init__(self, trainer: Trainer) -> None:
        setup = trainer.setup
        self._trainer = trainer
        self._encoder = trainer.sampler.encoder
        self._is_chat = bool(trainer.tokenizer.chat_template) and not self._encoder.continues_text
        self.prompts: dict[str, PromptTokens] = {}
        if setup.spec.from_scratch or not setup.spec.head.predicts_tokens:
            return
        for prompt in PROMPTS:
            with suppress(InputError):
                self.prompts[prompt.question] = self._asking(prompt.question)

    def distributions(self) -> dict[str, Distributions]:
        """Return the model's likeliest tokens along each prompt's answer."""
        paths = {prompt.question: self._answered(prompt) for prompt in PROMPTS if prompt.question in self.prompts}
        paths = {question: path for question, path in paths.items() if self._can_score(path)}
        if not paths:
            return {}
        vocabulary = self._trainer.setup.vocabulary
        head = TopKTeacher(min(_LIKELIEST, len(self._trainer.tokenizer)), 1.0, vocabulary)
        found = {}
        for (question, path), values in zip(paths.items(), self._trainer.token_values(_step(paths), head), strict=True):
            log_probs, likeliest = values.chunk(2, 1)
            tokens = path.tokens.tolist()
            found[question] = Distributions(tokens, self._text(tokens), likeliest.long().tolist(), log_probs.tolist())
        return found

    def kl_from(self, baseline: Mapping[str, Distributions]) -> float | None:
        """Return the mean KL a token from a baseline. None where this model does not read its tokens alike."""
        paths = {}
        for question, theirs in baseline.items():
            answer_length = len(theirs.likeliest)
            trained = [False] * (len(theirs.tokens) - answer_length) + [True] * answer_length
            paths[question] = TokenPath.of(theirs.tokens, trained)
            if not self._can_score(paths[question]) or not self._reads_alike(theirs):
                return None
        if not paths or not self.prompts:
            return None
        head = _LogProbsOf([torch.tensor(theirs.likeliest) for theirs in baseline.values()])
        divergences = []
        for theirs, ours in zip(baseline.values(), self._trainer.token_values(_step(paths), head), strict=True):
            divergences += list(map(divergence, theirs.log_probs, ours.tolist()))
        return fmean(divergences)

    def without_template(self, asked: list[int]) -> list[int]:
        """Remove what every question has before and after it: the system prompt, and the marks of the turns."""
        known = [prompt.ids for prompt in self.prompts.values()]
        if len(known) < 2 or not self._is_chat:
            return asked
        opening = _shared_start(known)
        closing = _shared_start([ids[::-1] for ids in known])[::-1]
        if asked[: len(opening)] == opening:
            asked = asked[len(opening) :]
        if closing and asked[-len(closing) :] == closing:
            asked = asked[: -len(closing)]
        return asked

    def _asking(self, question: str) -> PromptTokens:
        if not self._is_chat:
            return self._encoder.text_prompt(f"Question: {question}\nAnswer:")
        # A model that reasons first would spend a short answer's length on that.
        return self._encoder.chat_prompt([{"role": "user", "content": question}], variables={"enable_thinking": False})

    def _answered(self, prompt: GeneralPrompt) -> TokenPath:
        asked = self.prompts[prompt.question].ids
        if self._is_chat:
            answer = self._encoder.text.encode(prompt.answer + self._encoder.template.closing)
        else:
            answer = self._encoder.text.encode(f" {prompt.answer}")
        return TokenPath.of([*asked, *answer], [False] * len(asked) + [True] * len(answer))

    def _can_score(self, path: TokenPath) -> bool:
        scorer = self._trainer.engine.scorer
        if scorer.plan.transform is None:  # its logits cannot be formed from its hidden states
            return False
        limits = [self._trainer.setup.spec.position_limit]
        if scorer.packing.fixed:
            limits.append(scorer.packing.fixed[1])
        return all(len(path) <= limit for limit in limits if limit)

    def _reads_alike(self, theirs: Distributions) -> bool:
        highest = max(*theirs.tokens, *map(max, theirs.likeliest))
        return highest < self._trainer.setup.vocabulary and self._text(theirs.tokens) == theirs.text

    def _text(self, tokens: list[int]) -> str:
        return str(self._trainer.tokenizer.decode(tokens))


@dataclass(frozen=True)
class _LogProbsOf:
    """A head that gives, at each target, the log-probs of the tokens that are listed for it."""

    tokens: list[Tensor]  # `[targets, k]` for each example of the step

    def __call__(self, hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
        if batch.request.real:
            tokens = torch.cat([self.tokens[place] for place in batch.examples])
        else:  # a dummy batch
            tokens = self.tokens[0].new_zeros(len(hidden), self.tokens[0].shape[1])
        logits = layer.transform(layer.logits(hidden[: len(tokens)]).float())
        values = logits.log_softmax(1).gather(1, tokens.to(hidden.device))
        return torch.nn.functional.pad(values, (0, 0, 0, len(hidden) - len(tokens)))  # fixed shapes


def _shared_start(sequences: list[list[int]]) -> list[int]:
    first = np.array(sequences[0])
    return sequences[0][: min(shared_length(first, np.array(other)) for other in sequences)]


def _step(paths: Mapping[str, TokenPath]) -> StepBatch:
    return StepBatch.of([Tree((path,)) for path in paths.values()], [f"the general prompt {at!r}" for at in paths])
