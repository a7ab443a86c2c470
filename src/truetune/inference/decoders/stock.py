"""The model's own forward and cache, which work for every model that transformers can generate from."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from truetune import console
from truetune.compat import next_generation_state
from truetune.errors import is_out_of_memory
from truetune.inference.sampling import Prompt, Rollout
from truetune.model.vision import Vision
from truetune.notices import notice


class StockDecoder:
    """Writes a batch to its end before it starts the next. Without `pads`, a batch's prompts are equally long."""

    def __init__(
        self, model: PreTrainedModel, max_rows: int, pads: bool, context: int | None, vision: Vision | None = None
    ) -> None:
        self._vision = vision
        self.model = model
        self._max_rows = max_rows
        self._pads = pads
        self._context = context
        self._waiting: deque[Rollout] = deque()
        self._batch: list[Rollout] = []
        self._ids: Tensor | None = None
        self._state: dict[str, Any] = {}

    def add(self, rollouts: list[Rollout]) -> None:
        self._waiting += rollouts

    def step(self) -> tuple[list[Rollout], Tensor]:
        while all(rollout.done for rollout in self._batch):
            self._take_batch()
            try:
                return [*self._batch], self._logits()
            except (RuntimeError, MemoryError) as error:  # each row reads its whole prompt here
                in_lockstep = any(hasattr(module, "unshard") for module in self.model.modules())
                if not is_out_of_memory(error) or len(self._batch) < 2 or in_lockstep:
                    raise
            self._waiting.extendleft(reversed(self._batch))
            self._max_rows = len(self._batch) // 2
            self._batch = []
            text = f"Out of memory: {self._max_rows} completions are written at once, which is slower."
            notice("sampler_memory_full", text, settings=["max_num_seqs"])
        live = [at for at, rollout in enumerate(self._batch) if not rollout.done]
        return [self._batch[at] for at in live], self._logits()[live]

    def _take_batch(self) -> None:
        self._batch = []
        self._ids = None
        self._state = {}
        while self._waiting and (not self._batch or self._joins(self._waiting[0])):
            rollout = self._waiting.popleft()
            if not rollout.done:
                self._batch.append(rollout)

    def _joins(self, rollout: Rollout) -> bool:
        first = self._batch[0].prompt
        prompt = rollout.prompt
        batch = [*self._batch, rollout]
        if len(batch) > self._max_rows or (first is not prompt and (first.inputs or prompt.inputs)):
            return False
        lengths = {each.length for each in batch}
        longest = max(lengths) + max(each.limit for each in batch)  # rows that have ended are still computed
        return len(lengths) == 1 or (self._pads and longest <= (self._context or longest))

    def _logits(self) -> Tensor:
        model = self.model
        if self._ids is None:
            self._ids, self._state = self._prepared()
            inputs = model.prepare_inputs_for_generation(self._ids, is_first_iteration=True, **self._state)
        else:
            last = torch.tensor([rollout.completion.ids[-1:] for rollout in self._batch], device=self._ids.device)
            self._ids = torch.cat([self._ids, last], dim=1)
            new = 1 if self._state["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(self._ids, next_sequence_length=new, **self._state)
        output = model(**inputs, return_dict=True)
        self._state = next_generation_state(model, output, self._state)
        logits: Tensor = output.logits[:, -1]
        return logits

    def _prepared(self) -> tuple[Tensor, dict[str, Any]]:
        """`generate` knows each model's cache and positions. It makes them, and hands them over before any pass."""

        def hand_over(
            model: object,
            ids: Tensor,
            logits_processor: object,
            stopping_criteria: object,
            generation_config: object,
            **state: object,
        ) -> tuple[Tensor, dict[str, Any]]:
            return ids, state

        prompts = [replace(each.prompt, ids=[*each.prompt.ids, *each.completion.ids]) for each in self._batch]
        device = self.model.device
        copies = len(prompts) if prompts[0].inputs else 1  # the model knows how to repeat its images
        rows = [list(prompt.ids) for prompt in prompts[::copies]]
        width = max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        inputs = {
            name: part.to(device) if isinstance(part, Tensor) else part for name, part in prompts[0].inputs.items()
        }
        if self._vision and any(prompt.images for prompt in prompts):
            inputs |= image_inputs(self._vision, prompts, ids)
        config = GenerationConfig(
            max_new_tokens=max(rollout.limit for rollout in self._batch),
            num_return_sequences=copies,
            do_sample=True,
            num_beams=1,
            use_cache=True,
            pad_token_id=0,
        )
        with console.quiet_libraries():
            prepared: tuple[Tensor, dict[str, Any]] = self.model.generate(
                **{"input_ids": ids, "attention_mask": mask} | inputs,
                generation_config=config,
                custom_generate=hand_over,
            )
        return prepared


def image_inputs(vision: Vision, prompts: Sequence[Prompt], ids: Tensor) -> dict[str, Any]:
    """Return the arguments of `generate` for these prompts, which `ids` hold with padding on the left."""
    in_image = torch.zeros(ids.shape, dtype=torch.bool)
    for row, prompt in zip(in_image, prompts, strict=True):
        for start, end, _ in prompt.images:
            row[len(row) - len(prompt.ids) :][start:end] = True
    is_placeholder = ids == vision.use.processor.placeholder_id
    marks = is_placeholder & in_image.to(ids.device)
    inputs = vision.for_generation([span.image for prompt in prompts for span in prompt.images])
    inputs["input_ids"] = ids.masked_fill(is_placeholder & ~marks, 0)  # one that an earlier turn sampled has no image
    if vision.token_types:
        inputs[vision.token_types] = marks.long()
    return inputs
