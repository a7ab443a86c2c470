"""The Trainer: a model, its optimizer, and the few operations that every kind of training is made of."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from truetune import console
from truetune.config import Settings
from truetune.core.step import StepBatch
from truetune.distributed.engines.build import build_engine
from truetune.distributed.world import World
from truetune.errors import InputError, RunError
from truetune.kernels.cuda import allow_tf32
from truetune.model.experts.bias import BiasBalancer
from truetune.model.neftune import add_embedding_noise
from truetune.objectives import Objective
from truetune.objectives.custom import CustomLoss, LossFunction
from truetune.optim.loss_scaling import LossScale
from truetune.runs.saving import save_result
from truetune.runs.setup import RunSetup
from truetune.training.sampling import PolicySampler
from truetune.training.scoring.micro_batches import MicroBatcher
from truetune.training.scoring.passes import LossCall, PassRunner, fits_in_memory
from truetune.training.scoring.reference import Reference
from truetune.training.scoring.teacher import TeacherValues, check_logits_known
from truetune.training.standalone import RowSteps, open_standalone

_ROWS_NAMED = 16


class Trainer:
    """Takes the settings of `truetune.train`, and needs no data.

    Under `torchrun`, every rank makes each call. Rows that are the same on all ranks are divided among them; rows that
    differ are each rank's own share.
    """

    def __init__(self, file: str | Path | Settings | None = None, /, **settings: Any) -> None:
        with console.quiet_libraries(), console.recorded_notices():
            setup, world, self._rows = open_standalone(file, settings)
            self._start(setup, world, Reference(setup, world))
            self.reference.remember_start(self.engine)

    @classmethod
    def of(cls, setup: RunSetup, world: World, reference: Reference, teacher: TeacherValues | None = None) -> Self:
        """For a run that is set up already."""
        trainer = cls.__new__(cls)
        trainer._rows = RowSteps(setup.settings, setup.tokenizer, world, setup.vocabulary)
        trainer._start(setup, world, reference)
        trainer._teacher = teacher
        if setup.objective.compares:
            reference.remember_start(trainer.engine)
        return trainer

    def _start(self, setup: RunSetup, world: World, reference: Reference) -> None:
        self.setup, self.settings, self.tokenizer, self.world = setup, setup.settings, setup.tokenizer, world
        on_gpu = world.device.type == "cuda"
        if on_gpu:  # until the start-up check is done, since it holds fp32 to fp32's tolerance
            allow_tf32(False)
        with world.own_random_state():
            self.engine = build_engine(
                setup.spec, self.settings, world, len(self.tokenizer), setup.data.marker_token_ids
            )
        if on_gpu:
            allow_tf32(self.settings.precision != "fp32" if self.settings.tf32 is None else self.settings.tf32)
        self.passes = PassRunner(self.engine, MicroBatcher(self.engine, setup))
        self.reference, self.loss_scale = reference, LossScale()
        self._teacher: TeacherValues | None = None
        rate = self.settings.router_bias_update_rate if self.settings.trains else 0
        self._balancer = BiasBalancer(self.engine.scorer, rate) if rate else None
        self.sampler = PolicySampler(setup, self.engine)
        if self.settings.neftune_noise_alpha and not setup.objective.dropout:
            console.notice("neftune_noise_alpha is ignored: this objective compares passes, so it takes no noise.")
        elif self.settings.neftune_noise_alpha:
            over_ranks = self.engine.context.sum if self.engine.context else None
            add_embedding_noise(self.engine.scorer, self.settings.neftune_noise_alpha, over_ranks)
        self.steps = 0  # updates made
        self._calls: list[LossCall] = []  # since the last one
        self._discarded = False  # their gradients

    @property
    def model(self) -> Any:
        """The transformers model that is training, or the peft model around it."""
        return self.engine.scorer.eval().model

    def forward_backward(self, rows: Any, loss: LossFunction | Objective | None = None) -> dict[str, float]:
        """Add the rows' gradients to those since the last step. Returns their mean loss, and the objective's metrics.

        `loss(log_probs, inputs)` gets the trained tokens of whole examples, and returns a sum.
        """
        step, objective = self._rows.step(rows)
        if not step.trees:
            console.notice("forward_backward was given no rows.")
        if loss is not None:
            objective = loss if isinstance(loss, Objective) else CustomLoss(function=loss)
        call = self._accumulate(step, objective, last=False)
        return {name: total / max(call.count, 1) for name, total in self.passes.totals([call]).items()}

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Divide the gradients by the count of all the calls since the last step, clip them, and update the weights."""
        if not self._calls:
            raise InputError("optim_step has no gradients to use. Call forward_backward first.")
        if learning_rate is None:
            learning_rate = self._rows.learning_rate(self.settings, self._calls[0].objective, self.steps + 1)
        if not 0 <= learning_rate < math.inf:
            raise InputError(f"learning_rate must be 0 or more; got {learning_rate}.")
        try:
            if self._discarded:
                self._backward(0, last=True)
            metrics, factor = self._finite_gradients()
            trees = [tree for call in self._calls for tree in call.step.trees]
        finally:
            self._calls = []
        limit = self.settings.max_grad_norm
        clip = min(1.0, limit / (metrics["grad_norm"] + 1e-6)) if limit else 1.0
        try:
            self.engine.update(float(learning_rate), clip * factor)
        except RuntimeError as error:  # unfused optimizers refuse a step size past fp32's range
            if "without overflow" not in str(error):
                raise
            raise RunError(f"Step {self.steps + 1}'s update is not finite. Lower learning_rate.") from None
        if self._balancer:
            self._balancer.update()
        self.steps += 1
        sizes = {"tokens": sum(tree.size for tree in trees), "trained_tokens": sum(tree.target_count for tree in trees)}
        return metrics | {"learning_rate": learning_rate} | sizes

    def train_step(self, step: StepBatch, objective: Objective, learning_rate: float) -> dict[str, float]:
        """`forward_backward` and `optim_step` as one, with no wait for the device between them."""
        if not step.trees:  # rollouts with nothing to teach. Momentum and weight decay must not move the model either.
            self.steps += 1
            return {"loss": 0.0, "grad_norm": 0.0, "learning_rate": learning_rate, "tokens": 0, "trained_tokens": 0}
        self._accumulate(step, objective, last=True)
        return self.optim_step(learning_rate)

    def log_probs(self, rows: Any) -> list[Tensor]:
        """For each row, the log-probs of its trained tokens. A pair's chosen answer comes first."""
        step, _ = self._rows.step(rows)
        return self._rows.own(step, self.passes.token_values(step))

    def sample(self, prompts: Any, **sampling: Any) -> list[dict[str, Any]]:
        """A dict for each completion, in order. A prompt is a string, a list of messages or of token ids, or a row.

        Takes `num_generations`, `max_completion_length`, `temperature`, `top_p`, `top_k` and `seed`.
        """
        return self.sampler.sample_given(prompts, self.steps + 1, sampling)

    def save(self, folder: str | Path) -> Path:
        """Write a folder that `from_pretrained` loads. Training can go on afterwards."""
        folder = Path(folder).expanduser()
        if folder.is_dir() and folder.resolve() == Path(self.setup.spec.base).resolve():
            raise InputError(f"{folder} holds the model that training started from. Save to another folder.")
        with console.quiet_libraries():
            save_result(self.setup, self.engine, folder, self._rows.stop_token_ids)
        self.world.barrier()
        return folder

    def measure(self, step: StepBatch, objective: Objective) -> tuple[dict[str, float], int]:
        """The sums of the loss and the metrics, with no gradients, and their denominator."""
        call = LossCall(step, objective, objective.prepare(step, self))
        return self.passes.measure(call), call.count

    def sequence_log_probs(self, step: StepBatch) -> Tensor:
        return self.passes.sequence_log_probs(step)

    def reference_log_probs(self, step: StepBatch) -> Tensor | None:
        if (stored := self.reference.stored(step)) is not None:
            return stored
        if not self.steps and not self.settings.ref_model:
            return None
        with self.reference_model() as passes:
            return passes.sequence_log_probs(step)

    def teacher_values(self, step: StepBatch) -> tuple[Any, dict[int, Tensor]]:
        check_logits_known(self.engine.scorer, str(self.settings.model))
        if self._teacher is None:
            teacher = self.setup.teacher()
            assert teacher is not None
            self._teacher = TeacherValues(teacher, self.setup, self.world)
        places = [place for micro in self.passes.micro_batches(step) for place in micro.batch.examples]
        return self._teacher.teacher.head, self._teacher(step, places)

    @contextmanager
    def reference_model(self) -> Iterator[PassRunner]:
        """`ref_model`, or the model as it started."""
        with self.reference.model(self.passes) as passes:
            yield passes

    def _accumulate(self, step: StepBatch, objective: Objective, last: bool) -> LossCall:
        call = LossCall(step, objective, objective.prepare(step, self), gradients=None if last else {})
        self._calls.append(call)
        try:
            self._backward(0 if self._discarded else len(self._calls) - 1, last)
        except BaseException:  # half of a call's gradients must not reach the next update
            self._calls.pop()
            self._discarded = True
            self.engine.discard_gradients()
            raise
        call.over = not last
        return call

    @property
    def _weight(self) -> float:
        """What the gradients carry. The first call's count stands in for the step's, which is not known yet."""
        return (self.loss_scale.value if self.settings.precision == "fp16" else 1.0) / max(self._calls[0].count, 1)

    def _backward(self, at: int, last: bool) -> None:
        """Compute the calls from `at` on. If memory runs out, start again from the first, in smaller pieces."""
        if self._discarded and self.settings.deepspeed:
            raise RunError("A pass failed, and DeepSpeed cannot take back its gradients. Make a new Trainer.")
        self._discarded = False
        while at < len(self._calls):
            call, ends = self._calls[at], last and at == len(self._calls) - 1
            with self.world.own_random_state(), torch.enable_grad():
                # For what keyed dropout does not reach. Ranks that share examples must draw alike.
                torch.manual_seed((hash((self.settings.seed, self.steps + 1, self.world.data_rank)) + at) % 2**63)
                fits = fits_in_memory(partial(self.passes.backward, call, self.steps + 1, self._weight, ends))
            at = at + 1 if fits else 0
            if not fits:
                self.engine.discard_gradients()
                self.passes.micro_batches.use_less_memory(call.step)

    def _finite_gradients(self) -> tuple[dict[str, float], float]:
        """The step's metrics, and the factor that makes its gradients means. An fp16 overflow repeats the step."""
        count, scaled = max(sum(call.count for call in self._calls), 1), self.settings.precision == "fp16"
        while True:
            self.engine.exchange_gradients()
            if self._balancer:
                self._balancer.take_loads()
            norm = self.engine.gradient_norm()
            factor = max(self._calls[0].count, 1) / count / (self.loss_scale.value if scaled else 1.0)
            metrics = {name: total / count for name, total in self.passes.totals(self._calls).items()}
            metrics["grad_norm"] = float(norm) * factor
            if math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"]):
                if scaled:
                    self.loss_scale.succeeded()
                return metrics, factor
            self.engine.discard_gradients()
            if not scaled or self.loss_scale.value <= 1 or not math.isfinite(metrics["loss"]):
                raise RunError(self._not_finite(metrics))
            self.loss_scale.overflowed()
            self._backward(0, last=True)

    def _not_finite(self, metrics: dict[str, float]) -> str:
        places = [(call.step, index) for call in self._calls for index in sorted(call.step.indices)]
        rows = [step.examples.origin(index) for step, index in places[:_ROWS_NAMED]]
        more = f" and {len(places) - len(rows)} more" if len(places) > len(rows) else ""
        return (
            f"Step {self.steps + 1} is not finite: loss {metrics['loss']:.4g}, "
            f"gradient norm {metrics['grad_norm']:.4g}. "
            f"No update was made, and the last checkpoint stands. The step's rows: {'; '.join(rows)}{more}. "
            "A lower learning_rate, or a wider precision, usually helps."
        )
