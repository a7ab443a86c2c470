"""The one-forward-one-backward schedule.

torch.distributed.pipelining wants a fixed number of micro-batches of one shape. Here every stage builds the same
batches and so knows each one's shape, and nothing is padded.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from truetune.batch import Batch
from truetune.distributed.pipeline_stages import Link
from truetune.distributed.world import Axis
from truetune.model.scorer import Scorer, Scores

_PREVIOUS, _NEXT = -1, 1
Receive = Callable[[Batch, Scores], object]


class _Pass(NamedTuple):
    batch: Batch
    entering: Tensor | None
    result: Tensor  # the hidden states, or on the last stage the loss


class Pipeline:
    def __init__(self, scorer: Scorer, link: Link, stage: Axis) -> None:
        self.scorer, self.link, self.stage = scorer, link, stage
        # NCCL wants a group's first operation to include all its members.
        distributed.all_reduce(torch.zeros(1, device=scorer.device), group=stage.group)

    def train(self, batches: Sequence[Batch], loss_of: Receive) -> None:
        """A stage runs ahead by as many batches as there are stages after it, then alternates, then catches up."""
        ahead = min(self.stage.size - 1 - self.stage.rank, len(batches))
        waiting: deque[_Pass] = deque()
        for batch in batches[:ahead]:
            waiting.append(self._forward(batch, self._swap(_PREVIOUS, None, batch), loss_of))
            self._swap(_NEXT, waiting[-1].result, None)
        returning = None
        for batch in batches[ahead:]:
            waiting.append(self._forward(batch, self._swap(_PREVIOUS, returning, batch), loss_of))
            gradient = self._swap(_NEXT, waiting[-1].result, waiting[0].batch)
            returning = self._backward(waiting.popleft(), gradient)
        self._swap(_PREVIOUS, returning, None)
        while waiting:
            gradient = self._swap(_NEXT, None, waiting[0].batch)
            self._swap(_PREVIOUS, self._backward(waiting.popleft(), gradient), None)

    def score(self, batches: Sequence[Batch], receive: Receive) -> None:
        for batch in batches:
            self._swap(_NEXT, self._forward(batch, self._swap(_PREVIOUS, None, batch), receive).result, None)

    def _forward(self, batch: Batch, entering: Tensor | None, receive: Receive) -> _Pass:
        self.link.active = True
        self.link.entering = None if entering is None else entering.requires_grad_(torch.is_grad_enabled())
        if self.stage.is_last:
            return _Pass(batch, entering, receive(batch, self.scorer(batch)))  # type: ignore[arg-type]
        with self.scorer.head_replaced(lambda _, hidden: hidden[:, :1, :1], lambda unread: unread):
            return _Pass(batch, entering, self.scorer(batch, raw=True))

    def _backward(self, done: _Pass, gradient: Tensor | None) -> Tensor | None:
        if done.result.requires_grad:
            done.result.backward(gradient)
        return None if done.entering is None else done.entering.grad

    def _swap(self, direction: int, outgoing: Tensor | None, incoming: Batch | None) -> Tensor | None:
        """Send to a neighbour and receive from it at once, since it is doing the same."""
        if not 0 <= (neighbour := self.stage.rank + direction) < self.stage.size:
            return None
        peer, group = self.stage.members[neighbour], self.stage.group
        operations, received = [], None
        if outgoing is not None:
            operations.append(distributed.P2POp(distributed.isend, outgoing.detach().contiguous(), peer, group))
        if incoming is not None:
            received = incoming.input_ids.new_empty(*incoming.input_ids.shape, self.link.width, dtype=self.link.dtype)
            operations.append(distributed.P2POp(distributed.irecv, received, peer, group))
        for request in distributed.batch_isend_irecv(operations) if operations else ():
            request.wait()
        return received
