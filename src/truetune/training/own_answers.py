"""A data set's steps, with some of the answers written anew by the model that is training."""

from dataclasses import replace
from typing import Any

import numpy as np

from truetune.core.step import StepBatch
from truetune.core.tree import TokenPath, Tree
from truetune.errors import InputError
from truetune.inference.sampling import Key, Prompt, sampling_of
from truetune.training.sources import DatasetSteps
from truetune.training.trainer import Trainer


class OwnAnswers:
    prefetches = False

    def __init__(self, source: DatasetSteps, trainer: Trainer, share: float, held_out: bool) -> None:
        """A `held_out` example's draws follow from its index, so they are the same whatever its step is."""
        self._source = source
        self._trainer = trainer
        self._settings = trainer.setup.settings
        self._share = share
        self._held_out = held_out
        # The teacher may have no row for one of the student's padding ids.
        self._sampling = replace(
            sampling_of(self._settings), vocabulary=max(trainer.tokenizer.get_vocab().values()) + 1
        )
        if reason := trainer.sampler.why_unavailable:
            raise InputError(f"lmbda needs the student's samples. {reason}")

    def step(self, number: int) -> StepBatch:
        step = self._source.step(number)
        settings, trees = self._settings, list(step.trees)
        draws = np.random.RandomState([settings.seed, number]).random_sample(len(trees))
        prompts = {at: self._prompt(step, at, number) for at in range(len(trees)) if draws[at] < self._share}
        groups = self._trainer.sampler.sample(list(prompts.values()), self._sampling)
        for (at, prompt), (completion,) in zip(prompts.items(), groups, strict=True):
            trained = [False] * len(prompt.ids) + [True] * len(completion.ids)
            trees[at] = Tree((replace(TokenPath.of([*prompt.ids, *completion.ids], trained), images=prompt.images),))
        origins = [step.origin(at) for at in range(len(trees))]
        return StepBatch.of(trees, origins, metrics={"sampled": len(prompts) / len(trees)})

    def state(self, done: int) -> dict[str, Any]:
        return self._source.state(done)

    def restore(self, done: int, state: dict[str, Any]) -> None:
        self._source.restore(done, state)

    def _prompt(self, step: StepBatch, place: int, number: int) -> Prompt:
        """What comes before the example's last answer."""
        path, settings = step.trees[place].paths[-1], self._settings
        start = int(np.flatnonzero(~path.trained[: path.targets[-1]])[-1]) + 1 if len(path.targets) else len(path)
        if start == 1 and len(path.targets):
            raise InputError(f"{step.origin(place)} has no prompt for the student to answer. Leave lmbda out.")
        room = min(max(int(settings.max_length or 0) - start, 1), self._sampling.max_completion_length)
        key = Key(settings.seed, 0, step.indices[place]) if self._held_out else Key(settings.seed, number, place)
        prompt = path.cut(start)
        return Prompt(prompt.tokens.tolist(), key=key, max_completion_length=room, images=prompt.images)
