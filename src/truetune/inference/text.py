"""The text of a completion's tokens."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

_CONTEXT_TOKENS = 4  # of the prompt: decoded alone, a completion can lose the space that it starts with
_PART_OF_A_CHARACTER = "\ufffd"


def completion_text(tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int], ids: Sequence[int]) -> str:
    """Return the text that `ids` add to a prompt. Special tokens are kept, so give `Completion.text_ids`."""
    context = _context(tokenizer, prompt_ids)
    return _decode(tokenizer, [*context, *ids])[len(_decode(tokenizer, context)) :]


def before_any(text: str, marks: Sequence[str], ended: bool) -> str:
    """Return `text` up to the first mark. Unless it has ended, an end that could become a mark is held back too."""
    found = [text.index(mark) for mark in marks if mark in text]
    if found:
        return text[: min(found)]
    if ended:
        return text
    longest = max(map(len, marks), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return text[:start]
    return text


class TextStream:
    """Gives a completion's text in whole characters, as its tokens come."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = _context(tokenizer, prompt_ids)
        self._ids: list[int] = []
        self._characters_given = 0
        # A tokenizer that is written in Python has no stream, and decodes the whole completion each time.
        self._stream = DecodeStream(self._context) if hasattr(tokenizer, "backend_tokenizer") else None

    def add(self, ids: Sequence[int], last: bool = False) -> str:
        """Return the new text. The last piece holds a character that was left unfinished, too."""
        self._ids += ids
        piece = None if last else self._streamed(ids)
        if piece is None:
            text = completion_text(self._tokenizer, self._context, self._ids)
            piece = (text if last else text.rstrip(_PART_OF_A_CHARACTER))[self._characters_given :]
        self._characters_given += len(piece)
        return piece

    def _streamed(self, ids: Sequence[int]) -> str | None:
        if self._stream is None:
            return None
        try:
            return self._stream.step(self._tokenizer.backend_tokenizer, list(ids)) or ""
        except Exception:  # a stray byte has changed the text before it; tokenizers has no class for that
            self._stream = None
            return None


def _context(tokenizer: PreTrainedTokenizerBase, prompt_ids: Sequence[int]) -> list[int]:
    """Return the prompt's last few tokens, from the start of a character."""
    context = list(prompt_ids[-_CONTEXT_TOKENS:])
    while _PART_OF_A_CHARACTER in _decode(tokenizer, context):
        context = context[1:]
    return context


def _decode(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
