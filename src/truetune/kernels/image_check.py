"""The start-up check of the image path: one picture through the scorer, against the model's own forward."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune import console
from truetune.core.batch import Batch, Packing, build_batch
from truetune.core.tree import ImageSpan, TokenPath, Tree
from truetune.data.images.processor import pixel_inputs
from truetune.errors import InputError, first_line
from truetune.kernels.attention_check import ERROR_FACTOR
from truetune.kernels.probe import Check
from truetune.model.capabilities import text_modules
from truetune.model.vision import Vision

_BEFORE = 4  # tokens of text before the image
_MOST = {torch.float32: 1e-2, torch.float16: 0.2, torch.bfloat16: 0.6}  # mean error of a log-prob


class _OwnInputs(Vision):
    """Hands the model what its processor made, and leaves the rest to its own forward."""

    given: dict[str, Tensor]

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        yield {name: value.to(self.device) for name, value in self.given.items()}


class ImageCheck:
    """Made before any fast path is applied, and settled after the last."""

    def __init__(self, check: Check, model: str) -> None:
        self._check, self._scorer, self._model = check, check.scorer, model
        self._packable = True
        if (vision := self._scorer.plan.vision) is None:
            return
        fault = None
        try:
            self._run_own_forward(vision)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # the model's code, or its processor's
            fault = f"it fails with {type(error).__name__}: {first_line(error)}"
        if fault := check.agree(fault):
            self._refuse(vision, fault)

    def settle(self, padded: Packing) -> str | None:
        """Returns why batches are padded now, if images have made them so."""
        scorer, agree, reason = self._scorer, self._check.agree, None
        if (vision := scorer.plan.vision) is None:
            return None
        error, fault = self._error() if self._packable or not scorer.packing.packed else (np.inf, None)
        if scorer.packing.packed and agree("differs" if error > 2 * self._check.limits.value else None):
            undo, packed_error = scorer.replan(packing=padded), error
            error, fault = self._error()
            reason = agree("packing changes what it makes of an image" if packed_error > ERROR_FACTOR * error else None)
            if reason is None:
                undo()
        differs = f"its log-probs differ from those of its own forward by {error:.2g}. Try --fast_paths false"
        if fault := agree(fault or (differs if error > _MOST[scorer.dtype] else None)):
            self._refuse(vision, fault)
        return reason

    def _run_own_forward(self, vision: Vision) -> None:
        scorer, token = self._scorer, vision.use.processor.placeholder_id
        image, made = vision.use.processor.probe()
        text = self._check.trees[0].paths[0].tokens
        text = text[text != token]
        tokens = np.concatenate([text[:_BEFORE], made["input_ids"][0].numpy(), text[_BEFORE:]])
        first, last = np.flatnonzero(tokens == token)[[0, -1]].tolist()
        path = replace(TokenPath.of(tokens, np.arange(len(tokens)) > last), images=(ImageSpan(first, last + 1, image),))
        self._tree, self._pixels = Tree((path,)), pixel_inputs(made)

        own = _OwnInputs(vision.base, vision.use, vision.device)
        marks = torch.from_numpy(scorer.packing.inputs(replace(path, images=())) == token).long()[None]
        own.given = self._pixels | ({vision.token_types: marks} if vision.token_types else {})
        sees_ahead: set[bool] = set()

        def read_mask(_module: object, _args: object, named: dict[str, Any]) -> None:
            if torch.is_tensor(mask := named.get("attention_mask")) and mask.ndim == 4 and first < last:
                sees_ahead.add(bool(mask[0, 0, first, first + 1] == 0))

        with ExitStack() as stack:
            padded = replace(scorer.packing, packed=False)
            stack.callback(scorer.replan(vision=own, packing=padded, transform=None, padded_attention="eager"))
            for module in text_modules(scorer.base).values():
                if type(module).__name__.endswith("Attention"):
                    stack.enter_context(module.register_forward_pre_hook(read_mask, with_kwargs=True))
            self._expected = self._log_probs([self._tree])
        vision.bidirectional, self._packable = True in sees_ahead, len(sees_ahead) < 2

    def _error(self) -> tuple[float, str | None]:
        """Beside other examples, as in training."""
        try:
            found = self._log_probs([*self._check.trees, self._tree])[-len(self._expected) :]
        except Exception as error:  # whatever goes wrong, another layout may do
            return np.inf, f"it fails with {type(error).__name__}: {first_line(error)}"
        return float((found - self._expected).abs().mean().nan_to_num(np.inf)), None

    @torch.no_grad()
    def _log_probs(self, trees: list[Tree]) -> Tensor:
        batch = build_batch(trees, self._scorer.packing).to(self._scorer.device)
        assert batch.images is not None
        batch.images.pixels[self._tree.images[0]] = loaded = Future[dict[str, Tensor]]()
        loaded.set_result(self._pixels)
        return self._scorer(batch).log_probs[: sum(tree.target_count for tree in trees)]

    def _refuse(self, vision: Vision, fault: str) -> None:
        message = f"{self._model} cannot be trained on images: {fault.rstrip('.')}."
        if vision.use.required:
            raise InputError(message)
        console.notice(message)
        self._scorer.replan(vision=None)
