"""Tokenize a word at a time from memory, where that gives the same ids."""

import json
import re
from collections.abc import Callable
from itertools import chain, filterfalse, pairwise
from typing import Any

from tokenizers.decoders import ByteLevel

Encode = Callable[[list[str]], list[list[int]]]

_MOST_WORDS = 100_000
_LONGEST_WORD = 40
_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")  # ends only where a space follows something visible
_SPANS_A_GAP = re.compile(r"\S ")
_SEES_CONTEXT = re.compile(r"\(\?[<=!]|\\[bBAzZGK]|(?<![\[\\])\^|(?<!\\)\$")
_SAMPLE = "It's  a test:\n\n\t1234 + 5.0 =\u00a0x ?! \r\n caf\u00e9 e\u0301 \u4f60\u597d 'll  \n end  "


class Words:
    def __init__(self, encode: Encode, separator: str, separator_id: int) -> None:
        self._encode, self._separator, self._separator_id = encode, separator, separator_id
        self._known: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        if text.count(" ") * _LONGEST_WORD < len(text) - 100:  # a script with no spaces has few words that repeat
            return self._encode([text])[0]
        known, words = self._known, _WORD.findall(text)
        if len(known) > _MOST_WORDS:
            known.clear()
        if new := list(set(filterfalse(known.__contains__, words))):
            known.update(zip(new, self._learn(new), strict=True))
        ids = list(chain.from_iterable(map(known.__getitem__, words)))
        for word in new:
            if len(word) > _LONGEST_WORD:
                del known[word]
        return ids

    def _learn(self, words: list[str]) -> list[list[int]]:
        """One text with an added token between the words costs the tokenizer less than a text for each."""
        ids = self._encode([self._separator.join(words) + self._separator])[0]
        ends = [at for at, token in enumerate(ids) if token == self._separator_id]
        if len(ends) != len(words):
            return self._encode(words)
        return [ids[start + 1 : end] for start, end in pairwise([-1, *ends])]


def word_encoder(backend: Any, encode: Encode) -> Words | None:
    """A `Words`, if the text on one side of a gap cannot change the tokens on the other."""
    if type(backend.model).__name__ != "BPE" or backend.model.dropout or backend.pre_tokenizer is None:
        return None
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return None
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    if not all(map(_is_local, steps)) or "ByteLevel" not in [step["type"] for step in steps]:
        return None
    added = backend.get_added_tokens_decoder().values()
    if any(token.lstrip or token.rstrip or token.single_word or _SPANS_A_GAP.search(token.content) for token in added):
        return None
    inner_spaces = (token for token in backend.get_vocab(with_added_tokens=False) if "\u0120" in token[1:])
    if any(_SPANS_A_GAP.search(ByteLevel().decode([token])) for token in inner_spaces):
        return None
    if (separator := next((token.content for token in added if token.content.startswith("<")), None)) is None:
        return None
    words = Words(encode, separator, backend.token_to_id(separator))
    return words if words.encode(_SAMPLE) == encode([_SAMPLE])[0] else None


def _steps(part: Any, key: str) -> list[dict[str, Any]]:
    described = json.loads(part.__getstate__()) if part is not None else {key: []}
    return described.get(key, [described])


def _is_local(step: dict[str, Any]) -> bool:
    if step["type"] == "Split":
        pattern = step["pattern"].get("Regex")
        return pattern is not None and not _SEES_CONTEXT.search(pattern.replace(r"\s+(?!\S)", ""))
    return step["type"] == "Digits" or (step["type"] == "ByteLevel" and not step["add_prefix_space"])
