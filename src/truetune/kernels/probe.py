"""A few short sequences through the scorer, and how far the result is from the model's own."""

import math
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune.core.batch import Batch, Request, build_batch
from truetune.core.tree import REJECTED, TokenPath, Tree
from truetune.errors import first_line
from truetune.kernels.attention_check import ERROR_FACTOR, AttentionCheck
from truetune.kernels.fast_path import FastPath
from truetune.kernels.reference import PinnedRouting, in_fp32
from truetune.model.capabilities import has_experts
from truetune.model.layers.heads import HeadCall, OutputLayer
from truetune.model.scorer import Scorer

# Given this rank's fault, if any, returns one that some rank found, so that all take the same path.
Agree = Callable[[str | None], str | None]
Part = Literal["sequence", "answer"] | None


class Errors(NamedTuple):
    value: float  # mean error of a log-prob
    gradients: dict[str, float]  # relative error, by kind of weight


class Limits(NamedTuple):
    value: float
    gradient: float


# The bounds on a limit, which otherwise follows the reference's own error.
_LEAST = {torch.float32: Limits(1e-4, 2e-3), torch.float16: Limits(1e-3, 4e-3), torch.bfloat16: Limits(8e-3, 0.016)}
_MOST = {torch.float32: Limits(1e-2, 0.05), torch.float16: Limits(0.2, 0.4), torch.bfloat16: Limits(0.6, 0.7)}
_UNMOVED = 1e-4  # with the same shapes, a token's arithmetic is the same, whatever the tokens that it cannot see
_FIRST, _PROMPT, _ANSWERS = 11, 7, (8, 7)
_EQUALLY_WEIGHTED = 12  # the last targets, which take the head's shortcut for equal weights


class Outcome(NamedTuple):
    log_probs: Tensor
    gradients: dict[str, Tensor]  # projections, by kind of weight


def probe_trees(vocabulary: int, changed: Part = None) -> list[Tree]:
    """A sequence, then a prompt with two answers. The `changed` part gets other tokens."""
    ids = np.random.default_rng(0).integers(min(vocabulary, 256) // 2, min(vocabulary, 4096), 64)
    first, prompt, chosen, rejected, rest = np.split(ids, np.cumsum([_FIRST, _PROMPT, *_ANSWERS]))
    first[0], prompt[0] = sorted([first[0], prompt[0]], key=lambda token: token.tobytes())  # so it is packed first
    if changed:
        part = first[1:] if changed == "sequence" else chosen
        part[:] = rest[: len(part)]
    pair = TokenPath.of([*prompt, *chosen]), TokenPath.of([*prompt, *rejected], branch=REJECTED)
    return [Tree((TokenPath.of(first),)), Tree(pair)]


class Check:
    """Compares the scorer, as it is set up now, with the model's own eager forward on padded rows.

    In 16 bits, both are measured against that forward in fp32, and the model's own error sets the limit.
    """

    def __init__(self, scorer: Scorer, agree: Agree, gradients: bool, all_weights: bool = False) -> None:
        """The gradients of the first and last weight of each kind stand for the rest, which saves most of the work.

        With `all_weights` the others are formed too, so that compiled code sees what it will see in training.
        """
        self.scorer, self.agree, self.trains = scorer, agree, gradients
        # ZeRO 3 forms the weights' gradients only inside its own step. Attention's are still checked.
        trained = [weight for weight in scorer.parameters() if weight.requires_grad]  # a stage may have none
        self.gradients = gradients = gradients and bool(trained) and not hasattr(trained[0], "ds_id")
        self.vocabulary = scorer.base.config.get_text_config(decoder=True).vocab_size
        self.trees = probe_trees(self.vocabulary)
        self.routes = has_experts(scorer.base)  # other tokens then change an expert's batch, and so its rounding
        self.routing = PinnedRouting()
        self.attention: AttentionCheck | None = None
        kinds: dict[str, list[Tensor]] = {}
        for name, weight in scorer.base.named_parameters():
            if gradients and weight.requires_grad:
                kinds.setdefault(re.sub(r"\.\d+\b", ".*", name), []).append(weight)
        self.sampled = {kind: weights[:1] + weights[1:][-1:] for kind, weights in kinds.items()}
        whole = all_weights or scorer.sharded  # FSDP2 notes once which weights train
        self.resting = [] if whole else [weight for weights in kinds.values() for weight in weights[1:-1]]
        with self._as_the_model_is():
            self.expected = self._run(self.trees, gradients)
            self.exact = self._in_fp32() or self.expected
        self.limits = self._limits(self._errors(self.expected))

    def sees_ahead(self) -> bool:
        """Whether a token's prediction depends on later tokens. The pair's rows start alike, and must score alike."""
        rows = self.expected.log_probs[_FIRST - 1 :].split([_PROMPT + answer - 1 for answer in _ANSWERS])
        suspect = float((rows[0][: _PROMPT - 1] - rows[1][: _PROMPT - 1]).abs().max()) > _UNMOVED / 10
        if self.agree("suspect" if suspect else None) is None:
            return False
        prompt = slice(_FIRST - 1, _FIRST + _PROMPT - 2)
        with self._as_the_model_is():  # two rows may round differently; one row, run twice, does so only by chance
            moved, by_chance = (self._moved(self.expected, changed, prompt) for changed in ("answer", None))
        limit = _MOST[self.scorer.dtype].value if self.routes else _UNMOVED
        return self.agree("moved" if moved > max(limit, ERROR_FACTOR * by_chance) else None) is not None

    def feels_padding(self) -> bool:
        """Whether the model gives a sequence other log-probs alone than in a padded batch."""
        with self._as_the_model_is():
            alone = self._run(self.trees[:1], gradients=False).log_probs
        error = float((alone - self.expected.log_probs[: len(alone)]).abs().mean())
        if self.agree("suspect" if error > _MOST[self.scorer.dtype].value else None) is None:
            return False
        return self.agree("moved" if error > ERROR_FACTOR * self._noise().value else None) is not None

    def allow_for_noise(self) -> None:
        """Where no higher precision gave the reference's own error, see how far the model magnifies rounding."""
        if self.routes and not self.routing.choices:  # rounding can change a token's experts, too rarely to measure
            self.limits = self._limits(Errors(math.inf, dict.fromkeys(self.limits.gradients, math.inf)))
        elif self.exact is self.expected:
            self.limits = self._limits(self._noise())

    def keep(self, paths: Sequence[FastPath]) -> str | None:
        """Apply `paths`, and take them back if the check then fails."""
        if paths and self.attention is None and self.scorer.packing.packed:
            self.attention = AttentionCheck(self.scorer, self.trains)
        undos = []
        fault = None
        try:
            for path in paths:
                undos.append(path.apply(self.scorer))
        except Exception as error:
            fault = first_line(error)
        if (fault := self.agree(fault) or self.fault()) is None:
            self.scorer.replan(fast_paths=(*self.scorer.plan.fast_paths, *(path.name for path in paths)))
        else:
            for undo in reversed(undos):
                undo()
        return fault

    def fault(self) -> str | None:
        try:
            fault = self._compare()
        except Exception as error:  # whatever goes wrong, the plain path is the answer
            self._abandon_pass()
            fault = f"it failed with {type(error).__name__}: {first_line(error)}"
        return self.agree(fault)

    def _compare(self) -> str | None:
        found = self._run(self.trees, self.gradients)
        leak = self._moved(found, "sequence", slice(_FIRST - 1, None)) if self.scorer.packing.packed else 0.0
        errors, limits = self._errors(found), self.limits
        if leak > (limits.value if self.routes else _UNMOVED):
            return f"one example changes the log-probs of the next by {leak:.2g}"
        if not errors.value <= limits.value:
            return f"its log-probs differ from the model's own by {errors.value:.2g}"
        for kind, error in errors.gradients.items():
            if not error <= limits.gradients[kind]:
                return f"its gradients for {kind} differ from the model's own by {error:.1%}"
        return self.attention.fault(self.scorer.plan.attention) if self.attention else None

    def _in_fp32(self) -> Outcome | None:
        if self.scorer.dtype == torch.float32:
            return None
        try:
            with in_fp32(self.scorer):
                exact = self._run(self.trees, self.gradients)
        except Exception:  # a layer that has kernels for 16 bits only
            self._abandon_pass()
            exact = None
        return exact if self.agree(None if exact else "no fp32") is None else None

    def _limits(self, own: Errors) -> Errors:
        least, most = _LEAST[self.scorer.dtype], _MOST[self.scorer.dtype]

        def limit(error: float, low: float, high: float) -> float:
            return min(max(low, ERROR_FACTOR * error), high)

        # One kind's error is one draw, which may be small by chance.
        usual = statistics.median(own.gradients.values() or [0.0])
        gradients = {
            kind: limit(max(error, usual), least.gradient, most.gradient) for kind, error in own.gradients.items()
        }
        return Errors(limit(own.value, least.value, most.value), gradients)

    def _errors(self, found: Outcome) -> Errors:
        value, exact = float((found.log_probs - self.exact.log_probs).abs().mean()), self.exact.gradients
        # fp16 can overflow, which the loss scale deals with.
        if not exact or not torch.cat(list(self.expected.gradients.values())).isfinite().all():
            return Errors(value, {})
        sizes = torch.stack([sample.square().mean().sqrt() for sample in exact.values()])
        errors = torch.stack([(found.gradients[kind] - exact[kind]).square().mean().sqrt() for kind in exact])
        # Some gradients are nothing but noise, such as a key bias's, so none counts as far below the usual size.
        errors /= sizes.clamp(min=max(float(sizes.median()) / 10, float(sizes.max()) / 1000, 1e-20))
        return Errors(value, dict(zip(exact, errors.tolist(), strict=True)))

    def _noise(self) -> Errors:
        """How far a rounding's worth of noise in the embeddings moves the model's own results."""
        size = torch.finfo(self.scorer.dtype).eps

        def jitter(_module: object, _inputs: object, output: Tensor) -> Tensor:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            return (output * (1 + size * noise.to(output.device))).to(output.dtype)

        with self._as_the_model_is(), self.scorer.base.get_input_embeddings().register_forward_hook(jitter):
            return self._errors(self._run(self.trees, self.gradients))

    def _moved(self, before: Outcome, changed: Part, watched: slice) -> float:
        """How far the `watched` log-probs move when tokens that they cannot see change."""
        # With gradients on as before, since some layers pick their kernel by that.
        # FSDP2 then expects the backward pass.
        after = self._run(probe_trees(self.vocabulary, changed), self.gradients, backward=self.scorer.sharded)
        moves = (after.log_probs - before.log_probs)[watched].abs()
        return float(moves.mean() if self.routes else moves.max())

    def _run(self, trees: Sequence[Tree], gradients: bool, backward: bool = True) -> Outcome:
        chunked = self.scorer.plan.transform is not None and not self.scorer.classifies
        request = Request(head=_head_both_ways if chunked else None)
        batch = replace(build_batch(trees, self.scorer.packing), request=request).to(self.scorer.device)
        with self._only_sampled_weights_train(), torch.set_grad_enabled(gradients):
            with self.routing.over(batch) if self.routes else nullcontext():
                log_probs = self.scorer(batch).log_probs
            if not gradients or not backward:
                return Outcome(log_probs.detach(), {})
            upstream = torch.randn(len(log_probs), generator=torch.Generator().manual_seed(0)) / 16
            upstream[-_EQUALLY_WEIGHTED:] = -1 / 16
            found = self._gradients((log_probs * upstream.to(log_probs.device)).sum())
        projections = {
            kind: torch.cat([_projected(local(weight), next(found)) for weight in weights])
            for kind, weights in self.sampled.items()
        }
        return Outcome(log_probs.detach(), projections)

    def _gradients(self, loss: Tensor) -> Iterator[Tensor | None]:
        weights = [weight for kept in self.sampled.values() for weight in kept]
        if not hasattr(self.scorer, "reshard"):  # this way, DeepSpeed's hooks take no part
            return iter(torch.autograd.grad(loss, weights, allow_unused=True))
        loss.backward()  # FSDP2 hands each rank its shard of the gradients
        return iter([None if weight.grad is None else local(weight.grad) for weight in weights])

    def _abandon_pass(self) -> None:
        """FSDP2 must be told of a pass that ended midway."""
        getattr(self.scorer, "reset_iter_state", lambda: None)()

    @contextmanager
    def _only_sampled_weights_train(self) -> Iterator[None]:
        for weight in self.resting:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            self.scorer.zero_grad()
            for weight in self.resting:
                weight.requires_grad_(True)

    @contextmanager
    def _as_the_model_is(self) -> Iterator[None]:
        padded = replace(self.scorer.packing, packed=False)
        undo = self.scorer.replan(packing=padded, transform=None, padded_attention="eager")
        try:
            yield
        finally:
            undo()


def _head_both_ways(hidden: Tensor, layer: OutputLayer, batch: Batch) -> Tensor:
    parts = (slice(-_EQUALLY_WEIGHTED), False), (slice(-_EQUALLY_WEIGHTED, None), True)
    calls = [(hidden[rows], HeadCall(batch.target_tokens[rows], layer.transform, equal)) for rows, equal in parts]
    return torch.cat([layer.log_probs(*call) for call in calls if len(call[0])])


def local(tensor: Any) -> Tensor:
    data: Tensor = tensor.detach()
    return data.to_local() if hasattr(data, "to_local") else data


def _projected(weight: Tensor, gradient: Tensor | None) -> Tensor:
    """Randomly weighted sums of a gradient's rows and of its columns: small, and every value counts in them."""
    gradient = torch.zeros_like(weight) if gradient is None else gradient
    if gradient.dim() < 2 or not gradient.numel():
        return torch.cat([gradient.flatten().float().cpu(), torch.zeros(1)])  # a shard may be empty
    matrix, generator = gradient.flatten(0, -2).float(), torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, 2, generator=generator).to(matrix.device) / size**0.5 for size in matrix.shape)
    return torch.cat([(left.T @ matrix).flatten(), (matrix @ right).flatten()]).cpu()
