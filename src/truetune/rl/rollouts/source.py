"""GRPO's steps: sample groups of completions, score them, and keep those that have something to teach."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from truetune.core.step import StepBatch
from truetune.core.tree import Examples, TokenPath, Tree, depth_first, shared_length, trie_size
from truetune.data.images.stored import images_as_text, with_images_from_text
from truetune.data.order import Permutation
from truetune.data.prompt_sets import PromptTree, prompts_of
from truetune.inference.sampling import sampling_of
from truetune.notices import notice
from truetune.objectives.grpo import GRPO, has_zero_variance
from truetune.rl.rollouts.diagnosis import diagnose_first_batch, say_what_is_left_out
from truetune.rl.rollouts.episodes import Episode, Group, Scored, episode_metrics, episodes_of, log_line, rewards_of
from truetune.rl.rollouts.runner import EpisodeRunner, Started

_LARGEST_WHOLE_TREE = 16384  # tokens


class Log(Protocol):
    """Where a run keeps a line for each completion."""

    def append(self, lines: Sequence[dict[str, Any]], megabytes: float) -> None: ...

    def rewind(self, step: int) -> None:
        """Forget what was sampled after `step`."""

    def flush(self) -> None: ...


class RolloutSteps:
    """A batch of rollouts serves `num_iterations` steps, so a checkpoint between them keeps it.

    Later batches may be under way meanwhile. A step always gets its own prompts, so slow rollouts are never left out,
    and a run that resumes starts those batches again.
    """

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
        self._under_way: dict[int, Started] = {}  # by the first step that each will serve
        self._batches_ahead = _batches_ahead(grpo, runner.backend.overlaps)
        self._measured_until = time.perf_counter()
        self._busy_seconds = 0.0  # the sampler's, until then
        self._waited_seconds = 0.0  # the trainer's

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
        paths = [path for tree in batch.trees for path in tree.paths]
        arrays = [{"tokens": path.tokens, "trained": path.trained, **path.columns} for path in paths]
        return {
            "completions": [{name: values.tolist() for name, values in each.items()} for each in arrays],
            "images": [images_as_text(path) for path in paths],
            "origins": [batch.origin(at) for at in range(len(batch.trees))],
            "paths": [len(tree.paths) for tree in batch.trees],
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
        remaining = iter(paths)
        trees = [Tree(tuple(islice(remaining, count))) for count in state.get("paths", [1] * len(paths))]
        self._batch = self._step_of(trees, state["origins"], state["metrics"])

    def _sample(self, number: int) -> StepBatch:
        grpo = self._grpo
        self._start_batches(number)
        scored = self._runner.finish(self._under_way.pop(number))
        metrics = _metrics(scored)
        if number == 1:
            diagnose_first_batch(scored.groups, grpo, self._runner.tokenizer, self._policy.stop_token_ids)
        say_what_is_left_out(scored.groups, grpo)
        groups, replaced = self._resampled(scored.groups, number)
        if grpo.max_staleness is not None or self._batches_ahead:
            metrics |= self._overlap_metrics(episodes_of(groups))

        episodes = episodes_of(groups)
        advantages = [value for group in grpo.advantages(list(map(rewards_of, groups))) for value in group]
        unused = episodes_of(replaced)
        if self._world.is_main:
            logged = zip([*unused, *episodes], [0.0] * len(unused) + advantages, strict=True)
            lines = [log_line(number, episode, advantage, self._runner.tokenizer) for episode, advantage in logged]
            self._log.append(lines, self._runner.config.rewards.rollouts_log_mb)
        metrics["tokens"] = trie_size([path.keys for episode in (*episodes, *unused) for path in episode.tree().paths])
        if grpo.max_resample_times:
            metrics["resampled_groups"] = len(replaced)
        return self._to_train(episodes, advantages, metrics)

    def _prompts(self, number: int) -> list[PromptTree]:
        return list(prompts_of(self._data, self._runner.plan.examples(number)))

    def _start(self, prompts: list[PromptTree], number: int) -> Started:
        return self._runner.start(prompts, self._grpo.num_generations, self.sampling, number)

    def _start_batches(self, number: int) -> None:
        """Start this step's batch, and those that may be sampled while it trains."""
        every = self._grpo.num_iterations
        last = min(number + self._batches_ahead * every, self._runner.plan.total_steps)
        for first in range(number, last + 1, every):
            if first not in self._under_way:
                self._under_way[first] = self._start(self._prompts(first), first)

    def _overlap_metrics(self, episodes: list[Episode]) -> dict[str, float]:
        """Return how old the batch's weights are, and how long each side was idle since the last batch."""
        now = time.perf_counter()
        busy = self._runner.backend.busy_seconds
        waited = self._runner.waited_seconds
        ages = [self._policy.steps - call.updates for episode in episodes for call in episode.calls]
        metrics = {
            "staleness": statistics.fmean(ages or [0]),
            "sampler_idle_seconds": max(now - self._measured_until - (busy - self._busy_seconds), 0.0),
            "trainer_idle_seconds": waited - self._waited_seconds,
        }
        self._measured_until = now
        self._busy_seconds = busy
        self._waited_seconds = waited
        return metrics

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
        trees = []
        origins = []
        for at in kept:
            tree = _with_columns(episodes[at].tree(), advantage=advantages[at], weight=weights[at])
            if self._grpo.importance_sampling_level == "token":
                parts = _parts(tree)
            else:
                parts = [tree]
            trees += parts
            origins += [episodes[at].origin] * len(parts)
        columns = self._log_prob_columns(self._step_of(trees, origins, metrics))
        for at, tree in enumerate(trees):
            trees[at] = _with_columns(tree, **{name: values[at].numpy() for name, values in columns.items()})
        return self._step_of(trees, origins, metrics)

    def _trained_tokens(self, episode: Episode) -> int:
        if episode.failure or (self._grpo.mask_truncated_completions and not episode.finished):
            return 0
        return sum(len(call.completion.ids) - len(call.completion.forced) for call in episode.calls)

    def _log_prob_columns(self, step: StepBatch) -> dict[str, Sequence[Tensor]]:
        """Return the log-probs that the loss needs from before the first update, and from the reference model."""
        grpo = self._grpo
        columns = {}
        if grpo.num_iterations > 1:
            columns["old"] = self._policy.log_probs(step, grpo.tempered_head)
        if grpo.frozen:
            columns["reference"] = self._policy.reference_log_probs(step, grpo.tempered_head)
        return columns

    def _step_of(self, trees: list[Tree], origins: list[str], metrics: dict[str, float]) -> StepBatch:
        """Make each rollout an example, so that a group can span micro-batches. Within one, its prompt is shared.

        Ranks get equal runs of neighbours, which keeps most groups whole.
        """
        sizes = [tree.size for tree in trees]
        for at in range(1, len(trees)):
            sizes[at] -= shared_length(trees[at].paths[0].keys, trees[at - 1].paths[0].keys)
        ends = list(accumulate(sizes))
        ranks = self._world.data_size
        shares = [min((end - size // 2) * ranks // ends[-1], ranks - 1) for end, size in zip(ends, sizes, strict=True)]
        return StepBatch.of(trees, origins, ranks=shares, metrics=metrics)


def _metrics(scored: Scored) -> dict[str, float]:
    """Measure the step's own prompts, before any is replaced, so that resampling does not bias the figures."""
    episodes = episodes_of(scored.groups)
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    sampled_tokens = sum(len(episode.sampled_ids) for episode in episodes)
    return episode_metrics([scored]) | {
        "reward_std": statistics.stdev(rewards) if len(rewards) > 1 else 0.0,
        "zero_variance_groups": statistics.fmean(has_zero_variance(rewards_of(group)) for group in scored.groups),
        "entropy": sum(episode.entropy for episode in episodes) / max(sampled_tokens, 1),
    }


def _batches_ahead(grpo: GRPO, server_overlaps: bool) -> int:
    """Return how many later batches may be under way. A batch's own iterations make it older too."""
    if grpo.max_staleness is None:
        return int(server_overlaps)
    ahead = max((grpo.max_staleness + 1) // grpo.num_iterations - 1, 0)
    if grpo.max_staleness and not ahead:
        notice(
            "no_overlap",
            f"A batch serves {grpo.num_iterations} steps, so sampling and training do not overlap.",
            remedy=f"`max_staleness={2 * grpo.num_iterations - 1}` is the least with which they do.",
        )
    return ahead


def _parts(tree: Tree) -> list[Tree]:
    """Divide a tree that is far larger than any of its contexts, since an example must fit in one pass.

    Parts that a micro-batch has room for share their beginnings again.
    """
    limit = max(2 * tree.longest, _LARGEST_WHOLE_TREE)
    if tree.size <= limit:
        return [tree]
    parts: list[list[TokenPath]] = [[]]
    size = 0
    for at, shared in depth_first([path.keys for path in tree.paths]):
        path = tree.paths[at]
        size += len(path) - shared
        if size > limit:
            parts.append([])
            size = len(path)
        parts[-1].append(path)
    return [Tree(tuple(paths)) for paths in parts]


def _with_columns(tree: Tree, **values: float | np.ndarray) -> Tree:
    """Add columns, each given as one value, or as a value for each of the tree's targets. Paths with none go."""
    paths = []
    start = 0
    for path in tree.paths:
        end = start + len(path.targets)
        columns = dict(path.columns)
        for name, given in values.items():
            columns[name] = np.zeros(len(path), np.float32)
            columns[name][path.targets] = given[start:end] if isinstance(given, np.ndarray) else given
        if end > start:
            paths.append(replace(path, columns=columns))
        start = end
    return Tree(tuple(paths))
