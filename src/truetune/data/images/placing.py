"""A chat's images among its tokens."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from truetune.core.tree import Image, ImageSpan, TokenPath
from truetune.data.images.processor import processor_of
from truetune.data.schemas.images import MARK
from truetune.data.schemas.rows import BadRow, Chat, Dropped, Message


class ChatImages:
    """The images of one chat, each with the tokens that the model's processor gives it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: Chat) -> None:
        processor = processor_of(tokenizer)
        if processor is None:
            raise BadRow(
                "it has images, and the model takes none", "To leave out a column of them, set `columns=images=`."
            )
        self._processor = processor
        self._images = [processor.examine(source) for source in chat.images]

    def expand(self, prompt: str, messages: list[Message]) -> str:
        """Return the text of `messages`, with each image token replaced as the processor would."""
        first, *rest = prompt.split(self._processor.token)
        if len(rest) != sum(message["content"].count(MARK) for message in messages):
            raise Dropped(
                "with an image that the chat template leaves out", "use the template of the model's processor"
            )
        return first + "".join(expansion.text + text for (_, expansion), text in zip(self._images, rest, strict=False))

    def spans(self, ids: list[int]) -> tuple[ImageSpan, ...]:
        """Return the spans of the images that `ids` reach. The last may be cut, far past `max_length`."""
        found = np.flatnonzero(np.asarray(ids) == self._processor.placeholder_id)
        spans = []
        for image, expansion in self._images:
            own, found = np.split(found, [expansion.placeholders])
            if len(own):
                spans.append(ImageSpan(int(own[0]), int(own[-1]) + 1, image))
        return tuple(spans)


def described(span: ImageSpan) -> dict[str, Any]:
    """Return an image as `truetune inspect --json` lists it."""
    width, height = span.image.size
    file = None
    if isinstance(span.image.source, str):
        file = span.image.source
    return {"start": span.start, "end": span.end, "file": file, "width": width, "height": height}


def with_captions(path: TokenPath, tokenizer: PreTrainedTokenizerBase) -> TokenPath:
    """Return the path for people to read: each image's tokens give way to a few words about it."""
    tokens = path.tokens
    trained = path.trained
    for start, end, image in reversed(path.images):
        caption = tokenizer.encode(f"[{_label(image)}, {end - start:,} tokens]", add_special_tokens=False)
        tokens = np.concatenate([tokens[:start], caption, tokens[end:]])
        trained = np.concatenate([trained[:start], np.zeros(len(caption), dtype=bool), trained[end:]])
    return replace(path, tokens=tokens, trained=trained, images=())


def _label(image: Image) -> str:
    name = "embedded"
    if isinstance(image.source, str):
        name = Path(image.source).name
    return f"image: {name}, {image.size[0]}x{image.size[1]}"
