"""Two models' answers side by side, before the judge of each rubric."""

from truetune.distributed.world import World
from truetune.evaluation.scores import Evaluation
from truetune.rl.rewards.judges.rubric import conversation_of
from truetune.rl.rewards.task import Task

_METRIC = "win_rate"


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
        metric = _METRIC if len(task.rubrics) == 1 else f"{_METRIC}/{rubric.name}"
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
        for metric in [name for name in row.sums if name.startswith(_METRIC)]:
            baseline.rows[origin].sums[metric] = 1 - row.mean(metric)
            baseline.rows[origin].weights[metric] = 1.0
