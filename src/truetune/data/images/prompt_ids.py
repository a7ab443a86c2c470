"""A prompt's tokens mean nothing without its images, so the two travel as one value."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from truetune.core.tree import ImageSpan, TokenPath


class IdsWithImages(list[int]):
    """Tokens that are added at the end keep the images. A slice does not."""

    def __init__(self, ids: Iterable[int] = (), images: tuple[ImageSpan, ...] = ()) -> None:
        super().__init__(ids)
        self.images = images

    def __add__(self, later: list[Any]) -> list[Any]:
        return IdsWithImages([*self, *later], self.images)

    def __eq__(self, other: Any) -> bool:
        return super().__eq__(other) is True and self.images == spans_of(other)

    def __ne__(self, other: Any) -> bool:
        return not self == other


def ids_of(path: TokenPath) -> list[int]:
    return IdsWithImages(path.tokens.tolist(), path.images) if path.images else path.tokens.tolist()


def path_of(ids: Sequence[int], trained: Sequence[bool] | None = None) -> TokenPath:
    return replace(TokenPath.of(ids, trained), images=spans_of(ids))


def spans_of(ids: Sequence[int]) -> tuple[ImageSpan, ...]:
    return ids.images if isinstance(ids, IdsWithImages) else ()


def image_digests(ids: Sequence[int]) -> list[int]:
    """For a fingerprint, which the tokens alone would not change."""
    return [span.image.digest for span in spans_of(ids)]
