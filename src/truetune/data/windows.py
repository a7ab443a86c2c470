"""A stream of tokens cut into windows, with no index of its own: a look-up is a binary search."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from truetune.core.tree import TokenPath, Tree
from truetune.errors import InputError

_COUNTED_DOCUMENTS = 1 << 16


class Starts(Protocol):
    """Ascending token offsets, read by a number or an array of numbers. A NumPy array is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Documents:
    """Documents laid end to end in `tokens`. Both arrays may be memory-mapped, and neither is ever copied."""

    tokens: NDArray[Any]
    starts: Starts  # one for each document; the first is 0
    origin: Callable[[int], str] = "document {}".format  # of a document, by its index in `starts`
    span: range | None = None  # the documents in use; None is all
    vocab_size: int | None = None  # if given, each read is checked against it

    @property
    def numbers(self) -> range:
        if self.span is None:
            return range(len(self.starts))
        return self.span

    def start(self, number: int) -> int:
        """Return a document's offset in `tokens`. The one after the last starts at their end."""
        if number < len(self.starts):
            return int(self.starts[number])
        return len(self.tokens)

    def part(self, first: int, stop: int) -> "Documents":
        return replace(self, span=self.numbers[first:stop])

    def number_at(self, offset: int) -> int:
        # Not `np.searchsorted`: it copies an unaligned array whole, and Megatron's are unaligned.
        return bisect_right(self.starts, offset) - 1

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        tokens = self.tokens[start:stop].astype(np.int64)
        self.check(tokens, start)
        return tokens

    def check(self, tokens: NDArray[Any], start: int) -> None:
        """Refuse ids that the model has no row for. `tokens` were read at offset `start`."""
        if self.vocab_size is None or not len(tokens) or 0 <= int(tokens.min()) <= int(tokens.max()) < self.vocab_size:
            return
        ids = tokens.astype(np.int64)
        at = int(np.flatnonzero((ids < 0) | (ids >= self.vocab_size))[0])
        raise InputError(
            f"{self.origin(self.number_at(start + at))}: token id {ids[at]} is outside the vocabulary of "
            f"{self.vocab_size} tokens. Use the tokenizer that the data was made with, or tokenize the text again."
        )


class Windows:
    """Window i is tokens [i * max_length, (i + 1) * max_length) of the stream. Only the last can be shorter.

    With `document_attention`, each piece of a document in a window is a path of its own.
    """

    def __init__(self, documents: Documents, max_length: int, document_attention: bool) -> None:
        if max_length < 2:
            raise InputError(
                "max_length must be at least 2: a window's first token is context, not a target.",
                settings=["max_length"],
            )
        self.documents = documents
        self.max_length = max_length
        self.document_attention = document_attention
        self._first = documents.start(documents.numbers.start)
        self._stop = documents.start(documents.numbers.stop)
        self.token_count = self._stop - self._first
        self.longest = min(max_length, self.token_count)

    def __len__(self) -> int:
        return (self.token_count + self.max_length - 1) // self.max_length

    def __getitem__(self, index: int) -> Tree:
        start, stop = self._bounds(index)
        tokens = self.documents.read(start, stop)
        cuts = [0, *self._cuts(start, stop), len(tokens)]
        return Tree(tuple(TokenPath.of(tokens[first:last]) for first, last in pairwise(cuts) if last > first))

    def origin(self, index: int) -> str:
        start, _ = self._bounds(index)
        return f"window {index + 1}, from {self.documents.origin(self.documents.number_at(start))}"

    def pieces(self, number: int) -> list[TokenPath]:
        """One document as it is trained on: cut where windows end, with the first token of a path not predicted."""
        start = self.documents.start(number)
        stop = self.documents.start(number + 1)
        next_window = start + self.max_length - (start - self._first) % self.max_length
        cuts = [start, *range(next_window, stop, self.max_length), stop]
        paths = [TokenPath.of(self.documents.read(first, last)) for first, last in pairwise(cuts) if last > first]
        if paths and not self.document_attention and (start - self._first) % self.max_length:
            paths[0].trained[0] = True  # predicted from the document before
        return paths

    @property
    def target_count(self) -> int:
        """Tokens that are predicted. With very many documents, the first ones stand for all, to save reading them."""
        numbers = self.documents.numbers
        if not self.document_attention or not numbers:
            return self.token_count - len(self)
        sample = np.asarray(numbers[:_COUNTED_DOCUMENTS])
        starts = np.unique(self.documents.starts[sample]).astype(np.int64)
        inside = np.count_nonzero((starts[starts < self._stop] - self._first) % self.max_length)
        return self.token_count - len(self) - round(inside * len(numbers) / len(sample))

    def _bounds(self, index: int) -> tuple[int, int]:
        start = self._first + range(len(self))[index] * self.max_length
        return start, min(start + self.max_length, self._stop)

    def _cuts(self, start: int, stop: int) -> list[int]:
        if not self.document_attention:
            return []
        starts = self.documents.starts
        inside = np.arange(bisect_right(starts, start), bisect_left(starts, stop))
        return [int(offset) - start for offset in starts[inside]]
