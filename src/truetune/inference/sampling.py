"""What the sampler is asked, and what it gives."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from truetune.config import SamplingSettings
from truetune.core.tree import ImageSpan
from truetune.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn, and how many at most."""

    max_completion_length: int = 512
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    entropies: bool = False  # whether completions get them
    vocabulary: int = 0  # above 0, no later id is drawn
    alternatives: int | None = None  # if given, each token gets a `TokenScore` with this many of the likeliest
    stop_token_ids: frozenset[int] | None = None  # in place of the sampler's

    def __post_init__(self) -> None:
        if self.max_completion_length < 1:
            raise InputError(
                f"max_completion_length must be at least 1; got {self.max_completion_length}.",
                settings=["max_completion_length"],
            )
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1; got {self.top_p}.", settings=["top_p"])
        if self.top_k < 0:
            raise InputError(f"top_k must be 0 or more; got {self.top_k}.", settings=["top_k"])

    def limit_for(self, prompt: "Prompt", context: int | None) -> int:
        """Return the most tokens that a completion of `prompt` can get, in a model of `context` positions."""
        limits = [self.max_completion_length]
        if prompt.max_completion_length is not None:
            limits.append(prompt.max_completion_length)
        if context:
            limits.append(context - len(prompt.ids))
        return min(limits)


def sampling_of(settings: SamplingSettings, greedy: bool = False, entropies: bool = False) -> Sampling:
    """Return what the settings ask for. `greedy` decides a temperature that they leave open."""
    temperature = settings.temperature
    if temperature is None:
        temperature = 0.0 if greedy else 1.0
    return Sampling(
        max_completion_length=settings.max_completion_length or Sampling.max_completion_length,
        temperature=temperature,
        top_p=settings.top_p or Sampling.top_p,
        top_k=settings.top_k or Sampling.top_k,
        entropies=entropies,
    )


def chat_sampling(max_new_tokens: int, temperature: float, top_p: float) -> Sampling:
    """Return what a chat's options ask for. A chat has transformers' name for the length."""
    if max_new_tokens < 1:
        raise InputError(f"max_new_tokens must be at least 1; got {max_new_tokens}.")
    return Sampling(max_new_tokens, temperature, top_p)


class Key(NamedTuple):
    """With a completion's index and a token's position, all that the token's random draw depends on."""

    seed: int = 0
    step: int = 0
    row: int = 0


class Guide(Protocol):
    """Bends the draws of one completion, as penalties and grammars do."""

    def bend(self, logits: "Tensor") -> bool:
        """Change the next token's logits in place, and return whether only one token is left."""

    def follow(self, token: int) -> None:
        """Take note of the token that was drawn."""


class TokenScore(NamedTuple):
    """What the model itself makes of a token: at temperature 1, and before any guide."""

    log_prob: float
    rank: int  # 1 for the likeliest
    alternatives: list[tuple[int, float]]  # the likeliest ids with their log-probs, in order


class Drawn(NamedTuple):
    """One sampled token, with what `Completion` keeps of it."""

    token: int
    log_prob: float
    entropy: float | None = None
    forced: bool = False
    score: TokenScore | None = None


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue, and how many times."""

    ids: Sequence[int]
    count: int = 1  # of completions
    key: Key = field(default_factory=Key)
    first_index: int = 0  # of its completions. To go on with completion 3 after a tool's output, give 3.
    max_completion_length: int | None = None  # where it has less left than the sampling allows
    inputs: Mapping[str, Any] = field(default_factory=dict)  # more arguments of the model's forward
    images: tuple[ImageSpan, ...] = ()  # among `ids`
    guides: Mapping[int, Guide] = field(default_factory=dict)  # by a completion's index
    is_done: Callable[[Sequence[int]], bool] | None = None  # of a completion's ids so far, as at a stop text


@dataclass
class Completion:
    """The tokens that were sampled after a prompt."""

    ids: list[int] = field(default_factory=list)  # with the stop token, if it was reached
    # At the temperature (at 1, if greedy), before top_k, top_p and a guide: what a training pass gives the tokens.
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)  # of the same distributions
    finished: bool = False  # False: cut by its length, or by the end of the model's context
    forced: list[int] = field(default_factory=list)  # the places of the tokens that were a guide's only choice
    scores: list[TokenScore] = field(default_factory=list)  # if the sampling asks for alternatives

    @property
    def text_ids(self) -> list[int]:
        if self.finished:
            return self.ids[:-1]
        return self.ids


@dataclass(eq=False)
class Rollout:
    """A completion while it is written."""

    prompt: Prompt
    index: int
    sampling: Sampling
    limit: int  # the most tokens that it can get
    seed: int  # of its random draws
    completion: Completion = field(default_factory=Completion)
    done: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.completion.ids)

    @property
    def guide(self) -> Guide | None:
        return self.prompt.guides.get(self.index)

    def append(self, drawn: Drawn, stop_token_ids: Set[int]) -> bool:
        """Add a token to the completion, and return whether it is the last."""
        completion = self.completion
        if drawn.forced:
            completion.forced.append(len(completion.ids))
        completion.ids.append(drawn.token)
        completion.log_probs.append(drawn.log_prob)
        if drawn.entropy is not None:
            completion.entropies.append(drawn.entropy)
        if drawn.score is not None:
            completion.scores.append(drawn.score)
        if self.guide:
            self.guide.follow(drawn.token)
        if self.sampling.stop_token_ids is not None:
            stop_token_ids = self.sampling.stop_token_ids
        completion.finished = drawn.token in stop_token_ids
        if self.prompt.is_done and self.prompt.is_done(completion.ids):
            return True
        return completion.finished or len(completion.ids) >= self.limit


def default_rows(device_type: str) -> int:
    """Return how many completions a device writes at once."""
    return 256 if device_type == "cuda" else 64


def prefill_tokens(device_type: str) -> int:
    """Return the prompt tokens of one pass, unless a single prompt is longer."""
    return 16384 if device_type == "cuda" else 1024
