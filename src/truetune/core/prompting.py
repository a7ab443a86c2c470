"""How a model is prompted, and the tokens of one prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from truetune.core.tree import ImageSpan, TokenPath

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prompting:
    """All that decides which tokens a model is shown. It travels with the model, and a row encoder is built from it."""

    tokenizer: "PreTrainedTokenizerBase"  # it holds the chat template, and the image processor if there is one
    variables: Mapping[str, Any] = field(default_factory=dict)  # the template's defaults; a row's own win
    system_prompt: str | None = None  # for a chat that has no system message
    date: str | None = None  # the day that the template takes for today, as 2026-01-31; None is today
    stop_token_ids: tuple[int, ...] = ()  # those known beside the template's end of a turn
    is_chat: bool = True  # False: the model continues text, whatever template its tokenizer has
    labels: tuple[str, ...] = ()  # what it was trained to choose among. A row's `text` is then a user's message.


@dataclass(frozen=True)
class PromptTokens:
    """A prompt's token ids, and the images that stand among them."""

    ids: list[int]
    images: tuple[ImageSpan, ...] = ()

    @classmethod
    def of(cls, path: TokenPath) -> "PromptTokens":
        return cls(path.tokens.tolist(), path.images)

    def path(self) -> TokenPath:
        """Return the prompt as a path in which nothing is trained."""
        untrained = TokenPath.of(self.ids, [False] * len(self.ids))
        return TokenPath(untrained.tokens, untrained.trained, images=self.images)

    @property
    def image_digests(self) -> list[int]:
        """For a fingerprint: two images can have the same tokens."""
        return [span.image.digest for span in self.images]
