"""The mean rewards of the answers that the model writes for held-out prompts."""

from collections import defaultdict
from collections.abc import Callable

from truetune import console
from truetune.data.order import StepPlan
from truetune.errors import RunError
from truetune.inference.sampling import Sampling, sampling_of
from truetune.rl.rollouts.episodes import EpisodeRunner, Scored, episode_metrics
from truetune.training.trainer import Trainer

_COMPLETIONS_AT_ONCE = 256  # for each rank


def evaluate_rewards(trainer: Trainer, runner: EpisodeRunner, eval_plan: Callable[[int], StepPlan]) -> dict[str, float]:
    """Any random draws are the same at every evaluation."""
    setup, settings = trainer.setup, trainer.setup.settings
    count, sampling = settings.num_generations or 1, sampling_of(settings, greedy=True)
    softens_logits = settings.teacher_model and not settings.num_generations  # its loss needs the temperature too
    if hasattr(setup.objective, "temperature") and (settings.trains or softens_logits):  # they are the objective's
        count, sampling = 1, Sampling(sampling.max_completion_length)
    size, sets = max(_COMPLETIONS_AT_ONCE * trainer.world.size // count, 1), defaultdict(list)
    for prompt in runner.task.held_out:
        sets[prompt.set_name].append(prompt)
    chosen = {name: prompts[: eval_plan(len(prompts)).size] for name, prompts in sets.items()}
    scored, found = list[Scored](), dict[str, float]()
    with console.progress("answering", sum(map(len, chosen.values()))) as advance:
        for name, prompts in chosen.items():
            first = len(scored)
            for start in range(0, len(prompts), size):
                scored.append(runner.finish(runner.start(prompts[start : start + size], count, sampling, step=0)))
                advance(len(scored[-1].groups))
            found |= _named(f"eval_{name}", scored[first:]) if name else {}
    found = _named("eval", scored) | found
    if "eval_reward" not in found:
        raise RunError(f"Every reward function gave None for all {found['eval_prompts']:,} evaluation prompts.")
    for name in (each.name for each in runner.task.rewards.functions):
        if any(episode.rewards[name] is None for each in scored for group in each.groups for episode in group):
            console.notice(f"The reward function {name} gave None for some evaluation rows. Its mean leaves them out.")
    if found["eval_truncated"] > 0.5:
        console.notice(f"Most evaluation answers are cut at max_completion_length {sampling.max_completion_length:,}.")
    return found


def _named(prefix: str, scored: list[Scored]) -> dict[str, float]:
    metrics = episode_metrics(scored) | {"prompts": sum(len(each.groups) for each in scored)}
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
