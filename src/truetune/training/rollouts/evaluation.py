"""The mean rewards of the answers that the model writes for held-out prompts."""

from truetune import console
from truetune.errors import RunError
from truetune.inference.sampling import Sampling, sampling_of
from truetune.training.rollouts.episodes import EpisodeRunner, episode_metrics
from truetune.training.trainer import Trainer

_COMPLETIONS_AT_ONCE = 256  # for each rank


def evaluate_rewards(trainer: Trainer, runner: EpisodeRunner) -> dict[str, float]:
    """Any random draws are the same at every evaluation."""
    setup, settings = trainer.setup, trainer.settings
    count, sampling = settings.num_generations or 1, sampling_of(settings, greedy=True)
    if settings.trains and hasattr(setup.objective, "temperature"):  # then the sampling settings are the objective's
        count, sampling = 1, Sampling(sampling.max_completion_length)
    prompts = runner.task.held_out[: setup.eval_plan(len(runner.task.held_out)).size]
    size, scored = max(_COMPLETIONS_AT_ONCE * trainer.world.size // count, 1), []
    with console.progress("answering", len(prompts)) as advance:
        for start in range(0, len(prompts), size):
            scored.append(runner.finish(runner.start(prompts[start : start + size], count, sampling, step=0)))
            advance(len(scored[-1].groups))
    metrics = episode_metrics(scored)
    if "reward" not in metrics:
        raise RunError(f"Every reward function gave None for all {len(prompts):,} evaluation prompts.")
    for name in (each.name for each in runner.task.rewards.functions):
        if any(episode.rewards[name] is None for each in scored for group in each.groups for episode in group):
            console.notice(f"The reward function {name} gave None for some evaluation rows. Its mean leaves them out.")
    if metrics["truncated"] > 0.5:
        console.notice(f"Most evaluation answers are cut at max_completion_length {sampling.max_completion_length:,}.")
    metrics["prompts"] = len(prompts)
    return {f"eval_{name}": value for name, value in metrics.items()}
