"""Tries a model's fast paths one after another: the start-up check's comparison, and then a timing."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from truetune.core.batch import build_batch
from truetune.core.tree import TokenPath, Tree
from truetune.errors import RunError, first_line, is_out_of_memory, lost_gpu
from truetune.kernels.config import KernelConfig
from truetune.kernels.fast_path import FastPath, no_fallbacks
from truetune.kernels.screening.verdicts import Verdict
from truetune.kernels.selection import fast_paths_for
from truetune.kernels.startup_check import adapters_in_use, build_plan
from truetune.kernels.trials import Candidate, Installation, Trials, own_forward
from truetune.model.schemes.layers import exact_inputs
from truetune.model.scorer import Scorer

LAYOUT = "packed batches"  # the table's first row, on which the paths build
_NOISE = 1.03  # a path counts as slower only beyond this
_ROUNDS = 5  # and only if it is so in each
_PASSES = 4  # a round. The fastest counts, since the run's weights are loading on the same card.


@dataclass(frozen=True)
class Subject:
    """A model to try the paths on. It is pickled for the child process.

    Attributes:
        title: What the table calls it.
        load: Builds the model on its device.
        config: The passes in which the paths are compared.
        timed_tokens: The size of the pass that is timed. With 0, none is.
        depth: The model's share of the real one's blocks.
        paths_for: Lists the paths.
    """

    title: str
    load: Callable[[], Scorer]
    config: KernelConfig
    timed_tokens: int = 0
    depth: float = 1.0
    paths_for: Callable[[Scorer, KernelConfig], list[FastPath]] = fast_paths_for


class Cost(NamedTuple):
    """The time and memory of one pass."""

    seconds: float
    peak_bytes: int  # 0 on a device that does not count them


def is_worth_it(without: Cost, with_path: Cost) -> bool:
    """Tell whether a path is no slower, or saves a larger share of memory than it costs in time."""
    time_ratio = with_path.seconds / without.seconds
    memory_ratio = 1.0
    if without.peak_bytes:
        memory_ratio = with_path.peak_bytes / without.peak_bytes
    return time_ratio * min(memory_ratio, 1.0) <= _NOISE


def screen(
    subject: Subject, known: Sequence[Verdict] = (), on_start: Callable[[str], None] = lambda path: None
) -> Iterator[Verdict]:
    """Yield a verdict for each path, tried on top of those that were kept before it.

    Args:
        subject: The model and its passes.
        known: The verdicts of a process that died. Those paths are not tried again.
        on_start: Is told each path's name before any of its code runs.
    """
    scorer = subject.load()
    results = {verdict.path: verdict.result for verdict in known}
    with adapters_in_use(scorer, subject.config.trains), exact_inputs(scorer):
        bench = _Bench(scorer, subject)
        if LAYOUT not in results:
            yield bench.layout_verdict()
        for path in subject.paths_for(scorer, subject.config):
            if path.name not in results:
                on_start(path.name)
                verdict = bench.verdict(path)
                results[path.name] = verdict.result
                yield verdict
            if results[path.name] == "kept":
                bench.keep(path)
        bench.close()


class _Bench:
    def __init__(self, scorer: Scorer, subject: Subject) -> None:
        config = subject.config
        plain = KernelConfig(model=config.model, trains=config.trains, packing=config.packing, fast_paths=False)
        layout = build_plan(scorer, plain)
        self._scorer = scorer
        self._subject = subject
        self._installation = Installation(scorer)
        self._trials = Trials(scorer, config, own_forward(layout), self._installation)
        self._trials.calibrate()
        self._kept = Candidate(layout, memory=config.memory)

    def keep(self, path: FastPath) -> None:
        self._kept = self._with(path)

    def close(self) -> None:
        self._installation.remove()

    def layout_verdict(self) -> Verdict:
        layout = self._kept.layout
        if not layout.packing.packed:
            return Verdict(LAYOUT, "untried", "batches are padded")
        if layout.transform is None:
            return Verdict(LAYOUT, "untried", "logits are computed at every position")
        return self._with_errors(Verdict(LAYOUT, "kept"), self._kept)

    def verdict(self, path: FastPath) -> Verdict:
        try:
            return self._verdict(path)
        except Exception as error:  # whatever a path does must not end the others' trials
            if lost_gpu(error):
                raise
            if is_out_of_memory(error) or isinstance(error, RunError):
                return Verdict(path.name, "untried", "memory ran out", may_not_recur=True)
            return Verdict(path.name, "wrong", f"it failed with {type(error).__name__}: {first_line(error)}")

    def _with(self, path: FastPath) -> Candidate:
        return replace(self._kept, paths=(*self._kept.paths, path))

    def _verdict(self, path: FastPath) -> Verdict:
        trials = self._trials
        candidate = self._with(path)
        mismatch = trials.mismatch(candidate)
        if mismatch is not None and trials.allow_for_noise():
            mismatch = trials.mismatch(candidate)
        if mismatch is not None and trials.mismatch(self._kept) is not None:
            return Verdict(path.name, "untried", "the model's results differ without it too")
        if mismatch is not None:
            return Verdict(path.name, "wrong", mismatch)

        verdict = self._with_errors(Verdict(path.name, "kept"), candidate)
        if not self._subject.timed_tokens:
            return verdict
        return self._with_timing(verdict, candidate)

    def _with_errors(self, verdict: Verdict, candidate: Candidate) -> Verdict:
        self._installation.install(candidate)
        errors = self._trials.near.errors(self._trials.probe.run(candidate.plan()))
        return replace(verdict, value_error=errors.value, gradient_error=max(errors.gradients.values(), default=None))

    def _with_timing(self, verdict: Verdict, candidate: Candidate) -> Verdict:
        for _ in range(_ROUNDS):
            with_path = self._cost(candidate)
            try:
                without = self._cost(self._kept)
            except torch.OutOfMemoryError:
                return replace(verdict, reason="without it, memory ran out")
            verdict = replace(
                verdict,
                seconds=(without.seconds, with_path.seconds),
                peak_bytes=(without.peak_bytes, with_path.peak_bytes) if without.peak_bytes else None,
            )
            if is_worth_it(without, with_path):
                return verdict
        slowdown = with_path.seconds / without.seconds - 1
        return replace(verdict, result="slower", reason=f"it makes a pass {slowdown:.0%} slower")

    def _cost(self, candidate: Candidate) -> Cost:
        """Time passes with no memory savings, so that the peak shows what a path keeps for the backward pass."""
        scorer = self._scorer
        config = self._subject.config
        self._installation.install(Candidate(candidate.layout, candidate.paths))
        plan = candidate.plan()
        batch = build_batch(_timed_trees(self._subject, self._trials.probe.vocabulary), plan.packing).to(scorer.device)

        def one_pass() -> None:
            log_probs = scorer(batch).log_probs
            if log_probs.requires_grad:
                log_probs.mean().backward()
                scorer.zero_grad()

        with scorer.trying(plan), no_fallbacks(), torch.set_grad_enabled(config.trains):
            scorer.train(config.trains, config.passes.dropout)
            one_pass()  # builds the kernels
            return _measure(one_pass, scorer.device)


def _timed_trees(subject: Subject, vocabulary: int) -> list[Tree]:
    """Return a pass's sequences. Only their last tokens are targets, so the head has its share of the real model."""
    length = min(subject.config.passes.longest or subject.timed_tokens, subject.timed_tokens)
    trained = np.arange(length) >= length - math.ceil(length * subject.depth)
    rows = np.random.default_rng(0).integers(vocabulary // 2, size=(subject.timed_tokens // length, length))
    return [Tree((TokenPath.of(tokens, trained),)) for tokens in rows]


def _measure(one_pass: Callable[[], None], device: torch.device) -> Cost:
    on_gpu = device.type == "cuda"
    held = 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    fastest = math.inf
    for _ in range(_PASSES):
        start = now()
        one_pass()
        fastest = min(fastest, now() - start)
    return Cost(fastest, torch.cuda.max_memory_allocated(device) - held if on_gpu else 0)
