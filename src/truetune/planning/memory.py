"""An estimate of one rank's peak memory, and the micro-batch that fits a device."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from truetune import console
from truetune.distributed.world import World
from truetune.model.heads import chunk_rows
from truetune.model.precision import choose_precision
from truetune.planning.hardware import GIB, device_bytes
from truetune.planning.model_sizes import ModelSizes, measure_model
from truetune.runs.setup import RunSetup
from truetune.settings import Settings

HEADROOM = 0.9  # the share of memory that a run plans to use
# The micro-batch beyond which a device gets no faster, and the one below which recomputing activations is better.
_FASTEST_TOKENS = {"cpu": 1024, "cuda": 16384}
_SMALLEST_TOKENS = 256
_RUNTIME_BYTES = {"cpu": 0.5 * GIB, "cuda": 1.0 * GIB}
_OPTIMIZER_BYTES = {"sgd": 0, "adamw_8bit": 2, "adamw_bnb_8bit": 2, "paged_adamw_8bit": 2}


@dataclass(frozen=True)
class Estimator:
    sizes: ModelSizes
    kind: str  # of device
    ranks: int  # over the whole layout
    largest: int  # tokens in the largest example
    step_tokens: int  # at most, in one step

    @classmethod
    def of(cls, setup: RunSetup, kind: str, ranks: int) -> "Estimator":
        summary = setup.data.summary
        typical = setup.plan.batch_size * summary.tokens // max(summary.examples, 1)
        step_tokens = min(summary.tokens, setup.plan.batch_size * summary.largest, 2 * typical + summary.largest)
        return cls(measure_model(setup.source, setup.settings), kind, ranks, summary.largest, step_tokens)

    def parts(self, settings: Settings) -> dict[str, int]:
        """Bytes by part. `micro_batch_tokens` and `precision` must be set."""
        parts = {"runtime": _RUNTIME_BYTES.get(self.kind, GIB), **self._state(settings), **self._working(settings)}
        return {name: int(size) for name, size in parts.items() if size}

    def peak(self, settings: Settings) -> int:
        return sum(self.parts(settings).values())

    def with_auto_settings(self, settings: Settings, available: int) -> Settings:
        """The fastest choice that fits, of what the user left open; failing that, the smallest."""
        # With room to spare beyond the largest example, others can join it and share its system text and tools.
        fastest = max(
            _FASTEST_TOKENS.get(self.kind, 4096), self.largest * 3 // 2 // _SMALLEST_TOKENS * _SMALLEST_TOKENS
        )
        halvings = [fastest >> shift for shift in range(8) if fastest >> shift >= _SMALLEST_TOKENS]
        budgets = [settings.micro_batch_tokens] if settings.micro_batch_tokens else halvings
        recomputing = [False, True] if settings.gradient_checkpointing is None else [settings.gradient_checkpointing]
        choices = [
            replace(settings, micro_batch_tokens=tokens, gradient_checkpointing=recompute and settings.trains)
            for recompute in recomputing
            for tokens in budgets
        ]
        return next((choice for choice in choices if self.peak(choice) <= HEADROOM * available), choices[-1])

    def _state(self, settings: Settings) -> dict[str, float]:
        sizes, element = self.sizes, _element_bytes(settings)
        model_ranks = settings.tensor_parallel_size * settings.pipeline_parallel_size
        data_ranks = max(self.ranks // model_ranks, 1)
        blocks = sizes.parameters - sizes.embedding
        share = (sizes.embedding + blocks / model_ranks) / sizes.parameters  # this rank's share, before sharding
        stage = 3 if settings.fsdp else _zero_stage(settings)

        def sharded(size: float, from_stage: int) -> float:
            if self.kind != "cpu" and settings.fsdp_cpu_offload:
                return 0
            return size * share / (data_ranks if stage >= from_stage else 1)

        frozen: float = sizes.parameters * element if sizes.trained != sizes.parameters else 0
        if settings.quantized or sizes.stored_bits:
            frozen -= sizes.linear * (element - (0.52 if settings.load_in_4bit or sizes.stored_bits == 4 else 1))
        if sizes.packed_experts:
            frozen -= sizes.experts * (element - sizes.packed_experts)
        optimizer = _OPTIMIZER_BYTES.get(str(settings.optim), 8) * sizes.trained
        if settings.optim == "muon":
            optimizer -= 4 * (sizes.trained if settings.lora_r else sizes.linear)
        in_use = sizes.embedding + 2 * blocks / sizes.layers / settings.tensor_parallel_size
        return {
            "weights": sharded(frozen + 4 * sizes.trained, 3),
            "gradients": sharded(4 * sizes.trained, 2),
            "optimizer": sharded(optimizer, 1),
            "expanded experts": sizes.experts / sizes.layers * element * bool(sizes.packed_experts),
            "gathered weights": in_use * (element if settings.lora_r else 8) * (stage == 3 and data_ranks > 1),
        }

    def _working(self, settings: Settings) -> dict[str, float]:
        sizes, element = self.sizes, _element_bytes(settings)
        full = sizes.trained == sizes.parameters
        tokens = max(min(int(settings.micro_batch_tokens or 0), self.step_tokens), self.largest)
        residual = 4 if full else element
        inner = (sizes.attention_width + sizes.mlp_width) / settings.tensor_parallel_size
        tuned = self.kind == "cpu" and settings.fast_paths and sizes.packed and self.ranks == 1
        # The native CPU kernels keep a layer's inputs only. Autograd keeps most of what lies between them too.
        per_token = 2 * sizes.hidden * residual + (2 * sizes.hidden + inner) * element
        per_token *= 1 if tuned else 2
        if not settings.trains:
            kept = 0.0
        elif settings.gradient_checkpointing:
            kept = sizes.layers * sizes.hidden * residual
        else:  # a pipeline's first stage has fewer layers, but as many more micro-batches in flight
            kept = sizes.layers * per_token
        rows = min(tokens, chunk_rows(sizes.vocabulary, torch.device(self.kind)))
        casts = 0 if tuned or not full or element == 4 or settings.gradient_checkpointing else sizes.linear * element
        head = sizes.vocabulary * sizes.hidden
        return {
            "activations": tokens * (kept + 2 * per_token) + casts / settings.tensor_parallel_size,
            "head": rows * sizes.vocabulary * (element if tuned else 10) + head * (8 if full else 0),
        }


def on_device(setup: RunSetup, world: World) -> RunSetup:
    """Settle the settings that depend on the machine."""
    settings = replace(setup.settings, fixed_shapes=True) if world.device.type == "neuron" else setup.settings
    return replace(setup, settings=fit_to_device(replace(setup, settings=settings), world))


def fit_to_device(setup: RunSetup, world: World) -> Settings:
    """Fill in `precision`, `micro_batch_tokens` and `gradient_checkpointing`, the same on every rank."""
    settings = replace(setup.settings, precision=choose_precision(setup.settings.precision, world.device))
    estimator = Estimator.of(setup, world.device.type, world.size)
    available = min(world.gather(device_bytes(world.device)))
    if not settings.trains and setup.settings.precision is None:  # bf16 can move a perplexity by 1%
        exact = estimator.with_auto_settings(replace(settings, precision="fp32"), available)
        if estimator.peak(exact) <= HEADROOM * available:
            return exact
        console.notice(f"Evaluating in {settings.precision}, since fp32, which is more exact, may not fit.")
    chosen = estimator.with_auto_settings(settings, available)
    if chosen.gradient_checkpointing and settings.gradient_checkpointing is None:
        console.notice(f"Activation checkpointing is on, which is slower, to fit in {gibibytes(available)}.")
    if (peak := estimator.peak(chosen)) > available:
        console.notice(
            f"This run may need {gibibytes(peak)}, and the device has {gibibytes(available)}. "
            "truetune plan, with the same settings, says what would fit."
        )
    return chosen


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"


def _element_bytes(settings: Settings) -> int:
    return 4 if settings.precision == "fp32" else 2


def _zero_stage(settings: Settings) -> int:
    if settings.deepspeed is None:
        return 0
    try:
        return int(json.loads(Path(settings.deepspeed).read_bytes())["zero_optimization"]["stage"])
    except (OSError, ValueError, KeyError, TypeError):  # no ZeRO, or a fault that the layout's own check reports
        return 0
