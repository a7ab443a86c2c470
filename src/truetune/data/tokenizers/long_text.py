"""Tokenize long texts on all cores. The tokenizers library gives each text one thread, however long it is."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Encode = Callable[[list[str]], Sequence[Sequence[int]]]

PIECE_CHARACTERS = 1 << 15
_CONTEXT_CHARACTERS = 128
_PIECES_A_CALL = 256
_TRIES = 8
_UNBROKEN_PIECES = 4  # a longer stretch would take the tokenizer a hundred times its size in memory
_LIKELY_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")


def encode_in_pieces(encode: Encode, texts: Sequence[str], size: int = PIECE_CHARACTERS) -> list[NDArray[np.int32]]:
    """Return the ids that `encode(texts)` gives. `encode` must add no start or end token.

    A piece is encoded after a little of the text before it, whose tokens are then left off. So a tokenizer that
    treats the start of a text specially, as SentencePiece does, gives the same ids too.
    """
    parts: list[list[NDArray[np.int32]]] = [[] for _ in texts]
    pieces = ((at, *piece) for at, text in enumerate(texts) for piece in _pieces(encode, text, size))
    longest = _UNBROKEN_PIECES * size
    while batch := list(islice(pieces, _PIECES_A_CALL)):
        encoded = encode([piece if len(piece) <= longest else "" for _, piece, _ in batch])
        for (at, piece, context), ids in zip(batch, encoded, strict=True):
            whole = ids if len(piece) <= longest else np.concatenate(list(_unbroken(encode, piece, size)))
            parts[at].append(np.asarray(whole[context:], dtype=np.int32))
    return [np.concatenate(arrays) for arrays in parts]


def _unbroken(encode: Encode, text: str, size: int) -> Iterator[NDArray[np.int32]]:
    """The ids of a text with no likely boundary. Where a token ends depends on all before it, so this goes in order."""
    end_length = 4 * _CONTEXT_CHARACTERS
    start = 0
    context = 0  # tokens at the start that the last piece has given already
    reach = size + end_length
    while start + reach < len(text):
        stop = start + reach
        ids = list(encode([text[start:stop]])[0])
        seam = _seam(encode, text[stop - end_length : stop], ids)
        if seam is None:
            reach *= 2
            continue
        yield np.asarray(ids[context : -seam.following], dtype=np.int32)
        start = stop - seam.back
        context = seam.context
        reach = size + end_length
    yield np.asarray(encode([text[start:]])[0][context:], dtype=np.int32)


class _Seam(NamedTuple):
    back: int  # its distance from the end, in characters
    context: int  # how many of its tokens are context
    following: int  # and how many follow them


def _seam(encode: Encode, end: str, ids: list[int]) -> _Seam | None:
    """Find a fresh start within `end`, the last of the text that gave `ids`, whose tokens fall in step with those."""
    for start in range(_CONTEXT_CHARACTERS):
        fresh = list(encode([end[start:]])[0])
        following = len(fresh) // 2
        if following and fresh[-following - 1 :] == ids[-following - 1 :]:
            return _Seam(len(end) - start, len(fresh) - following, following)
    return None


def _pieces(encode: Encode, text: str, size: int) -> Iterator[tuple[str, int]]:
    """Each piece with its context in front, and how many tokens that context has."""
    cuts = [(0, 0), *_cuts(encode, text, size), (len(text), 0)]
    for (start, context), (stop, _) in pairwise(cuts):
        yield text[max(0, start - _CONTEXT_CHARACTERS) : stop], context


def _cuts(encode: Encode, text: str, size: int) -> Iterator[tuple[int, int]]:
    """Places where the text that follows changes no token before it, tried on the tokenizer itself."""
    for start in range(size, len(text) - size // 2, size):
        for match in islice(_LIKELY_BOUNDARY.finditer(text, start, start + size // 2), _TRIES):
            cut = match.start()
            context = text[max(0, cut - _CONTEXT_CHARACTERS) : cut]
            alone, followed = encode([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
            if list(followed[: len(alone)]) == list(alone):
                yield cut, len(alone)
                break
