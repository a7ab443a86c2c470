"""Images in the prompts that the sampler is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from truetune.data.images.processor import processor_of
from truetune.data.images.prompt_ids import spans_of
from truetune.data.schemas.images import COLUMNS, RowImages, portable
from truetune.data.schemas.messages import read_messages
from truetune.data.schemas.rows import Chat
from truetune.model.vision import ImageUse, Vision


def vision_of(model: Any, tokenizer: Any) -> Vision | None:
    """For a model that no scorer holds."""
    if (processor := processor_of(tokenizer)) is None:
        return None
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return Vision(base, ImageUse(processor, required=True), base.device)


def chat_with_images(messages: Sequence[Mapping[str, Any]]) -> Chat:
    """Each image part carries its image: a path, a data URL, bytes or a PIL image. Typed `<image>` stays text."""
    images = RowImages(Path(), typed_marks=False)
    row = images.take(portable({"messages": [dict(message) for message in messages]}), COLUMNS, lambda _: True)
    return images.put_back(Chat(read_messages(row["messages"], "messages")))


def image_inputs(vision: Vision, prompts: Sequence[Sequence[int]], ids: Tensor) -> dict[str, Any]:
    """The arguments of `generate` for these prompts, which `ids` hold with padding on the left."""
    in_image = torch.zeros(ids.shape, dtype=torch.bool)
    for row, prompt in zip(in_image, prompts, strict=True):
        for start, end, _ in spans_of(prompt):
            row[len(row) - len(prompt) :][start:end] = True
    is_placeholder = ids == vision.use.processor.placeholder_id
    marks = is_placeholder & in_image.to(ids.device)
    inputs = vision.for_generation([span.image for prompt in prompts for span in spans_of(prompt)])
    inputs["input_ids"] = ids.masked_fill(is_placeholder & ~marks, 0)  # one that an earlier turn sampled has no image
    return inputs | ({vision.token_types: marks.long()} if vision.token_types else {})
