"""What a run with rewards adds to its Trainer: where it samples, and GRPO's steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from torch import Tensor

from truetune import console
from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.core.tree import Examples
from truetune.data.order import StepPlan
from truetune.errors import InputError
from truetune.inference.sampler import Queue
from truetune.model.quantization import stored_method
from truetune.objectives.grpo import GRPO
from truetune.planning.memory import spare_bytes
from truetune.rl.rewards.task import Task
from truetune.rl.rollouts.backends import Backend, OwnSampler
from truetune.rl.rollouts.runner import EpisodeRunner
from truetune.rl.rollouts.source import RolloutSteps
from truetune.rl.rollouts.vllm import ServerSampler, VLLMServer
from truetune.runs.rollout_log import RolloutLog
from truetune.runs.saving import save_weights
from truetune.training.trainer import Trainer


class TrainerPolicy:
    """A Trainer, as rollouts see it."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.world = trainer.world
        self.context_length: int | None = trainer.setup.spec.position_limit
        self.vocabulary = trainer.setup.vocabulary

    @property
    def steps(self) -> int:
        return self._trainer.steps

    @property
    def stop_token_ids(self) -> list[int]:
        return self._trainer.sampler.stop_token_ids

    def queue(self, remembered: int) -> AbstractContextManager[Queue]:
        return self._trainer.sampler.queue(remembered)

    def keep_in_step(self) -> bool:
        return self._trainer.sampler.keep_in_step()

    def log_probs(self, step: StepBatch, head: Head | None) -> Sequence[Tensor]:
        return self._trainer.token_values(step, head)

    def reference_log_probs(self, step: StepBatch, head: Head | None) -> Sequence[Tensor]:
        frozen = self._trainer.setup.objective.frozen
        assert frozen is not None, "only an objective with a reference model asks"
        return self._trainer.frozen_model(frozen).token_values(step, head)

    def save_weights(self, folder: Path) -> None:
        with console.quiet_libraries():
            save_weights(self._trainer.setup, self._trainer.engine, folder)
        self.world.barrier()


def keep_sampler_between_steps(trainer: Trainer) -> None:
    """Keep the sampler's memory from one step to the next.

    For a run that samples in every step. Only a GPU gains, since it need not capture its graphs again.
    """
    if trainer.world.device.type == "cuda":
        trainer.sampler.keep_between_steps(spare_bytes(trainer.setup, trainer.world))


def episode_runner(trainer: Trainer, task: Task, plan: StepPlan) -> EpisodeRunner:
    """Return a runner that samples from the Trainer's model, here or on the run's vLLM server."""
    config = trainer.setup.config
    policy = TrainerPolicy(trainer)
    backend: Backend = OwnSampler(policy)
    if config.rewards.vllm_server_base_url:
        quantized = config.adapter.quantized or bool(stored_method(trainer.setup.spec.config))
        prompt = next(row.ids for row, _ in task.sets.rows)
        backend = ServerSampler(VLLMServer(policy, config, prompt, quantized))
    elif config.trains and trainer.setup.objective.learns_from_rewards:
        keep_sampler_between_steps(trainer)
    return EpisodeRunner(policy, backend, task, config, plan)


def leave_result_on_servers(runner: EpisodeRunner) -> None:
    """Give the run's vLLM servers, if it has any, the weights that it has ended with."""
    if isinstance(runner.backend, ServerSampler):
        runner.backend.server.leave_result()


def rollout_steps(trainer: Trainer, runner: EpisodeRunner, grpo: GRPO, data: Examples) -> RolloutSteps:
    """Return the source of GRPO's steps over these prompts."""
    if grpo.temperature != 1 and trainer.engine.scorer.plan.transform is None:
        raise InputError(
            "temperature must be 1 for this run: its log-probs come from the model's own logits, and not from the "
            "chunked head, which applies a temperature.",
            settings=["temperature"],
        )
    steps = RolloutSteps(runner, grpo, data, RolloutLog(str(runner.config.output.output_dir)))
    if isinstance(runner.backend, ServerSampler):
        runner.backend.server.check_log_probs(steps.sampling)
    return steps
