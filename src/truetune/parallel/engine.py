"""The model and its optimizer on one device. Other layouts change how these few steps are done."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from truetune.batch import Batch
from truetune.model.scorer import Scorer, Scores
from truetune.parallel.optimizers import build_optimizer
from truetune.parallel.world import World
from truetune.settings import Settings

# A micro-batch's share of the step's loss. It is called once for each batch that holds real examples.
LossOf = Callable[[Batch, Scores], Tensor]


class Engine:
    def __init__(self, scorer: Scorer, settings: Settings, world: World) -> None:
        self.scorer, self.settings, self.world = scorer, settings, world

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.scorer.model, self.settings, self.world.device)

    def accumulate(self, batches: Sequence[Batch], loss_of: LossOf) -> None:
        """Leave the step's gradients, summed over all ranks. A rank may have no batches."""
        self.scorer.train()
        for batch in batches:
            loss_of(batch, self.scorer(batch)).backward()

    def score(self, batches: Sequence[Batch], receive: Callable[[Batch, Scores], object]) -> None:
        """Run the batches with no gradients and no dropout."""
        self.scorer.eval()
        with torch.no_grad():
            for batch in batches:
                receive(batch, self.scorer(batch))

    def gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self._gradients()).to(self.world.device)

    def update(self, learning_rate: float, gradient_factor: float) -> None:
        """One optimizer step, on the gradients times `gradient_factor`."""
        if gradient_factor != 1 and (gradients := self._gradients()):
            torch._foreach_mul_(gradients, gradient_factor)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1)
        self.optimizer.step()
        self.discard_gradients()

    def discard_gradients(self) -> None:
        self.scorer.zero_grad()

    def save(self, folder: Path) -> None:
        """Write the trained weights and the optimizer's state. Every rank calls this."""
        weights = {name: p.detach() for name, p in self.scorer.model.named_parameters() if p.requires_grad}
        torch.save({"weights": weights, "optimizer": self.optimizer.state_dict()}, folder / "state.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
        self.scorer.model.load_state_dict(state["weights"], strict=False)
        self.optimizer.load_state_dict(state["optimizer"])

    def whole_weights(self) -> dict[str, Tensor] | None:
        """The state dict to save, gathered on the main rank; None where the model's own is whole already."""
        return None

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.scorer.parameters() if parameter.grad is not None]
