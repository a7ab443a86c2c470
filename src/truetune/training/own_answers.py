"""A data set's steps, with some of the answers written anew by the model that is training."""

from dataclasses import replace

import numpy as np

from truetune.core.step import SourceState, StepBatch
from truetune.core.tree import TokenPath, Tree
from truetune.errors import InputError
from truetune.inference.sampling import Key, Prompt, sampling_of
from truetune.training.rollouts import keep_sampler_between_steps
from truetune.training.sources import DatasetSteps
from truetune.training.trainer import Trainer


class OwnAnswers:
    """A source of steps in which the model writes a share of the answers."""

    prefetches = False

    def __init__(self, source: DatasetSteps, trainer: Trainer, share: float, held_out: bool) -> None:
        """A `held_out` example's draws follow from its index, so they are the same whatever its step is."""
        self._source = source
        self._trainer = trainer
        self._seed = trainer.config.training.seed
        self._max_length = int(trainer.config.data.max_length or 0)
        self._share = share
        self._held_out = held_out
        # The teacher may have no row for one of the student's padding ids.
        vocabulary = max(trainer.tokenizer.get_vocab().values()) + 1
        self._sampling = replace(sampling_of(trainer.config.sampling), vocabulary=vocabulary)
        if not held_out:
            keep_sampler_between_steps(trainer)

    def step(self, number: int) -> StepBatch:
        step = self._source.step(number)
        trees = list(step.trees)
        draws = np.random.RandomState([self._seed, number]).random_sample(len(trees))
        places = [place for place, draw in enumerate(draws) if draw < self._share]
        prompts = [self._prompt(step, place, number) for place in places]
        groups = self._trainer.sampler.sample(prompts, self._sampling)
        for place, prompt, (completion,) in zip(places, prompts, groups, strict=True):
            trained = [False] * len(prompt.ids) + [True] * len(completion.ids)
            path = TokenPath.of([*prompt.ids, *completion.ids], trained)
            trees[place] = Tree((replace(path, images=prompt.images),))
        origins = [step.origin(place) for place in range(len(trees))]
        return StepBatch.of(trees, origins, metrics={"sampled": len(prompts) / len(trees)})

    def state(self, done: int) -> SourceState:
        return self._source.state(done)

    def restore(self, done: int, state: SourceState) -> None:
        self._source.restore(done, state)

    def _prompt(self, step: StepBatch, place: int, number: int) -> Prompt:
        """Return what comes before the example's last answer."""
        path = step.trees[place].paths[-1]
        start = len(path)
        if len(path.targets):
            untrained = np.flatnonzero(~path.trained[: path.targets[-1]])
            start = int(untrained[-1]) + 1
            if start == 1:
                text = f"{step.origin(place)} has no prompt for the student to answer."
                raise InputError(text, remedy="Leave `lmbda` out.")
        room = min(max(self._max_length - start, 1), self._sampling.max_completion_length)
        if self._held_out:
            key = Key(self._seed, 0, step.indices[place])
        else:
            key = Key(self._seed, number, place)
        prompt = path.cut(start)
        return Prompt(prompt.tokens.tolist(), key=key, max_completion_length=room, images=prompt.images)
