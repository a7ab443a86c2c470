"""A judge that runs in this process, prompted with its own template."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch

from truetune import console
from truetune.config import RunConfig
from truetune.data.row_encoder import PROMPT_TOO_LONG, RowEncoder
from truetune.distributed.world import choose_device
from truetune.errors import InputError, require
from truetune.inference.grammars import AnswerForm, Grammar, Grammars
from truetune.inference.loaded_model import LoadedModel
from truetune.inference.reasoning import prompt_end
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Completion, Key, Prompt, Sampling
from truetune.inference.steering import Rules, Steering
from truetune.inference.tool_calls import ResponseParser
from truetune.model.loading import skeleton
from truetune.model.weights import fingerprints
from truetune.notices import notice
from truetune.rl.rewards.judges.judge import JudgeModel, NoReply, Question
from truetune.runs.inputs import check_base
from truetune.runs.models.reading import read_spec

_MOST_NEW_TOKENS = 4096
# A small model would reason on until it is cut.
_BOUNDS: dict[object, dict[str, int]] = {"string": {"maxLength": 600}, "array": {"maxItems": 4}}


class LocalJudge(JudgeModel):
    """Answers questions in batches, held to their schemas.

    Its weights load at the first, so `inspect` and `plan` read its config alone.
    """

    def __init__(self, name: str, config: RunConfig) -> None:
        require("llguidance", "serve", "A local judge")
        own = RunConfig.of(model=name, trust_remote_code=config.model.trust_remote_code, num_train_epochs=0)
        self._spec = read_spec(own)
        if not self._spec.head.predicts_tokens or not self._spec.is_chat:
            raise InputError(f"{name} is no chat model, so it cannot follow a rubric.")
        self.title = name
        self._compiled: dict[tuple[str, str], Grammar] = {}
        self._device = config.layout.device
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0  # each thread has its own
        self._encoder = RowEncoder(
            self._spec.prompting, vocabulary=self._spec.vocabulary, context=self._spec.position_limit
        )

    @cached_property
    def parameters(self) -> int:
        return skeleton(self._spec).num_parameters()

    @cached_property
    def digest(self) -> str:
        return fingerprints.digest(self._spec)

    def identity(self, question: Question) -> str:
        return self.digest

    def replies(self, questions: Sequence[Question]) -> Iterator[str | NoReply]:
        replies: dict[int, str | NoReply] = {}
        by_sampling: dict[Sampling, dict[int, Prompt]] = {}
        for place, question in enumerate(questions):
            try:
                prompt = self._prompt(question)
            except InputError as error:
                if error.notice.code != PROMPT_TOO_LONG:
                    raise
                replies[place] = NoReply("the question fills the judge's context")
            else:
                by_sampling.setdefault(_sampling(question), {})[place] = prompt
        for sampling, prompts in by_sampling.items():
            with torch.no_grad(), console.quiet_libraries():
                groups = self._sampler.sample(list(prompts.values()), sampling)
            for (place, prompt), (completion,) in zip(prompts.items(), groups, strict=True):
                replies[place] = self._reply(prompt, completion)
        return (replies[place] for place in range(len(questions)))

    @cached_property
    def _sampler(self) -> Sampler:
        check_base(self._spec)
        loaded = LoadedModel(self._spec, str(choose_device(self._device, self._gpu)), None)
        return Sampler(loaded.model, self._stops)

    def _prompt(self, question: Question) -> Prompt:
        ids = self._encoder.chat_prompt(question.with_format_stated()).ids
        key = (json.dumps(_bounded(question.schema)), prompt_end(self._spec.tokenizer, ids))
        if key not in self._compiled:
            self._compiled[key] = self._grammars.compile(AnswerForm(schema=json.loads(key[0])), key[1])
        guide = Steering(Rules(self._compiled[key]), ids, self._stops, _sampling(question).temperature)
        return Prompt(ids, key=Key(int(str(question.sampling.get("seed", 0)))), guides={0: guide})

    def _reply(self, prompt: Prompt, completion: Completion) -> str | NoReply:
        if not completion.finished:
            return NoReply(f"the reply was cut at {len(completion.ids):,} tokens")
        tokenizer = self._spec.tokenizer
        written = tokenizer.decode(completion.text_ids)
        return self._parser.reasoning.split(written, prompt_end(tokenizer, list(prompt.ids))).answer

    @cached_property
    def _stops(self) -> frozenset[int]:
        return frozenset(self._encoder.stop_token_ids)

    @cached_property
    def _parser(self) -> ResponseParser:
        return ResponseParser(self._encoder.template)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._encoder.template, self._parser, self._stops)


def _bounded(schema: Mapping[str, object]) -> dict[str, object]:
    """Return a schema whose free texts and lists have a greatest length."""
    bounded = {key: _bounded(value) if isinstance(value, Mapping) else value for key, value in schema.items()}
    if "enum" in schema:
        return bounded
    return bounded | _BOUNDS.get(schema.get("type"), {})


def _sampling(question: Question) -> Sampling:
    given = question.sampling
    if "reasoning_effort" in given:
        notice("settings_unused", "A grader's reasoning_effort has no effect on a local judge.")
    return Sampling(
        max_completion_length=int(str(given.get("max_completion_tokens", _MOST_NEW_TOKENS))),
        temperature=float(str(given.get("temperature", 0))),
        top_p=float(str(given.get("top_p", 1))),
    )
