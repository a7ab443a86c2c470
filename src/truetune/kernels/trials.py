"""Trials of an execution plan, with its fast paths and memory savings in place, against a reference."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truetune.core.tree import Tree
from truetune.errors import RunError, first_line, is_out_of_memory, lost_gpu
from truetune.kernels import probe, tf32
from truetune.kernels.attention_check import AttentionCheck
from truetune.kernels.config import KernelConfig
from truetune.kernels.fast_path import FastPath, no_fallbacks
from truetune.kernels.probe import Outcome, Probe, ballast_trees, probe_trees
from truetune.kernels.reference import in_fp32, with_rounding_noise
from truetune.kernels.tolerance import CEILINGS, ERROR_FACTOR, Expectation
from truetune.model.capabilities import position_limit
from truetune.model.checkpointing import CheckpointConfig, save_activation_memory
from truetune.model.execution import ExecutionPlan
from truetune.model.scorer import Scorer, generator_state

# Given what this rank found wrong, if anything, returns what some rank found, so that all take the same path.
Agree = Callable[[str | None], str | None]

_UNMOVED = 1e-4  # with the same shapes, a token's arithmetic is the same, whatever the tokens that it cannot see
_OUT_OF_MEMORY = "out of memory"


def alone(finding: str | None) -> str | None:
    """Agree with no other rank."""
    return finding


def own_forward(plan: ExecutionPlan) -> ExecutionPlan:
    """Return the plan that runs the model as transformers does: eagerly, on padded rows, through its own head."""
    packing = replace(plan.packing, packed=False)
    return ExecutionPlan(packing=packing, padded_attention="eager", vision=plan.vision)


@dataclass(frozen=True)
class Candidate:
    """One way to compute the run's passes."""

    layout: ExecutionPlan  # without any fast path's kernels
    paths: tuple[FastPath, ...] = ()
    memory: CheckpointConfig = CheckpointConfig()

    def plan(self) -> ExecutionPlan:
        plan = self.layout
        for path in self.paths:
            plan = path.plan(plan)
        return replace(plan, fast_paths=tuple(path.name for path in self.paths))


class Installation:
    """The changes to a model's modules that are in place: one candidate's at a time."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._undos = ExitStack()
        self._in_place: tuple[tuple[FastPath, ...], CheckpointConfig] | None = None

    def install(self, candidate: Candidate) -> None:
        """Put the candidate's changes in place. Those that are there already stay, and with them any compiled code."""
        wanted = (candidate.paths, candidate.memory)
        if wanted == self._in_place:
            return
        self.remove()
        for path in candidate.paths:
            self._undos.callback(path.apply(self._scorer))
        self._undos.callback(save_activation_memory(self._scorer, candidate.memory))
        self._in_place = wanted

    def remove(self) -> None:
        self._in_place = None
        self._undos.close()


class Trials:
    """Compares candidates with the `reference` plan, on the real weights.

    A trial has two parts. First come three short sequences. Then the same three come at the run's last positions,
    behind ballast that brings the batch to the run's size. Ballast weighs nothing in the loss, so the reference needs
    none, and stays cheap at any length.

    In 16 bits, both sides are measured against the reference in fp32, and the reference's own error sets the limit.
    """

    def __init__(
        self,
        scorer: Scorer,
        config: KernelConfig,
        reference: ExecutionPlan,
        installation: Installation,
        agree: Agree = alone,
        dropout: bool = False,
    ) -> None:
        self.scorer = scorer
        self.agree = agree
        self.probe = Probe(scorer, config.trains, dropout, all_weights=config.compile)
        self._trains = config.trains
        self._reference = reference
        self._installation = installation
        self._attention: AttentionCheck | None = None

        self._fp32_as_tf32 = config.tf32 and scorer.dtype == torch.float32 and scorer.device.type == "cuda"
        self.precision = torch.float16 if self._fp32_as_tf32 else scorer.dtype  # TF32 has as many digits as fp16
        self._longest = min(config.passes.longest, position_limit(scorer.base.config) or config.passes.longest)
        self._pass_tokens = config.passes.pass_tokens
        self.fitted_tokens: int | None = None  # if the last trial's pass had to be smaller than the run's

        installation.remove()
        before = generator_state(scorer.device)
        self._first = self.probe.run(reference)
        drew = not torch.equal(before, generator_state(scorer.device))
        # Keyed dropout draws nothing. What else a model draws, no two layouts draw alike.
        self.is_random = agree("random" if drew else None) is not None
        self.is_finite = bool(self._first.log_probs.isfinite().all())
        self._expected: dict[int, Expectation] = {}  # by the probe's first position

    @property
    def near(self) -> Expectation:
        """What is expected of the short sequences, from position 0."""
        return self._expected[0]

    @property
    def is_loose(self) -> bool:
        return any(expected.is_loose for expected in self._expected.values())

    def calibrate(self) -> None:
        """Measure the reference's own error, near and far. This comes before any trial."""
        self._installation.remove()
        self._expected[0] = self._expectation(0, self._first)
        offset = self._longest - probe.LONGEST_PATH
        if offset <= 0:
            return
        far = self._if_it_runs(lambda: self.probe.run(self._reference, offset))
        if far is None:  # some models take no positions
            return
        if self._on_any_rank(not self.near.holds_for(far)):
            self._expected[offset] = self._expectation(offset, far)
        else:  # most models see only the distances between tokens, which saves a second pass in fp32
            self._expected[offset] = self.near

    def allow_for_noise(self) -> bool:
        """Widen the limits that no higher precision has set. Returns whether there were any."""
        self._installation.remove()
        routing = self.probe.routing
        widened = False
        for offset, expected in self._expected.items():
            if routing is not None and not routing.choices:  # rounding can tip such a router, too rarely to measure
                expected.allow_the_most()
                widened = True
            elif not expected.has_exact:
                expected.allow_noise(self._noisy(offset))
                widened = True
        return widened

    def sees_ahead(self) -> bool:
        """Return whether a token's prediction depends on later tokens.

        The pair's rows start alike, and must score alike.
        """
        log_probs = self._first.log_probs
        difference = float((log_probs[probe.PROMPT_IN_CHOSEN] - log_probs[probe.PROMPT_IN_REJECTED]).abs().max())
        if not self._on_any_rank(difference > _UNMOVED / 10):
            return False
        # Two rows may round differently. One row, run twice, does so only by chance.
        moved = self._moved(self._reference, log_probs, "answer", probe.PROMPT_IN_CHOSEN)
        by_chance = self._moved(self._reference, log_probs, None, probe.PROMPT_IN_CHOSEN)
        if self.probe.routing is None:
            limit = _UNMOVED
        else:
            limit = CEILINGS[self.precision].value
        return self._on_any_rank(moved > max(limit, ERROR_FACTOR * by_chance))

    def feels_padding(self) -> bool:
        """Return whether the model gives a sequence other log-probs alone than in a padded batch."""
        single = self.probe.log_probs(self._reference, self.probe.trees[:1])
        error = float((single - self._first.log_probs[: len(single)]).abs().mean())
        if not self._on_any_rank(error > CEILINGS[self.precision].value):
            return False
        return self._on_any_rank(error > ERROR_FACTOR * self.near.errors(self._noisy(0)).value)

    def mismatch(self, candidate: Candidate, at_full_size: bool = True) -> str | None:
        """Install the candidate and try it. Returns what is wrong with it, on any rank."""
        if candidate.paths and candidate.layout.packing.packed and self._attention is None:
            self._installation.remove()
            self._attention = AttentionCheck(self.scorer, candidate.layout, self._trains, self.precision)

        def install() -> None:
            candidate.plan()  # a path may import its kernel only now
            self._installation.install(candidate)

        mismatch = self._attempt(install)
        if mismatch is not None:
            return mismatch
        plan = candidate.plan()
        mismatch = self._attempt(lambda: self._compare_short(plan))
        if mismatch == _OUT_OF_MEMORY:
            raise RunError(
                f"Out of memory in the start-up check, on a batch of {probe.TOKENS} tokens.",
                remedy="truetune plan, with the same settings, says what would fit.",
            )
        if mismatch is None and at_full_size:
            return self._mismatch_at_full_size(plan)
        return mismatch

    def _mismatch_at_full_size(self, plan: ExecutionPlan) -> str | None:
        """Running out of memory says nothing of a plan's results, so the pass is made again at half the size."""
        self.fitted_tokens = None
        if self._longest <= probe.LONGEST_PATH and self._pass_tokens <= probe.TOKENS:
            return None
        tokens = self._pass_tokens
        while True:
            mismatch = self._attempt(lambda: self._compare_full(plan, tokens))  # noqa: B023
            if mismatch != _OUT_OF_MEMORY:
                return mismatch
            if tokens <= probe.TOKENS:
                return None
            tokens //= 2
            self.fitted_tokens = tokens

    def _compare_short(self, plan: ExecutionPlan) -> str | None:
        found = self.probe.run(plan)
        if plan.packing.packed:
            leak = self._moved(plan, found.log_probs, "sequence", probe.PAIR_TARGETS)
            # Other tokens change an expert's batch, and so its rounding.
            if leak > (_UNMOVED if self.probe.routing is None else self.near.limits.value):
                return f"one example changes the log-probs of the next by {leak:.2g}"
        mismatch = self.near.mismatch(found)
        if mismatch is None and plan.packing.packed and self._attention is not None:
            return self._attention.mismatch(plan.attention)
        return mismatch

    def _compare_full(self, plan: ExecutionPlan, tokens: int) -> str | None:
        offset = max(self._expected)
        found = self.probe.run(plan, offset, self._ballast(plan, tokens))
        mismatch = self._expected[offset].mismatch(found)
        if mismatch is not None:
            return f"in a pass of {tokens:,} tokens, with positions up to {offset + probe.LONGEST_PATH:,}, {mismatch}"
        if plan.packing.packed and self._attention is not None:
            return self._attention.mismatch_at_length(plan.attention, min(self._longest, tokens))
        return None

    def _ballast(self, plan: ExecutionPlan, tokens: int) -> list[Tree]:
        """Return sequences as long as the run's that, with the probe, make a batch of about `tokens`."""
        if plan.packing.packed:
            length = max(min(self._longest, tokens), probe.LONGEST_PATH)
            whole, rest = divmod(tokens, length)
            lengths = [length] * whole + [rest]
        else:  # the probe's rows are padded to the same width
            length = max(min(self._longest, tokens // (probe.PADDED_ROWS + 1)), probe.LONGEST_PATH)
            lengths = [length] * (tokens // length - probe.PADDED_ROWS)
        return ballast_trees(self.probe.vocabulary, [length for length in lengths if length > 1])

    def _attempt(self, compare: Callable[[], str | None]) -> str | None:
        """Run a comparison on every rank. An error counts as a mismatch, unless it is for want of memory."""
        try:
            with no_fallbacks():
                mismatch = compare()
        except Exception as error:  # whatever goes wrong, the plain path is the answer
            if lost_gpu(error):  # every later trial would fail, through no fault of its own
                raise
            if self.scorer.device.type == "cuda" and not is_out_of_memory(error):
                torch.cuda.synchronize(self.scorer.device)  # raises such a fault, where a library has reworded it
            self.probe.abandon_pass()
            if is_out_of_memory(error):
                mismatch = _OUT_OF_MEMORY
            else:
                mismatch = f"it failed with {type(error).__name__}: {first_line(error)}"
        return self.agree(mismatch)

    def _expectation(self, offset: int, own: Outcome) -> Expectation:
        if self._fp32_as_tf32:
            self._installation.install(Candidate(self._reference, (tf32.FAST_PATH,)))
            rounded = self.probe.run(self._reference, offset)
            self._installation.remove()
            return Expectation(rounded, own, self.precision)
        if self.precision == torch.float32:
            return Expectation(own, None, self.precision)

        def run_in_fp32() -> Outcome:
            with in_fp32(self.scorer):
                return self.probe.run(self._reference, offset)

        return Expectation(own, self._if_it_runs(run_in_fp32), self.precision)  # a layer may take 16 bits only

    def _if_it_runs(self, run: Callable[[], Outcome]) -> Outcome | None:
        """Return the outcome, or None if the pass fails on any rank."""
        outcomes: list[Outcome] = []
        if self._attempt(lambda: outcomes.append(run())) is not None:
            return None
        return outcomes[0]

    def _noisy(self, offset: int) -> Outcome:
        with with_rounding_noise(self.scorer):
            return self.probe.run(self._reference, offset)

    def _moved(self, plan: ExecutionPlan, before: Tensor, changed: probe.Part | None, watched: slice) -> float:
        """Measure how far the `watched` log-probs move when tokens that they cannot see change."""
        after = self.probe.log_probs(plan, probe_trees(self.probe.vocabulary, changed))
        moves = (after - before)[watched].abs()
        if self.probe.routing is None:
            return float(moves.max())
        return float(moves.mean())

    def _on_any_rank(self, condition: bool) -> bool:
        return self.agree("yes" if condition else None) is not None
