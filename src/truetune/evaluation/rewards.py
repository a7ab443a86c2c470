"""The rewards of the answers that a model writes for held-out prompts, and their win rates against another's."""

from collections import defaultdict
from collections.abc import Callable

from truetune import console
from truetune.config import RunConfig
from truetune.data.order import StepPlan
from truetune.data.prompt_sets import PromptTree
from truetune.data.schemas.prompt_shapes import is_blank
from truetune.distributed.world import World
from truetune.errors import RunError
from truetune.evaluation.scores import Evaluation, prompt_group
from truetune.inference.sampling import Sampling, sampling_of
from truetune.notices import notice
from truetune.objectives import Objective
from truetune.objectives.objective import FAILURE_REWARD
from truetune.rl.rewards.judges.rubric import conversation_of
from truetune.rl.rewards.task import Task
from truetune.rl.rollouts.episodes import Group, Scored, episode_metrics, episodes_of
from truetune.rl.rollouts.runner import EpisodeRunner

NOTHING_SCORED = "nothing_scored"  # the code of the error
_COMPLETIONS_AT_ONCE = 256  # for each rank
_WIN_RATE = "win_rate"


def evaluate_rewards(runner: EpisodeRunner, objective: Objective, eval_plan: Callable[[int], StepPlan]) -> Evaluation:
    """Score all held-out prompts, and each named set. Any random draws are the same each time."""
    evaluation = Evaluation(leading="reward")
    count, sampling = _how_to_sample(runner.config, objective)
    batch_size = max(_COMPLETIONS_AT_ONCE * runner.policy.world.size // count, 1)
    sets = _sets(runner.task.held_out, eval_plan)
    answered: dict[str, list[Scored]] = defaultdict(list)
    with console.progress("answering", sum(map(len, sets.values()))) as advance:
        for name, prompts in sets.items():
            for start in range(0, len(prompts), batch_size):
                scored = runner.finish(runner.start(prompts[start : start + batch_size], count, sampling, 0))
                answered[name].append(scored)
                advance(len(scored.groups))
    every = [batch for batches in answered.values() for batch in batches]
    of_failures = {}
    if runner.task.agent:
        of_failures = {FAILURE_REWARD: _score_failures(every)}
    metrics = _named("eval", every) | of_failures
    for name, batches in answered.items():
        groups = [group for batch in batches for group in batch.groups]
        for prompt, group in zip(sets[name], groups, strict=True):
            _score_row(evaluation, prompt, group)
        if name:
            metrics |= _named(f"eval_{name}", batches)
    if "eval_reward" not in metrics:
        text = f"Every reward function gave None for all {metrics['eval_prompts']:,} evaluation prompts."
        raise RunError(text, code=NOTHING_SCORED)
    _say_unscored(every)
    if metrics["eval_truncated"] > 0.5:
        notice(
            "answers_cut",
            f"Most evaluation answers are cut at max_completion_length {sampling.max_completion_length:,}.",
            settings=["max_completion_length"],
        )
    evaluation.metrics = metrics
    return evaluation


def add_win_rates(task: Task, baseline: Evaluation, candidate: Evaluation, world: World) -> None:
    """Give both models' rows their share of each pair's two judgements. Every rank makes the call."""
    origins = []
    prompts = {tree.row.origin: tree.row for tree in task.held_out}
    for origin, row in candidate.rows.items():
        earlier = baseline.rows.get(origin)
        if origin in prompts and row.answer is not None and earlier and earlier.answer is not None:
            origins.append(origin)
    own = origins[world.rank :: world.size]
    for rubric in task.rubrics:
        if len(task.rubrics) == 1:
            metric = _WIN_RATE
        else:
            metric = f"{_WIN_RATE}/{rubric.name}"
        shares = rubric.prefer(
            [conversation_of(prompts[origin]) for origin in own],
            [str(baseline.rows[origin].answer) for origin in own],
            [str(candidate.rows[origin].answer) for origin in own],
            [prompts[origin].reference for origin in own],
        )
        for of_rank in world.gather(dict(zip(own, shares, strict=True))):
            for origin, share in of_rank.items():
                if share is not None:
                    candidate.rows[origin].add({metric: share})
    mirror_win_rates(baseline, candidate)


def mirror_win_rates(baseline: Evaluation, candidate: Evaluation) -> None:
    """Give the baseline the share of each pair that the candidate did not win."""
    for origin, row in candidate.rows.items():
        for metric in [name for name in row.sums if name.startswith(_WIN_RATE)]:
            baseline.rows[origin].sums[metric] = 1 - row.mean(metric)
            baseline.rows[origin].weights[metric] = 1.0


def _score_failures(batches: list[Scored]) -> float:
    """Give failed rollouts the lowest reward of any, or 0, and return it. Failing must never pass for a gain."""
    episodes = [episode for batch in batches for episode in episodes_of(batch.groups)]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    lowest = min([0.0, *rewards])
    failed = [episode for episode in episodes if episode.failure]
    if failed and rewards:
        for episode in failed:
            episode.reward = lowest
        notice(
            "failures_scored",
            "An evaluation counts a rollout whose agent failed as its worst one, and as 0 at most. "
            f"{FAILURE_REWARD} is that value, and eval_rewards/NAME leaves such rollouts out.",
        )
    return lowest


def _score_row(evaluation: Evaluation, prompt: PromptTree, group: Group) -> None:
    origin = prompt.row.origin
    is_posed_elsewhere = is_blank(prompt.row.question)  # by an environment or an agent
    row = evaluation.row(origin, f"row {prompt.row.number}" if is_posed_elsewhere else prompt_group(prompt.paths[0]))
    for episode in group:
        row.add({"reward": episode.reward})
        if episode.by_agent:
            row.add({"agent_failures": float(episode.failure is not None)})
        if len(episode.rewards) > 1:
            row.add({f"rewards/{name}": reward for name, reward in episode.rewards.items()})
    row.prompt = group[0].prompt
    row.answer = group[0].text
    row.reference = prompt.row.reference


def _how_to_sample(config: RunConfig, objective: Objective) -> tuple[int, Sampling]:
    """Return how many answers a prompt gets, and how. Settings that the objective reads are not the evaluation's."""
    count = config.sampling.num_generations
    sampling = sampling_of(config.sampling, greedy=True)
    softens_logits = objective.imitates and not count  # its loss needs the temperature too
    if hasattr(objective, "temperature") and (config.trains or softens_logits):
        return 1, Sampling(sampling.max_completion_length)
    return count or 1, sampling


def _sets(prompts: list[PromptTree], eval_plan: Callable[[int], StepPlan]) -> dict[str, list[PromptTree]]:
    sets = defaultdict(list)
    for prompt in prompts:
        sets[prompt.set_name].append(prompt)
    return {name: own[: eval_plan(len(own)).size] for name, own in sets.items()}


def _named(prefix: str, batches: list[Scored]) -> dict[str, float]:
    metrics = episode_metrics(batches) | {"prompts": sum(len(batch.groups) for batch in batches)}
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def _say_unscored(batches: list[Scored]) -> None:
    episodes = [episode for batch in batches for episode in episodes_of(batch.groups)]
    for name in episodes[0].rewards:
        if any(episode.rewards[name] is None for episode in episodes if not episode.failure):
            notice(
                "reward_is_none",
                f"The reward function {name} gave None for some evaluation rows. Its mean leaves them out.",
            )
