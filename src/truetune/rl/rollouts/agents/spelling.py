"""An answer that comes back as text keeps the ids that it was sampled as.

A model can spell a text in other tokens than the tokenizer would. With the tokenizer's, the next turn would see a
history that the model never wrote, and could share neither its keys nor its training pass with the turn before.
"""

import bisect
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from truetune.data.tokenizers.encoder import TextEncoder
from truetune.rl.rollouts.episodes import ModelCall


class _Answer(NamedTuple):
    """A completion, from its prompt's last marker on. That marker opens the assistant's turn, and no text holds it."""

    call: ModelCall
    start: int  # of `ids`, in the call's context
    ids: list[int]
    text: str


class _Pieces(NamedTuple):
    """Tokens, cut before each marker."""

    ids: list[int]
    starts: list[int]  # of each piece, and then the end, in tokens
    offsets: list[int]  # the same in characters
    text: str


class Spelling:
    """The answers of one rollout."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self._answers: list[_Answer] = []

    def add(self, call: ModelCall) -> None:
        prompt = call.prompt_ids
        start = self._starts(prompt)[-2]
        ids = prompt[start:] + call.completion.text_ids
        self._answers.append(_Answer(call, start, ids, self._pieces(ids).text))

    def respelled(self, prompt: Sequence[int]) -> list[int]:
        """Return a prompt of the same text, in which each earlier answer has its sampled ids."""
        if not self._answers:
            return list(prompt)
        pieces = self._pieces(list(prompt))
        ids: list[int] = []
        done = 0  # tokens of the prompt
        for start, offset in zip(pieces.starts[:-1], pieces.offsets[:-1], strict=True):
            if start < done:
                continue
            ids += pieces.ids[done:start]
            done = start
            for answer in self._candidates(pieces.text, offset, ids):
                end = self._token_at(pieces, offset + len(answer.text))
                if end is not None:
                    ids += answer.ids
                    done = end
                    break
        return ids + pieces.ids[done:]

    def _candidates(self, text: str, offset: int, before: list[int]) -> list[_Answer]:
        """Return the answers whose text stands at `offset`: the longest first, then one that was sampled there."""
        found = [answer for answer in self._answers if text.startswith(answer.text, offset)]
        return sorted(found, key=lambda each: (-len(each.text), each.call.context.ids[: each.start] != before))

    def _token_at(self, pieces: _Pieces, offset: int) -> int | None:
        """Return the number of tokens before a character, or None if it lies within a token."""
        piece = bisect.bisect_right(pieces.offsets, offset) - 1
        start = pieces.starts[piece]
        wanted = pieces.text[pieces.offsets[piece] : offset]
        if not wanted:
            return start
        ends = range(start + 1, pieces.starts[piece + 1])
        shorter = bisect.bisect_right(ends, len(wanted), key=lambda end: len(self._decode(pieces.ids[start:end])))
        end = start + shorter
        return end if self._decode(pieces.ids[start:end]) == wanted else None

    def _pieces(self, ids: list[int]) -> _Pieces:
        starts = self._starts(ids)
        texts = [self._decode(ids[start:end]) for start, end in pairwise(starts)]
        return _Pieces(ids, starts, [0, *accumulate(map(len, texts))], "".join(texts))

    def _starts(self, ids: list[int]) -> list[int]:
        markers = self._encoder.marker_id_set
        return [0, *(at for at, token in enumerate(ids) if at and token in markers), len(ids)]

    def _decode(self, ids: list[int]) -> str:
        return str(self._encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
