"""The proof that a server has taken the weights: it gives the trainer's log-probs to the same few answers.

Two engines never agree exactly, and a quantised base adds a steady difference. So after the first sync it is the
change that is compared: since the sync before, which shows one that did not take, and since the first, which shows a
part that never does. A change that is lost in the engines' rounding shows once it has added up.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from truetune.errors import InputError, RunError
from truetune.notices import notice

LogProbs = NDArray[np.float64]

# All in nats a token.
_MOST_FIRST_GAP = 0.25
_MOST_FIRST_GAP_QUANTIZED = 1.0  # 4 bits cost a small model this much
_NOTABLE_GAP = 0.1
_LEAST_NOISE = 1e-4

_NOISE_FACTOR = 3  # of the gap at the sync that is compared with
# Beyond noise, the server's change may differ by a share, which grows with the first gap: rounding grows with the
# logits, and an adapter acts differently on another base.
_SHARE_FOR_A_NAT = 5
_LARGEST_SHARE = 0.5


class _Reading(NamedTuple):
    own: LogProbs
    served: LogProbs


class SyncProof:
    """Follows one server from sync to sync. `quantized` says that the trainer's base is."""

    def __init__(self, url: str, quantized: bool) -> None:
        self._url = url
        self._quantized = quantized
        self._first: _Reading | None = None
        self._previous: _Reading | None = None

    def check(self, own: LogProbs, served: LogProbs, step: int) -> None:
        """Raise an error unless the server's log-probs follow the trainer's."""
        if self._first is None or self._previous is None:
            self._check_same_model(_distance(own, served))
            self._first = _Reading(own, served)
        else:
            for earlier in (self._previous, self._first):
                self._check_change(earlier, _Reading(own, served), _distance(*self._first), step)
        self._previous = _Reading(own, served)

    def _check_same_model(self, gap: float) -> None:
        text = f"The log-probs of the vLLM server at {self._url} differ from this model's by {gap:.2g} nats a token"
        if not gap <= (_MOST_FIRST_GAP_QUANTIZED if self._quantized else _MOST_FIRST_GAP):
            raise InputError(
                f"{text}, so it does not sample from the weights that are training. Start it with the same model.",
                settings=["vllm_server_base_url"],
            )
        if gap > _NOTABLE_GAP:
            text += ", as where one side is quantised. Each token's loss is corrected for that."
            notice("server_differs", text, settings=["vllm_server_base_url"])

    def _check_change(self, earlier: _Reading, now: _Reading, first_gap: float, step: int) -> None:
        noise = _NOISE_FACTOR * max(_distance(*earlier), first_gap) + _LEAST_NOISE
        share = min(_SHARE_FOR_A_NAT * first_gap, _LARGEST_SHARE)
        change = _distance(now.own, earlier.own)
        missed = _distance(now.served - earlier.served, now.own - earlier.own)
        if not missed <= noise + share * change:
            raise RunError(
                f"The vLLM server at {self._url} has not taken all the weights of step {step:,}: training has moved "
                f"the log-probs by {change:.2g} nats a token, and the server's are {missed:.2g} off that. Some builds "
                "keep a head that is tied to the embedding as it was. Or another run sends it weights too.",
                settings=["vllm_server_base_url"],
                code="sync_failed",
            )


def _distance(one: LogProbs, other: LogProbs) -> float:
    return float(np.abs(one - other).mean())
