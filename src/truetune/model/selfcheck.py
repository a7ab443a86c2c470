"""The start-up check: every shortcut is compared with the model's own forward, on the real weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune import console
from truetune.batch import Layout, build_batch
from truetune.errors import first_line
from truetune.model.capabilities import why_not_packed
from truetune.model.fast import FastPath, fast_paths_for
from truetune.model.head import LogitTransform
from truetune.model.scorer import Scorer
from truetune.settings import Settings
from truetune.tree import REJECTED, TokenPath, Tree

# Mean error of a log-prob, relative error of the gradients, and largest change to a neighbour's log-prob.
_TOLERANCES = {torch.float32: (1e-3, 1e-2, 1e-4), torch.float16: (0.05, 0.1, 0.02), torch.bfloat16: (0.2, 0.3, 0.1)}
_WIDTH_MULTIPLE = {"cpu": 16, "cuda": 64}
_GRADIENT_SAMPLE = 256

# Given this rank's fault, if any, returns one that some rank found, so that all take the same path.
Agree = Callable[[str | None], str | None]


class Outcome(NamedTuple):
    log_probs: Tensor
    gradients: Tensor | None


def configure(scorer: Scorer, settings: Settings, agree: Agree = lambda fault: fault) -> None:
    """Give the scorer the fastest layout, head and kernels that match the model's own results."""
    scorer.eval()
    check = Check(scorer, agree, gradients=settings.trains and not scorer.sharded)
    scorer.transform = _find_transform(scorer, check.trees)
    reason = why_not_packed(scorer.base) if settings.packing else "packing is off"
    padded = scorer.layout
    if reason is None:
        scorer.layout = replace(padded, packed=True, multiple=_WIDTH_MULTIPLE.get(scorer.device.type, 1))
    paths = fast_paths_for(scorer) if settings.fast_paths else []
    if check.keep(paths) is not None:  # something differs: find out what, a part at a time
        layout, scorer.layout = scorer.layout, padded
        if check.fault() is not None:
            scorer.transform = None
        scorer.layout = layout
        if layout.packed and (reason := check.fault()) is not None:
            scorer.layout = padded
        for path in paths:
            if (fault := check.keep([path])) is not None:
                console.notice(f"The fast path for {path.name} is off, and its slower twin is used: {fault}.")
    if reason is not None:
        console.notice(f"Batches are padded, which is slower: {reason}.")
    if scorer.transform is None:
        console.notice("Logits are computed at every position, which takes more memory: the model's head is unusual.")


class Check:
    """Compares the scorer, as it is set up now, with the model's own eager forward on padded rows."""

    def __init__(self, scorer: Scorer, agree: Agree, gradients: bool) -> None:
        self.scorer, self.agree, self.gradients = scorer, agree, gradients
        self.trees = _probe_trees(scorer.base.config.get_text_config(decoder=True).vocab_size)
        kept = scorer.transform, scorer.padded_attention
        scorer.transform, scorer.padded_attention = None, "eager"
        self.expected = self._run(self.trees, replace(scorer.layout, packed=False), gradients)
        scorer.transform, scorer.padded_attention = kept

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
            self.scorer.fast_paths += [path.name for path in paths]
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
        value_limit, gradient_limit, leak_limit = _TOLERANCES[self.scorer.dtype]
        found = self._run(self.trees, self.scorer.layout, self.gradients)
        leak = self._leak(found.log_probs) if self.scorer.layout.packed else 0.0
        if not (error := float((found.log_probs - self.expected.log_probs).abs().mean())) <= value_limit:
            return f"its log-probs differ from the model's own by {error:.2g}"
        if not leak <= leak_limit:
            return f"one example changes the log-probs of the next by {leak:.2g}"
        if found.gradients is not None and (expected := self.expected.gradients) is not None:
            error = float((found.gradients - expected).norm() / expected.norm().clamp(min=1e-20))
            if expected.isfinite().all() and not error <= gradient_limit:
                return f"its gradients differ from the model's own by {error:.0%}"
        return None

    def _leak(self, before: Tensor) -> float:
        """Change the example that is packed first, and see how far the other moves."""
        first, second = self.trees
        tokens = first.paths[0].tokens
        changed = Tree((TokenPath.of([tokens[0], *tokens[:0:-1]]),))
        after = self._run([changed, second], self.scorer.layout, gradients=False).log_probs
        return float((after - before)[first.target_count :].abs().max())

    def _run(self, trees: Sequence[Tree], layout: Layout, gradients: bool) -> Outcome:
        batch = build_batch(trees, layout).to(self.scorer.device)
        try:
            with torch.set_grad_enabled(gradients):
                log_probs = self.scorer(batch).each
            if not gradients:
                return Outcome(log_probs, None)
            log_probs.mean().backward()
            trained = [parameter for parameter in self.scorer.parameters() if parameter.requires_grad]
            return Outcome(log_probs.detach(), torch.cat([_sample(parameter) for parameter in trained]))
        finally:
            self.scorer.zero_grad()


def _sample(parameter: Tensor) -> Tensor:
    stride = parameter.numel() // _GRADIENT_SAMPLE | 1
    if parameter.grad is None:
        return parameter.new_zeros(-(-parameter.numel() // stride), dtype=torch.float32)
    return parameter.grad.flatten()[::stride].to(torch.float32, copy=True)


def _probe_trees(vocabulary: int) -> list[Tree]:
    """A plain sequence, then a prompt with two answers."""
    ids = np.random.default_rng(0).integers(min(vocabulary, 256) // 2, min(vocabulary, 4096), 33)
    low, high = sorted([ids[:11], ids[11:18]], key=lambda tokens: tokens.tobytes())
    pair = TokenPath.of([*high, *ids[18:26]]), TokenPath.of([*high, *ids[26:]], branch=REJECTED)
    return [Tree((TokenPath.of(low),)), Tree(pair)]


def _find_transform(scorer: Scorer, trees: Sequence[Tree]) -> LogitTransform | None:
    """Put known values in place of the head's output, and see what the model makes of them."""
    probe = torch.tensor([[[2.0**-10, 2.0**20, -40.0, -3.0, 1.0, 12.0, 70.0]]], device=scorer.device)
    batch = build_batch(trees[:1], scorer.layout).to(scorer.device)
    try:
        with torch.no_grad(), scorer.head_replaced(lambda _, hidden: hidden, lambda _: probe.clone()):
            seen = scorer(batch, raw=True).logits.float()
        small, large = seen[0, 0, :2].tolist()
    except Exception:  # a head that cannot be stood in for
        return None
    scale = small * 2**10
    transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, large if large < scale * 2**19 else None)
    return transform if seen.shape == probe.shape and torch.allclose(transform(probe), seen, rtol=1e-4) else None
