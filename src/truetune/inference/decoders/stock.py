"""The model's own forward and cache, which work for every model that transformers can generate from."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from truetune import console
from truetune.inference.sampling import Rollout


class StockDecoder:
    """Writes a batch to its end before it starts the next. Its prompts are equally long, so there is no padding."""

    def __init__(self, model: Any, max_rows: int) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.max_rows = max_rows
        self._batch: list[Rollout] = []
        self._ids: Tensor | None = None
        self._state: dict[str, Any] = {}

    def admit(self, waiting: deque[Rollout], running: list[Rollout]) -> list[Rollout]:
        if running:
            return []
        self._batch, self._ids, self._state = [], None, {}
        while waiting and (not self._batch or self._joins(waiting[0])):
            self._batch.append(waiting.popleft())
        return list(self._batch)

    def _joins(self, rollout: Rollout) -> bool:
        first, prompt = self._batch[0].prompt, rollout.prompt
        alike = len(first.ids) == len(prompt.ids) and not first.inputs and not prompt.inputs
        return len(self._batch) < self.max_rows and (first is prompt or alike)

    def logits(self, running: list[Rollout]) -> Tensor:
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
        self._state = model._update_model_kwargs_for_generation(output, self._state)
        live = set(running)
        logits: Tensor = output.logits[[at for at, rollout in enumerate(self._batch) if rollout in live], -1]
        return logits

    def _prepared(self) -> tuple[Tensor, dict[str, Any]]:
        """`generate` knows each model's cache and positions. It makes them, and hands them over before any pass."""

        def hand_over(
            model: Any, ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **state: Any
        ) -> tuple[Tensor, dict[str, Any]]:
            return ids, state

        prompts, device = [rollout.prompt for rollout in self._batch], self.model.device
        copies = len(prompts) if prompts[0].inputs else 1  # the model knows how to repeat its images
        ids = torch.tensor([list(prompt.ids) for prompt in prompts[::copies]], device=device)
        inputs = {
            name: part.to(device) if isinstance(part, Tensor) else part for name, part in prompts[0].inputs.items()
        }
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
                **{"input_ids": ids, "attention_mask": torch.ones_like(ids)} | inputs,
                generation_config=config,
                custom_generate=hand_over,
            )
        return prepared
