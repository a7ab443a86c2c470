"""One example: token sequences that share their beginnings, and the tokens to predict in each.

A tree is kept as its root-to-leaf paths. The trie over them is built when trees are packed into a batch, where
paths of different examples can share a beginning too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

CHOSEN = 0
REJECTED = 1
BRANCHES = 2


@dataclass(frozen=True)
class Image:
    """An image of an example. Its pixels are read only when a step needs them."""

    digest: int  # 62 bits of a hash of its file
    size: tuple[int, int]  # width and height, upright
    source: str | bytes = field(compare=False, repr=False)  # the file's path, or its contents


class ImageSpan(NamedTuple):
    """A path's tokens from an image's first placeholder through its last. None of them is trained."""

    start: int
    end: int
    image: Image


@dataclass(frozen=True, eq=False)
class TokenPath:
    """A sequence as the model would see it alone, from position 0."""

    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]
    branch: int = CHOSEN
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # a value for each token, for the loss
    images: tuple[ImageSpan, ...] = ()

    @classmethod
    def of(cls, tokens: ArrayLike, trained: ArrayLike | None = None, branch: int = CHOSEN) -> "TokenPath":
        """Make a path.

        `trained` marks the tokens to predict (default: all), but never the first, which has no context.
        """
        ids = np.asarray(tokens, dtype=np.int64)
        if trained is None:
            marks = np.ones(len(ids), dtype=bool)
        else:
            marks = np.array(trained, dtype=bool)
        if marks.shape != ids.shape:
            raise ValueError(f"{len(ids)} tokens but {len(marks)} marks")
        marks[:1] = False
        return cls(ids, marks, branch)

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, length: int) -> "TokenPath":
        """Return the first `length` tokens. An image that would be cut is left out whole."""
        length = next((span.start for span in self.images if span.start < length < span.end), length)
        columns = {name: values[:length] for name, values in self.columns.items()}
        images = tuple(span for span in self.images if span.end <= length)
        return TokenPath(self.tokens[:length], self.trained[:length], self.branch, columns, images)

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        """The tokens as a trie compares them. Placeholders are all equal, so an image's stand for its contents."""
        keys = self.tokens.copy() if self.images else self.tokens
        for start, end, image in self.images:
            keys[start:end] = -1 - image.digest
        return keys

    @cached_property
    def targets(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.trained)

    @property
    def context(self) -> NDArray[np.int64]:
        """The tokens that some target depends on. Nobody reads the model's output after them."""
        return self.tokens[: self.targets[-1] if len(self.targets) else 0]


@dataclass(frozen=True, eq=False)
class Tree:
    """Paths in the order shown to users: chosen before rejected."""

    paths: tuple[TokenPath, ...]
    desirable: bool | None = None  # of an unpaired row's answer
    label: str | None = field(default=None, kw_only=True)  # the answer, where that is one of a set

    @cached_property
    def size(self) -> int:
        """Tokens in the tree, with each shared beginning counted once."""
        return trie_size([path.keys for path in self.paths])

    @property
    def images(self) -> list[Image]:
        """The images of all the paths, each one once."""
        return list(dict.fromkeys(span.image for path in self.paths for span in path.images))

    @property
    def longest(self) -> int:
        return max(map(len, self.paths), default=0)

    @property
    def target_count(self) -> int:
        return sum(len(path.targets) for path in self.paths)


class Examples(Protocol):
    """A data set of trees, read by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Tree: ...

    def origin(self, index: int) -> str:
        """Return where the example came from, as in "train.jsonl row 7"."""
        ...


def row_of(examples: Examples, index: int) -> int:
    """Return an example's row within its own source, from 0, with dropped and held-out rows counted."""
    if hasattr(examples, "row"):
        return examples.row(index)
    return index


def shared_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    """Return how many tokens two sequences have in common at their start."""
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


def depth_first(sequences: Sequence[NDArray[np.int64]]) -> list[tuple[int, int]]:
    """Walk the trie of `sequences`: each one's index, and the length that it shares with the one before it."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    shared = [shared_length(sequences[before], sequences[index]) for before, index in pairwise(order)]
    return list(zip(order, [0, *shared], strict=False))


def trie_size(sequences: Sequence[NDArray[np.int64]]) -> int:
    """Count the tokens of the sequences, with each shared beginning counted once."""
    if len(sequences) == 1:
        return len(sequences[0])
    return sum(len(sequences[index]) - shared for index, shared in depth_first(sequences))
