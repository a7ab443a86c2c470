"""Sampling from the weights that are training, on all ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch

from truetune.config import RunConfig, SamplingSettings, build_config, combinations
from truetune.config.dialects.spelling import canonical
from truetune.config.rules import Fact
from truetune.data.prompt_rows import given_prompts
from truetune.data.prompts import PromptRow
from truetune.data.row_encoder import RowEncoder
from truetune.distributed.engines.engine import Engine
from truetune.errors import InputError, TruetuneError, first_line
from truetune.inference.sampler import Queue, Sampler
from truetune.inference.sampling import Completion, Key, Prompt, Rollout, Sampling, sampling_of
from truetune.inference.text import completion_text
from truetune.model.stop_tokens import model_stop_token_ids
from truetune.notices import Notice, notice
from truetune.runs.setup import ModelSetup

_OF_A_CALL = {"seed", *(field.name for field in fields(SamplingSettings))} - {"output_file", "max_num_seqs"}
# What ranks tell each other under FSDP2. The highest holds for all.
_FINISHED = 0
_WAITING = 1
_IN_A_PASS = 2
# Fewer tokens are written sooner by the model's own cache than the fast decoder is checked.
_REPAYING_TOKENS_ON_CPU = 16
_REPAYING_TOKENS_ON_GPU = 64  # it captures graphs first


def check_can_sample(config: RunConfig) -> None:
    """Refuse settings under which the model cannot sample."""
    reason = combinations.why_not(Fact.SAMPLING, config)
    if reason:
        raise InputError.from_notice(reason)


class PolicySampler:
    """The sampler of a Trainer's model, in its layout."""

    def __init__(self, setup: ModelSetup, engine: Engine) -> None:
        self._setup = setup
        self._engine = engine
        self._world = engine.world
        self._sampler = self._new_sampler(fast=setup.config.layout.fast_paths)
        self.max_rows = self._sampler.max_rows
        self._has_sampled = False
        self._is_joining = False  # another rank's pass

    @cached_property
    def encoder(self) -> RowEncoder:
        setup = self._setup
        return RowEncoder.of(setup.config, setup.spec.prompting, setup.vocabulary, self._sampler.context_length)

    @property
    def stop_token_ids(self) -> list[int]:
        trained = [*self._setup.stop_token_ids, *self.encoder.stop_token_ids]
        return model_stop_token_ids(self._sampler.model, self._setup.tokenizer, trained)

    def why_not(self) -> Notice | None:
        """Return why this model cannot sample in its layout, or None if it can."""
        if not self._setup.spec.head.predicts_tokens:
            return Notice("writes_no_text", "A reward model scores text, and cannot write any.")
        return combinations.why_not(Fact.SAMPLING, self._setup.config)

    def keep_between_steps(self, spare_bytes: int) -> None:
        """Keep the cache and the CUDA graphs from call to call, where they fit in what training leaves spare."""
        if not self._engine.lockstep:  # sharded weights have no graphs, and could not recover from a lack of memory
            self._sampler.kept_bytes = spare_bytes

    def release(self) -> bool:
        """Free what is kept, for good. Return whether there was any."""
        return self._sampler.release()

    def sample(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        on_done: Callable[[Rollout], object] | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> list[list[Completion]]:
        """Sample the prompts, over all ranks.

        Every rank gives the same prompts, and gets the completions of all. `on_done` hears of this rank's own, and
        `should_stop` can cut them short.
        """
        return self._sample(self._sampler, prompts, sampling, on_done, should_stop)

    def answers_to_show(
        self, prompts: Sequence[Prompt], length: int, failure: str, should_stop: Callable[[], bool] = lambda: False
    ) -> list[Completion]:
        """Return a greedy answer to each prompt, as `sample` does, for a reader.

        These are not worth the training. So an error gives no answers, and a notice that starts with `failure`.
        """
        sampler = self._sampler
        repaying = _REPAYING_TOKENS_ON_CPU if self._world.device.type == "cpu" else _REPAYING_TOKENS_ON_GPU
        if not self._has_sampled and len(prompts) * length < repaying:
            sampler = self._new_sampler(fast=False)
        try:
            groups = self._sample(sampler, prompts, Sampling(length), None, should_stop)
        except (RuntimeError, MemoryError, TruetuneError) as error:
            if self._engine.lockstep and not isinstance(error, TruetuneError):  # the others wait inside a pass
                raise
            notice("no_samples", f"{failure}: {first_line(error)}")
            return []
        return [completion for (completion,) in groups]

    @contextmanager
    def queue(self, remembered: int) -> Iterator[Queue]:
        """Give this rank's batch, which prompts can join at any time. While it is empty, call `keep_in_step`."""
        with self._ready(self._sampler), self._sampler.kept_queue(remembered) as queue:
            yield queue

    def keep_in_step(self) -> bool:
        """Join a pass that another rank needs under FSDP2, and return whether there was one."""
        return self._engine.lockstep and self._join_others(_WAITING) == _IN_A_PASS

    def sample_given(self, prompts: object, step: int, options: dict[str, Any]) -> list[dict[str, Any]]:
        """Do `Trainer.sample`. Prompts that differ between ranks are each rank's own."""
        config = self._with_options(options)
        rows = self._rows(prompts)
        shares = self._world.gather([row.tokens for row in rows])
        first = sum(map(len, shares[: self._world.rank]))
        if all(share == shares[0] for share in shares):
            shares = shares[:1]
            first = 0
        count = config.sampling.num_generations or 1
        every = [prompt for share in shares for prompt in share]
        asked = [
            Prompt(prompt.ids, count, Key(config.training.seed, step, number), images=prompt.images)
            for number, prompt in enumerate(every, 1)
        ]
        groups = self.sample(asked, sampling_of(config.sampling))[first : first + len(rows)]
        return [
            {"row": row.number, "prompt_ids": list(row.ids)} | self.fields(row.ids, completion)
            for row, group in zip(rows, groups, strict=True)
            for completion in group
        ]

    def fields(self, prompt_ids: Sequence[int], completion: Completion) -> dict[str, Any]:
        text = completion_text(self._setup.tokenizer, prompt_ids, completion.text_ids)
        return {"completion": text, "completion_ids": completion.ids, "finished": completion.finished}

    def _sample(
        self,
        sampler: Sampler,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        on_done: Callable[[Rollout], object] | None,
        should_stop: Callable[[], bool],
    ) -> list[list[Completion]]:
        world = self._world
        share: list[list[Completion]] | Exception
        with self._ready(sampler):
            try:
                share = sampler.sample(prompts[world.rank :: world.size], sampling, on_done, should_stop)
            except TruetuneError as error:  # every rank must hear of it, or the others would wait
                share = error
            except (RuntimeError, MemoryError) as error:
                if world.size == 1 or self._engine.lockstep:  # in lockstep, the others wait inside a pass
                    raise
                share = error
        groups: list[list[Completion]] = [[] for _ in prompts]
        for rank, theirs in enumerate(world.gather(share)):
            if isinstance(theirs, Exception):
                raise theirs
            groups[rank :: world.size] = theirs
        return groups

    def _new_sampler(self, fast: bool) -> Sampler:
        scorer = self._engine.scorer
        return Sampler(
            scorer.base,
            stop_token_ids=(),
            max_rows=self._setup.config.sampling.max_num_seqs,
            fast=fast,
            packs=scorer.packing.packed or not self._engine.lockstep,  # FSDP2 cannot fail within a pass
            vision=scorer.plan.vision,
        )

    def _with_options(self, options: dict[str, Any]) -> RunConfig:
        names = {canonical(key) for key in options}
        unknown = names - _OF_A_CALL
        if unknown:
            raise InputError(f"sample takes no {min(unknown)}. It takes {', '.join(sorted(_OF_A_CALL))}.")
        given = build_config(None, **options)
        return self._setup.config.updated(**{name: given.value(name) for name in names})

    def _rows(self, prompts: object) -> list[PromptRow]:
        """Encode this rank's prompts. A mistake in any rank's is raised on all."""
        rows = []
        problem = None
        try:
            _check_several(prompts)
            rows = given_prompts(self.encoder, prompts)
        except InputError as error:
            problem = str(error)
        problem = self._world.agree(problem)
        if problem:
            raise InputError(problem)
        return rows

    @contextmanager
    def _ready(self, sampler: Sampler) -> Iterator[None]:
        """Set the model up to sample. Every rank enters this."""
        reason = self.why_not()
        if reason:
            raise InputError.from_notice(reason)
        sampler.stop_token_ids = frozenset(self.stop_token_ids)
        with self._engine.scorer.plain_model(), torch.no_grad(), self._in_lockstep():
            if sampler is self._sampler and not self._has_sampled:
                self._has_sampled = True
                self._sampler.say_if_slow()
            yield

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Under FSDP2 each pass is a collective, so a rank that has finished makes empty ones until all have."""
        if not self._engine.lockstep:
            yield
            return
        scorer: Any = self._engine.scorer  # FSDP2 has given it more methods

        def announce(*_: object) -> None:
            if not self._is_joining:
                self._world.all_reduce_max(_IN_A_PASS)

        scorer.unshard()  # the embedding and the head
        try:
            with scorer.base.register_forward_pre_hook(announce):
                yield
                while self._join_others(_FINISHED) != _FINISHED:
                    pass
        finally:
            scorer.reshard()

    def _join_others(self, own_state: int) -> int:
        """Make an empty pass if another rank makes a pass, and return the state of all ranks."""
        state = self._world.all_reduce_max(own_state)
        if state == _IN_A_PASS:
            scorer = self._engine.scorer
            self._is_joining = True
            try:
                scorer.base(input_ids=torch.zeros(1, 2, dtype=torch.long, device=scorer.device), use_cache=False)
            finally:
                self._is_joining = False
        return state


def _check_several(prompts: object) -> None:
    """One chat, or one list of ids, is a list too, and each of its entries would pass for a prompt."""
    given = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    first = given[0] if isinstance(given, list | tuple) and given else None
    is_message = isinstance(first, dict) and first.keys() == {"role", "content"}
    if not isinstance(given, Iterable) or isinstance(first, int) or is_message:
        raise InputError(f"Expected a list of prompts; got {given!r:.80}. Put a single prompt in a list.")
