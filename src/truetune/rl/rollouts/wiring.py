"""What a run with rewards adds to its Trainer: where it samples, its evaluation, and GRPO's steps."""

from truetune.core.tree import Examples
from truetune.data.order import StepPlan
from truetune.errors import InputError
from truetune.inference.sampling import sampling_of
from truetune.objectives.grpo import GRPO
from truetune.rl.rewards.task import Task
from truetune.rl.rollouts.backends import OwnSampler
from truetune.rl.rollouts.episodes import EpisodeRunner
from truetune.rl.rollouts.source import RolloutSteps
from truetune.rl.rollouts.vllm import VLLMServer
from truetune.training.trainer import Trainer


def episode_runner(trainer: Trainer, task: Task, plan: StepPlan) -> EpisodeRunner:
    if trainer.setup.settings.vllm_server_base_url:
        return EpisodeRunner(trainer, task, VLLMServer(trainer, trainer.sampler.stop_token_ids), plan)
    if reason := trainer.sampler.why_unavailable:
        raise InputError(f"{reason} Set vllm_server_base_url.")
    return EpisodeRunner(trainer, task, OwnSampler(trainer), plan)


def rollout_steps(trainer: Trainer, runner: EpisodeRunner, grpo: GRPO, data: Examples) -> RolloutSteps:
    sampling = sampling_of(trainer.setup.settings, entropies=True)
    if grpo.temperature != 1 and trainer.engine.scorer.plan.transform is None:
        raise InputError(
            "temperature must be 1 for this run: its log-probs come from the model's own logits, and not from the "
            "chunked head, which applies a temperature."
        )
    if isinstance(runner.backend, VLLMServer):
        runner.backend.check_log_probs(sampling, runner.task.sets.rows[0][0].ids)
    return RolloutSteps(trainer, runner, grpo, sampling, data)
