"""GRPO's steps: sample groups of completions, score them, and keep those that have something to teach."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import Any

import numpy as np
from torch import Tensor

from truetune import console
from truetune.core.step import StepBatch
from truetune.core.tree import Examples, TokenPath, Tree, shared_length, trie_size
from truetune.data.images.stored import images_as_text, with_images_from_text
from truetune.data.order import Permutation
from truetune.data.prompt_sets import PromptTree, prompts_of
from truetune.errors import InputError
from truetune.inference.sampling import Sampling
from truetune.objectives.grpo import GRPO, has_zero_variance
from truetune.rl.rollouts.diagnosis import diagnose, say_what_is_left_out
from truetune.rl.rollouts.episodes import Episode, EpisodeRunner, Group, Scored, Started, episode_metrics
from truetune.runs.rollout_log import RolloutLog
from truetune.training.trainer import Trainer

_MOST_SERVER_GAP = 0.25  # nats a token; rounding and a 4-bit base stay well below it


class RolloutSteps:
    """A batch of rollouts serves `num_iterations` steps, so a checkpoint between them keeps it."""

    prefetches = False

    def __init__(self, trainer: Trainer, runner: EpisodeRunner, grpo: GRPO, sampling: Sampling, data: Examples) -> None:
        self._trainer, self._runner, self._grpo, self._sampling = trainer, runner, grpo, sampling
        self._data, self._plan, self._settings = data, runner.plan, trainer.setup.settings
        self._log = RolloutLog(str(self._settings.output_dir))
        self._batch: StepBatch | None = None
        self._ahead: Started | None = None
        self._is_first = True  # in this process

    def step(self, number: int) -> StepBatch:
        if self._batch is None and self._trainer.world.is_main:
            self._log.rewind(number - 1)
        if self._batch is None or (number - 1) % self._grpo.num_iterations == 0:
            self._batch = self._sample(number)
        return self._batch

    def state(self, done: int) -> dict[str, Any]:
        if self._trainer.world.is_main:
            self._log.flush()
        if (batch := self._batch) is None or done % self._grpo.num_iterations == 0:
            return {}
        paths = [tree.paths[0] for tree in batch.trees]
        arrays = [{"tokens": path.tokens, "trained": path.trained, **path.columns} for path in paths]
        return {
            "completions": [{name: values.tolist() for name, values in each.items()} for each in arrays],
            "images": [images_as_text(path) for path in paths],
            "origins": [batch.origin(at) for at in range(len(paths))],
            "metrics": batch.metrics,
        }

    def restore(self, done: int, state: dict[str, Any]) -> None:
        if not state:
            return
        if self._trainer.world.is_main:
            self._log.rewind(done)
        paths = []
        for stored, images in zip(map(dict, state["completions"]), state["images"], strict=True):
            path = with_images_from_text(TokenPath.of(stored.pop("tokens"), stored.pop("trained")), images)
            paths.append(replace(path, columns={name: np.array(values, np.float32) for name, values in stored.items()}))
        self._batch = self._step_of(paths, state["origins"], state["metrics"])

    def _sample(self, number: int) -> StepBatch:
        grpo, trainer = self._grpo, self._trainer
        scored = self._runner.finish(self._ahead or self._start(self._prompts(number), number))
        metrics = _metrics(scored)
        if number == 1:
            for finding in diagnose(scored.groups, grpo, trainer.tokenizer, trainer.sampler.stop_token_ids):
                console.notice(finding)
        say_what_is_left_out(scored.groups, grpo)
        groups, replaced = self._resampled(scored.groups, number)
        following = number + grpo.num_iterations
        overlaps = self._runner.backend.overlaps and following <= self._plan.total_steps
        self._ahead = self._start(self._prompts(following), following) if overlaps else None

        episodes = [episode for group in groups for episode in group]
        advantages = [value for group in grpo.advantages([_rewards(group) for group in groups]) for value in group]
        unused = [episode for group in replaced for episode in group]
        if trainer.world.is_main:
            pairs = zip([*unused, *episodes], [*[0.0] * len(unused), *advantages], strict=True)
            self._log.append([_line(number, *pair) for pair in pairs], self._settings.rollouts_log_mb)
        metrics["tokens"] = trie_size([each.path().keys for each in (*episodes, *unused)])
        metrics |= {"resampled_groups": len(replaced)} if grpo.max_resample_times else {}
        return self._to_train(episodes, advantages, metrics)

    def _prompts(self, number: int) -> list[PromptTree]:
        return list(prompts_of(self._data, self._plan.examples(number)))

    def _start(self, prompts: list[PromptTree], number: int) -> Started:
        return self._runner.start(prompts, self._grpo.num_generations, self._sampling, number)

    def _resampled(self, groups: list[Group], number: int) -> tuple[list[Group], list[Group]]:
        """The step's groups, and those that they replace. Fresh prompts follow from the step's number alone."""
        order = Permutation(len(self._data), f"{self._settings.seed}/fresh/{number}")
        seen, replaced, places = {group[0].row for group in groups}, list[Group](), count()
        for _ in range(self._grpo.max_resample_times):
            flat, fresh = [group for group in groups if has_zero_variance(_rewards(group))], list[PromptTree]()
            while len(fresh) < len(flat) and (place := next(places)) < len(order):
                (prompt,) = prompts_of(self._data, [order[place]])
                fresh += [] if prompt.row.number in seen else [prompt]
                seen.add(prompt.row.number)
            if not fresh:
                break
            replaced += islice(flat, len(fresh))
            groups = [group for group in groups if group not in replaced]
            groups += self._runner.finish(self._start(fresh, number)).groups
        return groups, replaced

    def _to_train(self, episodes: list[Episode], advantages: list[float], metrics: dict[str, float]) -> StepBatch:
        grpo, trainer = self._grpo, self._trainer
        lengths = [len(each.log_probs) * (each.finished or not grpo.mask_truncated_completions) for each in episodes]
        weights = grpo.token_weights(lengths)
        kept = [at for at, length in enumerate(lengths) if length and (advantages[at] or grpo.beta)]
        paths = [_path(episodes[at], advantages[at], weights[at]) for at in kept]
        origins = [episodes[at].origin for at in kept]
        if not kept:
            console.notice("Some steps make no update: no completion in them has an advantage and tokens to train.")
            return self._step_of([], [], metrics | {"clip_ratio": 0.0, "logprob_gap": 0.0})
        plain, columns = self._step_of(paths, origins, metrics), {}
        checks_server = self._is_first and self._runner.backend.overlaps
        if grpo.num_iterations > 1 or checks_server:
            columns["old"] = trainer.token_values(plain, grpo.tempered_head)
        if checks_server:
            _check_same_model(paths, columns["old"] if grpo.num_iterations > 1 else columns.pop("old"))
        if grpo.frozen:
            columns["reference"] = trainer.frozen_model(grpo.frozen).token_values(plain, grpo.tempered_head)
        self._is_first = False
        for at, path in enumerate(paths):
            added = {name: _at_targets(path, values[at].numpy()) for name, values in columns.items()}
            paths[at] = replace(path, columns={**path.columns, **added})
        return self._step_of(paths, origins, metrics)

    def _step_of(self, paths: list[TokenPath], origins: list[str], metrics: dict[str, float]) -> StepBatch:
        """Each completion is an example, so a group can span micro-batches. Within one, its prompt is packed once.

        Ranks get equal runs of neighbours, which keeps most groups whole.
        """
        sizes = [
            len(path) - (shared_length(path.keys, paths[at - 1].keys) if at else 0) for at, path in enumerate(paths)
        ]
        ends, ranks = list(accumulate(sizes)), self._trainer.world.data_size
        shares = [min((end - size // 2) * ranks // ends[-1], ranks - 1) for end, size in zip(ends, sizes, strict=True)]
        return StepBatch.of([Tree((path,)) for path in paths], origins, ranks=shares, metrics=metrics)


def _rewards(group: Group) -> list[float | None]:
    return [episode.reward for episode in group]


def _metrics(scored: Scored) -> dict[str, float]:
    """Of the step's own prompts, before any is replaced, so that resampling does not bias them."""
    episodes = [episode for group in scored.groups for episode in group]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return episode_metrics([scored]) | {
        "reward_std": statistics.stdev(rewards) if len(rewards) > 1 else 0.0,
        "zero_variance_groups": statistics.fmean(has_zero_variance(_rewards(group)) for group in scored.groups),
        "entropy": sum(each.entropy for each in episodes) / max(sum(len(each.log_probs) for each in episodes), 1),
    }


def _path(episode: Episode, advantage: float, weight: float) -> TokenPath:
    path = episode.path()
    columns = {"advantage": advantage, "weight": weight, "sampled": episode.log_probs}
    return replace(path, columns={name: _at_targets(path, values) for name, values in columns.items()})


def _at_targets(path: TokenPath, values: Any) -> np.ndarray:
    column = np.zeros(len(path), np.float32)
    column[path.targets] = values
    return column


def _check_same_model(paths: Sequence[TokenPath], own: Sequence[Tensor]) -> None:
    sampled = np.concatenate([path.columns["sampled"][path.targets] for path in paths])
    if not (gap := float(np.abs(np.concatenate(own) - sampled).mean())) <= _MOST_SERVER_GAP:
        raise InputError(
            f"The vLLM server's log-probs differ from this model's by {gap:.2g} nats a token, so it does not sample "
            "from the weights that are training. Start it with the same model."
        )


def _line(step: int, episode: Episode, advantage: float) -> dict[str, Any]:
    line = {"step": step, "row": episode.row, "prompt": episode.prompt, "prompt_ids": episode.prompt_ids}
    line |= {"completion_ids": episode.ids, "completion": episode.text, "finished": episode.finished}
    line |= {"rewards": episode.rewards, "reward": episode.reward, "advantage": advantage}
    line |= {} if episode.tool_calls is None else {"trained": [int(mark) for mark in episode.trained]}
    return line | ({"extra": episode.extra} if episode.extra else {})
