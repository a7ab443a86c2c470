"""One step's examples through the model: this rank's share of them, in micro-batches, over one denominator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from truetune import console
from truetune.batch import Batch, Fixed, build_batch, split
from truetune.data.order import Mismatched
from truetune.distributed.engines.engine import Engine, LossOf
from truetune.errors import RunError
from truetune.model.scorer import Scores
from truetune.objectives import Answers
from truetune.runs.setup import RunSetup
from truetune.tree import BRANCHES, CHOSEN, Examples, Tree

Result = TypeVar("Result")
_SMALLEST_PIPELINE_BATCH = 128  # tokens; below that, a pass costs more than the idle time that it saves


@dataclass
class Split:
    """A set of examples, and the reference model's log-probs for them: NaN where they are not known yet."""

    name: str
    examples: Examples
    reference: Tensor | None = None
    mismatched: "Split | None" = None

    @classmethod
    def of(cls, name: str, examples: Examples, job: RunSetup, size: int) -> "Split":
        def table() -> Tensor | None:
            return torch.full((size, BRANCHES), torch.nan) if job.objective.needs_reference else None

        crossed = Mismatched(examples, int(job.settings.max_length or 0))
        partner = cls(f"{name}-mismatched", crossed, table()) if job.objective.needs_baseline else None
        return cls(name, examples, table(), partner)


@dataclass
class StepBatch:
    split: Split
    indices: list[int]
    trees: list[Tree]
    batches: list[Batch] = field(default_factory=list)  # this rank's
    budget: int = 0  # that the batches were cut to


class Stepper:
    def __init__(self, engine: Engine, job: RunSetup) -> None:
        self.engine, self.world = engine, engine.world
        self.settings, self.objective = job.settings, job.objective
        self.budget = int(job.settings.micro_batch_tokens or 0)
        self.recomputes = bool(job.settings.gradient_checkpointing)
        # The loss's tensors follow the number of examples, so with fixed shapes they are kept off the device.
        self.loss_device = torch.device("cpu") if job.settings.fixed_shapes else self.world.device
        if job.settings.fixed_shapes:
            scorer = engine.scorer
            scorer.packing = replace(scorer.packing, fixed=_fixed_shape(job, scorer.packing.packed))

    def gather(self, split: Split, indices: list[int]) -> StepBatch:
        return self._batched(StepBatch(split, indices, [split.examples[index] for index in indices]))

    def count(self, work: StepBatch) -> int:
        return sum(map(self.objective.count, work.trees))

    def backward(self, work: StepBatch, loss_scale: float = 1.0) -> dict[str, float]:
        """Leave the step's gradients, times `loss_scale`, in the model. Returns the step's figures."""
        count = max(self.count(work), 1)
        sums = self._run(work, self.engine.accumulate, loss_scale / count)
        self.engine.exchange_gradients()
        norm = self.engine.gradient_norm()
        figures = {name: total / count for name, total in self._totals(sums).items()}
        return figures | {"grad_norm": float(norm) / loss_scale}

    def measure(self, work: StepBatch) -> dict[str, float]:
        """The loss and the objective's figures, summed over the examples."""
        return self._totals(self._run(work, self.engine.score, 1.0))

    def log_probs(self, work: StepBatch) -> Tensor:
        """`[examples, branches]`, for all the examples, on every rank."""

        def attempt() -> Tensor:
            found = torch.zeros(len(work.trees), BRANCHES, device=self.loss_device)
            self.engine.score(
                work.batches, lambda batch, scores: _place(found, batch, self._real(batch, scores.log_probs))
            )
            return found

        return self.world.all_reduce_sum(self._within_memory(work, attempt)).cpu()

    def _run(self, work: StepBatch, run: Callable[[Sequence[Batch], LossOf], None], weight: float) -> dict[str, Tensor]:
        device, table = self.loss_device, work.split.reference
        known = torch.zeros(len(work.trees), BRANCHES) if table is None else table[work.indices]
        # Before its first update a model is its own reference, so the first step needs no pass for that.
        own_reference = bool(known.isnan().any())
        reference = (torch.zeros_like(known) if own_reference else known).to(device, non_blocking=True)
        desirable = torch.tensor([bool(tree.desirable) for tree in work.trees]).to(device, non_blocking=True)
        counts = torch.tensor([self.objective.count(tree) for tree in work.trees]).to(device, non_blocking=True)
        baseline = self._baseline(work).to(device, non_blocking=True)
        chosen = sum(len(path.targets) for tree in work.trees for path in tree.paths if path.branch == CHOSEN)
        places: dict[tuple[int, ...], Tensor] = {}
        sums: dict[str, Tensor] = {}

        def answers(log_probs: Tensor, lengths: Tensor, at: Tensor) -> Answers:
            return Answers(log_probs, lengths, reference[at], desirable[at], baseline, chosen / len(work.trees) or 1)

        def loss_of(batch: Batch, scores: Scores) -> Tensor:
            at, log_probs = places[batch.examples], self._real(batch, scores.log_probs)
            if own_reference:
                reference[at] = log_probs.detach()
            loss = self.objective.loss(answers(log_probs, self._real(batch, batch.target_counts), at), self.settings)
            figures = {"loss": loss.total} | loss.figures
            if scores.balance is not None and torch.is_grad_enabled():
                figures["balance_loss"] = (self._real(batch, scores.balance) * counts[at]).sum()
                figures["loss"] = loss.total + figures["balance_loss"]
            for name, value in figures.items():
                sums[name] = sums[name] + value.detach()
            return figures["loss"] * weight

        def attempt() -> dict[str, Tensor]:
            # Every rank reports the same figures, even one with no example.
            nothing = torch.zeros(0, BRANCHES, device=device)
            names = ["loss", *self.objective.loss(answers(nothing, nothing, counts[:0]), self.settings).figures]
            sums.update({name: torch.zeros((), device=device) for name in [*names, "balance_loss"]})
            for batch in work.batches:
                places[batch.examples] = torch.tensor(batch.examples).to(device, non_blocking=True)
            run(work.batches, loss_of)
            return sums

        self._within_memory(work, attempt)
        if own_reference and table is not None:
            table[work.indices] = self.world.all_reduce_sum(reference).cpu()
        return sums

    def _real(self, batch: Batch, values: Tensor) -> Tensor:
        """A batch's values by example, without the rows of filler."""
        return values.to(self.loss_device)[: len(batch.examples)] if self.settings.fixed_shapes else values

    def _totals(self, sums: dict[str, Tensor]) -> dict[str, float]:
        totals = dict(zip(sums, self.world.all_reduce_sum(torch.stack(list(sums.values()))).tolist(), strict=True))
        return {name: value for name, value in totals.items() if value or name != "balance_loss"}

    def _baseline(self, work: StepBatch) -> Tensor:
        crossed = work.split.mismatched
        if crossed is None or crossed.reference is None:
            return torch.zeros(())
        ratios = self.log_probs(self.gather(crossed, work.indices)) - crossed.reference[work.indices]
        return ratios[:, CHOSEN].mean().clamp(min=0)

    def _batched(self, work: StepBatch) -> StepBatch:
        layout, work.budget = self.engine.scorer.packing, self.budget
        mine, budget = self._share(work.trees), self.budget
        if (fewest := self.engine.fewest_batches) > 1:
            budget = min(budget, max(sum(work.trees[index].size for index in mine) // fewest, _SMALLEST_PIPELINE_BATCH))
        groups = split(work.trees, layout, budget, mine)
        work.batches = [build_batch(work.trees, layout, group).to(self.world.device) for group in groups]
        for batch in work.batches if layout.fixed else ():
            if batch.input_ids.shape != layout.fixed[:2]:  # type: ignore[index]
                console.notice("An example outgrows the fixed shape, so a larger one is compiled too.")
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

    def _within_memory(self, work: StepBatch, attempt: Callable[[], Result]) -> Result:
        """Run `attempt`, and again in smaller pieces if memory runs out. The result does not depend on the pieces."""
        while True:
            if work.budget != self.budget:
                self._batched(work)
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self._use_less_memory(work)

    def _use_less_memory(self, work: StepBatch) -> None:
        divisible = [batch.tokens for batch in work.batches if len(batch.examples) > 1]
        scorer = self.engine.scorer
        if scorer.sharded or scorer.packing.fixed:  # other ranks are waiting inside a collective, or the shape is set
            raise RunError(
                f"Out of memory. The same command resumes with --micro_batch_tokens {max(self.budget // 2, 1)}, "
                "or with --gradient_checkpointing."
            )
        self.engine.discard_gradients()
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


def _fixed_shape(job: RunSetup, packed: bool) -> Fixed:
    """As near `micro_batch_tokens` as the examples allow: room for the largest, and for no more than a step."""
    summary, budget, examples = job.data.summary, int(job.settings.micro_batch_tokens or 0), job.plan.batch_size
    if packed:
        width = max(min(budget, examples * summary.largest), summary.largest)
        return Fixed(1, width + -width % 128, examples)
    paths = len(job.data.train[0].paths)
    width = min(summary.longest + -summary.longest % 128, int(job.settings.max_length or 0))
    return Fixed(max(min(budget // width, examples * paths), paths), width, examples)


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


def _place(table: Tensor, batch: Batch, values: Tensor) -> None:
    table[torch.tensor(batch.examples).to(table.device, non_blocking=True)] = values
