"""One step's examples through the model: this rank's share of them, in micro-batches, over one denominator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from truetune import console
from truetune.batch import Batch, build_batch, split
from truetune.data.plan import Mismatched
from truetune.errors import RunError
from truetune.model.scorer import Scores
from truetune.objectives import Answers
from truetune.parallel.engine import Engine, LossOf
from truetune.run.job import Job
from truetune.tree import BRANCHES, CHOSEN, Examples, Tree

Result = TypeVar("Result")


@dataclass
class Split:
    """A set of examples, and the reference model's log-probs for them: NaN where they are not known yet."""

    name: str
    examples: Examples
    reference: Tensor | None = None
    mismatched: "Split | None" = None

    @classmethod
    def of(cls, name: str, examples: Examples, job: Job, size: int) -> "Split":
        def table() -> Tensor | None:
            return torch.full((size, BRANCHES), torch.nan) if job.objective.needs_reference else None

        crossed = Mismatched(examples, int(job.settings.max_length or 0))
        partner = cls(f"{name}-mismatched", crossed, table()) if job.objective.needs_baseline else None
        return cls(name, examples, table(), partner)


@dataclass
class Work:
    split: Split
    indices: list[int]
    trees: list[Tree]
    batches: list[Batch] = field(default_factory=list)  # this rank's
    budget: int = 0  # that the batches were cut to


class Stepper:
    def __init__(self, engine: Engine, job: Job) -> None:
        self.engine, self.world = engine, engine.world
        self.settings, self.objective = job.settings, job.objective
        self.budget = int(job.settings.micro_batch_tokens or 0)
        self.recomputes = bool(job.settings.gradient_checkpointing)

    def gather(self, split: Split, indices: list[int]) -> Work:
        return self._batched(Work(split, indices, [split.examples[index] for index in indices]))

    def count(self, work: Work) -> int:
        return sum(map(self.objective.count, work.trees))

    def backward(self, work: Work, loss_scale: float = 1.0) -> dict[str, float]:
        """Leave the step's gradients, times `loss_scale`, in the model. Returns the step's figures."""
        count = max(self.count(work), 1)
        sums = self._run(work, self.engine.accumulate, loss_scale / count)
        norm = self.engine.gradient_norm()
        figures = {name: total / count for name, total in self._totals(sums).items()}
        return figures | {"grad_norm": float(norm) / loss_scale}

    def measure(self, work: Work) -> dict[str, float]:
        """The loss and the objective's figures, summed over the examples."""
        return self._totals(self._run(work, self.engine.score, 1.0))

    def log_probs(self, work: Work) -> Tensor:
        """`[examples, branches]`, for all the examples, on every rank."""

        def attempt() -> Tensor:
            found = torch.zeros(len(work.trees), BRANCHES, device=self.world.device)
            self.engine.score(work.batches, lambda batch, scores: _place(found, batch, scores.log_probs))
            return found

        return self.world.total(self._within_memory(work, attempt)).cpu()

    def _run(self, work: Work, run: Callable[[Sequence[Batch], LossOf], None], weight: float) -> dict[str, Tensor]:
        device, table = self.world.device, work.split.reference
        known = torch.zeros(len(work.trees), BRANCHES) if table is None else table[work.indices]
        # Before its first update a model is its own reference, so the first step needs no pass for that.
        own_reference = bool(known.isnan().any())
        reference = known.nan_to_num().to(device)
        desirable = torch.tensor([bool(tree.desirable) for tree in work.trees]).to(device)
        counts = torch.tensor([self.objective.count(tree) for tree in work.trees]).to(device)
        baseline = self._baseline(work).to(device)
        chosen = sum(len(path.targets) for tree in work.trees for path in tree.paths if path.branch == CHOSEN)
        places = {}
        sums: dict[str, Tensor] = {}

        def answers(log_probs: Tensor, lengths: Tensor, at: Tensor) -> Answers:
            return Answers(log_probs, lengths, reference[at], desirable[at], baseline, chosen / len(work.trees) or 1)

        def loss_of(batch: Batch, scores: Scores) -> Tensor:
            at = places[batch.examples]
            if own_reference:
                reference[at] = scores.log_probs.detach()
            loss = self.objective.loss(answers(scores.log_probs, batch.target_counts, at), self.settings)
            figures = {"loss": loss.total} | loss.figures
            if scores.balance is not None and torch.is_grad_enabled():
                figures["balance_loss"] = (scores.balance * counts[at]).sum()
                figures["loss"] = loss.total + figures["balance_loss"]
            for name, value in figures.items():
                sums[name] = sums[name] + value.detach()
            return figures["loss"] * weight

        def attempt() -> dict[str, Tensor]:
            # Every rank reports the same figures, even one with no example.
            nothing = torch.zeros(0, BRANCHES, device=device)
            names = ["loss", *self.objective.loss(answers(nothing, nothing, counts[:0]), self.settings).figures]
            sums.update({name: torch.zeros((), device=device) for name in [*names, "balance_loss"]})
            places.update({batch.examples: torch.tensor(batch.examples).to(device) for batch in work.batches})
            run(work.batches, loss_of)
            return sums

        self._within_memory(work, attempt)
        if own_reference and table is not None:
            table[work.indices] = self.world.total(reference).cpu()
        return sums

    def _totals(self, sums: dict[str, Tensor]) -> dict[str, float]:
        totals = dict(zip(sums, self.world.total(torch.stack(list(sums.values()))).tolist(), strict=True))
        return {name: value for name, value in totals.items() if value or name != "balance_loss"}

    def _baseline(self, work: Work) -> Tensor:
        crossed = work.split.mismatched
        if crossed is None or crossed.reference is None:
            return torch.zeros(())
        ratios = self.log_probs(self.gather(crossed, work.indices)) - crossed.reference[work.indices]
        return ratios[:, CHOSEN].mean().clamp(min=0)

    def _batched(self, work: Work) -> Work:
        layout, work.budget = self.engine.scorer.layout, self.budget
        groups = split(work.trees, layout, work.budget, self._share(work.trees))
        work.batches = [build_batch(work.trees, layout, group).to(self.world.device) for group in groups]
        return work

    def _share(self, trees: list[Tree]) -> list[int]:
        """This rank's examples. The largest go first, each to the rank that has least."""
        loads = [0] * self.world.data_size
        mine = []
        for index in sorted(range(len(trees)), key=lambda index: -trees[index].size):
            rank = loads.index(min(loads))
            loads[rank] += trees[index].size
            if rank == self.world.data_rank and trees[index].target_count:
                mine.append(index)
        return sorted(mine)

    def _within_memory(self, work: Work, attempt: Callable[[], Result]) -> Result:
        """Run `attempt`, and again in smaller pieces if memory runs out. The result does not depend on the pieces."""
        while True:
            if work.budget != self.budget:
                self._batched(work)
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.engine.discard_gradients()
            self._use_less_memory(work)

    def _use_less_memory(self, work: Work) -> None:
        divisible = [batch.tokens for batch in work.batches if len(batch.examples) > 1]
        scorer = self.engine.scorer
        if scorer.sharded:  # the other ranks are waiting inside a collective
            raise RunError(f"Out of memory. Run the same command with --micro_batch_tokens {self.budget // 2}.")
        if divisible:
            self.budget = max(min(self.budget, max(divisible)) // 2, 1)
            console.notice(f"Out of memory: the step is done again with micro_batch_tokens {self.budget:,}.")
        elif not self.recomputes and scorer.base.supports_gradient_checkpointing:
            self.recomputes = True
            scorer.checkpoint_activations()
            console.notice("Out of memory: the step is done again with activation checkpointing, which is slower.")
        else:
            largest = max(range(len(work.trees)), key=lambda index: work.trees[index].size)
            raise RunError(
                f"Out of memory on {work.split.examples.origin(work.indices[largest])} alone "
                f"({work.trees[largest].size:,} tokens). Lower max_length, or see truetune plan for what would fit."
            )
        if self.world.device.type == "cuda":
            torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


def _place(table: Tensor, batch: Batch, values: Tensor) -> None:
    table[list(batch.examples)] = values
