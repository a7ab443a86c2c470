"""A job with its model loaded and its reference known: ready for steps and evaluations."""

import gc
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from truetune import console
from truetune.data.tokenizers.loading import load_tokenizer
from truetune.distributed.engines.build import build_engine
from truetune.distributed.engines.engine import Engine
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.kernels.cuda import allow_tf32
from truetune.model.source import resolve_source
from truetune.planning.memory import fit_to_device
from truetune.runs.folder import RunFolder
from truetune.runs.lineage import QUANTIZATION, as_trained
from truetune.runs.setup import RunSetup
from truetune.settings import Settings
from truetune.settings.groups.layout import LayoutSettings
from truetune.training.evaluation import evaluate
from truetune.training.reference import References
from truetune.training.steps import Split, Stepper


def on_device(job: RunSetup, world: World) -> RunSetup:
    """Settle the settings that depend on the machine."""
    return replace(job, settings=fit_to_device(job, world))


class Trainee:
    def __init__(self, job: RunSetup, world: World, stored: Path | None = None) -> None:
        """`stored` is the folder of an earlier start, whose reference log-probs still hold."""
        self.job, self.world = job, world
        plan, data = job.plan, job.data
        self.train = Split.of("train", data.train, job, plan.reach)
        held_out = {"eval": data.eval if data.eval is not None or plan.total_steps else data.train, "test": data.test}
        self.held_out = {
            name: Split.of(name, examples, job, len(examples)) for name, examples in held_out.items() if examples
        }
        self.references = References()
        if job.objective.needs_reference:
            untouched = stored is None or not RunFolder(stored).checkpoint_steps()
            self.references.want(self.train, plan.groups(), own_first_step=untouched and not job.settings.ref_model)
            for split in self.held_out.values():
                self.references.want(split, job.eval_plan(len(split.examples)).groups())
        if stored is not None:
            self.references.load(stored)
        if not job.settings.trains and not job.settings.ref_model:
            self.references.assume_none()
        on_gpu = world.device.type == "cuda"
        if on_gpu:  # until the start-up check is done, since it holds fp32 to fp32's tolerance
            allow_tf32(False)
        if job.settings.ref_model and self.references.missing():
            self._consult(job.settings.ref_model)
        self.engine: Engine = build_engine(job.source, job.settings, world, len(job.tokenizer), data.marker_token_ids)
        self.stepper = Stepper(self.engine, job)
        if on_gpu:
            allow_tf32(job.settings.precision != "fp32" if job.settings.tf32 is None else job.settings.tf32)

    def complete_references(self, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Call this while the model is still as it started."""
        self.references.compute(self.stepper, should_stop)

    def evaluate(self, name: str = "eval") -> dict[str, float]:
        split = self.held_out[name]
        return evaluate(self.stepper, split, self.job.eval_plan(len(split.examples)), name)

    def summary(self) -> list[tuple[str, str]]:
        job, settings, scorer = self.job, self.job.settings, self.engine.scorer
        trained, total = self.engine.parameter_counts
        method = f"LoRA rank {settings.lora_r}" if settings.lora_r else "all weights"
        method += f", {4 if settings.load_in_4bit else 8}-bit base" if settings.quantized else ""
        layout = f"{'packed' if scorer.packing.packed else 'padded'}, {settings.micro_batch_tokens:,} tokens a pass"
        layout += ", activation checkpointing" if scorer.base.is_gradient_checkpointing else ""
        steps = f"{job.plan.total_steps:,} of {settings.batch_size} examples; {settings.optim}, "
        steps += f"{settings.lr_scheduler_type} from {settings.learning_rate:g} after {settings.warmup_steps} warm-up"
        lines = [
            ("model", f"{settings.model}{' (new weights)' if settings.from_scratch else ''}"),
            ("parameters", f"{trained:,} trained of {total:,} ({method})" if settings.trains else f"{total:,}"),
            ("objective", job.data.objective),
            *job.data.summary.lines(),
            ("evaluation", f"{len(job.data.eval):,} held-out examples" if job.data.eval else ""),
            ("steps", steps if settings.trains else ""),
            ("device", self.world.describe()),
            ("precision", str(settings.precision)),
            ("layout", layout),
            ("fast paths", ", ".join(scorer.fast_paths)),
        ]
        return [line for line in lines if line[1]]

    def _consult(self, ref_model: str) -> None:
        """Score with another model, and let go of it before the trained one loads."""
        settings = as_trained(_for_reference(self.job.settings, ref_model))
        source = resolve_source(settings)
        _check_same_vocabulary(self.job, settings, source.tokenizer_source)
        console.say(f"Scoring the data with the reference model {ref_model}.")
        engine = build_engine(source, settings, self.world, len(self.job.tokenizer))
        self.references.compute(Stepper(engine, self.job))
        del engine
        gc.collect()


def _for_reference(settings: Settings, ref_model: str) -> Settings:
    kept = ("objective", "precision", "seed", "trust_remote_code", "max_length", "batch_size")
    values = {name: getattr(settings, name) for name in (*kept, *QUANTIZATION, *vars(LayoutSettings()))}
    values |= {"compile": False, "gradient_checkpointing": False}
    return Settings(model=ref_model, num_train_epochs=0, **values)


def _check_same_vocabulary(job: RunSetup, settings: Settings, tokenizer_source: str | None) -> None:
    ours = job.tokenizer.get_vocab()
    for token, index in load_tokenizer(settings, tokenizer_source).get_vocab().items():
        if ours.get(token) != index:
            raise InputError(
                f"ref_model: {settings.model} has another vocabulary than {job.settings.model} "
                f"(its token {index} is {token!r}), so their log-probs cannot be compared."
            )
