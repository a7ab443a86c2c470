"""Images in the prompts that the sampler is given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from truetune.data.images.processor import processor_of
from truetune.inference.sampling import Prompt
from truetune.model.vision import ImageUse, Vision


def vision_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vision | None:
    """Return the image encoder of a model that no scorer holds, if it takes images."""
    processor = processor_of(tokenizer)
    if processor is None:
        return None
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return Vision(base, ImageUse(processor, required=True), base.device)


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
