"""The start-up check of the image path: one picture through the scorer, against the model's own forward."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truetune.core.batch import Batch, build_batch
from truetune.core.tree import ImageSpan, TokenPath, Tree
from truetune.data.images.processor import pixel_inputs
from truetune.errors import InputError, first_line, is_out_of_memory
from truetune.kernels.tolerance import CEILINGS, ERROR_FACTOR
from truetune.kernels.trials import Candidate, Trials, own_forward
from truetune.model.capabilities import text_modules
from truetune.model.execution import ExecutionPlan
from truetune.model.vision import Vision
from truetune.notices import notice

_TEXT_BEFORE = 4  # tokens before the image


class _Difference(NamedTuple):
    size: float  # mean error of a log-prob
    failure: str | None = None


class _OwnInputs(Vision):
    """Hands the model what its processor made, and leaves the rest to its own forward."""

    given: dict[str, Tensor]

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        yield {name: value.to(self.device) for name, value in self.given.items()}


class ImageCheck:
    """Made before any fast path is applied, and settled after the last.

    Attributes:
        vision: The plan's image path, or None if it has none or the model fails with images.
    """

    def __init__(self, trials: Trials, padded: ExecutionPlan, model: str) -> None:
        self.vision = padded.vision
        self._trials = trials
        self._scorer = trials.scorer
        self._model = model
        self._packable = True
        if self.vision is None:
            return
        failure = None
        try:
            self._run_own_forward(self.vision, own_forward(padded))
        except Exception as error:  # the model's code, or its processor's
            failure = _failure(error)
        failure = trials.agree(failure)
        if failure is not None:
            self._refuse(failure)

    def settle(self, chosen: Candidate, padded: Candidate) -> tuple[Candidate, str | None]:
        """Try the installed candidate on the picture.

        Returns:
            The candidate to use, and why that is the `padded` one, if images have made it so.
        """
        if self.vision is None:
            return chosen, None
        agree = self._trials.agree
        packed = chosen.layout.packing.packed
        difference = _Difference(math.inf)
        if self._packable or not packed:
            difference = self._difference(chosen)

        why_padded = None
        if packed and agree("differs" if difference.size > 2 * self._trials.near.limits.value else None):
            when_packed = difference
            difference = self._difference(padded)
            if agree("worse" if when_packed.size > ERROR_FACTOR * difference.size else None):
                chosen = padded
                why_padded = "packing changes what it makes of an image"

        failure = difference.failure
        remedy = ""
        if failure is None and difference.size > CEILINGS[self._trials.precision].value:
            failure = f"its log-probs differ from those of its own forward by {difference.size:.2g}"
            remedy = "Try `fast_paths=false`."
        failure = agree(failure)
        if failure is not None:
            self._refuse(failure, remedy)
            chosen = replace(chosen, layout=replace(chosen.layout, vision=None))
        return chosen, why_padded

    def _run_own_forward(self, vision: Vision, plan: ExecutionPlan) -> None:
        """Note the log-probs of a text with a picture in it, and whether the picture's tokens see each other."""
        placeholder = vision.use.processor.placeholder_id
        image, processed = vision.use.processor.probe()
        text = self._trials.probe.trees[0].paths[0].tokens
        text = text[text != placeholder]
        tokens = np.concatenate([text[:_TEXT_BEFORE], processed["input_ids"][0].numpy(), text[_TEXT_BEFORE:]])
        first, last = np.flatnonzero(tokens == placeholder)[[0, -1]].tolist()
        path = TokenPath.of(tokens, np.arange(len(tokens)) > last)
        self._tree = Tree((replace(path, images=(ImageSpan(first, last + 1, image),)),))
        self._pixels = pixel_inputs(processed)

        own = _OwnInputs(vision.base, vision.use, vision.device)
        own.given = dict(self._pixels)
        if vision.token_types:
            own.given[vision.token_types] = torch.from_numpy(plan.packing.inputs(path) == placeholder).long()[None]
        sees_ahead: set[bool] = set()

        def read_mask(_module: object, _arguments: object, keywords: dict[str, Any]) -> None:
            mask = keywords.get("attention_mask")
            if isinstance(mask, Tensor) and mask.ndim == 4 and first < last:
                sees_ahead.add(bool(mask[0, 0, first, first + 1] == 0))

        with ExitStack() as hooks:
            for module in text_modules(self._scorer.base).values():
                if type(module).__name__.endswith("Attention"):
                    hooks.enter_context(module.register_forward_pre_hook(read_mask, with_kwargs=True))
            self._expected = self._log_probs(replace(plan, vision=own), [self._tree])
        vision.bidirectional = True in sees_ahead
        self._packable = len(sees_ahead) < 2  # all layers treat it alike

    def _difference(self, candidate: Candidate) -> _Difference:
        """Run the picture beside other examples, as in training."""
        try:
            found = self._log_probs(candidate.plan(), [*self._trials.probe.trees, self._tree])
        except Exception as error:  # whatever goes wrong, another layout may do
            return _Difference(math.inf, _failure(error))
        errors = (found[-len(self._expected) :] - self._expected).abs()
        return _Difference(float(errors.mean().nan_to_num(math.inf)))

    @torch.no_grad()
    def _log_probs(self, plan: ExecutionPlan, trees: list[Tree]) -> Tensor:
        batch = build_batch(trees, plan.packing).to(self._scorer.device)
        assert batch.images is not None
        loaded: Future[dict[str, Tensor]] = Future()
        loaded.set_result(self._pixels)
        batch.images.pixels[self._tree.images[0]] = loaded
        with self._scorer.trying(plan):
            return self._scorer(batch).log_probs

    def _refuse(self, reason: str, remedy: str = "") -> None:
        assert self.vision is not None
        message = f"{self._model} cannot be trained on images: {reason.rstrip('.')}."
        if self.vision.use.required:
            raise InputError(message, remedy=remedy)
        notice("no_images", message, remedy=remedy)
        self.vision = None


def _failure(error: Exception) -> str:
    """Describe an error of the model's. Running out of memory is none, and is raised again."""
    if is_out_of_memory(error):
        raise error
    return f"it fails with {type(error).__name__}: {first_line(error)}"
