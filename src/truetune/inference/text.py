"""The text of a completion's tokens."""

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4  # tokens of the prompt: decoded alone, a completion can lose the space that it starts with
_PARTIAL = "\ufffd"


def completion_text(tokenizer: Any, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
    """Special tokens are kept, so give `Completion.text_ids`."""
    return TextStream(tokenizer, prompt_ids).add(ids, last=True)


def before_any(text: str, marks: Sequence[str], ended: bool) -> str:
    """`text` up to the first mark. Unless it has ended, an end that could become a mark waits too."""
    end = min((at for mark in marks if (at := text.find(mark)) >= 0), default=len(text))
    if end == len(text) and not ended:
        starts = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
        end = next((at for at in starts if any(mark.startswith(text[at:]) for mark in marks)), end)
    return text[:end]


class TextStream:
    """Text in whole characters, as its tokens come."""

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int]) -> None:
        self._tokenizer, self._tokens = tokenizer, list(prompt_ids[-_CONTEXT:])
        self._said = len(self._decode().rstrip(_PARTIAL))

    def add(self, ids: Sequence[int], last: bool = False) -> str:
        self._tokens += ids
        text = self._decode()
        piece = (text if last else text.rstrip(_PARTIAL))[self._said :]
        self._said += len(piece)
        if len(self._tokens) > 8 * _CONTEXT and self._said == len(text):  # or each token would cost as much as all
            del self._tokens[: -2 * _CONTEXT]
            self._said = len(self._decode())
        return piece

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._tokens, clean_up_tokenization_spaces=False))
