"""What a run would take, from the model's config and the data alone, and what to change if it does not fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from truetune.config import RunConfig
from truetune.config.groups.layout import CHECKPOINTING
from truetune.config.groups.training import Precision
from truetune.distributed.device_memory import device_bytes, device_capacity
from truetune.distributed.engines.screening import remembered_rejections
from truetune.distributed.rules import check_layout, fewest_processes, group_size, process_count, why_refused
from truetune.distributed.world import choose_device
from truetune.model.precision import choose_precision, why_not_fp16
from truetune.model.quantization import stored_method
from truetune.notices import Notice
from truetune.planning.estimate import PATHS_THAT_SAVE_MEMORY, Estimator
from truetune.planning.forecast import Forecast, make_forecast
from truetune.planning.hardware import Speed, gibibytes, gpu_bytes, gpu_has_bf16, gpu_speed, speed_of
from truetune.planning.memory import HEADROOM, fastest_that_fits, fitted_to_fast_paths, savings_in_words
from truetune.planning.passes import passes_of
from truetune.runs.setup import RunSetup, open_run
from truetune.settings import Settings

_MOST_DEVICES = 1024
_AUTOMATIC = ("micro_batch_tokens", *CHECKPOINTING)

Change = dict[str, int | bool | str]  # new values of settings


@dataclass(frozen=True)
class Plan:
    """What a run would take on each of its devices.

    Attributes:
        parts: Bytes by part, such as "weights" and "activations".
        available: The bytes of a device that are free now.
        capacity: The bytes of a device when nothing else runs on it.
        device: The devices, in words.
        steps: The run's optimizer steps.
        tokens: About how many tokens the whole run reads.
        parameters: The model's weights.
        trained_parameters: Those that are trained, an adapter's included.
        config: The settings, with the automatic ones filled in.
        data: What the data holds, as labelled lines.
        changes: If the run does not fit, the simplest change of each kind that does. `advice` has them as text.
        savings: The ways in which the run would save activation memory, in words.
        forecast: On GPUs, an estimate of the time, the traffic, and what checkpoints and failures cost.

    Examples:
        >>> plan = truetune.plan(model="Qwen/Qwen3-8B", data="chats.jsonl", gpu="24gb")
        >>> plan.fits
        False
        >>> for change in plan.advice:
        ...     print(change)
    """

    parts: dict[str, int]
    available: int
    capacity: int
    device: str
    steps: int
    tokens: int
    parameters: int
    trained_parameters: int
    config: RunConfig = field(repr=False)
    data: list[tuple[str, str]] = field(repr=False)
    changes: list[Notice] = field(default_factory=list)
    savings: list[str] = field(default_factory=list)
    forecast: Forecast | None = None

    @property
    def settings(self) -> Settings:
        """`config` in the flat, public form."""
        return Settings.from_config(self.config)

    @property
    def advice(self) -> list[str]:
        """A line for each of `changes`."""
        return [str(change) for change in self.changes]

    @property
    def peak(self) -> int:
        """The most bytes that a device holds at once."""
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        """Whether the peak is within what is free now."""
        return self.peak <= self.available

    def lines(self) -> list[tuple[str, str]]:
        """Return the plan as the labelled lines that `truetune plan` prints."""
        config = self.config
        passes = f"{config.layout.micro_batch_tokens:,} tokens a pass, {config.training.precision}"
        if config.layout.fsdp_shard_size:
            passes += f", sharded within groups of {config.layout.fsdp_shard_size}"
        verdict = "fits" if self.fits else "does not fit"
        return [
            ("model", config.model.name),
            ("parameters", f"{self.trained_parameters:,} trained of {self.parameters:,}"),
            ("objective", str(config.objective.objective)),
            *self.data,
            ("steps", f"{self.steps:,} of {config.training.step_size}; about {self.tokens:,} tokens in all"),
            ("layout", ", ".join([passes, *self.savings])),
            *((f"memory: {name}", gibibytes(size)) for name, size in self.parts.items()),
            ("peak memory", gibibytes(self.peak)),
            *(self.forecast.lines() if self.forecast else []),
            ("verdict", f"{verdict} on {self.device} ({gibibytes(self.available)})"),
        ]


class _Devices(NamedTuple):
    """The devices that a plan is for."""

    kind: str
    name: str
    ranks: int
    available: int  # bytes of each
    capacity: int
    precision: Precision
    speed: Speed


def make_plan(config: RunConfig) -> Plan:
    if config.layout.gpu:
        devices = _named_gpus(config, config.layout.gpu)
    else:
        devices = _own_devices(config)
    data_ranks = max(devices.ranks // group_size(config.layout), 1)
    setup = open_run(config, data_ranks)
    precision = devices.precision
    is_default_fp16 = precision == "fp16" and config.training.precision is None
    if is_default_fp16 and why_not_fp16(setup.config, setup.spec.text_config.model_type):
        precision = "fp32"
    setup = replace(setup, config=setup.config.updated(precision=precision))
    check_layout(setup.config, devices.ranks, setup.spec.config)
    estimator = Estimator.of(setup, devices.kind, devices.speed, devices.ranks)
    chosen = fastest_that_fits(estimator, setup.config, devices.available)
    if config.layout.gpu:
        rejected = []
    else:
        rejected = _rejected_here(replace(setup, config=chosen))
    if rejected:
        kept = tuple(PATHS_THAT_SAVE_MEMORY.difference(rejected))
        chosen = fitted_to_fast_paths(estimator, chosen, devices.available, kept)
        estimator = replace(estimator, fast_paths=kept)

    data = setup.data.summary.lines()
    if setup.task is not None:
        data += setup.task.lines()
    sampler = estimator.sampler(chosen)
    if sampler:
        data.append(("sampler", f"{gibibytes(sampler)}, between passes"))
    if rejected:
        data.append(("fast paths that are off", ", ".join(rejected)))
    plan = Plan(
        parts=estimator.parts(chosen),
        available=devices.available,
        capacity=devices.capacity,
        device=devices.name if devices.ranks == 1 else f"each of {devices.ranks} x {devices.name}",
        steps=setup.plan.total_steps,
        tokens=setup.workload.total_tokens,
        parameters=estimator.sizes.parameters,
        trained_parameters=estimator.sizes.trained,
        config=chosen,
        data=data,
        savings=savings_in_words(estimator, chosen),
    )
    if not plan.fits:
        return replace(plan, changes=_Adviser(setup, estimator, devices.available).advice())
    if devices.kind == "cuda" and plan.steps:
        return replace(plan, forecast=make_forecast(estimator, chosen, plan.steps))
    return plan


def _rejected_here(setup: RunSetup) -> list[str]:
    """Name the fast paths that an earlier run of these shapes found to be wrong or slower on this machine's GPU."""
    device = choose_device(setup.config.layout.device)
    return remembered_rejections(setup.spec, setup.config, passes_of(setup), device)


def _named_gpus(config: RunConfig, name: str) -> _Devices:
    size = gpu_bytes(name)
    count = config.layout.nproc or fewest_processes(config.layout)
    usual: Precision = "bf16" if gpu_has_bf16(name) else "fp16"
    return _Devices("cuda", name, count, size, size, config.training.precision or usual, gpu_speed(name))


def _own_devices(config: RunConfig) -> _Devices:
    device = choose_device(config.layout.device)
    count = process_count(config.layout)
    sharing = count if device.type == "cpu" else 1  # workers on a CPU share its memory
    return _Devices(
        kind=device.type,
        name=f"this machine's {device.type}",
        ranks=count,
        available=device_bytes(device) // sharing,
        capacity=device_capacity(device) // sharing,
        precision=choose_precision(config.training.precision, device, may_take_fp16=True),
        speed=speed_of(device),
    )


@dataclass(frozen=True)
class _Adviser:
    setup: RunSetup
    estimator: Estimator
    available: int

    def advice(self) -> list[Notice]:
        """Return the simplest change of each kind that fits."""
        kinds: list[tuple[str, str, Iterable[Change]]] = [
            ("automatic_settings", "The same result on this device", [{}]),
            ("more_devices", "The same result on more devices", self._layouts()),
            ("half_precision", "Compute in 16 bits", self._precisions()),
            ("bf16_weights", "Keep the weights in bf16", self._optimizers()),
            ("smaller_teacher", "Make the teacher smaller", self._teachers()),
            ("fewer_samples", "Sample fewer at once", self._samplers()),
            ("fewer_weights", "Train fewer weights", self._adapters()),
            ("shorter_examples", "Cut long examples", self._shorter_examples()),
        ]
        advice = []
        for code, text, changes in kinds:
            remedy = next(filter(None, map(self._remedy_if_it_fits, changes)), None)
            if remedy is not None:
                advice.append(Notice(code, f"{text}:", remedy=remedy))
        if not advice:
            return [Notice("nothing_fits", "No one change makes it fit. Choose a smaller model or a larger device.")]
        return advice

    def _remedy_if_it_fits(self, change: Change) -> str | None:
        """Try the change with the micro-batch and the memory savings on automatic. Returns the settings to give."""
        given = self.setup.config
        config = given.updated(**dict.fromkeys(_AUTOMATIC)).updated(**change)
        ranks = int(change.get("nproc", self.estimator.ranks))
        if why_refused(config, self.setup.spec.config, ranks):
            return None
        estimator = replace(self.estimator, ranks=ranks, largest=int(change.get("max_length", self.estimator.largest)))
        if change.keys() & {"lora_r", "teacher_quantization", "teacher_top_k"}:
            estimator = Estimator.of(replace(self.setup, config=config), estimator.kind, estimator.speed, ranks)
        chosen = fastest_that_fits(estimator, config, self.available)
        peak = estimator.peak(chosen)
        if peak > HEADROOM * self.available:
            return None
        values = change | {name: chosen.value(name) for name in given.changed(*_AUTOMATIC)}
        settings = " ".join(f"`{name}={_as_yaml(value)}`" for name, value in values.items())
        return f"{settings} ({gibibytes(peak)})"

    def _layouts(self) -> Iterator[Change]:
        """Fewest devices first. FSDP2 alone is the simplest, so it is tried up to a whole machine before the rest."""
        if self.estimator.kind == "cpu":
            return
        counts = [2**power for power in range(1, _MOST_DEVICES.bit_length())]
        for count in counts:
            sharded: Change = {"nproc": count, "fsdp": True}
            yield sharded
            if count < 8:
                continue
            divisors = [size for size in counts if size <= count]
            if self.estimator.sizes.experts:
                yield from (sharded | {"expert_parallel_size": size} for size in divisors)
            yield from (sharded | {"tensor_parallel_size": size} for size in (2, 4, 8))
            yield from (sharded | {"context_parallel_size": size} for size in divisors)
            yield from (sharded | {"tensor_parallel_size": 8, "pipeline_parallel_size": size} for size in (2, 4))

    def _precisions(self) -> Iterator[Change]:
        if self.estimator.kind == "cuda" and self.setup.config.training.precision == "fp32":
            yield {"precision": "fp16"}

    def _optimizers(self) -> Iterator[Change]:
        config = self.setup.config
        if config.training.precision == "bf16" and not (config.adapter.lora_r or config.layout.deepspeed):
            yield {"optim": "adamw_kahan"}

    def _teachers(self) -> Iterator[Change]:
        if self.estimator.teacher is not None:
            yield {"teacher_quantization": "4bit"}
            yield {"teacher_top_k": 64}

    def _samplers(self) -> Iterator[Change]:
        if self.estimator.sampling is not None:
            for rows in 128, 64, 32, 16, 8, 4, 2:
                yield {"max_num_seqs": rows}

    def _adapters(self) -> Iterator[Change]:
        adapter = self.setup.config.adapter
        if adapter.freezes or self.setup.spec.from_scratch:
            return
        if not adapter.lora_r:
            yield {"lora_r": 16}
        if not (adapter.quantized or stored_method(self.setup.spec.config)):
            yield {"lora_r": adapter.lora_r or 16, "load_in_4bit": True}

    def _shorter_examples(self) -> Iterator[Change]:
        """Yield the powers of two below the longest example, down to 256."""
        longest = self.setup.data.summary.longest
        for power in range((longest - 1).bit_length() - 1, 7, -1):
            yield {"max_length": 2**power}


def _as_yaml(value: object) -> str:
    return "null" if value is None else str(value).lower()
