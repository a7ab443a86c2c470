"""GRPO's steps: sample groups of completions, score them, and keep those that have something to teach."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from truetune.core.step import StepBatch
from truetune.core.tree import Examples, TokenPath, Tree, shared_length, trie_size
from truetune.data.images.stored import images_as_text, with_images_from_text
from truetune.data.order import Permutation
from truetune.data.prompt_sets import PromptTree, prompts_of
from truetune.errors import InputError
from truetune.inference.sampling import sampling_of
from truetune.notices import notice
from truetune.objectives.grpo import GRPO, has_zero_variance
from truetune.rl.rollouts.diagnosis import diagnose_first_batch, say_what_is_left_out
from truetune.rl.rollouts.episodes import Episode, Group, Scored, episode_metrics, episodes_of, rewards_of
from truetune.rl.rollouts.runner import EpisodeRunner, Started

_MOST_SERVER_GAP = 0.25  # nats a token; rounding and a 4-bit base stay well below it


class Log(Protocol):
    """Where a run keeps a line for each completion."""

    def append(self, lines: Sequence[dict[str, Any]], megabytes: float) -> None: ...

    def rewind(self, step: int) -> None:
        """Forget what was sampled after `step`."""

    def flush(self) -> None: ...


class RolloutSteps:
    """A batch of rollouts serves `num_iterations` steps, so a checkpoint between them keeps it."""

    prefetches = False

    def __init__(self, runner: EpisodeRunner, grpo: GRPO, data: Examples, log: Log) -> None:
        self.sampling = sampling_of(runner.config.sampling, entropies=True)
        self._runner = runner
        self._grpo = grpo
        self._data = data
        self._policy = runner.policy
        self._world = runner.policy.world
        self._log = log
        self._batch: StepBatch | None = None
        self._ahead: Started | None = None
        self._must_check_server = runner.backend.overlaps

    def step(self, number: int) -> StepBatch:
        if self._batch is None and self._world.is_main:
            self._log.rewind(number - 1)
        if self._batch is None or (number - 1) % self._grpo.num_iterations == 0:
            self._batch = self._sample(number)
        return self._batch

    def state(self, done: int) -> dict[str, Any]:
        if self._world.is_main:
            self._log.flush()
        batch = self._batch
        if batch is None or done % self._grpo.num_iterations == 0:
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
        if self._world.is_main:
            self._log.rewind(done)
        paths = []
        for stored, images in zip(map(dict, state["completions"]), state["images"], strict=True):
            path = with_images_from_text(TokenPath.of(stored.pop("tokens"), stored.pop("trained")), images)
            paths.append(replace(path, columns={name: np.array(values, np.float32) for name, values in stored.items()}))
        self._batch = self._step_of(paths, state["origins"], state["metrics"])

    def _sample(self, number: int) -> StepBatch:
        grpo = self._grpo
        scored = self._runner.finish(self._ahead or self._start(self._prompts(number), number))
        metrics = _metrics(scored)
        if number == 1:
            diagnose_first_batch(scored.groups, grpo, self._runner.tokenizer, self._policy.stop_token_ids)
        say_what_is_left_out(scored.groups, grpo)
        groups, replaced = self._resampled(scored.groups, number)
        self._start_ahead(number + grpo.num_iterations)

        episodes = episodes_of(groups)
        advantages = [value for group in grpo.advantages(list(map(rewards_of, groups))) for value in group]
        unused = episodes_of(replaced)
        if self._world.is_main:
            lines = [_line(number, episode, 0.0) for episode in unused]
            lines += [_line(number, *pair) for pair in zip(episodes, advantages, strict=True)]
            self._log.append(lines, self._runner.config.rewards.rollouts_log_mb)
        metrics["tokens"] = trie_size([episode.path().keys for episode in (*episodes, *unused)])
        if grpo.max_resample_times:
            metrics["resampled_groups"] = len(replaced)
        return self._to_train(episodes, advantages, metrics)

    def _prompts(self, number: int) -> list[PromptTree]:
        return list(prompts_of(self._data, self._runner.plan.examples(number)))

    def _start(self, prompts: list[PromptTree], number: int) -> Started:
        return self._runner.start(prompts, self._grpo.num_generations, self.sampling, number)

    def _start_ahead(self, number: int) -> None:
        """Have a server sample the next batch while this one trains."""
        self._ahead = None
        if self._runner.backend.overlaps and number <= self._runner.plan.total_steps:
            self._ahead = self._start(self._prompts(number), number)

    def _resampled(self, groups: list[Group], number: int) -> tuple[list[Group], list[Group]]:
        """Return the step's groups, and those with equal rewards that they replace."""
        candidates = self._fresh_prompts(number, seen={group[0].row for group in groups})
        replaced: list[Group] = []
        for _ in range(self._grpo.max_resample_times):
            flat = [group for group in groups if has_zero_variance(rewards_of(group))]
            fresh = list(islice(candidates, len(flat)))
            if not fresh:
                break
            replaced += flat[: len(fresh)]
            groups = [group for group in groups if group not in replaced]
            groups += self._runner.finish(self._start(fresh, number)).groups
        return groups, replaced

    def _fresh_prompts(self, number: int, seen: set[int]) -> Iterator[PromptTree]:
        """Yield the other rows, in an order that follows from the step's number alone."""
        order = Permutation(len(self._data), f"{self._runner.config.training.seed}/fresh/{number}")
        for place in range(len(order)):
            (prompt,) = prompts_of(self._data, [order[place]])
            if prompt.row.number not in seen:
                seen.add(prompt.row.number)
                yield prompt

    def _to_train(self, episodes: list[Episode], advantages: list[float], metrics: dict[str, float]) -> StepBatch:
        lengths = [self._trained_tokens(episode) for episode in episodes]
        weights = self._grpo.token_weights(lengths)
        kept = [at for at, length in enumerate(lengths) if length and (advantages[at] or self._grpo.beta)]
        if not kept:
            notice(
                "no_update", "Some steps make no update: no completion in them has an advantage and tokens to train."
            )
            return self._step_of([], [], metrics | {"clip_ratio": 0.0, "logprob_gap": 0.0})
        paths = [_path(episodes[at], advantages[at], weights[at]) for at in kept]
        origins = [episodes[at].origin for at in kept]
        columns = self._log_prob_columns(self._step_of(paths, origins, metrics), paths)
        for at, path in enumerate(paths):
            added = {name: _at_targets(path, values[at].numpy()) for name, values in columns.items()}
            paths[at] = replace(path, columns={**path.columns, **added})
        return self._step_of(paths, origins, metrics)

    def _trained_tokens(self, episode: Episode) -> int:
        if self._grpo.mask_truncated_completions and not episode.finished:
            return 0
        return len(episode.log_probs)

    def _log_prob_columns(self, step: StepBatch, paths: list[TokenPath]) -> dict[str, Sequence[Tensor]]:
        """Return the log-probs that the loss needs from before the first update, and from the reference model."""
        grpo = self._grpo
        columns = {}
        if grpo.num_iterations > 1 or self._must_check_server:
            own = self._policy.log_probs(step, grpo.tempered_head)
            if self._must_check_server:
                _check_same_model(paths, own)
                self._must_check_server = False
            if grpo.num_iterations > 1:
                columns["old"] = own
        if grpo.frozen:
            columns["reference"] = self._policy.reference_log_probs(step, grpo.tempered_head)
        return columns

    def _step_of(self, paths: list[TokenPath], origins: list[str], metrics: dict[str, float]) -> StepBatch:
        """Make each completion an example, so that a group can span micro-batches. Within one, its prompt is shared.

        Ranks get equal runs of neighbours, which keeps most groups whole.
        """
        sizes = [len(path) for path in paths]
        for at in range(1, len(paths)):
            sizes[at] -= shared_length(paths[at].keys, paths[at - 1].keys)
        ends = list(accumulate(sizes))
        ranks = self._world.data_size
        shares = [min((end - size // 2) * ranks // ends[-1], ranks - 1) for end, size in zip(ends, sizes, strict=True)]
        return StepBatch.of([Tree((path,)) for path in paths], origins, ranks=shares, metrics=metrics)


def _metrics(scored: Scored) -> dict[str, float]:
    """Measure the step's own prompts, before any is replaced, so that resampling does not bias the figures."""
    episodes = episodes_of(scored.groups)
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    sampled_tokens = sum(len(episode.log_probs) for episode in episodes)
    return episode_metrics([scored]) | {
        "reward_std": statistics.stdev(rewards) if len(rewards) > 1 else 0.0,
        "zero_variance_groups": statistics.fmean(has_zero_variance(rewards_of(group)) for group in scored.groups),
        "entropy": sum(episode.entropy for episode in episodes) / max(sampled_tokens, 1),
    }


def _path(episode: Episode, advantage: float, weight: float) -> TokenPath:
    path = episode.path()
    columns: dict[str, ArrayLike] = {"advantage": advantage, "weight": weight, "sampled": episode.log_probs}
    return replace(path, columns={name: _at_targets(path, values) for name, values in columns.items()})


def _at_targets(path: TokenPath, values: ArrayLike) -> np.ndarray:
    column = np.zeros(len(path), np.float32)
    column[path.targets] = values
    return column


def _check_same_model(paths: Sequence[TokenPath], own: Sequence[Tensor]) -> None:
    sampled = np.concatenate([path.columns["sampled"][path.targets] for path in paths])
    gap = float(np.abs(np.concatenate(own) - sampled).mean())
    if not gap <= _MOST_SERVER_GAP:
        raise InputError(
            f"The vLLM server's log-probs differ from this model's by {gap:.2g} nats a token, so it does not sample "
            "from the weights that are training. Start it with the same model."
        )


def _line(step: int, episode: Episode, advantage: float) -> dict[str, object]:
    line: dict[str, object] = {
        "step": step,
        "row": episode.row,
        "prompt": episode.prompt,
        "prompt_ids": episode.prompt_ids,
        "completion_ids": episode.ids,
        "completion": episode.text,
        "finished": episode.finished,
        "rewards": episode.rewards,
        "reward": episode.reward,
        "advantage": advantage,
    }
    if episode.tool_calls is not None:
        line["trained"] = [int(mark) for mark in episode.trained]
    if episode.extra:
        line["extra"] = episode.extra
    return line
