"""Tokens and their scores, in the three forms that OpenAI and vLLM give them."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from truetune.endpoint import Json
from truetune.inference.sampling import TokenScore
from truetune.inference.text import completion_text

Scored = Sequence[tuple[int, TokenScore | None]]  # ids; the first of a prompt has no score

_LEAST_LOG_PROB = -9999.0  # JSON has no infinity
_LONE_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class TokenBytes:
    """The bytes that each token stands for. They need not be whole characters."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)  # decoded alone, a token can lose its space
        self.of = lru_cache(None)(self._find)

    def _find(self, token: int) -> bytes:
        text = completion_text(self._tokenizer, self._anchor, [token])
        if "\ufffd" not in text:
            return text.encode()
        piece = self._tokenizer.convert_ids_to_tokens(token)
        lone = _LONE_BYTE.fullmatch(piece)
        if lone:
            return bytes.fromhex(lone[1])
        if all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()


class LogProbs:
    """Words scores for one request. `as_ids` names a token `token_id:7`, in place of its text."""

    def __init__(self, token_bytes: TokenBytes, as_ids: bool = False) -> None:
        self._bytes = token_bytes
        self._as_ids = as_ids

    def of_chat(self, scored: Scored) -> Json:
        """Return the `logprobs` of a chat's choice."""
        entries = []
        for token, score in scored:
            assert score is not None
            others = [self._chat_entry(*alternative) for alternative in score.alternatives]
            entries.append(self._chat_entry(token, score.log_prob) | {"top_logprobs": others})
        return {"content": entries}

    def of_text(self, scored: Scored, offset: int) -> Json:
        """Return the `logprobs` of a completion's choice, whose first token starts `offset` characters in."""
        lengths = [self._characters(token) for token, _ in scored]
        return {
            "tokens": [self._name(token) for token, _ in scored],
            "token_logprobs": [score and _finite(score.log_prob) for _, score in scored],
            "top_logprobs": [score and self._by_name(token, score) for token, score in scored],
            "text_offset": list(accumulate(lengths, initial=offset))[:-1],
        }

    def of_prompt(self, scored: Scored) -> list[Json | None]:
        """Return vLLM's `prompt_logprobs`: for each place, its own token and the likeliest, by id."""
        return [self._by_id(token, score) if score else None for token, score in scored]

    def length(self, scored: Scored) -> int:
        """Return how many characters begin in these tokens."""
        return sum(self._characters(token) for token, _ in scored)

    def _characters(self, token: int) -> int:
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes.of(token))

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        return self._bytes.of(token).decode(errors="backslashreplace")  # so that two parts of characters differ

    def _chat_entry(self, token: int, log_prob: float) -> Json:
        return {"token": self._name(token), "logprob": _finite(log_prob), "bytes": list(self._bytes.of(token))}

    def _by_name(self, token: int, score: TokenScore) -> dict[str, float]:
        named: dict[str, float] = {}
        for other, log_prob in (*score.alternatives, (token, score.log_prob)):
            named.setdefault(self._name(other), _finite(log_prob))
        return named

    def _by_id(self, token: int, score: TokenScore) -> Json:
        ranked = [(token, score.log_prob, score.rank)]
        ranked += [(other, log_prob, rank) for rank, (other, log_prob) in enumerate(score.alternatives, 1)]
        return {
            str(other): {"logprob": _finite(log_prob), "rank": rank, "decoded_token": self._name(other)}
            for other, log_prob, rank in ranked
        }


def _finite(log_prob: float) -> float:
    return max(log_prob, _LEAST_LOG_PROB)
