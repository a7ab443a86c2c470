"""The Trainer: a model, its optimizer, and the few operations that every kind of training is made of."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict, Unpack

from torch import Tensor
from transformers import PreTrainedModel

from truetune import console, storage
from truetune.config.build import Base
from truetune.config.editors import takes_settings
from truetune.config.keywords import SettingKeywords
from truetune.config.paths import refuse_other_urls
from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.distributed.engines.build import build_engine
from truetune.distributed.engines.engine import Engine
from truetune.distributed.engines.snapshot import Snapshot, restore_snapshot, take_snapshot
from truetune.errors import InputError, RunError, check_version
from truetune.evaluation.metrics import Measurement
from truetune.model.experts.bias import BiasBalancer
from truetune.model.neftune import add_embedding_noise
from truetune.notices import notice, recorded_notices
from truetune.objectives import Objective
from truetune.objectives.custom import CustomLoss, LossFunction
from truetune.objectives.interfaces import FrozenSpec, Totals
from truetune.optim.loss_scaling import LossScale
from truetune.optim.schedules import learning_rate_schedule
from truetune.planning.memory import with_fast_paths
from truetune.planning.passes import passes_of
from truetune.runs import checkpoints
from truetune.runs.checkpoint_writer import CheckpointWriter
from truetune.runs.checkpoints import Progress
from truetune.runs.folder import RunFolder
from truetune.runs.given import read_given
from truetune.runs.saving import save_result
from truetune.training.frozen.model import FrozenModel, ModelAtStart
from truetune.training.gradients import StepGradients
from truetune.training.micro_batches import MicroBatcher
from truetune.training.passes import LossCall, PassRunner
from truetune.training.row_steps import Rows
from truetune.training.sampling import PolicySampler
from truetune.training.trainer_config import TrainerConfig, open_without_data

STATE_VERSION = 1


class TrainerState(TypedDict):
    """What `Trainer.state_dict` returns."""

    format_version: int
    steps: int
    loss_scale: dict[str, Any]
    engine: Snapshot


class Trainer:
    """A model and its optimizer. A run's loop is built on it, and so can yours be.

    Under `torchrun`, every rank makes each call. Rows that are the same on all ranks are divided among them; rows that
    differ are each rank's own share.

    Args:
        config: A YAML file of settings. A run passes its `TrainerConfig`.
        **settings: Those of `truetune.train`. They need no data, and `model` may be a loaded object.

    Attributes:
        tokenizer: The model's tokenizer.
        world: This process's place among the ranks.
        steps: The number of updates made.

    Examples:
        >>> trainer = truetune.Trainer(model="HuggingFaceTB/SmolLM2-135M-Instruct", lora_r=16)
        >>> trainer.forward_backward([{"prompt": "What is 2 + 2?", "completion": "Four."}])
        >>> trainer.optim_step(learning_rate=1e-4)
        >>> trainer.save("runs/own-loop")
    """

    @takes_settings
    def __init__(self, config: TrainerConfig | Base = None, /, **settings: Unpack[SettingKeywords]) -> None:
        with console.quiet_libraries(), recorded_notices():
            if not isinstance(config, TrainerConfig):
                given, loaded = read_given(config, settings)
                config = open_without_data(given, loaded)
            self.setup = config.setup
            self.tokenizer = config.setup.tokenizer
            self.world = config.world
            self.engine = self._build_engine()
            self.setup = with_fast_paths(self.setup, self.world, self.engine.scorer.plan.fast_paths)
            self.config = self.setup.config
            self.sampler = PolicySampler(self.setup, self.engine)
            self._passes = PassRunner(self.engine, MicroBatcher(self.engine, self.setup, self.sampler.release))
            self._balancer = self._bias_balancer()
            self._add_noise()
        self.steps = 0
        self._rows = config.rows
        self._gradients = StepGradients(self._passes, self.config, self._balancer)
        self._start = ModelAtStart(self._passes, keeps_adapter=self._may_compare_with_its_adapter())
        self._frozen: dict[str, FrozenModel] = {}  # by role
        if config.frozen:
            self._add_frozen(config.frozen)

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model that is training, or the peft model around it."""
        return self.engine.scorer.eval().model

    def forward_backward(
        self, rows: Rows | StepBatch, loss: LossFunction | Objective | None = None
    ) -> dict[str, float]:
        """Add the rows' gradients to those since the last step.

        Args:
            rows: Rows of any shape. Their shape picks the objective, unless `objective` is set.
            loss: `loss(log_probs, inputs)` takes the objective's place. It gets the trained tokens of whole examples,
                and returns a sum.

        Returns:
            The rows' mean `loss`, and the objective's metrics.

        Examples:
            >>> trainer.forward_backward([{"prompt": "What is 2 + 2?", "completion": "Four."}])
            {'loss': 2.31}
        """
        step, objective = self._rows.step(rows)
        if not step.trees:
            notice("no_rows", "forward_backward was given no rows.")
        if isinstance(loss, Objective):
            objective = loss
        elif loss is not None:
            objective = CustomLoss(function=loss)
        call = self._call(step, objective)
        self._gradients.add(call, self.steps + 1, last=False)
        return {name: total / max(call.count, 1) for name, total in self._passes.sums([call]).items()}

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Divide the gradients by the count of all the calls since the last step, clip them, and update the weights.

        Args:
            learning_rate: By default the setting, which follows its schedule if `max_steps` gives that a length.

        Returns:
            The step's metrics, such as `loss`, `grad_norm` and `trained_tokens`.

        Examples:
            >>> trainer.optim_step(learning_rate=1e-4)["grad_norm"]
            0.84
        """
        calls = self._gradients.calls
        if not calls:
            raise InputError("optim_step has no gradients to use. Call forward_backward first.")
        if learning_rate is None:
            learning_rate = self._learning_rate(calls[0].objective)
        if not 0 <= learning_rate < math.inf:
            raise InputError(f"learning_rate must be 0 or more; got {learning_rate}.", settings=["learning_rate"])
        trees = [tree for call in calls for tree in call.step.trees]
        metrics, factor = self._gradients.reduce(self.steps + 1)
        limit = self.config.training.max_grad_norm
        if limit:
            factor *= min(1.0, limit / (metrics["grad_norm"] + 1e-6))
        self._update(float(learning_rate), factor)
        return metrics | {
            "learning_rate": learning_rate,
            "tokens": sum(tree.size for tree in trees),
            "trained_tokens": sum(tree.target_count for tree in trees),
        }

    def log_probs(self, rows: Rows | StepBatch) -> list[Tensor]:
        """Score rows, with no gradient and no dropout.

        Args:
            rows: Rows of any shape.

        Returns:
            For each row, the log-probs of its trained tokens. A pair's chosen answer comes first.

        Examples:
            >>> trainer.log_probs([{"prompt": "What is 2 + 2?", "completion": "Four."}])
            [tensor([-4.1, -0.9, -1.9])]
        """
        step, _ = self._rows.step(rows)
        return self._rows.own(step, self._passes.token_values(step))

    def sample(self, prompts: object, **sampling: object) -> list[dict[str, Any]]:
        """Write completions with the weights as they are now.

        Args:
            prompts: Each is a string, a list of messages or of token ids, or a row.
            **sampling: `num_generations`, `max_completion_length`, `temperature`, `top_p`, `top_k` and `seed`.

        Returns:
            A dict for each completion, in order, with `completion`, `completion_ids`, `prompt_ids` and `finished`.

        Examples:
            >>> trainer.sample(["What is 2 + 2?"], temperature=0)[0]["completion"]
            'Four.'
        """
        return self.sampler.sample_given(prompts, self.steps + 1, sampling)

    def save(self, folder: str | Path) -> Path:
        """Write the model or adapter with its tokenizer, but no optimizer state. Training can go on afterwards.

        Args:
            folder: Where `from_pretrained` will load it from, or a URL.

        Returns:
            That folder, or the URL's local copy.

        Examples:
            >>> trainer.save("runs/own-loop")
        """
        refuse_other_urls(folder=folder)
        folder = Path(storage.fetch(folder, weights=False)).expanduser()
        if folder.is_dir() and folder.resolve() == Path(self.setup.spec.base).resolve():
            raise InputError(f"{folder} holds the model that training started from. Save to another folder.")
        with console.quiet_libraries():
            save_result(self.setup, self.engine, folder, self._rows.stop_token_ids)
        if self.world.is_main:
            storage.publish(folder, replacing="model*.safetensors*")
        self.world.barrier()
        return folder

    def state_dict(self) -> TrainerState:
        """Copy all that training has changed, up to the last `optim_step`, into host memory.

        Returns:
            This rank's part of the trained weights and of the optimizer's state, and the count of steps. It holds
            tensors and plain values alone, so `torch.load` reads it with `weights_only=True`.

        Examples:
            >>> torch.save(trainer.state_dict(), f"state-{trainer.world.rank}.pt")
        """
        return {
            "format_version": STATE_VERSION,
            "steps": self.steps,
            "loss_scale": asdict(self._gradients.loss_scale),
            "engine": take_snapshot(self.engine),
        }

    def load_state_dict(self, state: TrainerState) -> None:
        """Go on from a state, and drop any gradients since the last step.

        Args:
            state: What `state_dict` gave on this rank, in a Trainer with the same model, settings and layout.

        Examples:
            >>> trainer.load_state_dict(torch.load(f"state-{trainer.world.rank}.pt"))
        """
        if not TrainerState.__required_keys__ <= state.keys():
            raise InputError("load_state_dict takes what a Trainer's state_dict gave, and this is something else.")
        check_version("The state", state["format_version"], STATE_VERSION)
        restore_snapshot(self.engine, state["engine"])
        self._gradients.discard()
        self._go_on_from(state["steps"], LossScale(**state["loss_scale"]))

    # What a run's loop, its objective and its evaluations use besides.

    def train_step(self, step: StepBatch, objective: Objective, learning_rate: float) -> dict[str, float]:
        """Do `forward_backward` and `optim_step` as one, with no wait for the device between them."""
        if not step.trees:  # rollouts with nothing to teach. Momentum and weight decay must not move the model either.
            self.steps += 1
            return {"loss": 0.0, "grad_norm": 0.0, "learning_rate": learning_rate, "tokens": 0, "trained_tokens": 0}
        self._gradients.add(self._call(step, objective), self.steps + 1, last=True)
        return self.optim_step(learning_rate)

    def prefetch(self, step: StepBatch) -> None:
        """Build a step's micro-batches ahead of time. Another thread may call this while a step runs."""
        self._passes.micro_batches(step)
        for frozen in self._frozen.values():
            frozen.prefetch(step)

    def measure(self, step: StepBatch, objective: Objective, totals: Totals) -> Measurement:
        """Compute the loss and the metrics, with no gradients."""
        call = self._call(step, objective, totals)
        return Measurement(self._passes.measure(call), call.count)

    def sequence_log_probs(self, step: StepBatch) -> Tensor:
        """Return each answer's log-prob, as `[examples, branches]` on the host."""
        return self._passes.sequence_log_probs(step)

    def token_values(self, step: StepBatch, head: Head | None = None) -> list[Tensor]:
        """Return each example's targets' log-probs, or what `head` gives for them, on the host."""
        return self._passes.token_values(step, head)

    def frozen_model(self, spec: FrozenSpec) -> FrozenModel:
        """Return the reference or the teacher. No weights load until it has to score."""
        if spec.role not in self._frozen:
            self._add_frozen(FrozenModel(spec, self.setup, self.world))
        return self._frozen[spec.role]

    def save_checkpoint(
        self, writer: CheckpointWriter, progress: Progress, then: Callable[[], None], background: bool
    ) -> None:
        """Hand what `state_dict` holds to a run's writer of checkpoints, in a form that any layout can load."""
        progress = replace(progress, loss_scale=self._gradients.loss_scale)
        writer.save(self.engine.state_blocks(), progress, then, background)

    def load_checkpoint(self, folder: RunFolder, step: int | None = None) -> Progress:
        """Go on from a run's checkpoint: that of `step`, or else the latest that is whole."""
        if step is None:
            progress = checkpoints.load_latest(folder, self.engine)
        else:
            progress = checkpoints.load_checkpoint(folder, self.engine, step)
        self._go_on_from(progress.step, progress.loss_scale)
        return progress

    def _build_engine(self) -> Engine:
        setup = self.setup
        with self.world.own_random_state():
            return build_engine(
                setup.spec, setup.config, self.world, len(self.tokenizer), setup.marker_token_ids, passes_of(setup)
            )

    def _bias_balancer(self) -> BiasBalancer | None:
        rate = self.config.objective.router_bias_update_rate
        if rate and self.config.trains:
            return BiasBalancer(self.engine.scorer, rate)
        return None

    def _add_noise(self) -> None:
        alpha = self.config.training.neftune_noise_alpha
        if alpha and not self.setup.objective.dropout:
            text = "neftune_noise_alpha is ignored: this objective compares passes, so it takes no noise."
            notice("settings_unused", text, settings=["neftune_noise_alpha"])
        elif alpha:
            over_ranks = self.engine.context.sum if self.engine.context else None
            add_embedding_noise(self.engine.scorer, alpha, over_ranks)

    def _may_compare_with_its_adapter(self) -> bool:
        if not self.config.adapter.lora_r or self.config.layout.deepspeed:
            return False
        frozen = self.setup.objective.frozen
        if frozen is not None:
            return frozen.model is None and frozen.url is None
        return self._rows.given.objective.objective is None  # a later call's rows may be pairs

    def _add_frozen(self, model: FrozenModel) -> None:
        model.attach(self._start)
        self._frozen[model.spec.role] = model

    def _call(self, step: StepBatch, objective: Objective, totals: Totals | None = None) -> LossCall:
        if totals is None:
            totals = objective.totals(step, self)
        return LossCall(step, objective, objective.prepare(step, self, totals), objective.head(step, self))

    def _learning_rate(self, objective: Objective) -> float:
        """Return the next step's, for a call that gives none."""
        training = self.config.training
        is_default = self._rows.given.training.learning_rate is None and not self.config.model.from_scratch
        if is_default and objective.compares:
            training = replace(training, learning_rate=objective.learning_rates[bool(self.config.adapter.lora_r)])
        if not training.max_steps:
            return float(training.learning_rate or 0)
        if self.steps == training.max_steps:
            text = f"The schedule ended with max_steps, at step {training.max_steps:,}."
            notice("schedule_ended", text, settings=["max_steps"])
        return learning_rate_schedule(training, training.max_steps)(self.steps + 1)

    def _update(self, learning_rate: float, gradient_factor: float) -> None:
        try:
            self.engine.update(learning_rate, gradient_factor)
        except RuntimeError as error:  # unfused optimizers refuse a step size past fp32's range
            if "without overflow" not in str(error):
                raise
            raise RunError(f"Step {self.steps + 1}'s update is not finite.", remedy="Lower `learning_rate`.") from None
        if self._balancer:
            self._balancer.update()
        self.steps += 1
        self._start.is_current = False

    def _go_on_from(self, steps: int, loss_scale: LossScale) -> None:
        self.steps = steps
        self._gradients.loss_scale = loss_scale
        self._start.is_current = False
