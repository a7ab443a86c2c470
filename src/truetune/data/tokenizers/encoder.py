"""Text to token ids, exactly as the tokenizer gives them, without tokenizing the same text twice."""

import re
import secrets
import threading
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from truetune.data.schemas.remarks import note
from truetune.data.schemas.rows import BadRow
from truetune.data.tokenizers.long_text import PIECE_CHARACTERS, encode_in_pieces
from truetune.data.tokenizers.overrides import USE_THE_FILE, overridden_rules

# Put inside a special token that a message spells out, so that it passes through the template as text. It is drawn
# anew in each process, so no text can hold it.
BREAK = secrets.token_hex(8)

_CACHED_PIECES = 512
_LONGEST_CACHED_PIECE = 20_000
_LONGEST_AT_ONCE = 8 * PIECE_CHARACTERS  # the tokenizer takes a hundred times a text's size in memory
_COMPARED_AT_ONCE = 64
_SPARE_TOKENS = 256
_CHARACTERS_A_TOKEN = 16  # more than most text has
_SURROGATE = re.compile("[\ud800-\udfff]")


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of `words`. It is a trie, since a tokenizer can add thousands of tokens."""
    return re.compile(_trie_pattern(sorted(set(words))) or "(?!)")


def _trie_pattern(endings: list[str]) -> str:
    groups: dict[str, list[str]] = {}
    for ending in filter(None, endings):
        groups.setdefault(ending[0], []).append(ending[1:])
    if not groups:
        return ""
    choices = []
    for first, rest in groups.items():
        following = re.escape(rest[0]) if len(rest) == 1 else _trie_pattern(rest)
        choices.append(re.escape(first) + following)
    optional = "?" if "" in endings else ""
    return f"(?:{'|'.join(choices)}){optional}"


class _Prefix(NamedTuple):
    """A text through one of its markers."""

    text: str
    marker_start: int
    ids: list[int]  # of all before the marker


_NO_PREFIX = _Prefix("", 0, [])


class TextEncoder:
    """A tokenizer never merges across an added token, here a marker. So text is cut before each, and pieces are cached.

    Attributes:
        markers: A pattern for the added tokens.
        special: Those that the tokenizer calls special.
        opening: The ids that the tokenizer puts before a document, such as BOS.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.tokenizer = tokenizer
        self.size = len(tokenizer)
        self.marker_ids = {token.content: index for index, token in added.items()}
        self.marker_id_set = set(added)
        self.markers = any_of(self.marker_ids)
        self.special = {token.content for token in added.values() if token.special} | {*tokenizer.all_special_tokens}
        self._added = {token.content: token for token in added.values()}
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._backend_lock = threading.Lock()  # a stream reads ahead in a thread
        self._cuts: set[str] = set()
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
            self._cuts = {t.content for t in added.values() if not (t.lstrip or t.single_word or t.normalized)}
        self._latest = (_NO_PREFIX, _NO_PREFIX)
        self._remembered = lru_cache(_CACHED_PIECES)(self._piece)
        self._remembered_comparison = lru_cache(_CACHED_PIECES)(self._differs_from_file)
        self._overridden = overridden_rules(tokenizer)
        self.opening = self._opening()

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, with no start or end token."""
        # A chat's texts grow. Each goes on from the last answer, or where that is rewritten, from its prompt.
        latest = self._latest
        last = next((prefix for prefix in latest if text.startswith(prefix.text)), _NO_PREFIX)
        ids = last.ids.copy()
        start = last.marker_start
        end = len(last.text)
        for marker in self.markers.finditer(text, start):
            if marker.start() > start and marker.group() in self._cuts:
                ids += self._cached_piece(text[start : marker.start()])
                start, end = marker.span()
        self._latest = (_Prefix(text[:end], start, ids), latest[0])
        return ids + self._cached_piece(text[start:])

    def encode_within(self, prompt: str, answer: str, limit: int) -> tuple[list[int], int]:
        """Return the ids of both, and where the answer starts. Text far past `limit` tokens is not tokenized."""
        reach = (limit + _SPARE_TOKENS) * _CHARACTERS_A_TOKEN
        while True:
            head = prompt[:reach]
            tail = answer[: max(reach - len(prompt), 0)]
            prompt_ids = self.encode(head)
            ids = self.extend(head, prompt_ids, tail) if tail else prompt_ids
            if reach >= len(prompt) + len(answer) or not self.is_whole(ids, limit):
                return ids, len(prompt_ids)
            reach *= 4

    @staticmethod
    def is_whole(ids: list[int], limit: int) -> bool:
        """Return whether ids from `encode_within` are sure to be those of all the text."""
        return len(ids) <= limit + _SPARE_TOKENS

    def extend(self, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
        """Return the ids of both. Where a token would span the two, the prompt keeps the ids that it has alone."""
        ids = self.encode(prompt + answer)
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids
        marker = self.markers.search(answer)
        cut = marker.start() if marker else len(answer)
        return prompt_ids + self._as_text(answer[:cut], follows=True) + self.encode(answer[cut:])

    def last_cut(self, text: str) -> int:
        """Return the last place from which `text` can be encoded with no regard to what precedes it."""
        cuts = [marker.start() for marker in self.markers.finditer(text) if marker.group() in self._cuts]
        return max(cuts, default=0)

    def document(self, text: str) -> NDArray[np.int64]:
        """Return a whole document, between the tokenizer's own opening tokens and one EOS."""
        self._compare_with_file(text)
        (ids,) = encode_in_pieces(self._encode_many, [text])
        eos = [self.tokenizer.eos_token_id]
        if ids[: len(self.opening)].tolist() == self.opening:
            opening = []
        else:
            opening = self.opening
        closing = [] if ids[-1:].tolist() == eos else eos
        return np.concatenate([np.array(opening, np.int64), ids, np.array(closing, np.int64)])

    def start_of_document(self, text: str, limit: int) -> list[int]:
        """Return a document that is to be continued. An empty one is BOS, or the EOS of the one before it."""
        ids, _ = self.encode_within(text, "", limit)
        if ids[: len(self.opening)] != self.opening:
            ids = self.opening + ids
        starts = [token for token in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id) if token is not None]
        return ids or starts[:1]

    def _opening(self) -> list[int]:
        plain = self._encode("a")
        framed = self.tokenizer.encode("a")
        if plain and plain[0] in framed:
            return framed[: framed.index(plain[0])]
        return []

    def _cached_piece(self, text: str) -> list[int]:
        self._compare_with_file(text)
        if len(text) < _LONGEST_CACHED_PIECE:
            return self._remembered(text)
        return self._piece(text)

    def _compare_with_file(self, text: str) -> None:
        if self._overridden is None:
            return
        differs = self._remembered_comparison if len(text) < _LONGEST_CACHED_PIECE else self._differs_from_file
        if differs(text):
            kind = type(self.tokenizer).__name__
            note(f"{kind} gives other ids than the model's tokenizer.json, whose rules it overrides", USE_THE_FILE)

    def _differs_from_file(self, text: str) -> bool:
        """The words between markers are compared, since the file lacks the tokens that a run has added."""
        assert self._overridden is not None
        stored = self._overridden.tokenizer
        words = self.markers.split(text.replace(BREAK, ""))
        pieces = [each[at : at + PIECE_CHARACTERS] for each in words for at in range(0, len(each), PIECE_CHARACTERS)]
        for at in range(0, len(pieces), _COMPARED_AT_ONCE):
            some = pieces[at : at + _COMPARED_AT_ONCE]
            ours = self._encode_many(some)
            if ours != [encoding.ids for encoding in stored.encode_batch_fast(some, add_special_tokens=False)]:
                return True
        return False

    def _piece(self, text: str) -> list[int]:
        if BREAK not in text:
            return self._encode(text)
        ids = []
        at = 0
        for marker in self.markers.finditer(text):
            token = self._added[marker.group()]
            before = text[at : marker.start()]
            ids += self._as_text(before.rstrip() if token.lstrip else before, follows=at > 0)
            ids.append(self.marker_ids[marker.group()])
            at = marker.end()
            if token.rstrip:
                at = len(text) - len(text[at:].lstrip())
        return ids + self._as_text(text[at:], follows=at > 0)

    def _as_text(self, text: str, follows: bool) -> list[int]:
        """Encode text whose only markers are broken ones, which must not come out as markers."""
        if not text:
            return []
        encode = self._follow if follows else self._encode
        if BREAK not in text:
            return encode(text)
        whole = text.replace(BREAK, "")
        ids = encode(whole, split_special=True)
        if {self.marker_ids[marker] for marker in self.markers.findall(whole)}.isdisjoint(ids):
            return ids
        # The tokenizer splits special tokens only, so the others are encoded in halves.
        first, *rest = text.split(BREAK)
        return encode(first) + [token for piece in rest for token in self._follow(piece)]

    def _follow(self, text: str, split_special: bool = False) -> list[int]:
        """Encode text that goes on from other text, so without the space that some tokenizers put at a start."""
        for anchor in ("\n", "0", "a", "\u00a7"):
            before = self._encode(anchor)
            ids = self._encode(anchor + text, split_special)
            if before and ids[: len(before)] == before:
                return ids[len(before) :]
        return self._encode(text, split_special)

    def _encode(self, text: str, split_special: bool = False) -> list[int]:
        if len(text) <= _LONGEST_AT_ONCE:
            return self._encode_many([text], split_special)[0]
        (ids,) = encode_in_pieces(lambda texts: self._encode_many(texts, split_special), [text])
        return ids.tolist()

    def _encode_many(self, texts: list[str], split_special: bool = False) -> list[list[int]]:
        for text in texts:
            half = None if text.isascii() else _SURROGATE.search(text)
            if half:
                raise BadRow(f"it holds half of a surrogate pair, {half.group()!a}, which is no character")
        if self._backend is None:
            encode = self.tokenizer.encode
            return [encode(text, add_special_tokens=False, split_special_tokens=split_special) for text in texts]
        with self._backend_lock:
            self._backend.encode_special_tokens = split_special
            try:
                return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
            finally:
                self._backend.encode_special_tokens = False
