"""The Trainer as a model of lm-evaluation-harness. Texts are cut into tokens as its `hf` model cuts them."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text, resolve_max_length
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from truetune import console
from truetune.core.batch import Batch
from truetune.core.head import LastLayer
from truetune.core.tree import TokenPath
from truetune.errors import InputError
from truetune.evaluation.choices import ScoringModel, branch_values
from truetune.inference.sampling import Completion, Key, Prompt, Sampling
from truetune.inference.steering import Rules, Steering
from truetune.model.spec import ModelSpec
from truetune.notices import notice

Sample = Callable[[Sequence[Prompt], Sampling], list[list[Completion]]]
Tokens = list[int]

_PROMPTS_AT_ONCE = 512
_DEFAULT_NEW_TOKENS = 256  # the harness's
_FOLLOWED_OPTIONS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "repetition_penalty"}


class HarnessModel(LM):
    """Answers the harness's requests. Every rank gets them all, and the Trainer divides the work.

    Args:
        model: Scores tokens.
        sample: Writes completions.
        spec: Has the tokenizer and the config.
        seed: Of the draws of a task that samples.
        repetition_penalty: The model's own, for a task that gives none.
    """

    def __init__(
        self, model: ScoringModel, sample: Sample, spec: ModelSpec, seed: int, repetition_penalty: float
    ) -> None:
        super().__init__()
        self._model = model
        self._sample = sample
        self._seed = seed
        self._repetition_penalty = repetition_penalty
        self._tokenizer = spec.tokenizer
        self._max_length = resolve_max_length(spec.config, spec.tokenizer)
        bos = spec.tokenizer.bos_token_id
        self._start_id: int = spec.tokenizer.eos_token_id if bos is None else bos
        self._start_text = spec.tokenizer.decode(self._start_id)
        self._stderr = sys.stderr  # the harness's own bars are hidden, and ours are not

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Return each continuation's log-prob, and whether greedy decoding would write it."""
        by_context = defaultdict(list)
        for place, request in enumerate(requests):
            by_context[request.args[0]].append(place)
        groups = list(by_context.items())
        results = {}
        with redirect_stderr(self._stderr), console.progress("benchmark choices", len(requests)) as advance:
            for start in range(0, len(groups), _PROMPTS_AT_ONCE):
                some = groups[start : start + _PROMPTS_AT_ONCE]
                choices = [self._paths(context, [requests[at].args[1] for at in places]) for context, places in some]
                origins = [_origin(requests[places[0]]) for _, places in some]
                scored = branch_values(self._model, choices, origins, _with_greedy_marks)
                for (_, places), of_prompt in zip(some, scored, strict=True):
                    for place, values in zip(places, of_prompt, strict=True):
                        log_probs, is_greedy = values.reshape(-1, 2).unbind(1)
                        results[place] = (float(log_probs.sum()), bool(is_greedy.all()))
                    advance(len(places))
        return [results[place] for place in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Return each whole text's log-prob, over windows as long as the model's context."""
        results = []
        with redirect_stderr(self._stderr), console.progress("benchmark texts", len(requests)) as advance:
            for start in range(0, len(requests), _PROMPTS_AT_ONCE):
                some = requests[start : start + _PROMPTS_AT_ONCE]
                windows = [(place, path) for place, each in enumerate(some) for path in self._windows(each.args[0])]
                origins = [_origin(some[place]) for place, _ in windows]
                scored = branch_values(self._model, [[path] for _, path in windows], origins)
                totals = [0.0] * len(some)
                for (place, _), (log_probs,) in zip(windows, scored, strict=True):
                    totals[place] += float(log_probs.sum())
                results += totals
                advance(len(some))
        return results

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Return what the model writes after each context, up to the task's first stop text."""
        options = [normalize_gen_kwargs(request.args[1], _DEFAULT_NEW_TOKENS) for request in requests]
        by_sampling = defaultdict(list)
        for place, request in enumerate(requests):
            by_sampling[_sampling(options[place], str(request.task_name))].append(place)
        results = {}
        with redirect_stderr(self._stderr), console.progress("benchmark answers", len(requests)) as advance:
            for sampling, places in by_sampling.items():
                for start in range(0, len(places), _PROMPTS_AT_ONCE):
                    some = places[start : start + _PROMPTS_AT_ONCE]
                    prompts = [self._prompt(requests[at], at, sampling, options[at]) for at in some]
                    for place, (completion,) in zip(some, self._sample(prompts, sampling), strict=True):
                        text = self._tokenizer.decode(completion.ids, skip_special_tokens=True)
                        results[place] = postprocess_generated_text(text, options[place]["until"], None)
                    advance(len(some))
        return [results[place] for place in range(len(requests))]

    def _encode(self, text: str) -> Tokens:
        starts_itself = text.startswith(self._start_text)
        return list(self._tokenizer.encode(text, add_special_tokens=not starts_itself, verbose=False))

    def _paths(self, context: str, continuations: Sequence[str]) -> list[TokenPath]:
        """A continuation takes the space that its context ends with, and is tokenized together with the context."""
        if not context:
            return [self._path_from_nothing(continuation) for continuation in continuations]
        before = self._encode(context.rstrip())
        return [self._path(before, self._encode(context + each)[len(before) :]) for each in continuations]

    def _path_from_nothing(self, text: str) -> TokenPath:
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if tokens[:1] == [self._start_id]:
            return self._path(tokens[:1], tokens[1:])
        return self._path([self._start_id], tokens)

    def _windows(self, text: str) -> list[TokenPath]:
        windows = get_rolling_token_windows(self._encode(text), self._start_id, self._max_length, context_len=1)
        return [self._path(*make_disjoint_window(window)) for window in windows]

    def _path(self, context: Tokens, continuation: Tokens) -> TokenPath:
        tokens = self._last([*context, *continuation], self._max_length + 1)
        return TokenPath.of(tokens, np.arange(len(tokens)) >= len(tokens) - len(continuation))

    def _prompt(self, request: Instance, place: int, sampling: Sampling, options: Mapping[str, Any]) -> Prompt:
        room = self._max_length - sampling.max_completion_length
        if room < 1:
            raise InputError(
                f"eval_tasks: {request.task_name} asks for {sampling.max_completion_length:,} new tokens, and the "
                f"model has {self._max_length:,} positions.",
                settings=["eval_tasks"],
            )
        ids = self._last(self._encode(request.args[0]), room) or [self._start_id]
        is_done = partial(self._has_any, [stop for stop in options["until"] if stop])
        prompt = Prompt(ids, key=Key(self._seed, 0, place), is_done=is_done)
        rules = Rules(repetition_penalty=float(options.get("repetition_penalty", self._repetition_penalty)))
        if rules == Rules():
            return prompt
        return replace(prompt, guides={0: Steering(rules, ids, frozenset(), sampling.temperature)})

    def _has_any(self, stops: Sequence[str], ids: Sequence[int]) -> bool:
        longest = max((len(stop.encode()) for stop in stops), default=0)
        end = self._tokenizer.decode(ids[-longest - 2 :])
        return any(stop in end for stop in stops)

    def _last(self, tokens: Tokens, count: int) -> Tokens:
        if len(tokens) > count:
            text = f"Some prompts of eval_tasks lose their start, to fit the model's {self._max_length:,} positions."
            notice("task_prompts_cut", text, settings=["eval_tasks"])
        return tokens[-count:]


def _origin(request: Instance) -> str:
    return f"{request.task_name} document {request.doc_id}"


def _sampling(options: Mapping[str, Any], task: str) -> Sampling:
    ignored = sorted(options.keys() - _FOLLOWED_OPTIONS)
    if ignored:
        text = f"These generation_kwargs of {task} have no effect here: {', '.join(ignored)}."
        notice("task_options_ignored", text, settings=["eval_tasks"])
    greedy = Sampling(options["max_gen_toks"])
    if not options.get("do_sample"):
        return greedy
    return replace(
        greedy,
        temperature=float(options.get("temperature", 1)),
        top_p=float(options.get("top_p", 1)),
        top_k=max(int(options.get("top_k", 0)), 0),
    )


def _with_greedy_marks(hidden: Tensor, layer: LastLayer, batch: Batch) -> Tensor:
    """A head that gives `[targets, 2]`: each one's log-prob, and 1 where it is the likeliest token."""
    is_greedy = hidden.new_empty(len(hidden), dtype=torch.float32)

    def log_probs(logits: Tensor, rows: Tensor, _: bool) -> tuple[Tensor, None]:
        targets = batch.target_tokens[rows]
        is_greedy[rows] = (logits.argmax(1) == targets).float()
        return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1), None

    return torch.stack([layer.distribution_loss(hidden, log_probs), is_greedy], 1)
