"""Held-out rows that nearly copy a training row. A model can score well on those by memory alone.

Two rows are near copies if they share most of their runs of five characters, apart from case, spacing and punctuation.
MinHash finds the few held-out rows that a training row might be like, so the work grows with the sum of the two counts.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice

import numpy as np
from datasketch import MinHash, MinHashLSH
from numpy.typing import NDArray

from truetune.evaluation.assessment import FoundCopies

Shingles = NDArray[np.uint32]  # sorted hashes

_SIMILARITY = 0.6  # Jaccard's
_SHINGLE_LENGTH = 5
_MOST_SHINGLES = 256  # of a row; the lowest hashes are a fair sample of them all
_BANDS = 24
_BAND_WIDTH = 4
_MOST_CHECKED = 16  # held-out rows for each training row
_SAMPLE_ROWS = 128  # from which the template and the system prompt are told
_COMMON_SHARE = 0.25
_FEWEST_COMMON = 4
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_NOT_A_WORD = re.compile(r"[\s.,;:!?'\"]+")


def find_near_copies(
    held_out: Mapping[str, str], training: Iterable[str], should_stop: Callable[[], bool] = lambda: False
) -> FoundCopies:
    """Find the held-out rows that are like any training row.

    Args:
        held_out: Each row's text, by its origin.
        training: The training rows' texts. They are read once, and not kept.
        should_stop: Ends the search early, though never within the first rows.

    Examples:
        >>> find_near_copies({"eval line 1": "Where is my order?"}, ["where is my order"]).origins
        ['eval line 1']
    """
    texts = iter(training)
    first_texts = list(islice(texts, _SAMPLE_ROWS))
    index = _Index(held_out, _common_shingles([*first_texts, *islice(held_out.values(), _SAMPLE_ROWS)]))
    copies: set[str] = set()
    count = 0
    complete = True
    for text in chain(first_texts, texts):
        if count >= _SAMPLE_ROWS and should_stop():
            complete = False
            break
        copies.update(index.take_like(text))
        count += 1
    return FoundCopies([origin for origin in held_out if origin in copies], count, complete)


class _Index:
    """The held-out rows that have not been matched yet."""

    def __init__(self, texts: Mapping[str, str], common: Shingles) -> None:
        self._common = common
        self._blank = MinHash(_BANDS * _BAND_WIDTH, hashfunc=int)
        self._buckets = MinHashLSH(num_perm=_BANDS * _BAND_WIDTH, params=(_BANDS, _BAND_WIDTH))
        self._shingles = {origin: self._own_shingles(text) for origin, text in texts.items()}
        for origin, shingles in self._shingles.items():
            if len(shingles):
                self._buckets.insert(origin, self._signature(shingles))

    def take_like(self, text: str) -> list[str]:
        """Remove the rows that are like this text, and return their origins."""
        shingles = self._own_shingles(text)
        if not len(shingles):
            return []
        taken = []
        misses = 0
        for origin in sorted(self._buckets.query(self._signature(shingles))):
            if _similarity(shingles, self._shingles[origin]) >= _SIMILARITY:
                self._buckets.remove(origin)
                taken.append(origin)
                continue
            misses += 1
            if misses == _MOST_CHECKED:
                break
        return taken

    def _own_shingles(self, text: str) -> Shingles:
        """A row that has nothing of its own is compared whole."""
        shingles = _shingles(text)
        own = np.setdiff1d(shingles, self._common, assume_unique=True)
        if not len(own):
            own = shingles
        return own[:_MOST_SHINGLES]

    def _signature(self, shingles: Shingles) -> MinHash:
        signature = self._blank.copy()
        signature.update_batch(shingles.tolist())
        return signature


def _shingles(text: str) -> Shingles:
    plain = _NOT_A_WORD.sub(" ", text.casefold()).strip()
    if not plain:
        return np.zeros(0, np.uint32)
    characters = np.frombuffer(plain.ljust(_SHINGLE_LENGTH).encode("utf-32-le", "replace"), np.uint32)
    count = len(characters) - _SHINGLE_LENGTH + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(_SHINGLE_LENGTH):
        hashes = (hashes + characters[offset : offset + count]) * _MIXER
    return np.unique((hashes >> np.uint64(32)).astype(np.uint32))


def _common_shingles(texts: Sequence[str]) -> Shingles:
    """Return those that many rows have. They would make any two short rows alike."""
    distinct = set(texts)
    shingles, counts = np.unique(np.concatenate([_shingles(""), *map(_shingles, distinct)]), return_counts=True)
    return shingles[counts >= max(_COMMON_SHARE * len(distinct), _FEWEST_COMMON)]


def _similarity(first: Shingles, second: Shingles) -> float:
    shared = len(np.intersect1d(first, second, assume_unique=True))
    return shared / (len(first) + len(second) - shared)
