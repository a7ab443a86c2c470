"""A reference or a teacher. It gives stored values where it has them, and loads its weights only for the rest."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

import torch
from torch import Tensor

from truetune import console
from truetune.config import AdapterSettings, LayoutSettings, RunConfig
from truetune.core.head import Head
from truetune.core.step import StepBatch
from truetune.core.tree import BRANCHES
from truetune.distributed import expert_parallel
from truetune.distributed.engines.build import build_engine
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.model.loading import rounds_inputs, skeleton
from truetune.model.saved_spec import QUANTIZATION_SETTINGS, Quantization
from truetune.model.spec import ModelSpec
from truetune.model.weights import fingerprints
from truetune.model.wrappers import local
from truetune.notices import notice
from truetune.objectives.divergence import TopKTeacher
from truetune.objectives.interfaces import FrozenSpec
from truetune.planning.passes import passes_of
from truetune.runs.setup import ModelSetup
from truetune.training.frozen.served import ServedTeacher
from truetune.training.frozen.store import ValueStore
from truetune.training.micro_batches import MicroBatcher
from truetune.training.passes import PassRunner

_SECONDS_BETWEEN_WRITES = 60
_NO_TRAINING = {
    "num_train_epochs": 0,
    "compile": False,
    "gradient_checkpointing": False,
    "offload_checkpoints": None,
    "checkpointed_layers": None,
}
_AS_IN_THE_RUN = (
    *("precision", "seed", "trust_remote_code", "max_length", "batch_size"),
    *QUANTIZATION_SETTINGS,
    *(field.name for field in fields(LayoutSettings)),
)


class ModelAtStart:
    """An adapter is small, so its first values can be kept. Then the model stands in for its own reference."""

    def __init__(self, passes: PassRunner, keeps_adapter: bool) -> None:
        self.passes = passes
        self.is_current = True  # no weight has changed yet
        self._adapter: list[Tensor] | None = None
        if keeps_adapter:
            self._adapter = [weight.to("cpu", copy=True) for weight in self._trained_weights()]

    @property
    def can_be_restored(self) -> bool:
        return self._adapter is not None

    @contextmanager
    def restored(self) -> Iterator[PassRunner]:
        """Give the adapter its first values for the length of the block."""
        assert self._adapter is not None
        weights = self._trained_weights()
        trained = [weight.clone() for weight in weights]
        try:
            _copy(weights, self._adapter)
            yield self.passes
        finally:
            _copy(weights, trained)

    def _trained_weights(self) -> list[Tensor]:
        return [local(shard.parameter) for shard in self.passes.engine.trained]


class FrozenModel:
    """Every rank makes each call."""

    def __init__(self, spec: FrozenSpec, setup: ModelSetup, world: World) -> None:
        self.spec = spec
        self.seconds = 0.0  # that `score_ahead` has taken
        self.head: Head | None = None
        self._setup = setup
        self._world = world
        self._store = ValueStore(world)
        self._start: ModelAtStart | None = None
        self._loaded: PassRunner | None = None
        self._named = setup.check_frozen(spec) if spec.model else None
        if spec.head and self._named:
            self.head = spec.head(min(setup.vocabulary, self._named.vocabulary))
        self.served: ServedTeacher | None = None
        if spec.head and spec.url:
            self.head = spec.head(setup.vocabulary)
            assert isinstance(self.head, TopKTeacher)
            self.served = ServedTeacher(spec.url, self.head, setup.tokenizer, setup.longest_example())

    def attach(self, start: ModelAtStart) -> None:
        """Meet the trained model, once that has loaded."""
        self._start = start
        if self.head:
            _check_logits_known(start.passes, self._setup.config.model.name)

    def keep_in(self, run_folder: Path, data_fingerprint: str, steps: Sequence[StepBatch], resuming: bool) -> None:
        """Store the values in a run's folder, and use those that an earlier start left there."""
        self._store = ValueStore(self._world, run_folder / self.spec.role, self._origin(data_fingerprint))
        if resuming or self._named:
            self._store.open(steps, resuming)
        else:  # only the check of a resumed run shows that its model is the one that gave them
            self._store.clear()

    def score_ahead(self, steps: Sequence[StepBatch], should_stop: Callable[[], bool] = lambda: False) -> None:
        """Store the values of those steps that are not stored yet. They are grouped as in training, for its bits."""
        missing = [step for step in steps if not self._store.holds(step)]
        if not missing:
            return
        if self._named:
            console.say(f"Scoring the data with the {self.spec.role} model {self.spec.model}.")
            self.load()
        began = time.perf_counter()
        written_at = began
        with console.progress(f"{self.spec.role} log-probs", sum(len(step.indices) for step in missing)) as advance:
            for step in missing:
                self._store.add(step, self._to_store(replace(step)))  # a copy, so that its trees are not kept
                advance(len(step.indices))
                if should_stop():
                    break
                if self._world.any(time.perf_counter() - written_at > _SECONDS_BETWEEN_WRITES):
                    self._store.flush()
                    written_at = time.perf_counter()
        self._store.flush()
        self.seconds += time.perf_counter() - began

    def sequence_log_probs(self, step: StepBatch) -> Tensor | None:
        """Return `[examples, branches]` on the host, or None while the trained model is still its own reference."""
        if self._store.holds(step):
            return torch.cat([self._store.get(step, place) for place in range(len(step.indices))])
        if not self._named and not self._setup.config.trains:  # an evaluation that has no reference
            return torch.zeros(len(step.indices), BRANCHES)
        if not self._named and self._trained.is_current:
            return None
        with self._live() as passes:
            return passes.sequence_log_probs(step)

    def own_values(self, step: StepBatch) -> dict[int, Tensor]:
        """Return what `head` gives for the examples that this rank computes, by their places in the step."""
        if self.served:
            return self.served.values(step, self._own_places(step))
        if self._store.holds(step):
            return {place: self._store.get(step, place) for place in self._own_places(step)}
        with self._live() as passes:
            return passes.own_values(step, self.head)

    def prefetch(self, step: StepBatch) -> None:
        """Have a server score a step while the one before it trains. Another thread may call this."""
        if self.served:
            self.served.ask(step, self._own_places(step))

    def token_values(self, step: StepBatch, head: Head | None) -> list[Tensor]:
        """Return each example's targets' log-probs, or what `head` gives for them, on the host."""
        with self._live() as passes:
            return passes.token_values(step, head)

    def load(self) -> PassRunner:
        """Load the weights, in the run's layout."""
        if self._loaded is None:
            model, config = self._to_load()
            if self.spec.quantization == "same":
                model = replace(model, has_exact_inputs=not rounds_inputs(self._setup.spec, self._setup.config))
            passes = replace(passes_of(self._setup), dropout=False)
            with console.quiet_libraries(), self._world.own_random_state():
                engine = build_engine(model, config, self._world, len(self._setup.tokenizer), passes=passes)
            self._loaded = PassRunner(engine, MicroBatcher(engine, self._setup))
            if self.head:
                _check_logits_known(self._loaded, str(self.spec.model))
        return self._loaded

    def unload(self) -> None:
        if self._loaded is not None:
            self._loaded = None
            gc.collect()

    @property
    def _trained(self) -> ModelAtStart:
        assert self._start is not None, "the trained model has not loaded yet"
        return self._start

    def _own_places(self, step: StepBatch) -> list[int]:
        return [place for micro in self._trained.passes.micro_batches(step) for place in micro.batch.examples]

    @contextmanager
    def _live(self) -> Iterator[PassRunner]:
        if self._named:
            yield self.load()
        elif self._trained.can_be_restored:
            with self._trained.restored() as passes:
                yield passes
        else:
            if self._loaded is None:
                text = "A frozen copy is loaded as the reference model. With LoRA, and no ref_model, none is."
                notice("reference_copy", text, settings=["lora_r"])
            yield self.load()

    def _to_store(self, step: StepBatch) -> Sequence[Tensor]:
        if self._named:
            passes = self.load()
        else:
            assert self._trained.is_current, "the model is no longer as it started"
            passes = self._trained.passes
        if self.head:
            return passes.token_values(step, self.head)
        return passes.sequence_log_probs(step).split(1)

    def _to_load(self) -> tuple[ModelSpec, RunConfig]:
        setup = self._setup
        if not self._named:
            quantization = {name: setup.config.value(name) for name in QUANTIZATION_SETTINGS}
            config = replace(setup.config, adapter=AdapterSettings(**quantization))
            return replace(setup.spec, loaded=None), config.updated(max_steps=None, **_NO_TRAINING)
        values = {name: setup.config.value(name) for name in _AS_IN_THE_RUN} | _NO_TRAINING
        if self.spec.quantization != "same":
            values["load_in_4bit"] = self.spec.quantization == "4bit"
            values["load_in_8bit"] = self.spec.quantization == "8bit"
        config = RunConfig.of(model=self.spec.model, **values)
        model = self._named.spec
        if config.adapter.quantized:
            model = replace(model, quantization=Quantization.of(config.adapter))
        elif self.spec.quantization == "same" and setup.spec.qat:  # or the rounding would pass for what was learned
            model = replace(model, quantization=None, qat=setup.spec.qat)
            config = config.updated(qat=setup.spec.qat)
        elif model.quantization:  # it is loaded as it was trained
            config = config.updated(**model.quantization.to_settings())
            text = f"Taken from the run in {model.name}: {model.quantization.setting}."
            notice("inherited", text, settings=[self.spec.setting])
        experts = config.layout.expert_parallel_size
        if experts > 1 and expert_parallel.why_not(skeleton(model), experts):
            config = config.updated(expert_parallel_size=1)  # a dense model, say; FSDP2 still shards it
        return replace(model, images=setup.spec.images), config

    def _origin(self, data_fingerprint: str) -> str:
        """Digest all that the values follow from. A named model's are written before the folder holds a run."""
        config = self._setup.config
        weights = fingerprints.digest(self._named.spec) if self._named else None
        quantization: object = self.spec.quantization
        if quantization == "same":
            quantization = [config.value(name) for name in QUANTIZATION_SETTINGS]
        rounding = [quantization, config.training.precision, config.adapter.bnb_4bit_quant_type]
        if self._setup.spec.qat:
            rounding.append(self._setup.spec.qat)
        return fingerprints.digest_of([weights, rounding, repr(self.head), data_fingerprint])


def _check_logits_known(passes: PassRunner, name: str) -> None:
    """Distributions are formed from the last layer's output, so what the model does to that must be known."""
    if passes.engine.scorer.plan.transform is None:
        raise InputError(
            f"{name} cannot take part in distillation: it changes its logits in a way that cannot be repeated a chunk "
            "at a time. Let the teacher write answers with `truetune generate`, and train on those by SFT."
        )


def _copy(weights: list[Tensor], values: list[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)
