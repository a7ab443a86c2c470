"""An estimate of one rank's peak memory, and the micro-batch that fits a device."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from truetune import console
from truetune.config import Settings
from truetune.config.groups.layout import GRAPH_TOKENS
from truetune.config.groups.objective import DECLARED
from truetune.config.resolved import resolve
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.model.checkpointing import CheckpointConfig
from truetune.model.layers.distributions import COPIES
from truetune.model.layers.heads import chunk_rows
from truetune.model.precision import choose_precision, storage_dtype
from truetune.objectives.grpo import GRPO
from truetune.planning.hardware import GIB, device_bytes
from truetune.planning.image_memory import ImageSizes, measure_images
from truetune.planning.model_sizes import ModelSizes, measure_model
from truetune.planning.sampler_memory import sampler_bytes
from truetune.runs.models.reading import read_spec
from truetune.runs.setup import ModelSetup, RunSetup

HEADROOM = 0.9  # the share of memory that a run plans to use
# The micro-batch beyond which a device gets no faster, and the one below which recomputing activations is better.
_FASTEST_TOKENS = {"cpu": 1024, "cuda": 16384}
_SMALLEST_TOKENS = 256
_FEWEST_TO_FILL, _FILLS_A_GPU = 4096, 4e13  # weights times tokens: a quarter of a second on an H100
_RUNTIME_BYTES = {"cpu": 0.5 * GIB, "cuda": 1.0 * GIB}
_OPTIMIZER_BYTES = {"sgd": 0, "adamw_8bit": 2, "adamw_bnb_8bit": 2, "paged_adamw_8bit": 2, "adamw_kahan": 6}
_MLP_TILE = 4096
# Weights times tokens: a quarter of an hour on an H100, of which compiling saves more than the two minutes it takes.
_COMPILE_ABOVE = 900 * 400e12 / 6
Setup = TypeVar("Setup", bound=ModelSetup)


@dataclass(frozen=True)
class Estimator:
    sizes: ModelSizes
    kind: str  # of device
    ranks: int  # over the whole layout
    largest: int  # tokens in the largest example
    step_tokens: int  # at most, in one step
    teacher: ModelSizes | None = None
    prompts: int = 0  # sampled at once, by all ranks
    prompt_length: int = 0
    reward_parameters: int = 0  # each rank holds all of them
    images: ImageSizes | None = None

    @classmethod
    def of(cls, setup: ModelSetup, kind: str, ranks: int) -> "Estimator":
        workload = setup.workload
        teacher = None
        if name := setup.settings.teacher_model:
            own = Settings(model=name, num_train_epochs=0, trust_remote_code=setup.settings.trust_remote_code)
            teacher = measure_model(read_spec(own.to_config()), own)
        sizes = measure_model(setup.spec, setup.settings)
        estimator = cls(sizes, kind, ranks, workload.largest, workload.step_tokens, teacher)
        if not isinstance(setup, RunSetup):
            return estimator
        prompts, length = setup.task.most_prompts(setup.settings) if setup.task else (0, 0)
        judges = sum(model.parameters for model in setup.task.models.values()) if setup.task else 0
        images = measure_images(setup)
        return replace(estimator, prompts=prompts, prompt_length=length, reward_parameters=judges, images=images)

    def parts(self, settings: Settings) -> dict[str, int]:
        """Bytes by part. `micro_batch_tokens` and `precision` must be set."""
        parts = {"runtime": _RUNTIME_BYTES.get(self.kind, GIB), **self._state(settings), **self._working(settings)}
        parts["reward models"] = self.reward_parameters * (4 if self.kind == "cpu" else _element_bytes(settings))
        if self.kind == "cpu":  # where memory is kept for the next step
            parts["sampler"] = self.sampler(settings)
        else:
            room = parts["activations"] + parts["head"]
            parts["sampler, beyond activations"] = max(self.sampler(settings) - room, 0)
        if self.images:
            parts |= self.images.parts(settings, self.kind, self.ranks, self._tokens(settings), self.sizes.hidden)
        if (teacher := self._teacher(settings)) and settings.teacher_top_k:  # it is gone before the student loads
            teacher = max(teacher + parts["runtime"] - sum(parts.values()), 0)
        return {name: int(size) for name, size in (parts | {"teacher": teacher}).items() if size}

    def sampler(self, settings: Settings) -> int:
        if not self.prompts or settings.vllm_server_base_url:
            return 0
        count = settings.num_generations or (GRPO.num_generations if settings.objective == "grpo" else 1)
        return sampler_bytes(
            self.sizes,
            self.kind,
            _element_bytes(settings),
            prompts=-(-self.prompts // self.ranks),
            num_generations=count,
            prompt_length=self.prompt_length,
            max_completion_length=settings.max_completion_length or GRPO.max_completion_length,
            max_rows=settings.max_num_seqs,
        )

    def peak(self, settings: Settings) -> int:
        return sum(self.parts(settings).values())

    def with_auto_settings(self, settings: Settings, available: int) -> Settings:
        """The fastest choice that fits, of what the user left open; failing that, the smallest."""
        if self.prompts:  # the sampler fits itself to what is free
            return replace(self, prompts=0).with_auto_settings(settings, available)
        # With room to spare beyond the largest example, others can join it and share its system text and tools.
        fastest = self._fastest_tokens(settings) * settings.context_parallel_size
        fastest = max(fastest, self.largest * 3 // 2 // _SMALLEST_TOKENS * _SMALLEST_TOKENS)
        halvings = [fastest >> shift for shift in range(8) if fastest >> shift >= _SMALLEST_TOKENS]
        budgets = [settings.micro_batch_tokens] if settings.micro_batch_tokens else halvings
        choices = (
            replace(settings, micro_batch_tokens=tokens, **saving)
            for saving in self._savings(settings)
            for tokens in budgets
        )
        for choice in choices:
            if self.peak(choice) <= HEADROOM * available:
                break
        if choice.gradient_checkpointing and not (settings.gradient_checkpointing or _implies_checkpointing(settings)):
            fewer = (replace(choice, checkpointed_layers=count) for count in range(1, self.sizes.layers))
            return next((each for each in fewer if self.peak(each) <= HEADROOM * available), choice)
        return choice

    def _fastest_tokens(self, settings: Settings) -> int:
        """A larger model fills a GPU with fewer tokens. Sharded weights are gathered for each pass, so few are best."""
        tokens = _FASTEST_TOKENS.get(self.kind, _FEWEST_TO_FILL)
        sharded = settings.fsdp or settings.deepspeed
        while tokens > _FEWEST_TO_FILL and tokens * self.sizes.active > _FILLS_A_GPU and not sharded:
            tokens //= 2
        return tokens

    def _savings(self, settings: Settings) -> Iterator[dict[str, Any]]:
        """Ways to keep fewer activations, from the fastest to the smallest. Each leaves what the user chose."""
        if not settings.trains or not (_implies_checkpointing(settings) or settings.gradient_checkpointing):
            yield {"gradient_checkpointing": False, "offload_checkpoints": None, "checkpointed_layers": None}
        if not settings.trains or settings.gradient_checkpointing is False:
            return
        saving: dict[str, Any] = {"gradient_checkpointing": True}
        yield saving
        if settings.offload_checkpoints is None and self.kind == "cuda":
            yield (saving := saving | {"offload_checkpoints": True})
        if settings.mlp_tile_tokens is None and self.largest > _MLP_TILE and not self.sizes.experts:
            yield saving | {"mlp_tile_tokens": _MLP_TILE}

    def offloaded(self, settings: Settings) -> int:
        """Bytes of checkpoints in the host's memory, for each rank. torch pins memory in powers of two."""
        each = self._tokens(settings) * self.sizes.hidden * storage_dtype(settings.to_config()).itemsize
        return self._checkpointed(settings) * (1 << (each - 1).bit_length()) * bool(settings.offload_checkpoints)

    def pays_to_compile(self, settings: Settings, tokens: float) -> bool:
        """Whether a run of so many tokens is long enough, even at an H100's speed, to win back the compiling."""
        return self.kind == "cuda" and settings.trains and self.sizes.active * tokens / self.ranks > _COMPILE_ABOVE

    def _teacher(self, settings: Settings) -> float:
        """Its weights, its hidden states for a step, and the chunks of both distributions."""
        if (sizes := self.teacher) is None:
            return 0
        element, devices = _element_bytes(settings), settings.tensor_parallel_size * settings.pipeline_parallel_size
        narrow = {"4bit": 0.53, "8bit": 1.03}.get(str(settings.teacher_quantization), element)
        weights = sizes.parameters * element - (sizes.linear + sizes.experts) * (element - narrow)
        rows = min(self._tokens(settings), chunk_rows(sizes.vocabulary * COPIES, torch.device(self.kind)))
        hidden = self.step_tokens * sizes.hidden * element * devices * settings.context_parallel_size / self.ranks
        return weights / (self.ranks if settings.fsdp else devices) + hidden + 16 * rows * sizes.vocabulary

    def _tokens(self, settings: Settings) -> int:
        """Of a pass, on one rank."""
        tokens = max(min(int(settings.micro_batch_tokens or 0), self.step_tokens), self.largest)
        return -(-tokens // settings.context_parallel_size)

    def _checkpointed(self, settings: Settings) -> int:
        layers = self.sizes.layers
        return min(settings.checkpointed_layers or layers, layers) if settings.gradient_checkpointing else 0

    def _checkpoints(self, settings: Settings) -> int:
        """Bytes a token."""
        return self._checkpointed(settings) * self.sizes.hidden * storage_dtype(settings.to_config()).itemsize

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
        trained = 2 if settings.optim == "adamw_kahan" else 4
        if settings.freezes and settings.trains:  # frozen weights are stored as the trained ones are
            frozen = (sizes.parameters - sizes.trained) * (element if settings.deepspeed else trained)
        optimizer = _OPTIMIZER_BYTES.get(str(settings.optim), 8) * sizes.trained
        if settings.optim == "muon":
            optimizer -= 4 * (sizes.trained if settings.lora_r else min(sizes.linear, sizes.trained))
        experts = sizes.experts / settings.expert_parallel_size  # those that a rank computes
        in_use = sizes.embedding + 2 * (blocks - sizes.experts + experts) / sizes.layers / settings.tensor_parallel_size
        return {
            "weights": sharded(frozen + trained * sizes.trained, 3),
            "gradients": sharded(trained * sizes.trained, 2),
            "reference model": sharded(sizes.parameters * element, 3) * _holds_reference(settings),
            "optimizer": sharded(optimizer, 1),
            "expanded experts": experts / sizes.layers * element * bool(sizes.packed_experts),
            "gathered weights": in_use * (element if settings.lora_r else 8) * (stage == 3 and data_ranks > 1),
        }

    def _working(self, settings: Settings) -> dict[str, float]:
        sizes, element = self.sizes, _element_bytes(settings)
        full = sizes.trained == sizes.parameters or (settings.freezes and settings.trains)
        tokens, residual = self._tokens(settings), storage_dtype(settings.to_config()).itemsize
        tuned = self.kind == "cpu" and settings.fast_paths and sizes.packed and self.ranks == 1
        # Fused kernels keep a layer's inputs only. Autograd keeps most of what lies between them too.
        copies = 1 if tuned else 1.25 if self.kind == "cuda" and settings.fast_paths else 2
        tiled = min((settings.mlp_tile_tokens or tokens) / tokens, 1)
        inner = (sizes.attention_width + sizes.mlp_width * tiled) / settings.tensor_parallel_size
        per_token = copies * (2 * sizes.hidden * residual + (2 * sizes.hidden + inner) * element)
        # A pipeline's first stage has fewer layers, but as many more micro-batches in flight.
        kept = (sizes.layers - self._checkpointed(settings)) * per_token * settings.trains
        kept += 0 if settings.offload_checkpoints and self.kind != "cpu" else self._checkpoints(settings)
        working = per_token * (1.5 if self.kind == "cuda" else 2)  # one layer's activations, and their gradients
        rows = min(tokens, chunk_rows(sizes.vocabulary, torch.device(self.kind)))
        casts = (
            0 if tuned or not full or element == residual or settings.gradient_checkpointing else sizes.linear * element
        )
        head = sizes.vocabulary * sizes.hidden
        graphed = settings.cuda_graphs and settings.lora_r and settings.trains and self.kind == "cuda"
        return {
            "CUDA graphs": min(tokens, GRAPH_TOKENS) * (kept + working) if graphed else 0,
            "activations": tokens * (kept + working) + casts / settings.tensor_parallel_size,
            "head": rows * sizes.vocabulary * (element if copies < 2 else 10) + head * (8 if full else 0),
        }


def on_device(setup: Setup, world: World) -> Setup:
    """Settle the settings that depend on the machine."""
    settings = replace(setup.settings, fixed_shapes=True) if world.device.type == "neuron" else setup.settings
    return replace(setup, config=fit_to_device(replace(setup, config=settings.to_config()), world).to_config())


def fit_to_device(setup: ModelSetup, world: World) -> Settings:
    """Fill in `precision`, `micro_batch_tokens` and `gradient_checkpointing`, the same on every rank."""
    settings = replace(setup.settings, precision=choose_precision(setup.settings.precision, world.device))
    estimator = Estimator.of(setup, world.device.type, world.size)
    available = min(world.gather(device_bytes(world.device)))
    if not settings.trains and setup.settings.precision is None:  # bf16 can move a perplexity by 1%
        exact = estimator.with_auto_settings(replace(settings, precision="fp32"), available)
        if estimator.peak(exact) <= HEADROOM * available:
            return exact
        console.notice(f"Evaluating in {settings.precision}, since fp32, which is more exact, may not fit.")
    if world.device.type == "cuda" and setup.settings.precision is None and settings.precision == "fp32":
        console.notice("This GPU has no bf16, so the run is in fp32. --precision fp16 is faster, in less memory.")
    chosen = estimator.with_auto_settings(settings, available)
    _check_state_fits(estimator, chosen, available)
    asked = replace(settings, gradient_checkpointing=True) if _implies_checkpointing(settings) else settings
    ours, theirs = (resolve(CheckpointConfig, each).describe(estimator.sizes.layers) for each in (chosen, asked))
    if added := [saving for saving in ours if saving not in theirs]:
        console.notice(f"To fit in {gibibytes(available)}, the run uses {' and '.join(added)}, which is slower.")
    if world.device.type != "cpu" and (host := estimator.offloaded(chosen)) > psutil.virtual_memory().available:
        console.notice(f"The offloaded checkpoints take {gibibytes(host)} of host memory, which is more than is free.")
    if (
        settings.compile is None
        and not settings.cuda_graphs
        and estimator.pays_to_compile(settings, setup.workload.total_tokens)
    ):
        console.notice(
            "The run is long, so the model is compiled first, which takes minutes. --compile false does not."
        )
        chosen = replace(chosen, compile=True)
    if (peak := estimator.peak(chosen)) > available:
        console.notice(
            f"This run may need {gibibytes(peak)}, and the device has {gibibytes(available)}. "
            "truetune plan, with the same settings, says what would fit."
        )
    return chosen


def _check_state_fits(estimator: Estimator, settings: Settings, available: int) -> None:
    """No micro-batch, however small, helps then. DeepSpeed and paged optimizers can keep state elsewhere."""
    names = ("weights", "gradients", *(() if "paged" in str(settings.optim) else ("optimizer",)))
    parts = {name: size for name, size in estimator.parts(settings).items() if name in names}
    if sum(parts.values()) > available and not settings.deepspeed:
        listed = ", ".join(f"{name} {gibibytes(size)}" for name, size in parts.items())
        raise InputError(
            f"{settings.model} does not fit, whatever the data: it needs {listed}, and the device has "
            f"{gibibytes(available)}. truetune plan, with the same settings, says what would fit."
        )


def gibibytes(size: float) -> str:
    return f"{size / GIB:,.2f} GiB"


def _implies_checkpointing(settings: Settings) -> bool:
    return bool(settings.checkpointed_layers or settings.offload_checkpoints)


def _holds_reference(settings: Settings) -> bool:
    own_model = settings.ref_model or settings.deepspeed or not settings.lora_r
    if settings.objective == "grpo":
        return bool(settings.trains and getattr(settings, "beta", 0) and own_model)
    return bool(settings.trains and settings.streaming and settings.objective in DECLARED["ref_model"] and own_model)


def _element_bytes(settings: Settings) -> int:
    return 4 if settings.precision == "fp32" else 2


def _zero_stage(settings: Settings) -> int:
    if settings.deepspeed is None:
        return 0
    try:
        return int(json.loads(Path(settings.deepspeed).read_bytes())["zero_optimization"]["stage"])
    except (OSError, ValueError, KeyError, TypeError):  # no ZeRO, or a fault that the layout's own check reports
        return 0
