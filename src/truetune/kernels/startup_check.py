"""Builds the execution plan. Every shortcut is first compared with the model's own forward, on the real weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from truetune.core.batch import Packing, build_batch
from truetune.errors import InputError, TruetuneError, first_line, is_out_of_memory, lost_gpu
from truetune.kernels import tf32
from truetune.kernels.config import KernelConfig
from truetune.kernels.fast_path import FastPath, forget_failures
from truetune.kernels.findings import Findings, examine
from truetune.kernels.fixed_shapes import dense_attention
from truetune.kernels.image_check import ImageCheck
from truetune.kernels.probe import Outcome, Probe
from truetune.kernels.reference import with_rounding_noise
from truetune.kernels.remembered import CheckRecord
from truetune.kernels.selection import fast_paths_for
from truetune.kernels.tolerance import Expectation
from truetune.kernels.trials import Agree, Candidate, Installation, Trials, alone, own_forward
from truetune.model.capabilities import rope_switch_length, why_not_packed
from truetune.model.checkpointing import CheckpointConfig, save_activation_memory
from truetune.model.execution import ExecutionPlan
from truetune.model.schemes.layers import exact_inputs
from truetune.model.scorer import Scorer
from truetune.model.vision import Vision
from truetune.model.wrappers import local
from truetune.notices import notice


def build_plan(
    scorer: Scorer,
    config: KernelConfig,
    vision: Vision | None = None,
    agree: Agree = alone,
    identity: str | None = None,
) -> ExecutionPlan:
    """Find the fastest layout, head and kernels that give the model's own results.

    The fast paths that pass, and the run's checkpointing, offloading and tiling, are left installed in the model.

    Args:
        scorer: The model. It has adopted no plan yet.
        config: What the run asks for, and the passes that it will make.
        vision: The model's image path, if the run has images.
        agree: Makes the ranks that check together come to one result.
        identity: A digest of the weights and their layout. With it, a check that has passed is not made again.

    Returns:
        The plan, for `scorer.adopt`.
    """
    scorer.eval()
    forget_failures()
    if scorer.device.type == "cuda":
        tf32.turn_off()  # the reference runs without it, and it is then tried as a fast path
    builder = _PlanBuilder(scorer, config, vision, agree)
    plan = builder.build(identity if vision is None else None)

    if plan.packing.packed:
        shape = config.passes.packed_shape
    else:
        shape = config.passes.padded_shape
    return replace(plan, packing=replace(plan.packing, fixed=shape))


def add_memory_savings(scorer: Scorer, memory: CheckpointConfig, dropout: bool) -> str | None:
    """Install savings that a run turns to after its check, unless they change its results. Returns how.

    The probe runs by the adopted plan, before and after. The model must hold no gradients.
    """
    probe = Probe(scorer, trains=True, dropout=dropout, all_weights=True)

    def outcome() -> Outcome:
        with torch.random.fork_rng([scorer.device] if scorer.device.type == "cuda" else []):  # each pass draws alike
            return probe.run(scorer.plan)

    with adapters_in_use(scorer, trains=True), exact_inputs(scorer):
        expected = Expectation(outcome(), None, scorer.dtype)
        with with_rounding_noise(scorer):  # a GPU adds up in another order each time
            expected.allow_noise(outcome())
        undo = save_activation_memory(scorer, memory)
        mismatch = expected.mismatch(outcome())
    if mismatch is not None:
        undo()
    return mismatch


class _PlanBuilder:
    def __init__(self, scorer: Scorer, config: KernelConfig, vision: Vision | None, agree: Agree) -> None:
        self._scorer = scorer
        self._config = config
        self._agree = agree
        self._installation = Installation(scorer)
        self._paths = tuple(fast_paths_for(scorer, config))
        self._padded = replace(scorer.plan, packing=_padded_packing(scorer, config), vision=vision)
        if config.fixed_shapes:
            self._padded = replace(self._padded, attention=dense_attention)
        if config.packing:
            self._why_padded = why_not_packed(scorer.base)
        else:
            self._why_padded = "packing is off"
        self._at_full_size = True

    def build(self, identity: str | None) -> ExecutionPlan:
        record = None
        findings = None
        if identity is not None:
            identity += f" {self._padded.packing}"
            record = CheckRecord(identity, self._scorer, self._config, self._paths)
            findings = record.read()

        if self._agree("unchecked" if findings is None else None) is None:
            assert findings is not None
            chosen = self._wanted(findings)
            self._installation.install(chosen)
        else:
            with adapters_in_use(self._scorer, self._config.trains), exact_inputs(self._scorer):
                findings, chosen, passed_whole = self._check()
            if record is not None and passed_whole:
                record.write(findings)
        self._say(findings, chosen.layout)
        return chosen.plan()

    def _wanted(self, findings: Findings) -> Candidate:
        """Return the fastest candidate, which is what a run gets if nothing differs."""
        packing = self._padded.packing
        if findings.balance is not None:
            packing = replace(packing, minimal=False)
        if self._why_padded is None:
            packing = _packed(packing, self._scorer.device)
        layout = replace(self._padded, packing=packing, transform=findings.transform, balance=findings.balance)
        return Candidate(layout, self._paths, self._config.memory)

    def _check(self) -> tuple[Findings, Candidate, bool]:
        """Return the findings, the candidate that is kept, and whether that is the wanted one at the run's size."""
        trials = self._own_forward_trials(self._config.passes.dropout)
        is_random = trials.is_random and self._config.passes.dropout
        if is_random:
            trials = self._own_forward_trials(dropout=False)
        self._refuse_if_untrainable(trials)
        trials.calibrate()
        images = ImageCheck(trials, self._padded, self._config.model)
        self._padded = replace(self._padded, vision=images.vision)

        sequence = build_batch(trials.probe.trees[:1], self._padded.packing).to(self._scorer.device)
        with self._scorer.trying(self._padded):
            findings = examine(self._scorer, self._config, sequence)
        wanted = self._wanted(findings)

        chosen = wanted
        kernel_trials = trials
        if is_random:
            chosen = replace(wanted, layout=self._matching_layout(trials, wanted.layout))
            kernel_trials = self._trials_with_dropout(chosen.layout) or trials
        if not _passes(kernel_trials, chosen):
            chosen = self._keep_what_matches(trials, kernel_trials, chosen)
        self._installation.install(chosen)

        chosen, why_padded = images.settle(chosen, _unpacked(chosen))
        self._why_padded = why_padded or self._why_padded
        if not chosen.layout.packing.packed and trials.feels_padding():
            raise InputError(f"{self._config.model} cannot be trained: its predictions change with a batch's padding.")
        if kernel_trials.fitted_tokens is not None:
            notice(
                "check_out_of_memory",
                f"The start-up check ran out of memory on a pass of {self._config.passes.pass_tokens:,} tokens, "
                f"so it was made on {kernel_trials.fitted_tokens:,}.",
                settings=["micro_batch_tokens"],
            )
        if kernel_trials.is_loose:
            notice(
                "check_limits_wide",
                "Rounding moves this model's own results so far that the start-up check finds only gross errors.",
                remedy="" if self._scorer.dtype == torch.float32 else "`precision=fp32` is more exact.",
            )
        was_strict = self._at_full_size and kernel_trials.fitted_tokens is None and not kernel_trials.is_loose
        return findings, chosen, chosen == wanted and was_strict

    def _own_forward_trials(self, dropout: bool) -> Trials:
        reference = own_forward(self._padded)
        try:
            return Trials(self._scorer, self._config, reference, self._installation, self._agree, dropout)
        except Exception as error:  # the model's code, or a remote model's
            if isinstance(error, TruetuneError) or is_out_of_memory(error) or lost_gpu(error):
                raise
            raise InputError(
                f"{self._config.model} cannot be trained: on text alone it fails with "
                f"{type(error).__name__}: {first_line(error)}"
            ) from None

    def _refuse_if_untrainable(self, trials: Trials) -> None:
        refusal = f"{self._config.model} cannot be trained"
        if not trials.is_finite and self._scorer.dtype == torch.float32:
            raise InputError(f"{refusal}: its predictions are not finite. Its weights are broken.")
        if not trials.is_finite:
            raise InputError(f"{refusal}: its predictions are not finite.", remedy="Try `precision=fp32`.")
        if trials.sees_ahead():
            raise InputError(f"{refusal}: it is not causal. Its predictions change with the tokens that come later.")

    def _trials_with_dropout(self, layout: ExecutionPlan) -> Trials | None:
        """Return trials against the plain packed layout, whose attention dropout is keyed as the kernels' is."""
        if not layout.packing.packed:
            return None
        trials = Trials(self._scorer, self._config, layout, self._installation, self._agree, dropout=True)
        if trials.is_random:  # router noise, say
            return None
        trials.calibrate()
        return trials

    def _keep_what_matches(self, trials: Trials, kernel_trials: Trials, wanted: Candidate) -> Candidate:
        """Something differs: find out what, a part at a time."""
        kept = Candidate(wanted.layout)
        if kernel_trials is trials:
            kept = Candidate(self._matching_layout(trials, wanted.layout))
        kept = self._with_memory_savings(trials, kept)
        if not kept.layout.packing.packed:
            kernel_trials = trials

        with_all_paths = replace(kept, paths=wanted.paths)
        changed = with_all_paths != wanted or not self._at_full_size
        if changed and kernel_trials.mismatch(with_all_paths, self._at_full_size) is None:
            return with_all_paths
        for path in wanted.paths:
            candidate = replace(kept, paths=(*kept.paths, path))
            mismatch = kernel_trials.mismatch(candidate, self._at_full_size)
            if mismatch is None:
                kept = candidate
            else:
                _say_path_is_off(path, mismatch)
        return kept

    def _matching_layout(self, trials: Trials, wanted: ExecutionPlan) -> ExecutionPlan:
        """Add the model's faster attention, the chunked head and packing to its own forward, each if it matches."""

        def mismatch(layout: ExecutionPlan) -> str | None:
            found = trials.mismatch(Candidate(layout), at_full_size=False)
            if found is not None and trials.allow_for_noise():
                return trials.mismatch(Candidate(layout), at_full_size=False)
            return found

        if mismatch(wanted) is None:
            return wanted
        layout = replace(_unpacked(Candidate(wanted)).layout, transform=None)
        if mismatch(layout) is not None:
            layout = replace(layout, padded_attention="eager")
        with_head = replace(layout, transform=wanted.transform)
        if mismatch(with_head) is None:
            layout = with_head
        if not wanted.packing.packed:
            return layout
        packed = replace(layout, packing=wanted.packing)
        self._why_padded = mismatch(packed)
        if self._why_padded is None:
            return packed
        return layout

    def _with_memory_savings(self, trials: Trials, plain: Candidate) -> Candidate:
        """Add the run's memory savings and its size to a layout that has matched on short sequences."""
        memory = self._config.memory
        candidate = replace(plain, memory=memory)
        mismatch = trials.mismatch(candidate)
        if mismatch is None:
            return candidate
        if plain.layout.packing.packed and trials.mismatch(_unpacked(candidate)) is None:
            self._why_padded = mismatch
            return _unpacked(candidate)

        if memory != CheckpointConfig():
            fails_when_short = trials.mismatch(candidate, at_full_size=False) is not None
            if fails_when_short or trials.mismatch(plain) is None:
                raise InputError(
                    f"{self._config.model} gives other results with {' and '.join(memory.describe(0))}: {mismatch}.",
                    remedy="Train with `gradient_checkpointing=false` and `mlp_tile_tokens=0`.",
                )
        self._at_full_size = False
        notice(
            "check_on_short_sequences",
            "The start-up check was made on short sequences only, since the model's own results change with the size "
            f"of its batch: {mismatch}.",
        )
        return candidate

    def _say(self, findings: Findings, layout: ExecutionPlan) -> None:
        if findings.lacks_balance:
            notice("no_balance_loss", "No balance loss is added: transformers defines none for this model's experts.")
        if layout.balance is not None:
            notice(
                "balance_loss",
                f"The loss includes the experts' balance loss, times {layout.balance.coefficient:g} "
                "(router_aux_loss_coef).",
                settings=["router_aux_loss_coef"],
            )
        if layout.packing.alone_above is not None:
            notice(
                "long_examples_alone",
                f"Examples above {layout.packing.alone_above:,} tokens run alone, "
                "since they change the model's positions.",
            )
        if not layout.packing.packed:
            notice("padded", f"Batches are padded, which is slower: {self._why_padded}.", settings=["packing"])
        if layout.transform is None:
            notice(
                "whole_logits",
                "Logits are computed at every position, which takes more memory: the model's head is unusual.",
            )


def _passes(trials: Trials, candidate: Candidate) -> bool:
    if trials.mismatch(candidate) is None:
        return True
    return trials.allow_for_noise() and trials.mismatch(candidate) is None


def _say_path_is_off(path: FastPath, mismatch: str) -> None:
    notice(
        "fast_path_off",
        f"The fast path for {path.name} is off, and its slower reference implementation is used: {mismatch}.",
    )


def _padded_packing(scorer: Scorer, config: KernelConfig) -> Packing:
    packing = replace(scorer.plan.packing, minimal=not config.whole_examples)
    switch = rope_switch_length(scorer.base.config)
    if switch is not None and switch < config.max_length:
        return replace(packing, minimal=False, alone_above=switch)
    return packing


def _packed(padded: Packing, device: torch.device) -> Packing:
    if device.type == "cuda":
        return replace(padded, packed=True, multiple=64, most_copies=3)
    if device.type == "mps":
        return replace(padded, packed=True, most_copies=3)
    return replace(padded, packed=True)


def _unpacked(candidate: Candidate) -> Candidate:
    packing = replace(candidate.layout.packing, packed=False, multiple=1, most_copies=None)
    return replace(candidate, layout=replace(candidate.layout, packing=packing))


@contextmanager
def adapters_in_use(scorer: Scorer, trains: bool) -> Iterator[None]:
    """Give a new adapter small values for a while. It adds zero, which would hide an error in its arithmetic."""
    idle = []
    for name, weight in scorer.named_parameters():
        # Under ZeRO 3 a weight is empty here.
        if trains and ".lora_B." in name and local(weight).numel() and not local(weight).any():
            idle.append(weight)
    generator = torch.Generator().manual_seed(0)
    for weight in idle:
        values = local(weight)
        values.copy_(torch.randn(values.shape, generator=generator) * 0.02 / values.shape[1] ** 0.5)
    try:
        yield
    finally:
        for weight in idle:
            local(weight).zero_()  # FSDP2 may have moved its values since
