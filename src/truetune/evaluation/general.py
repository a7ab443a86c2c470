"""Forgetting: what became of a model on a few general prompts, which no run trains on.

The prompts and their answers are model-written. They are easy on purpose: any chat model answers most of them, so one
that no longer does has lost something.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truetune.runs.verdicts import Collapse, CollapsedAnswer, GeneralComparison


class GeneralPrompt(NamedTuple):
    """A question, an answer along which the KL is measured, and a pattern that any right answer has."""

    question: str
    answer: str
    expected: str


PROMPTS = (
    GeneralPrompt("What is 2 + 2?", "2 + 2 is 4.", r"\b(4|four)\b"),
    GeneralPrompt("What is the capital of Spain?", "The capital of Spain is Madrid.", r"madrid"),
    GeneralPrompt("How many days are in a week?", "There are seven days in a week.", r"\b(7|seven)\b"),
    GeneralPrompt("What is the opposite of hot?", "The opposite of hot is cold.", r"cold"),
    GeneralPrompt("Who wrote Hamlet?", "William Shakespeare wrote Hamlet.", r"shakespeare"),
    GeneralPrompt("Translate to French: thank you", "In French, that is merci.", r"merci"),
    GeneralPrompt("What is the plural of child?", "The plural of child is children.", r"children"),
    GeneralPrompt("Which Python function gives a list's length?", "Use the `len()` function.", r"\blen\b"),
    GeneralPrompt("What is the chemical symbol for gold?", "The symbol for gold is Au.", r"\bau\b"),
    GeneralPrompt("Ana has a red hat. What color is her hat?", "Her hat is red.", r"\bred\b"),
)

_MOST_KL = 4.0  # nats a token. A thorough change of style alone comes near 3.
_FEWEST_COLLAPSED = 3
_LOOP = re.compile(r"(.{1,40}?)\1{2,}", re.DOTALL)
_SHORTEST_LOOP = 20  # characters
_LEAST_PROBABILITY = 1e-9


@dataclass(frozen=True)
class WrittenAnswer:
    """A model's greedy answer."""

    text: str
    tokens: int
    finished: bool  # with a stop token
    out_of_time: bool = False  # it is unfinished, and shorter than it was allowed to be


@dataclass(frozen=True)
class Distributions:
    """A baseline's likeliest tokens at each place of one answer. They stand in for the model once it is gone."""

    tokens: list[int]  # of the prompt and the answer
    text: str  # of those, by which another tokenizer shows that it reads them alike
    likeliest: list[list[int]]
    log_probs: list[list[float]]


@dataclass
class GeneralResults:
    """What was measured of one model on the general prompts, by their questions."""

    answer_length: int = 0  # the most tokens that an answer was allowed
    answers: dict[str, WrittenAnswer] = field(default_factory=dict)
    distributions: dict[str, Distributions] = field(default_factory=dict)  # of a baseline
    kl: float | None = None  # of a candidate, from its baseline


def divergence(baseline: Sequence[float], candidate: Sequence[float]) -> float:
    """Return the KL at one place, from both models' log-probs for the same tokens. All others count as one token."""
    total = sum(math.exp(ours) * (ours - theirs) for ours, theirs in zip(baseline, candidate, strict=True))
    our_rest = max(1 - math.fsum(map(math.exp, baseline)), _LEAST_PROBABILITY)
    their_rest = max(1 - math.fsum(map(math.exp, candidate)), _LEAST_PROBABILITY)
    return max(total + our_rest * math.log(our_rest / their_rest), 0.0)


def compare_general(baseline: GeneralResults, candidate: GeneralResults) -> GeneralComparison | None:
    """Say whether the candidate has forgotten what the baseline knew. None where nothing was measured.

    `forgot` is left out where the missing answers could change it: those that run on are the last to be written.
    """
    answered = [prompt for prompt in PROMPTS if _is_whole(prompt, baseline.answers, candidate.answers)]
    if candidate.kl is None and not answered:
        return None
    collapsed = []
    for prompt in answered:
        before = baseline.answers[prompt.question]
        after = candidate.answers[prompt.question]
        kind = collapse(prompt, before, after)
        if kind:
            collapsed.append(
                CollapsedAnswer(
                    prompt=prompt.question, kind=kind, baseline_answer=before.text, candidate_answer=after.text
                )
            )
    compared = GeneralComparison(prompts=len(PROMPTS), answered=len(answered))
    if answered:
        compared["collapsed"] = collapsed
    if candidate.kl is not None:
        compared["kl"] = candidate.kl
    could_not_answer = _could_not_answer(baseline.answers)
    if could_not_answer:
        compared["baseline_missed_most"] = True
    has_drifted = (candidate.kl or 0.0) > _MOST_KL and not could_not_answer
    missing = len(PROMPTS) - len(answered)
    if has_drifted or len(collapsed) >= _FEWEST_COLLAPSED:
        compared["forgot"] = True
    elif len(collapsed) + missing < _FEWEST_COLLAPSED:
        compared["forgot"] = False
    return compared


def collapse(prompt: GeneralPrompt, before: WrittenAnswer, after: WrittenAnswer) -> Collapse | None:
    """Name what is wrong with the candidate's answer, and was not wrong with the baseline's."""
    if not before.text.strip() or _repeats(before.text):  # it had collapsed already
        return None
    if not after.text.strip():
        return "empty"
    if _repeats(after.text):
        return "repeating"
    if before.finished and not after.finished:
        return "no_stop" if after.tokens >= 2 * before.tokens else None
    if not _is_right(prompt, before) or _is_right(prompt, after):
        return None
    if before.text.strip().startswith(after.text.strip()):
        return "cut"
    return "wrong"


def _is_whole(prompt: GeneralPrompt, before: Mapping[str, WrittenAnswer], after: Mapping[str, WrittenAnswer]) -> bool:
    """A candidate's answer that ran out of time still counts if it repeats. A right one may yet run on."""
    if prompt.question not in before or prompt.question not in after:
        return False
    answer = after[prompt.question]
    if before[prompt.question].out_of_time:
        return False
    return not answer.out_of_time or _repeats(answer.text)


def _could_not_answer(answers: Mapping[str, WrittenAnswer]) -> bool:
    """Such a baseline had little to forget: a large KL from it may be a base model's learning to chat."""
    given = [(prompt, answers[prompt.question]) for prompt in PROMPTS if prompt.question in answers]
    missed = [answer for prompt, answer in given if not answer.out_of_time and not _is_right(prompt, answer)]
    return len(missed) > len(PROMPTS) / 2


def _is_right(prompt: GeneralPrompt, answer: WrittenAnswer) -> bool:
    return re.search(prompt.expected, answer.text, re.IGNORECASE) is not None


def _repeats(text: str) -> bool:
    longest = max((len(loop[0]) for loop in _LOOP.finditer(text)), default=0)
    return longest >= max(_SHORTEST_LOOP, len(text) / 2)
