"""An endpoint's log-probs beside the run's, on the tokens that the endpoint wrote.

How far apart they may be is measured, not assumed: the run's weights are rounded to as many bits as the endpoint's
have, and that model is scored on the same tokens. Weights stay in their files, so a GPU that serves is not needed.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor
from transformers import PreTrainedModel

from truetune.core.tree import TokenPath, Tree
from truetune.exporting.drift import Predictions
from truetune.exporting.measuring import make_yardstick
from truetune.exporting.merge import Unmerged, merge
from truetune.exporting.verification.answers import Answer
from truetune.model.weights.lazy import lazily
from truetune.model.writing.writer import weights_of
from truetune.runs.probe import Probe

SIXTEEN_BITS = 9.0  # whole numbers of so many bits are as fine as bf16
# The same for each scheme, with its rounding of activations.
SCHEME_BITS = {"w4a16": 4.0, "w8a8": 6.0, "fp8": 5.0, "nvfp4": 3.5}

_FINEST_QUANTISED = 7.0  # llama.cpp rounds activations to 8 bits too
_POSITIONS = 512  # as many as `predict` keeps whole
_GROUP = 32
_KEPT_POSITIONS = 0.95  # at the others, an expert may have been chosen in a near tie
_TIMES_THE_ROUNDING = 2.5
_ARITHMETIC = 0.08  # in nats: what an engine's 16-bit activations and logits add
_SHARE_MARGIN = 0.1
_LOST_CONFIDENCE = 0.35  # a share; 4 bits can take nearly so much from a model that is very sure of its answers
_ERROR_QUANTILE = 0.99
_LIKELY = -0.7  # a log-prob of about one half
_UNLIKELY = -5.0


class _Place(NamedTuple):
    """A position of an answer. `token` is None where the endpoint ended it, and did not say with what."""

    answer: int
    at: int
    token: int | None
    likeliest: dict[int, float]


@dataclass(frozen=True)
class Distances:
    """How far the log-probs of the endpoint's likeliest tokens are from the run's. Each is a root mean square, in nats.

    Attributes:
        positions: The number that were compared.
        endpoint: The endpoint's distance.
        rounding: That of the run with its weights rounded.
        change: That of the model that the run started from, if it is at hand and is another.
        share: How much of that change the endpoint has: 0 for the start, and 1 for the run.
        share_error: How far the choice of prompts and tokens may have moved that share.
    """

    positions: int
    endpoint: float
    rounding: float
    change: float | None = None
    share: float | None = None
    share_error: float = math.inf

    @property
    def allowed(self) -> float:
        return _TIMES_THE_ROUNDING * self.rounding + _ARITHMETIC

    @property
    def share_margin(self) -> float:
        """How far from 1 the share of a right export can be.

        At worst, all of the rounding goes one way. But noise lowers the share only by about its square, and the
        endpoint's own noise shows: it is the part of its distance that no share explains.
        """
        if self.change is None or self.share is None:
            return math.inf
        noise_squared = (self.endpoint / self.change) ** 2 - (1 - self.share) ** 2
        for_its_noise = max(_SHARE_MARGIN + noise_squared + self.share_error, _LOST_CONFIDENCE)
        return min(_SHARE_MARGIN + self.rounding / self.change, for_its_noise)

    @property
    def is_scaled(self) -> bool:
        """Whether the endpoint has clearly less or more of the run's change, and that is much of its distance."""
        if self.share is None or self.change is None:
            return False
        missing = abs(1 - self.share)
        is_clear = missing > self.share_margin or self.endpoint > self.allowed
        return is_clear and missing > _SHARE_MARGIN and missing * self.change > self.endpoint / 2

    @property
    def agrees(self) -> bool:
        return self.endpoint <= self.allowed and not self.is_scaled


@dataclass(frozen=True)
class Choices:
    """How the tokens that the endpoint chose compare with those that the run would.

    Attributes:
        positions: The number that were compared.
        same: At how many the run has the same likeliest token.
        parted: The answers in which the endpoint chose a token that the run finds much less likely.
        ran_on: Those of them in which that first happened where the run would stop.
        ended_early: Those in which it first happened by an end.
        as_start: Those in which the model that the run started from would choose as the endpoint did there.
    """

    positions: int
    same: int
    parted: list[int]
    ran_on: list[int]
    ended_early: list[int]
    as_start: list[int]


def bits_of(number_type: str | float | None) -> float:
    """Return the bits of whole numbers that round about as coarsely as a scheme, a GGUF type or a size a weight."""
    if isinstance(number_type, str):
        digit = re.fullmatch(r"i?q(\d).*", number_type)
        number_type = float(digit[1]) if digit else SCHEME_BITS.get(number_type)
    if number_type is None or number_type > 12:
        return SIXTEEN_BITS
    return min(number_type, _FINEST_QUANTISED)


def compare_scores(
    unmerged: Unmerged, answers: Sequence[Answer], stops: Collection[int], bits: float
) -> tuple[Distances | None, Choices]:
    """Run the run, its start and its rounded form on the answers. There are no distances without log-probs."""
    by_answer = [_places(number, answer, _POSITIONS // len(answers)) for number, answer in enumerate(answers)]
    trees = [_tree(answer, places) for answer, places in zip(answers, by_answer, strict=True)]
    yardstick = make_yardstick(unmerged, Probe(trees, "answers"))
    places = [place for some in by_answer[: len(yardstick.probe.trees)] for place in some]
    rounded = yardstick.predict(_rounded_model(unmerged, bits))
    distances = _distances(places, yardstick.trained, rounded, yardstick.start)
    return distances, _choices(places, stops, yardstick.trained, rounded, yardstick.start)


def _places(number: int, answer: Answer, most: int) -> list[_Place]:
    places = []
    for at, token in enumerate(answer.ids):
        scored = answer.scores.get(at)
        places.append(_Place(number, at, token, scored.likeliest if scored else {}))
    if answer.reply.finished and answer.reply.length in (None, len(answer.ids) + 1):
        places.append(_Place(number, len(answer.ids), None, {}))
    return places[:most]


def _tree(answer: Answer, places: list[_Place]) -> Tree:
    prompt = answer.question.ids
    written = [place.token or 0 for place in places]
    return Tree((TokenPath.of(prompt + written, [False] * len(prompt) + [True] * len(written)),))


def _rounded_model(unmerged: Unmerged, bits: float) -> PreTrainedModel:
    merged = merge(unmerged)
    weights = weights_of(merged.model)
    rounded = {id(weight): lazily(weight, partial(_rounded, bits)) for weight in weights.values() if weight.ndim > 1}
    return merged.with_weights({name: rounded.get(id(weight), weight) for name, weight in weights.items()}).model


def _rounded(bits: float, weight: Tensor) -> Tensor:
    groups = weight.reshape(-1, _GROUP if weight.shape[-1] % _GROUP == 0 else weight.shape[-1])
    steps = groups.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 0.5)
    return (groups / steps).round_().mul_(steps).view(weight.shape)


def _distances(
    places: list[_Place], trained: Predictions, rounded: Predictions, start: Predictions | None
) -> Distances | None:
    rows = [row for row, place in enumerate(places) if len(place.likeliest) > 1]
    if not rows:
        return None

    def apart(values: Tensor, row: int) -> Tensor:
        """A position's differences from the run's, less their mean, which the other tokens' probability decides."""
        differences = values - trained.distributions[row, list(places[row].likeliest)]
        return differences - differences.mean()

    def of_model(predictions: Predictions) -> Tensor:
        return torch.cat([apart(predictions.distributions[row, list(places[row].likeliest)], row) for row in rows])

    served = {row: apart(torch.tensor(list(places[row].likeliest.values())), row) for row in rows}
    rows = sorted(rows, key=lambda row: _size(served[row]))[: max(round(_KEPT_POSITIONS * len(rows)), 1)]
    endpoint = torch.cat([served[row] for row in rows])
    distances = Distances(len(served), _size(endpoint), _size(of_model(rounded)))
    if start is None or _size(of_model(start)) <= 1e-4:
        return distances
    to_start = of_model(start)
    # Rounding moves an answer's positions together, and a token alike in every answer.
    by_answer = torch.tensor([places[row].answer for row in rows for _ in places[row].likeliest])
    by_token = torch.tensor([token for row in rows for token in places[row].likeliest])
    missing, error = _slope(endpoint, to_start, [by_answer, by_token])
    return replace(distances, change=_size(to_start), share=1 - missing, share_error=error)


def _slope(y: Tensor, x: Tensor, groupings: Sequence[Tensor]) -> tuple[float, float]:
    """Fit `y = slope * x`. Returns the slope, and its widest margin by a jackknife over one of the groupings."""
    slope = x @ y / (x @ x)
    margins = []
    for grouping in groupings:
        groups = grouping.unique()
        others = (grouping != groups[:, None]) * x
        without_each = (others @ y) / (others @ x)
        margins.append((without_each - slope).norm() * float(stdtrit(len(groups) - 1, _ERROR_QUANTILE)))
    return float(slope), float(torch.stack(margins).nan_to_num(nan=math.inf).max())  # one group alone tells nothing


def _size(differences: Tensor) -> float:
    return float(differences.square().mean().sqrt())


def _choices(
    places: list[_Place], stops: Collection[int], trained: Predictions, rounded: Predictions, start: Predictions | None
) -> Choices:
    def regret(predictions: Predictions, row: int) -> float:
        """By how much the model finds the endpoint's token less likely than its own first choice."""
        chosen = list(stops) if places[row].token is None else [places[row].token]
        log_probs = predictions.distributions[row]
        return float(log_probs.max() - log_probs[chosen].max())

    likeliest = trained.distributions.topk(2).indices
    gaps = (rounded.distributions - trained.distributions).gather(1, likeliest).diff(dim=1)
    allowed = 2 * (_TIMES_THE_ROUNDING * _size(gaps) + _ARITHMETIC)
    first_parting: dict[int, int] = {}
    for row, place in enumerate(places):
        if regret(trained, row) > allowed:
            first_parting.setdefault(place.answer, row)
    ran_on = []
    ended_early = []
    for answer, row in first_parting.items():
        stopping = float(trained.distributions[row, list(stops)].logsumexp(0))
        if stopping > _LIKELY:
            ran_on.append(answer)
        elif places[row].token is None and stopping < _UNLIKELY:
            ended_early.append(answer)
    as_start = [answer for answer, row in first_parting.items() if start and regret(start, row) <= allowed]
    same = sum(regret(trained, row) == 0 for row in range(len(places)))
    return Choices(len(places), same, list(first_parting), ran_on, ended_early, as_start)
