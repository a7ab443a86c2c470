"""Tokenize long texts on all cores. The tokenizers library gives each text one thread, however long it is."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray

Encode = Callable[[list[str]], Sequence[Sequence[int]]]

PIECE_CHARACTERS = 1 << 15
_CONTEXT_CHARACTERS = 128
_PIECES_A_CALL = 256
_TRIES = 8
_LIKELY_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")


def encode_in_pieces(encode: Encode, texts: Sequence[str], size: int = PIECE_CHARACTERS) -> list[NDArray[np.int32]]:
    """The ids that `encode(texts)` gives. `encode` must add no start or end token.

    A piece is encoded after a little of the text before it, whose tokens are then left off. So a tokenizer that
    treats the start of a text specially, as SentencePiece does, gives the same ids too.
    """
    parts: list[list[NDArray[np.int32]]] = [[] for _ in texts]
    pieces = ((at, *piece) for at, text in enumerate(texts) for piece in _pieces(encode, text, size))
    while batch := list(islice(pieces, _PIECES_A_CALL)):
        for (at, _, context), ids in zip(batch, encode([piece for _, piece, _ in batch]), strict=True):
            parts[at].append(np.asarray(ids[context:], dtype=np.int32))
    return [np.concatenate(arrays) for arrays in parts]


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
