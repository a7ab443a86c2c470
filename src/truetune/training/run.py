"""A run with its model loaded: the Trainer, the source of its steps, and the sets that it is evaluated on."""

import gc
from pathlib import Path
from typing import Any

from truetune import console
from truetune.config.resolved import resolve
from truetune.core.step import StepSource
from truetune.distributed.world import World
from truetune.model.checkpointing import CheckpointConfig
from truetune.model.quantization import base_bits
from truetune.objectives.grpo import GRPO
from truetune.rl.rollouts.evaluation import evaluate_rewards
from truetune.rl.rollouts.wiring import episode_runner, rollout_steps
from truetune.runs.setup import RunSetup
from truetune.training.evaluation import evaluate
from truetune.training.own_answers import OwnAnswers
from truetune.training.scoring.reference import Reference
from truetune.training.scoring.teacher import TeacherValues
from truetune.training.sources import DatasetSteps, training_steps
from truetune.training.trainer import Trainer


class Run:
    def __init__(self, setup: RunSetup, world: World, stored: Path | None = None) -> None:
        """`stored` is the folder of an earlier start, whose reference log-probs still hold."""
        self.setup, self.world = setup, world
        plan, data, settings = setup.plan, setup.data, setup.settings
        held_out = {"eval": data.eval if data.eval is not None or plan.total_steps else data.train, "test": data.test}
        if data.named_eval:  # their sums make up the whole set's, so nothing is computed twice
            held_out |= {"eval": None} | {
                f"eval_{name}" if name else "eval": part for name, part in data.named_eval.items()
            }
        self.held_out = {
            name: DatasetSteps(name, examples, setup.eval_plan(len(examples)))
            for name, examples in held_out.items()
            if examples
        }
        dataset, reference = training_steps(setup, world.is_main), Reference(setup, world)
        if setup.objective.compares:
            steps = dataset.distinct_steps()
            # Before its first update a model is its own reference, so a step that comes only then needs no pass.
            reference.want(steps[not settings.ref_model and len(steps) == plan.total_steps :], plan.reach)
            for source in self.held_out.values():
                reference.want(source.distinct_steps(), len(source.examples))
        if stored is not None:
            reference.load(stored)
        if not settings.trains and not settings.ref_model:
            reference.assume_none()
        if settings.ref_model and reference.missing():  # it is gone before the trained model loads
            console.say(f"Scoring the data with the reference model {settings.ref_model}.")
            reference.compute(reference.load_frozen())
            gc.collect()
        teacher = None
        if wanted := setup.teacher():
            teacher = TeacherValues(wanted, setup, world)
            if wanted.stored_width and settings.trains:
                steps = [step for source in (dataset, *self.held_out.values()) for step in source.distinct_steps()]
                teacher.store(steps, Path(str(settings.output_dir)))
            else:
                teacher.load()
        self.trainer = Trainer.of(setup, world, reference, teacher)
        self.source: StepSource = dataset
        if settings.lmbda and isinstance(dataset, DatasetSteps):
            self.source = OwnAnswers(dataset, self.trainer)
        self.episodes = episode_runner(self.trainer, setup.task) if setup.task else None
        if self.episodes and isinstance(setup.objective, GRPO) and settings.trains:
            self.source = rollout_steps(self.trainer, self.episodes, setup.objective)

    def evaluate(self, name: str = "eval") -> dict[str, float]:
        sets: list[Any] = [each for each in self.held_out.values() if each.name.startswith(name)]
        if self.setup.settings.lmbda:  # held-out prompts with no answers get the student's
            sets = [each if each.examples[0].target_count else OwnAnswers(each, self.trainer) for each in sets]
        losses = {} if isinstance(self.setup.objective, GRPO) else evaluate(self.trainer, name, sets)
        return losses | (evaluate_rewards(self.trainer, self.episodes) if self.episodes and name == "eval" else {})

    @property
    def evaluates(self) -> bool:
        return any(name.startswith("eval") for name in self.held_out)

    def close(self) -> None:
        if self.episodes:
            self.episodes.backend.close()

    def summary(self) -> list[tuple[str, str]]:
        setup, settings, scorer = self.setup, self.setup.settings, self.trainer.engine.scorer
        trained, total = self.trainer.engine.parameter_counts
        method = (
            f"LoRA rank {settings.lora_r}" if settings.lora_r else f"{'chosen' if settings.freezes else 'all'} weights"
        )
        method += f", {bits}-bit base" if (bits := base_bits(setup.spec.config, settings)) else ""
        layout = f"{'packed' if scorer.packing.packed else 'padded'}, {settings.micro_batch_tokens:,} tokens a pass"
        layers = getattr(setup.spec.text_config, "num_hidden_layers", 0)
        layout = ", ".join([layout, *resolve(CheckpointConfig, settings).describe(layers)])
        steps = f"{setup.plan.total_steps:,} of {settings.step_size}; {settings.optim}, "
        steps += f"{settings.lr_scheduler_type} from {settings.learning_rate:g} after {settings.warmup_steps} warm-up"
        lines = [
            ("model", f"{settings.model}{' (new weights)' if settings.from_scratch else ''}"),
            ("parameters", f"{trained:,} trained of {total:,} ({method})" if settings.trains else f"{total:,}"),
            ("objective", f"your own loss, {setup.loss.identity}" if setup.loss else setup.data.objective),
            *setup.data.summary.lines(),
            *(setup.task.lines() if setup.task else ()),
            ("evaluation", f"{len(setup.data.eval):,} held-out examples" if setup.data.eval else ""),
            ("steps", steps if settings.trains else ""),
            ("device", self.world.describe()),
            ("precision", str(settings.precision)),
            ("layout", layout),
            ("fast paths", ", ".join(scorer.plan.fast_paths)),
        ]
        return [line for line in lines if line[1]]
