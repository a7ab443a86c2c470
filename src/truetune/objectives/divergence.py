"""Distillation's heads: what the teacher gives for each target, and the student's divergence from that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truetune.core.batch import Batch
from truetune.core.head import LastLayer

_TOP_K_LOGITS = 1 << 24  # at a time
_LEAST_REST = 1e-9  # of the probability outside the top k


class _TeacherLayer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    transform: Callable[[Tensor], Tensor]


class WholeTeacher:
    """Keeps the teacher's hidden states and its last matrix, so that its logits can be formed a chunk at a time."""

    def __init__(self) -> None:
        self._layer: _TeacherLayer | None = None

    def __call__(self, hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
        if self._layer is None:
            self._layer = _TeacherLayer(*_as_matrix(layer, hidden), layer.transform)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        assert self._layer is not None
        weight, bias, transform = self._layer
        return transform(nn.functional.linear(hidden.to(weight.dtype), weight, bias).float())


@dataclass(frozen=True)
class TopKTeacher:
    """For each target, k log-probs and then their k token ids, which fp32 holds exactly."""

    k: int
    temperature: float
    tokens: int  # that both models have; the rest is padding

    def __call__(self, hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
        def top(states: Tensor) -> Tensor:
            logits = layer.transform(layer.logits(states).float())[:, : self.tokens]
            log_probs = (logits / self.temperature).log_softmax(1)
            values, ids = log_probs.topk(self.k)
            return torch.cat([values, ids.float()], 1)

        return torch.cat([top(part) for part in hidden.split(max(_TOP_K_LOGITS // layer.vocabulary, 1))])


@dataclass(frozen=True)
class Divergence:
    """The student's head. `beta` 0 is KL(teacher, student), 1 the reverse, and between them the generalised JSD."""

    teacher: WholeTeacher | TopKTeacher
    given: dict[int, Tensor]  # by the teacher, for each of this rank's examples
    beta: float
    temperature: float
    sft_weight: float

    def __call__(self, hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
        if not batch.request.real:  # a dummy batch, which the teacher has not seen
            return layer.distribution_loss(hidden, lambda logits, *_: (logits[:, 0] * 0, logits.zero_()))
        given = torch.cat([self.given[place] for place in batch.examples]).to(hidden.device)
        given = nn.functional.pad(given, (0, 0, 0, len(hidden) - len(given)))  # fixed shapes

        def loss(logits: Tensor, rows: Tensor, wants_gradient: bool) -> tuple[Tensor, Tensor | None]:
            return self._loss(logits, given[rows], batch.target_tokens[rows], wants_gradient)

        return layer.distribution_loss(hidden, loss)

    def _loss(
        self, logits: Tensor, given: Tensor, targets: Tensor, wants_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(self.teacher, TopKTeacher):
            values, gradient = self._top_k(logits[:, : self.teacher.tokens], *given.chunk(2, 1))
        else:
            theirs = self.teacher.logits(given)
            shared = min(logits.shape[1], theirs.shape[1])  # the rest is padding
            values, gradient = divergence(
                self._tempered(logits[:, :shared]), self._tempered(theirs[:, :shared]), self.beta
            )
        if self.temperature != 1:
            gradient /= self.temperature
        padding = logits.shape[1] - gradient.shape[1]
        if padding:
            gradient = nn.functional.pad(gradient, (0, padding))
        if self.sft_weight:
            log_probs = logits.log_softmax(1)
            values = values - self.sft_weight * log_probs.gather(1, targets[:, None])[:, 0]
            gradient.add_(log_probs.exp_(), alpha=self.sft_weight)
            gradient.scatter_add_(1, targets[:, None], torch.full_like(values[:, None], -self.sft_weight))
        return values, gradient if wants_gradient else None

    def _top_k(self, logits: Tensor, theirs: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence over the teacher's k tokens and one more outcome, which stands for all the others."""
        ids = ids.long()
        log_probs = self._tempered(logits)
        ours = log_probs.gather(1, ids)
        log_probs.scatter_(1, ids, -math.inf)
        our_rest = log_probs.logsumexp(1, keepdim=True).clamp(min=math.log(_LEAST_REST))
        their_rest = (1 - theirs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST).log()
        values, by_outcome = divergence(torch.cat([ours, our_rest], 1), torch.cat([theirs, their_rest], 1), self.beta)
        gradient = log_probs.sub_(our_rest).exp_().mul_(by_outcome[:, -1:])  # the others share theirs by probability
        return values, gradient.scatter_(1, ids, by_outcome[:, :-1])

    def _tempered(self, logits: Tensor) -> Tensor:
        if self.temperature != 1:
            logits = logits / self.temperature
        return logits.log_softmax(1)


def divergence(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return each row's divergence, and its gradient by the student's logits. It overwrites both log-probs."""
    if beta == 0:
        theirs = teacher.exp()
        return torch.linalg.vecdot(theirs, teacher.sub_(student)), student.exp_().sub_(theirs)
    if beta == 1:
        mixture = teacher
    else:
        mixture = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    ours = student.exp()
    gaps = student.sub_(mixture)
    values = torch.linalg.vecdot(ours, gaps)
    gradient = gaps.sub_(values[:, None]).mul_(ours)
    if beta == 1:
        return values, gradient
    theirs = torch.linalg.vecdot(teacher.exp(), teacher - mixture)
    return beta * theirs + (1 - beta) * values, gradient.mul_(1 - beta)


def _as_matrix(layer: LastLayer, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
    """A sharded weight is whole only now, so it is copied. An adapted head is still linear, and is read off."""
    module = layer.module
    if type(module) is nn.Linear:
        weight = module.weight.detach()
        bias = None if module.bias is None else module.bias.detach().clone()
        return weight.clone() if layer.sharded else weight, bias
    identity = torch.eye(hidden.shape[1], device=hidden.device, dtype=hidden.dtype)
    bias = layer.logits(identity[:1] * 0)[0]
    return (layer.logits(identity) - bias).T.contiguous(), bias
