"""A few short sequences through the scorer, and how far the result is from the model's own."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune.batch import build_batch
from truetune.errors import first_line
from truetune.kernels.fast_path import FastPath
from truetune.model.capabilities import has_experts
from truetune.model.scorer import Scorer
from truetune.tree import REJECTED, TokenPath, Tree

# Given this rank's fault, if any, returns one that some rank found, so that all take the same path.
Agree = Callable[[str | None], str | None]
Part = Literal["sequence", "answer"] | None


class Limits(NamedTuple):
    value: float  # mean error of a log-prob
    gradient: float  # relative error of the gradients of one kind of weight


# What rounding is taken to explain, and the most that a model's measured noise may raise that to.
_USUAL = {torch.float32: Limits(1e-4, 2e-3), torch.float16: Limits(0.04, 0.05), torch.bfloat16: Limits(0.25, 0.2)}
_MOST = {torch.float32: Limits(1e-2, 0.05), torch.float16: Limits(0.2, 0.4), torch.bfloat16: Limits(0.6, 0.7)}
_NOISE_FACTOR = 3
_UNMOVED = 1e-4  # with the same shapes, a token's arithmetic is the same, whatever the tokens that it cannot see
_GRADIENT_SAMPLE = 2048
_FIRST, _PROMPT, _ANSWERS = 11, 7, (8, 7)


class Outcome(NamedTuple):
    log_probs: Tensor
    gradients: dict[str, Tensor]  # samples, by kind of weight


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
    """Compares the scorer, as it is set up now, with the model's own eager forward on padded rows."""

    def __init__(self, scorer: Scorer, agree: Agree, gradients: bool, all_weights: bool = False) -> None:
        """The gradients of the first and last weight of each kind stand for the rest, which saves most of the work.

        With `all_weights` the others are formed too, so that compiled code sees what it will see in training.
        """
        self.scorer, self.agree, self.gradients = scorer, agree, gradients
        self.vocabulary = scorer.base.config.get_text_config(decoder=True).vocab_size
        self.trees = probe_trees(self.vocabulary)
        self.limits = _USUAL[scorer.dtype]
        self.routes = has_experts(scorer.base)  # other tokens then change an expert's batch, and so its rounding
        kinds: dict[str, list[Tensor]] = {}
        for name, weight in scorer.base.named_parameters():
            if gradients and weight.requires_grad:
                kinds.setdefault(re.sub(r"\.\d+\b", ".*", name), []).append(weight)
        self.sampled = {kind: [weights[0], weights[-1]] for kind, weights in kinds.items()}
        self.resting = [] if all_weights else [weight for weights in kinds.values() for weight in weights[1:-1]]
        with self._as_the_model_is():
            self.expected = self._run(self.trees, gradients)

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
        return self.agree("moved" if moved > max(limit, _NOISE_FACTOR * by_chance) else None) is not None

    def feels_padding(self) -> bool:
        """Whether the model gives a sequence other log-probs alone than in a padded batch."""
        with self._as_the_model_is():
            alone = self._run(self.trees[:1], gradients=False).log_probs
        error = float((alone - self.expected.log_probs[: len(alone)]).abs().mean())
        if self.agree("suspect" if error > _MOST[self.scorer.dtype].value else None) is None:
            return False
        return self.agree("moved" if error > _NOISE_FACTOR * self._noise().value else None) is not None

    def measure_noise(self) -> None:
        """Allow for a model that magnifies rounding."""
        usual, most = _USUAL[self.scorer.dtype], _MOST[self.scorer.dtype]
        # Rounding can change a token's experts, too rarely to measure in one pass.
        noise = most if self.routes else self._noise()
        bounds = zip(usual, noise, most, strict=True)
        self.limits = Limits(*(min(max(low, _NOISE_FACTOR * measured), high) for low, measured, high in bounds))

    def keep(self, paths: Sequence[FastPath]) -> str | None:
        """Apply `paths`, and take them back if the check then fails."""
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
            fault = f"it failed with {type(error).__name__}: {first_line(error)}"
        return self.agree(fault)

    def _compare(self) -> str | None:
        found = self._run(self.trees, self.gradients)
        leak = self._moved(found, "sequence", slice(_FIRST - 1, None)) if self.scorer.packing.packed else 0.0
        value, gradient, kind = self._errors(found)
        if leak > (self.limits.value if self.routes else _UNMOVED):
            return f"one example changes the log-probs of the next by {leak:.2g}"
        if not value <= self.limits.value:
            return f"its log-probs differ from the model's own by {value:.2g}"
        if not gradient <= self.limits.gradient:
            return f"its gradients for {kind} differ from the model's own by {gradient:.0%}"
        return None

    def _errors(self, found: Outcome) -> tuple[float, float, str]:
        """The log-probs' mean error; the gradients' largest error, and the kind of weight that has it."""
        value = float((found.log_probs - self.expected.log_probs).abs().mean())
        if not (expected := self.expected.gradients):
            return value, 0.0, ""
        sizes = torch.stack([sample.square().mean().sqrt() for sample in expected.values()])
        if not sizes.isfinite().all():  # fp16 overflow, which the loss scale deals with
            return value, 0.0, ""
        errors = torch.stack([(found.gradients[kind] - expected[kind]).square().mean().sqrt() for kind in expected])
        # Some gradients are nothing but noise, such as a key bias's, so none counts as far below the usual size.
        errors /= sizes.clamp(min=max(float(sizes.median()) / 4, float(sizes.max()) / 100, 1e-20))
        return value, float(errors.max()), list(expected)[int(errors.argmax())]

    def _noise(self) -> Limits:
        """How far a rounding's worth of noise in the embeddings moves the model's own results."""
        size = torch.finfo(self.scorer.dtype).eps

        def jitter(_module: object, _inputs: object, output: Tensor) -> Tensor:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            return (output * (1 + size * noise.to(output.device))).to(output.dtype)

        with self._as_the_model_is(), self.scorer.base.get_input_embeddings().register_forward_hook(jitter):
            return Limits(*self._errors(self._run(self.trees, self.gradients))[:2])

    def _moved(self, before: Outcome, changed: Part, watched: slice) -> float:
        """How far the `watched` log-probs move when tokens that they cannot see change."""
        # With gradients on as before, since some layers pick their kernel by that.
        after = self._run(probe_trees(self.vocabulary, changed), self.gradients, backward=False)
        moves = (after.log_probs - before.log_probs)[watched].abs()
        return float(moves.mean() if self.routes else moves.max())

    def _run(self, trees: Sequence[Tree], gradients: bool, backward: bool = True) -> Outcome:
        batch = build_batch(trees, self.scorer.packing).to(self.scorer.device)
        with self._only_sampled_weights_train(), torch.set_grad_enabled(gradients):
            log_probs = self.scorer(batch).log_probs
            if not gradients or not backward:
                return Outcome(log_probs.detach(), {})
            log_probs.mean().backward()
            samples = {kind: torch.cat([_sample(weight) for weight in kept]) for kind, kept in self.sampled.items()}
            return Outcome(log_probs.detach(), samples)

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


def _sample(parameter: Tensor) -> Tensor:
    stride = parameter.numel() // _GRADIENT_SAMPLE | 1
    if parameter.grad is None:
        return parameter.new_zeros(-(-parameter.numel() // stride), dtype=torch.float32)
    return parameter.grad.flatten()[::stride].to(torch.float32, copy=True)
