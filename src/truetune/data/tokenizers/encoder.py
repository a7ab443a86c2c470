"""Text to token ids, exactly as the tokenizer gives them, without tokenizing the same text twice."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.data.schemas.rows import BadRow
from truetune.data.tokenizers.long_text import encode_in_pieces

# Put inside a special token that a message spells out, so that it passes through the template as text.
BREAK = "9c1e70b4a5d2f386"
_CACHED_PIECES = 512
_LONGEST_CACHED_PIECE = 20_000
_SURROGATE = re.compile("[\ud800-\udfff]")


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `words`. It is a trie, since a tokenizer can have thousands of added tokens."""

    def pattern(endings: list[str]) -> str:
        groups: dict[str, list[str]] = {}
        for ending in filter(None, endings):
            groups.setdefault(ending[0], []).append(ending[1:])
        choices = [
            re.escape(first + rest[0]) if len(rest) == 1 else re.escape(first) + pattern(rest)
            for first, rest in groups.items()
        ]
        return f"(?:{'|'.join(choices)}){'?' if '' in endings else ''}" if choices else ""

    return re.compile(pattern(sorted(set(words))) or "(?!)")


class Encoder:
    """A tokenizer never merges across an added token. So text is cut before each, and the pieces are remembered."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.marker_ids = {token.content: index for index, token in added.items()}
        self._added = {token.content: token for token in added.values()}
        self.special = {token.content for token in added.values() if token.special} | {*tokenizer.all_special_tokens}
        self.markers = any_of(self.marker_ids)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._cuts: set[str] = set()
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._cuts = {t.content for t in added.values() if not (t.lstrip or t.single_word or t.normalized)}
        # The text through a marker, that marker's start, and the ids before it.
        self._last: tuple[str, int, list[int]] = "", 0, []
        self._remembered = lru_cache(_CACHED_PIECES)(self._piece)
        plain, framed = self._encode("a"), tokenizer.encode("a")
        self.opening: list[int] = framed[: framed.index(plain[0])] if plain and plain[0] in framed else []

    def encode(self, text: str) -> list[int]:
        """A chat's texts come one after another and grow, so the last one's ids serve up to its last cut."""
        head, start, ids = self._last if text.startswith(self._last[0]) else ("", 0, [])
        ids, end = ids.copy(), len(head)
        for marker in self.markers.finditer(text, start):
            if marker.start() > start and marker.group() in self._cuts:
                ids += self._cached_piece(text[start : marker.start()])
                start, end = marker.span()
        self._last = text[:end], start, ids
        return ids + self._cached_piece(text[start:])

    def last_cut(self, text: str) -> int:
        """The last place from which `text` can be encoded with no regard to what precedes it."""
        return max(
            (marker.start() for marker in self.markers.finditer(text) if marker.group() in self._cuts), default=0
        )

    def extend(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """The ids of both. Where a token would span the two, the prompt keeps the ids that it has alone."""
        ids = self.encode(prompt + answer)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids
        marker = self.markers.search(answer)
        cut = marker.start() if marker else len(answer)
        return prompt_ids + self._as_text(answer[:cut], follows=True) + self.encode(answer[cut:])

    def document(self, text: str) -> NDArray[np.int64]:
        """A whole document, between the tokenizer's own opening tokens and one EOS."""
        (ids,) = encode_in_pieces(self._encode_many, [text])
        opening = [] if ids[: len(self.opening)].tolist() == self.opening else self.opening
        closing = [] if ids[-1:].tolist() == [self.tokenizer.eos_token_id] else [self.tokenizer.eos_token_id]
        return np.concatenate([np.array(opening, np.int64), ids, np.array(closing, np.int64)])

    def _cached_piece(self, text: str) -> list[int]:
        return self._remembered(text) if len(text) < _LONGEST_CACHED_PIECE else self._piece(text)

    def _piece(self, text: str) -> list[int]:
        if BREAK not in text:
            return self._encode(text)
        ids, at = [], 0
        for marker in self.markers.finditer(text):
            before = text[at : marker.start()]
            before = before.rstrip() if self._added[marker.group()].lstrip else before
            ids += [*self._as_text(before, follows=at > 0), self.marker_ids[marker.group()]]
            at = len(text) - len(text[marker.end() :].lstrip()) if self._added[marker.group()].rstrip else marker.end()
        return ids + self._as_text(text[at:], follows=at > 0)

    def _as_text(self, text: str, follows: bool) -> list[int]:
        """Encode text whose only markers are broken ones, which must not come out as markers."""
        encode = self._follow if follows else self._encode
        if BREAK not in text:
            return encode(text) if text else []
        whole = text.replace(BREAK, "")
        ids = encode(whole, split_special=True)
        if {self.marker_ids[marker] for marker in self.markers.findall(whole)}.isdisjoint(ids):
            return ids
        first, *rest = text.split(BREAK)
        return encode(first) + [token for piece in rest for token in self._follow(piece)]

    def _follow(self, text: str, split_special: bool = False) -> list[int]:
        """Encode text that goes on from other text, so without the space that some tokenizers put at a start."""
        for anchor in ("\n", "0", "a", "\u00a7"):
            before, ids = self._encode(anchor), self._encode(anchor + text, split_special)
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self._encode(text, split_special)

    def _encode(self, text: str, split_special: bool = False) -> list[int]:
        return self._encode_many([text], split_special)[0]

    def _encode_many(self, texts: list[str], split_special: bool = False) -> list[list[int]]:
        for text in texts:
            if not text.isascii() and (half := _SURROGATE.search(text)):
                raise BadRow(f"it holds half of a surrogate pair, {half.group()!a}, which is no character")
        if self._backend is None:
            return [
                self.tokenizer.encode(t, add_special_tokens=False, split_special_tokens=split_special) for t in texts
            ]
        self._backend.encode_special_tokens = split_special
        try:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        finally:
            self._backend.encode_special_tokens = False
