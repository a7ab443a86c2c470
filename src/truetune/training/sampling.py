"""Sampling from the weights that are training, on all ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import torch

from truetune.config import Settings, build_settings
from truetune.config.build import canonical
from truetune.config.groups.sampling import SamplingSettings
from truetune.data.row_encoder import RowEncoder
from truetune.distributed.engines.engine import Engine
from truetune.distributed.world import World
from truetune.errors import InputError, TruetuneError
from truetune.inference.sampler import Sampler
from truetune.inference.sampling import Completion, Key, Prompt, Rollout, Sampling, sampling_of
from truetune.inference.text import completion_text
from truetune.model.stop_tokens import model_stop_token_ids
from truetune.runs.setup import ModelSetup

_OF_A_CALL = {"seed", *(field.name for field in fields(SamplingSettings))} - {"output_file", "max_num_seqs"}


def why_no_sampling(settings: Settings, world: World) -> str | None:
    if settings.deepspeed or settings.expert_parallel_size > 1 or world.data_size < world.size:
        return "Sampling runs on one process, data parallel and fsdp, but not on this run's layout."
    return None


def _check_several(prompts: Any) -> None:
    """One chat, or one list of ids, is a list too, and each of its entries would pass for a prompt."""
    given = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    first = given[0] if isinstance(given, list | tuple) and given else None
    is_message = isinstance(first, dict) and first.keys() == {"role", "content"}
    if not isinstance(given, Iterable) or isinstance(first, int) or is_message:
        raise InputError(f"Expected a list of prompts; got {given!r:.80}. Put a single prompt in a list.")


class PolicySampler:
    def __init__(self, setup: ModelSetup, engine: Engine) -> None:
        self._setup, self._engine, self._world = setup, engine, engine.world
        settings, scorer = setup.settings, engine.scorer
        packs = scorer.packing.packed or not engine.lockstep  # FSDP2 cannot fail within a pass
        self._sampler = Sampler(
            scorer.base, (), settings.max_num_seqs, fast=settings.fast_paths, packs=packs, vision=scorer.plan.vision
        )
        self.max_rows, self._sampled = self._sampler.max_rows, False

    @cached_property
    def encoder(self) -> RowEncoder:
        setup = self._setup
        return RowEncoder.of(setup.config, setup.tokenizer, setup.vocabulary, self._sampler.context_length)

    @property
    def stop_token_ids(self) -> list[int]:
        trained = [*self._setup.stop_token_ids, *self.encoder.stop_token_ids]
        return model_stop_token_ids(self._sampler.model, self._setup.tokenizer, trained)

    @property
    def why_unavailable(self) -> str | None:
        return why_no_sampling(self._setup.settings, self._world)

    def sample(
        self, prompts: Sequence[Prompt], sampling: Sampling, on_done: Callable[[Rollout], object] | None = None
    ) -> list[list[Completion]]:
        """Every rank gives the same prompts, and gets the completions of all. `on_done` hears of this rank's own."""
        if reason := self.why_unavailable:
            raise InputError(reason)
        if self._engine.scorer.classifies:
            raise InputError("A reward model scores text, and cannot write any.")
        world, sampler = self._world, self._sampler
        sampler.stop_token_ids = frozenset(self.stop_token_ids)
        share: list[list[Completion]] | TruetuneError
        with self._engine.scorer.plain_model(), torch.no_grad(), self._in_lockstep():
            if not self._sampled:
                self._sampled = True
                sampler.say_if_slow()
            try:
                share = sampler.sample(prompts[world.rank :: world.size], sampling, on_done)
            except TruetuneError as error:  # every rank must hear of it, or the others would wait
                share = error
        groups: list[Any] = [None] * len(prompts)
        for rank, theirs in enumerate(world.gather(share)):
            if isinstance(theirs, TruetuneError):
                raise theirs
            groups[rank :: world.size] = theirs
        return groups

    def sample_given(self, prompts: Any, step: int, options: dict[str, Any]) -> list[dict[str, Any]]:
        """`Trainer.sample`. Prompts that differ between ranks are each rank's own."""
        names = {canonical(key) for key in options}
        if unknown := names - _OF_A_CALL:
            raise InputError(f"sample takes no {min(unknown)}. It takes {', '.join(sorted(_OF_A_CALL))}.")
        given = build_settings(None, **options)
        settings = replace(self._setup.settings, **{name: getattr(given, name) for name in names})
        try:
            _check_several(prompts)
            rows, fault = self.encoder.prompts(prompts), None
        except InputError as error:
            rows, fault = [], str(error)
        if fault := self._world.agree(fault):
            raise InputError(fault)
        shares = self._world.gather([row.tokens for row in rows])
        shares = shares[:1] if all(share == shares[0] for share in shares) else shares
        count, every = settings.num_generations or 1, [prompt for share in shares for prompt in share]
        asked = [
            Prompt(prompt.ids, count, Key(settings.seed, step, number), images=prompt.images)
            for number, prompt in enumerate(every, 1)
        ]
        first = sum(map(len, shares[: self._world.rank])) if len(shares) > 1 else 0
        return [
            {"row": row.number, "prompt_ids": list(row.ids)} | self.fields(row.ids, completion)
            for row, group in zip(rows, self.sample(asked, sampling_of(settings))[first:], strict=False)
            for completion in group
        ]

    def fields(self, prompt_ids: Sequence[int], completion: Completion) -> dict[str, Any]:
        text = completion_text(self._setup.tokenizer, prompt_ids, completion.text_ids)
        return {"completion": text, "completion_ids": completion.ids, "finished": completion.finished}

    @contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        """Under FSDP2 each pass is a collective, so a rank that has finished makes empty ones until all have."""
        if not self._engine.lockstep:
            yield
            return
        scorer: Any = self._engine.scorer

        def announce(*_: object) -> None:
            self._world.any(True)

        scorer.unshard()  # the embedding and the head
        try:
            with scorer.base.register_forward_pre_hook(announce):
                yield
            while self._world.any(False):
                scorer.base(input_ids=torch.zeros(1, 2, dtype=torch.long, device=scorer.device), use_cache=False)
        finally:
            scorer.reshard()
