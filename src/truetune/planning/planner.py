"""What a run would take, from the model's config and the data alone, and what to change if it does not fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.config import Settings
from truetune.config.groups.layout import CHECKPOINTING
from truetune.config.resolved import resolve
from truetune.distributed.rules import check_layout, fewest_processes, group_size, process_count, why_refused
from truetune.distributed.world import choose_device
from truetune.model.checkpointing import CheckpointConfig
from truetune.model.precision import choose_precision
from truetune.model.quantization import stored_method
from truetune.planning.hardware import device_bytes, gpu_bytes
from truetune.planning.memory import HEADROOM, Estimator, gibibytes
from truetune.runs.setup import RunSetup, open_run

_MOST_DEVICES = 512
_AUTO = ("micro_batch_tokens", *CHECKPOINTING)


@dataclass(frozen=True)
class Plan:
    parts: dict[str, int]  # bytes on each device
    available: int
    device: str
    steps: int
    tokens: int  # over the whole run
    parameters: int
    trained_parameters: int
    settings: Settings = field(repr=False)
    data: list[tuple[str, str]] = field(repr=False)
    advice: list[str] = field(default_factory=list)
    savings: list[str] = field(default_factory=list)  # of activation memory

    @property
    def peak(self) -> int:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak <= self.available

    def lines(self) -> list[tuple[str, str]]:
        settings = self.settings
        passes = f"{settings.micro_batch_tokens:,} tokens a pass, {settings.precision}"
        return [
            ("model", str(settings.model)),
            ("parameters", f"{self.trained_parameters:,} trained of {self.parameters:,}"),
            ("objective", str(settings.objective)),
            *self.data,
            ("steps", f"{self.steps:,} of {settings.step_size}; about {self.tokens:,} tokens in all"),
            ("layout", ", ".join([passes, *self.savings])),
            *((f"memory: {name}", gibibytes(size)) for name, size in self.parts.items()),
            ("peak memory", gibibytes(self.peak)),
            ("verdict", f"{'fits' if self.fits else 'does not fit'} on {self.device} ({gibibytes(self.available)})"),
        ]


def make_plan(settings: Settings) -> Plan:
    if settings.gpu:
        kind, available, name = "cuda", gpu_bytes(settings.gpu), settings.gpu
        precision = settings.precision or ("fp32" if name.lower().startswith(("t4", "v100")) else "bf16")
    else:
        device = choose_device(settings.device)
        kind, available, name = device.type, device_bytes(device), f"this machine's {device.type}"
        precision = choose_precision(settings.precision, device)
    model_ranks = group_size(settings)
    ranks = (settings.nproc or fewest_processes(settings)) if settings.gpu else process_count(settings)
    if kind == "cpu":  # the workers share it
        available //= ranks

    setup = open_run(replace(settings, precision=precision), max(ranks // model_ranks, 1))
    check_layout(setup.settings, ranks, setup.spec.config)
    estimator = Estimator.of(setup, kind, ranks)
    chosen = estimator.with_auto_settings(setup.settings, available)
    sampling = [("sampler", f"{gibibytes(size)}, between passes")] if (size := estimator.sampler(chosen)) else []
    plan = Plan(
        parts=estimator.parts(chosen),
        available=available,
        device=name if ranks == 1 else f"each of {ranks} x {name}",
        steps=setup.plan.total_steps,
        tokens=setup.total_tokens,
        parameters=estimator.sizes.parameters,
        trained_parameters=estimator.sizes.trained,
        settings=chosen,
        data=[*setup.data.summary.lines(), *(setup.task.lines() if setup.task else ()), *sampling],
        savings=resolve(CheckpointConfig, chosen).describe(estimator.sizes.layers),
    )
    return plan if plan.fits else replace(plan, advice=_Adviser(setup, estimator, available).advice())


@dataclass(frozen=True)
class _Adviser:
    setup: RunSetup
    estimator: Estimator
    available: int

    def advice(self) -> list[str]:
        """The simplest change of each kind that fits."""
        in_fp32 = self.estimator.kind == "cuda" and self.setup.settings.precision == "fp32"
        kinds: dict[str, Iterator[dict[str, Any]]] = {
            "The same result on this device": iter([{}]),  # with the micro-batch and checkpointing on auto
            "The same result on more devices": self._layouts(),
            "Compute in 16 bits": iter([{"precision": "fp16"}] if in_fp32 else []),
            "Keep the weights in bf16": iter([{"optim": "adamw_kahan"}] if self._trains_all_in_bf16() else []),
            "Make the teacher smaller": self._teachers(),
            "Sample fewer at once": ({"max_num_seqs": 256 >> shift} for shift in range(1, 8) if self.estimator.prompts),
            "Train fewer weights": self._adapters(),
            "Cut long examples": self._shorter_examples(),
        }
        found = {kind: next(filter(None, map(self._if_it_fits, changes)), None) for kind, changes in kinds.items()}
        advice = [f"{kind}: {flags}" for kind, flags in found.items() if flags]
        return advice or ["No one change makes it fit. Choose a smaller model or a larger device."]

    def _if_it_fits(self, change: dict[str, Any]) -> str | None:
        given = self.setup.settings
        reset: dict[str, Any] = dict.fromkeys(_AUTO)
        settings = replace(given, **reset | change)
        ranks = change.get("nproc", self.estimator.ranks)
        if why_refused(settings, self.setup.spec.config, ranks):
            return None
        estimator = replace(self.estimator, ranks=ranks, largest=change.get("max_length", self.estimator.largest))
        if "lora_r" in change:
            estimator = Estimator.of(replace(self.setup, config=settings.to_config()), estimator.kind, ranks)
        chosen = estimator.with_auto_settings(settings, self.available)
        if (peak := estimator.peak(chosen)) > HEADROOM * self.available:
            return None
        pinned = {name: getattr(chosen, name) for name in given.changed(*_AUTO)}
        flags = " ".join(f"--{name} {str(value).lower()}" for name, value in (change | pinned).items())
        return f"{flags} ({gibibytes(peak)})"

    def _layouts(self) -> Iterator[dict[str, Any]]:
        """Fewest devices first. FSDP2 alone is the simplest, so it is tried up to a whole machine before the rest."""
        if self.estimator.kind == "cpu":
            return
        counts = [2**power for power in range(1, _MOST_DEVICES.bit_length())]
        yield from ({"nproc": count, "fsdp": True} for count in counts[:2])
        for count in counts[2:]:
            sharded = {"nproc": count, "fsdp": True}
            yield sharded
            if self.estimator.sizes.experts:
                yield from (sharded | {"expert_parallel_size": size} for size in counts if size <= count)
            yield from (sharded | {"tensor_parallel_size": size} for size in (2, 4, 8))
            yield from (sharded | {"context_parallel_size": size} for size in counts if size <= count)
            yield from (sharded | {"tensor_parallel_size": 8, "pipeline_parallel_size": size} for size in (2, 4))

    def _trains_all_in_bf16(self) -> bool:
        settings = self.setup.settings
        return settings.precision == "bf16" and not (settings.lora_r or settings.deepspeed)

    def _teachers(self) -> Iterator[dict[str, Any]]:
        if self.estimator.teacher:
            yield {"teacher_quantization": "4bit"}
            yield {"teacher_top_k": 64}

    def _adapters(self) -> Iterator[dict[str, Any]]:
        settings = self.setup.settings
        if settings.freezes:
            return
        if not settings.from_scratch and not settings.lora_r:
            yield {"lora_r": 16}
        if not (settings.from_scratch or settings.quantized or stored_method(self.setup.spec.config)):
            yield {"lora_r": settings.lora_r or 16, "load_in_4bit": True}

    def _shorter_examples(self) -> Iterator[dict[str, Any]]:
        longest = self.setup.data.summary.longest
        yield from ({"max_length": 2**power} for power in range((longest - 1).bit_length() - 1, 7, -1))
