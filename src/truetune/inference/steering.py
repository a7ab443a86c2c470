"""Penalties, biases and grammars: all that a request can do to a token's logits before it is drawn."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from truetune.inference.grammars import Grammar


@dataclass(frozen=True)
class Rules:
    """How a request's logits are changed. Each has the meaning that vLLM gives it."""

    grammar: Grammar | None = None
    allowed_token_ids: tuple[int, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    repetition_penalty: float = 1.0  # of tokens in the prompt or the completion
    frequency_penalty: float = 0.0  # of tokens in the completion
    presence_penalty: float = 0.0
    min_p: float = 0.0


class Steering:
    """The guide of one completion.

    Attributes:
        failure: Why the rules could not be kept, once that has happened. Other rows of the batch are not held up.
    """

    def __init__(self, rules: Rules, prompt: Sequence[int], stop_token_ids: frozenset[int], temperature: float) -> None:
        self.rules = rules
        self.failure: str | None = None
        self._prompt = prompt
        self._stops = sorted(stop_token_ids)
        self._temperature = temperature
        self._written = Counter[int]()
        self._matcher = rules.grammar.matcher() if rules.grammar else None

    def bend(self, logits: Tensor) -> bool:
        rules = self.rules
        if rules.logit_bias:
            logits[list(rules.logit_bias)] += logits.new_tensor(list(rules.logit_bias.values()))
        self._penalize(logits)
        allowed = self._allowed(len(logits))
        choices = int(allowed.sum())
        if not choices:
            self.failure = self.failure or "no token is left that keeps all of its constraints"
            return False
        if choices < len(logits):
            logits.masked_fill_(~allowed.to(logits.device), -math.inf)
        if rules.min_p:
            logits.masked_fill_(logits < logits.max() + self._temperature * math.log(rules.min_p), -math.inf)
        return choices == 1 or choices == int(allowed[self._stops].sum())  # to end is one choice

    def follow(self, token: int) -> None:
        self._written[token] += 1
        if self._matcher and token not in self._stops:
            self._matcher.follow(token)

    def _penalize(self, logits: Tensor) -> None:
        rules = self.rules
        if rules.repetition_penalty != 1:
            seen = list({*self._prompt, *self._written})
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / rules.repetition_penalty, values * rules.repetition_penalty)
        if rules.frequency_penalty or rules.presence_penalty:
            counts = logits.new_tensor(list(self._written.values()))
            logits[list(self._written)] -= counts * rules.frequency_penalty + rules.presence_penalty

    def _allowed(self, vocabulary: int) -> Tensor:
        allowed = torch.ones(vocabulary, dtype=torch.bool)
        if self._matcher:
            allowed = self._matcher.allowed(vocabulary)
            allowed[self._stops] = self._matcher.may_end
            self.failure = self.failure or self._matcher.failure
        if self.rules.allowed_token_ids:
            listed = torch.zeros_like(allowed)
            listed[list(self.rules.allowed_token_ids)] = True
            allowed &= listed
        if self._written.total() < self.rules.min_tokens:
            allowed[self._stops] = False
        return allowed
