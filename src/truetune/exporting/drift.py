"""How far an exported model's predictions are from those of the model as it was trained."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from truetune.model.capabilities import position_limit
from truetune.model.weights.lazy import release

_MOST_TOKENS = 128
_MOST_SAMPLES = 4
_EXCHANGES = (
    (
        "Why does the tide come in twice a day?",
        "The Moon pulls the sea into two bulges, one on each side of the Earth. As the Earth turns, every coast "
        "passes through both, so high water returns after about 12 hours and 25 minutes.",
    ),
    (
        "Write a Python function that counts the words in a text.",
        'def count_words(text):\n    """Words are separated by white space."""\n    return len(text.split())',
    ),
)


@dataclass(frozen=True)
class Drift:
    """`kl` is the mean KL divergence in nats a token; `agreement`, the share of equal most likely tokens."""

    kl: float
    agreement: float
    tokens: int

    def __str__(self) -> str:
        return f"KL {self.kl:.2g} nats a token; the same top token at {self.agreement:.1%} of {self.tokens} positions"


def probe_sequences(tokenizer: Any, config: Any, samples: Sequence[dict[str, Any]] = ()) -> list[list[int]]:
    """Two fixed exchanges, and the run's last sample answers, which are closest to what it learned."""
    texts = [_as_chat(tokenizer, question, answer) for question, answer in _EXCHANGES]
    texts += [sample["prompt"] + sample["answer"] for sample in samples[-_MOST_SAMPLES:]]
    limit = min(_MOST_TOKENS, position_limit(config) or _MOST_TOKENS)
    bos = tokenizer.bos_token
    encoded = [tokenizer(text, add_special_tokens=not (bos and text.startswith(bos)))["input_ids"] for text in texts]
    return [ids[:limit] for ids in encoded if ids]


@torch.no_grad()
def predictions(model: Any, sequences: list[list[int]]) -> torch.Tensor:
    """Log-probabilities of the next token, a row for each position. One pass, since each reads all the weights.

    A reward model's score s stands for a choice between two, with the odds e^s.
    """
    longest = max(map(len, sequences))
    batch = torch.tensor([ids + ids[-1:] * (longest - len(ids)) for ids in sequences])  # no token sees later ones
    if model.get_output_embeddings() is None:
        scores = model.score(model.base_model(input_ids=batch, use_cache=False).last_hidden_state)
        logits = torch.cat([scores, torch.zeros_like(scores[..., :1])], dim=-1)
    else:
        logits = model(input_ids=batch, use_cache=False).logits
    release()
    return torch.cat([row[: len(ids)].float().log_softmax(-1) for row, ids in zip(logits, sequences, strict=True)])


def measure_drift(trained: torch.Tensor, exported: torch.Tensor) -> Drift:
    rows = zip(trained, exported, strict=True)  # one at a time, since a vocabulary can be very large
    divergence = torch.stack([torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum() for p, q in rows])
    agreement = (trained.argmax(-1) == exported.argmax(-1)).float().mean()
    return Drift(float(divergence.mean().clamp(min=0)), float(agreement), len(trained))


def _as_chat(tokenizer: Any, question: str, answer: str) -> str:
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    with suppress(Exception):  # there is no template, or it wants other roles
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    return f"{question}\n{answer}"
