"""A teacher behind vLLM or `truetune serve`, which gives its likeliest tokens at each place of an example."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from http import HTTPStatus
from itertools import islice
from statistics import fmean
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from truetune.core.step import StepBatch
from truetune.core.tree import Tree
from truetune.endpoint import Endpoint, EndpointError
from truetune.errors import InputError, RunError
from truetune.objectives.divergence import TopKTeacher

_SETTING = "teacher_base_url"
_MOST_REQUESTS = 64
_LEAST_REST = 1e-9  # of the probability outside the tokens that were given
# Log-probs of this text are stored in state.json, so it must not change.
_PROBE_TEXT = (
    "The ferry left at noon with 37 passengers, two goats and a piano. Why did nobody count the crew? "
    "def total(prices): return sum(prices) * 1.2. Wir warten noch auf eine Antwort."
)
_PROBE_TOKENS = 64
_MOST_DRIFT = 0.1  # in nats a token. Rounding and other hardware move them by less.


class ServedTeacher:
    """Gives what `head` would give in a teacher that is loaded.

    It refuses a server whose tokens are not the student's, or whose context is under `longest` tokens.

    Attributes:
        probe: Its log-probs of a fixed text, by which it is known again at any address and under any name.
    """

    def __init__(self, url: str, head: TopKTeacher, tokenizer: PreTrainedTokenizerBase, longest: int) -> None:
        self._endpoint = Endpoint(url, _SETTING, key_variable="TEACHER_API_KEY", concurrency=_MOST_REQUESTS)
        self._head = head
        self._asked: WeakKeyDictionary[StepBatch, dict[int, Future[Tensor]]] = WeakKeyDictionary()
        model = self._endpoint.only_model("Serve the teacher alone, merged.")
        self._model = model["id"]
        context = model.get("max_model_len")
        if context and longest >= context:
            reason = f"scores up to {context - 1:,} tokens, and examples reach {longest:,}."
            raise self._refusal(reason, remedy=f"Set `max_length={context - 1}` or less.")
        self._check_tokens(tokenizer)
        self._check_alternatives()
        ids = tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)[:_PROBE_TOKENS]
        ids = ids[: context - 1] if context else ids
        places = self._endpoint.prompt_log_probs(self._model, ids)
        self.probe = [place[token] for place, token in zip(places[1:], ids[1:], strict=True)]

    def check_same_as(self, earlier_probe: Sequence[float]) -> None:
        """Refuse to resume a run that began with another teacher."""
        if not earlier_probe:
            return
        drift = fmean(abs(now - then) for now, then in zip(self.probe, earlier_probe, strict=False))
        if drift > _MOST_DRIFT:
            raise self._refusal(
                f"serves another teacher than this run began with: its log-probs differ by {drift:.2g} nats a token. "
                "The run is left as it is.",
                remedy="Serve that teacher again, or choose another `output_dir`.",
            )

    def ask(self, step: StepBatch, places: Sequence[int]) -> dict[int, Future[Tensor]]:
        """Have the server start on these examples of a step. None is asked for twice."""
        asked = self._asked.setdefault(step, {})
        for place in places:
            if place not in asked:
                asked[place] = self._endpoint.submit(self._values, step.trees[place], step.origin(place))
        return asked

    def values(self, step: StepBatch, places: Sequence[int]) -> dict[int, Tensor]:
        """Return for each target of these examples k log-probs, and then their k token ids."""
        asked = self.ask(step, places)
        try:
            return {place: asked[place].result() for place in places}
        finally:
            del self._asked[step]

    def _values(self, tree: Tree, origin: str) -> Tensor:
        rows = []
        for path in tree.paths:
            if not len(path.targets):
                continue
            tokens = path.tokens[: path.targets[-1] + 1].tolist()
            try:
                places = self._endpoint.prompt_log_probs(self._model, tokens, self._head.k)
            except EndpointError as error:
                raise RunError(f"The teacher could not score {origin}: {error}", settings=[_SETTING]) from None
            rows += [self._row(places[target]) for target in path.targets]
        return torch.tensor(rows).view(-1, 2 * self._head.k)

    def _row(self, log_probs: dict[int, float]) -> list[float]:
        k = self._head.k
        top = sorted(log_probs, key=log_probs.__getitem__, reverse=True)[:k]
        ids = [token for token in top if token < self._head.tokens]
        values = [log_probs[token] for token in ids]
        if len(ids) < k:  # the student lacks the teacher's padding. Others stand in, with even shares of the rest.
            rest = max(1 - sum(map(math.exp, values)), _LEAST_REST) / (self._head.tokens - len(ids))
            values += [math.log(rest)] * (k - len(ids))
            ids += islice((token for token in range(k) if token not in top), k - len(ids))
        return [*values, *ids]

    def _check_tokens(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Have the server spell out every id. Blanks are left out, since decoders tidy those in their own ways."""
        ids = sorted(tokenizer.get_vocab().values())
        try:
            theirs = str(self._endpoint.post("/detokenize", {"model": self._model, "tokens": ids}).get("prompt"))
        except EndpointError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise self._refusal("has no /detokenize. A teacher is served by vLLM or truetune serve.") from None
            if error.status != HTTPStatus.BAD_REQUEST:
                raise
            theirs = ""
        if "".join(theirs.split()) != "".join(str(tokenizer.decode(ids)).split()):
            raise self._refusal(
                "has another tokenizer than the student, so their distributions cannot be compared. Let it write the "
                "answers, and train on those by SFT."
            )

    def _check_alternatives(self) -> None:
        k = self._head.k
        try:
            _, given = self._endpoint.prompt_log_probs(self._model, [0, 0], k)
        except EndpointError as error:
            if "max allowed" not in error.said:
                raise
            reason = f"gives fewer than {k} log-probs for a token. Start it with --max-logprobs {k}."
            raise self._refusal(reason, remedy="Or lower `teacher_top_k`.") from None
        if sum(map(math.exp, given.values())) > 1.01:
            raise self._refusal("gives logits. Start it with --logprobs-mode raw_logprobs.")

    def _refusal(self, reason: str, remedy: str = "") -> InputError:
        return InputError(f"{_SETTING}: {self._endpoint.url} {reason}", settings=[_SETTING], remedy=remedy)
