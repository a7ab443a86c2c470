"""An estimate of one rank's peak memory, by part."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.world import World
from truetune.model.layers.heads import COPIES, chunk_rows
from truetune.model.precision import computed_value_bytes, storage_dtype, trained_weight_bytes
from truetune.objectives.grpo import GRPO
from truetune.objectives.interfaces import FrozenSpec
from truetune.planning.hardware import GIB, GPUS_A_MACHINE, Speed, speed_of
from truetune.planning.image_memory import ImageSizes, measure_images
from truetune.planning.model_sizes import ModelSizes, measure_model, sampler_bytes
from truetune.runs.setup import ModelSetup, RunSetup

_RUNTIME_BYTES = {"cpu": 0.5 * GIB, "cuda": 1.0 * GIB}  # Python and the libraries; CUDA's context
# Bytes a trained weight, where they are not AdamW's 8.
_OPTIMIZER_BYTES = {"sgd": 0, "adamw_8bit": 2, "adamw_bnb_8bit": 2, "paged_adamw_8bit": 2, "adamw_kahan": 6}
_TEACHER_BYTES = {"4bit": 0.53, "8bit": 1.03}  # a weight, with its scales
_FOUR_BIT_BYTES = 0.52
_FOUR_BIT_BYTES_WITH_WIDE_SCALES = 0.5 + 4 / 64
_LAYER_AT_WORK = 1.5  # on a GPU: with its gradients, as a multiple of what it keeps
# What a layer keeps besides, as a share of its inputs, where one of these fast paths is off.
_KEPT_WITHOUT = {"norms": 0.25, "feed-forward blocks": 0.5, "linear layers": 0.25}
PATHS_THAT_SAVE_MEMORY = frozenset({*_KEPT_WITHOUT, "the head"})


@dataclass(frozen=True)
class Sampling:
    """What a run asks of its sampler at once."""

    prompts: int  # over all ranks
    prompt_length: int
    completions: int  # of a prompt


@dataclass(frozen=True)
class Estimator:
    """All that memory and time depend on, besides the settings."""

    sizes: ModelSizes
    kind: str  # of device
    speed: Speed
    ranks: int  # over the whole layout
    largest: int  # tokens in the largest example
    step_tokens: int  # at most, in one step
    usual_step_tokens: int
    frozen: FrozenSpec | None = None  # the objective's reference or teacher
    teacher: ModelSizes | None = None
    sampling: Sampling | None = None
    reward_parameters: int = 0  # each rank holds all of them
    images: ImageSizes | None = None
    fast_paths: tuple[str, ...] | None = None  # those that the start-up check kept, once it has run
    machine_size: int = GPUS_A_MACHINE  # ranks on a machine
    usual_length: int = 0  # tokens of an example

    @classmethod
    def of(cls, setup: ModelSetup, kind: str, speed: Speed, ranks: int) -> "Estimator":
        workload = setup.workload
        frozen = setup.objective.frozen
        teacher = None
        if frozen is not None and frozen.head is not None and frozen.model:
            teacher = measure_model(setup.check_frozen(frozen).spec, RunConfig.of(num_train_epochs=0))
        sizes = measure_model(setup.spec, setup.config)
        most = workload.step_tokens
        estimator = cls(sizes, kind, speed, ranks, workload.largest, most, most, frozen, teacher)
        if not isinstance(setup, RunSetup):
            return estimator
        usual_step = workload.total_tokens // max(setup.plan.total_steps, 1) or most
        length = min(usual_step // max(workload.step_examples, 1), workload.longest)
        estimator = replace(estimator, usual_step_tokens=usual_step, usual_length=length, images=measure_images(setup))
        if setup.task is None:
            return estimator
        prompts, length = setup.task.most_prompts(setup.config)
        usual = GRPO.num_generations if setup.objective.learns_from_rewards else 1
        sampling = Sampling(prompts, length, setup.config.sampling.num_generations or usual) if prompts else None
        reward_parameters = setup.task.parameters
        return replace(estimator, sampling=sampling, reward_parameters=reward_parameters)

    @classmethod
    def on(cls, setup: ModelSetup, world: World) -> "Estimator":
        """Return the estimator for the devices that a run has."""
        estimator = cls.of(setup, world.device.type, speed_of(world.device), world.size)
        return replace(estimator, machine_size=world.machine_size)

    def parts(self, config: RunConfig) -> dict[str, int]:
        """Return bytes by part. `micro_batch_tokens` and `precision` must be set."""
        return _Estimate(self, config).parts()

    def peak(self, config: RunConfig) -> int:
        return sum(self.parts(config).values())

    def sampler(self, config: RunConfig) -> int:
        """Return the bytes that the sampler takes between passes."""
        return _Estimate(self, config).sampler()

    def offloaded(self, config: RunConfig) -> int:
        """Return the bytes of checkpoints in the host's memory, for each rank."""
        return _Estimate(self, config).offloaded()

    def checkpoint_bytes(self, config: RunConfig) -> int:
        """Return the size of a checkpoint, over all the ranks."""
        return _Estimate(self, config).checkpoint_bytes()

    def saved_by_quantization(self, config: RunConfig) -> float:
        """Return the bytes that the frozen weights take less than they would in the run's precision."""
        return _Estimate(self, config).saved_by_quantization()


class _Estimate:
    """The arithmetic, for one choice of settings. Sizes are in bytes."""

    def __init__(self, run: Estimator, config: RunConfig) -> None:
        self.run = run
        self.sizes = run.sizes
        self.config = config
        self.layout = layout = config.layout
        self.element = computed_value_bytes(config)
        self.residual = storage_dtype(config).itemsize  # of a value of the residual stream
        tokens = max(min(layout.micro_batch_tokens or 0, run.step_tokens), run.largest)
        self.tokens = -(-tokens // layout.context_parallel_size)  # of a pass, on one rank
        self.model_ranks = layout.tensor_parallel_size * layout.pipeline_parallel_size
        self.shard_ranks = layout.fsdp_shard_size or max(run.ranks // self.model_ranks, 1)
        self.zero_stage = zero_stage_of(layout)
        self.gathers = self.zero_stage == 3 and self.shard_ranks > 1
        self.checkpointed = 0  # layers
        if layout.gradient_checkpointing:
            self.checkpointed = min(layout.checkpointed_layers or self.sizes.layers, self.sizes.layers)

    def parts(self) -> dict[str, int]:
        run = self.run
        parts = {"runtime": _RUNTIME_BYTES.get(run.kind, GIB), **self._state(), **self._working()}
        if run.kind == "cpu":
            parts["reward models"] = run.reward_parameters * 4
            parts["sampler"] = self.sampler()  # a CPU keeps the activations' memory for the next step
        else:
            parts["reward models"] = run.reward_parameters * self.element
            parts["sampler, beyond activations"] = max(self.sampler() - parts["activations"] - parts["head"], 0)
        if run.images is not None:
            parts |= run.images.parts(self.config, run.kind, run.ranks, self.tokens, self.sizes.hidden)
        teacher = self._teacher()
        if teacher and run.frozen is not None and run.frozen.stored:  # it is gone before the student loads
            teacher = max(teacher + parts["runtime"] - sum(parts.values()), 0)
        parts["teacher"] = teacher
        return {name: int(size) for name, size in parts.items() if size}

    def sampler(self) -> int:
        sampling = self.run.sampling
        if sampling is None or self.config.rewards.vllm_server_base_url:
            return 0
        return sampler_bytes(
            self.sizes,
            self.run.kind,
            self.element,
            prompts=-(-sampling.prompts // self.run.ranks),
            num_generations=sampling.completions,
            prompt_length=sampling.prompt_length,
            max_completion_length=self.config.sampling.max_completion_length or GRPO.max_completion_length,
            max_rows=self.config.sampling.max_num_seqs,
        )

    def offloaded(self) -> int:
        if not self.layout.offload_checkpoints:
            return 0
        each = self.tokens * self.sizes.hidden * self.residual
        return self.checkpointed * (1 << (each - 1).bit_length())  # torch pins memory in powers of two

    def checkpoint_bytes(self) -> int:
        weight = trained_weight_bytes(self.config)
        return int(weight * self.sizes.trained + self._optimizer())

    def _state(self) -> dict[str, float]:
        """Return what lasts from step to step, and the weights that a pass expands or gathers."""
        sizes = self.sizes
        trained = trained_weight_bytes(self.config)
        experts = sizes.experts / self.layout.expert_parallel_size  # those that a rank computes
        parts = {
            "weights": self._share(self._frozen_weights(trained) + trained * sizes.trained, sharded_from=3),
            "gradients": self._share(trained * sizes.trained, sharded_from=2),
        }
        if self._holds_reference():
            parts["reference model"] = self._share(sizes.parameters * self.element, sharded_from=3)
        parts["optimizer"] = self._share(self._optimizer(), sharded_from=1)
        if self._has_qat():  # the largest matrix, in bf16 and rounded, and a few copies of the part that is at work
            matrix = sizes.linear / sizes.layers / 3
            parts["rounding for qat"] = matrix * (2 + self.element) + min(matrix, 1 << 24) * 20
        if sizes.packed_experts:
            parts["expanded experts"] = experts / sizes.layers * self.element
        if self.gathers and self.config.adapter.lora_r:
            parts["gathered weights"] = (sizes.embedding + self._two_layers()) * self.element
        elif self.gathers:  # a layer comes with its gradient; the embedding's are counted with the head
            parts["gathered weights"] = sizes.embedding * 4 + self._two_layers() * 8
        return parts

    def _has_qat(self) -> bool:
        return self.config.model.qat_over(None) is not None

    def _two_layers(self) -> float:
        """Count the weights that a rank has whole while it computes one layer and gathers the next."""
        sizes = self.sizes
        experts = sizes.experts / self.layout.expert_parallel_size
        blocks = sizes.parameters - sizes.embedding - sizes.experts + experts
        return 2 * blocks / sizes.layers / self.layout.tensor_parallel_size

    def _share(self, size: float, sharded_from: int) -> float:
        """Return this rank's share of something as large as the model, which ZeRO shards from that stage on."""
        if self.run.kind != "cpu" and self.layout.fsdp_cpu_offload:
            return 0
        sizes = self.sizes
        blocks = sizes.parameters - sizes.embedding
        share = (sizes.embedding + blocks / self.model_ranks) / sizes.parameters
        if self.zero_stage >= sharded_from:
            return size * share / self.shard_ranks
        return size * share

    def _frozen_weights(self, trained_bytes: int) -> float:
        sizes = self.sizes
        adapter = self.config.adapter
        if adapter.freezes and self.config.trains:  # frozen weights are stored as the trained ones are
            return (sizes.parameters - sizes.trained) * (self.element if self.layout.deepspeed else trained_bytes)
        size: float = 0
        if sizes.trained != sizes.parameters:
            size = sizes.parameters * self.element
        return size - self.saved_by_quantization()

    def saved_by_quantization(self) -> float:
        sizes = self.sizes
        adapter = self.config.adapter
        size: float = 0
        if adapter.quantized or sizes.stored_bits:
            quantized = _FOUR_BIT_BYTES if adapter.load_in_4bit or sizes.stored_bits == 4 else 1
            if adapter.load_in_4bit and adapter.bnb_4bit_use_double_quant is False:
                quantized = _FOUR_BIT_BYTES_WITH_WIDE_SCALES
            size += sizes.linear * (self.element - quantized)
        if sizes.packed_experts:
            size += sizes.experts * (self.element - sizes.packed_experts)
        return size

    def _optimizer(self) -> float:
        sizes = self.sizes
        name = str(self.config.training.optim)
        size = _OPTIMIZER_BYTES.get(name, 8) * sizes.trained
        if name == "muon":  # a matrix has one moment, not two
            matrices = sizes.trained if self.config.adapter.lora_r else min(sizes.linear, sizes.trained)
            size -= 4 * matrices
        return size

    def _holds_reference(self) -> bool:
        """Tell whether a reference model stays loaded beside the trained one."""
        frozen = self.run.frozen
        if frozen is None or frozen.head is not None or not self.config.trains:
            return False
        if frozen.stored and not self.config.data.streaming:
            return False
        # Otherwise the trained model is its own reference, with its adapter off.
        return bool(frozen.model or self.layout.deepspeed or not self.config.adapter.lora_r)

    def _working(self) -> dict[str, float]:
        """Return what a pass takes."""
        sizes = self.sizes
        layout = self.layout
        config = self.config
        trains_base = sizes.trained == sizes.parameters or (config.adapter.freezes and config.trains)
        native = self.run.kind == "cpu" and layout.fast_paths and sizes.packed and self.run.ranks == 1
        copies = 1.0 if native and not self._has_qat() else self._copies()
        per_token = self._activations_of_a_token(copies)

        parts: dict[str, float] = {}
        parts["activations"] = self.tokens * per_token
        keeps_no_casts = native or self.gathers or self._has("linear layers") or self._has_qat()
        if trains_base and self.element != self.residual and not keeps_no_casts:
            not_recomputed = sizes.linear * (1 - self.checkpointed / sizes.layers)
            parts["activations"] += not_recomputed * self.element / layout.tensor_parallel_size  # autocast's copies

        rows = min(self.tokens, chunk_rows(sizes.vocabulary, torch.device(self.run.kind)))
        parts["head"] = rows * sizes.vocabulary * (self.element if native or self._has("the head") else 10)
        head_weights = sizes.vocabulary * sizes.hidden if trains_base else 0
        parts["head"] += 4 * head_weights  # a copy in 16 bits, and a chunk's product
        if self.run.kind == "cuda":  # all that is free again before a layer's backward pass needs its room
            later = self.tokens * self._at_work(copies)
            if self.gathers and trains_base:
                later += self._two_layers() * 6
            parts["head"] = max(parts["head"] - later, 0)
        parts["head"] += 4 * head_weights  # its gradient
        if (
            self.gathers and trains_base
        ):  # the embedding's are copied for their reduction, once the activations are gone
            freed = parts["activations"] + self._two_layers() * 6
            parts["head"] = max(parts["head"], 8 * sizes.embedding - freed)
        return parts

    def _has(self, path: str) -> bool:
        """Tell whether a GPU's fast path is on. Before the start-up check, each is taken to pass."""
        if self._has_qat() and path in ("linear layers", "feed-forward blocks"):  # they take plain layers only
            return False
        kept = self.run.fast_paths
        return self.run.kind == "cuda" and self.layout.fast_paths and (kept is None or path in kept)

    def _copies(self) -> float:
        """Fused kernels keep a layer's inputs only. Autograd keeps most of what lies between them too."""
        copies = 1.0 + sum(more for path, more in _KEPT_WITHOUT.items() if not self._has(path))
        adapter = self.config.adapter
        drops = adapter.lora_r and adapter.lora_dropout and self.config.objective_for().dropout
        if drops or adapter.use_dora or self.layout.tensor_parallel_size > 1:  # each layer is called by itself
            return max(copies, 1.25)
        return copies

    def _in_a_layer(self, copies: float) -> float:
        """Return what a layer keeps of one token."""
        sizes = self.sizes
        layout = self.layout
        tiled = min((layout.mlp_tile_tokens or self.tokens) / self.tokens, 1)
        inner = (sizes.attention_width + sizes.mlp_width * tiled) / layout.tensor_parallel_size
        return copies * (2 * sizes.hidden * self.residual + (2 * sizes.hidden + inner) * self.element)

    def _at_work(self, copies: float) -> float:
        """Return the most that a GPU holds of one token for the layer that it computes."""
        usual = self._in_a_layer(copies) * _LAYER_AT_WORK
        if not self.config.trains:
            return usual
        return max(usual, self._in_attentions_backward())

    def _in_attentions_backward(self) -> float:
        """Return what a layer holds of one token there. It is the peak once the MLP is in tiles."""
        sizes = self.sizes
        queries = (sizes.attention_width - sizes.kv_width) / 2
        with_gradients = 2 * sizes.attention_width * self.element
        scratch = 4 * queries  # the kernel sums their gradient in fp32
        if sizes.kv_width < 2 * queries:  # and forms those of keys and values for each query head
            scratch += 2 * queries * self.element
        stream = sizes.hidden * (2 * self.residual + self.element)  # the input, its gradient and its norm
        return stream + (with_gradients + scratch) / self.layout.tensor_parallel_size

    def _activations_of_a_token(self, copies: float) -> float:
        sizes = self.sizes
        layout = self.layout
        in_a_layer = self._in_a_layer(copies)
        size = self._at_work(copies) if self.run.kind == "cuda" else 2 * in_a_layer
        if self.config.trains:
            # A pipeline's first stage has fewer layers, but as many more micro-batches in flight.
            size += (sizes.layers - self.checkpointed) * in_a_layer
        if self.run.kind == "cpu" or not layout.offload_checkpoints:
            size += self.checkpointed * sizes.hidden * self.residual
        return size

    def _teacher(self) -> float:
        """Return its weights, its hidden states for a step, and the chunks of both distributions."""
        run = self.run
        sizes = run.teacher
        if sizes is None or run.frozen is None:
            return 0
        quantized = _TEACHER_BYTES.get(str(run.frozen.quantization), self.element)
        weights = sizes.parameters * self.element - (sizes.linear + sizes.experts) * (self.element - quantized)
        weights /= self.model_ranks * (self.shard_ranks if self.layout.fsdp else 1)
        groups = run.ranks / (self.model_ranks * self.layout.context_parallel_size)
        hidden = run.step_tokens * sizes.hidden * self.element / groups
        rows = min(self.tokens, chunk_rows(sizes.vocabulary * COPIES, torch.device(run.kind)))
        return weights + hidden + 16 * rows * sizes.vocabulary


def zero_stage_of(layout: LayoutSettings) -> int:
    if layout.fsdp:
        return 3
    if layout.deepspeed is None:
        return 0
    try:
        return int(json.loads(Path(layout.deepspeed).read_bytes())["zero_optimization"]["stage"])
    except (OSError, ValueError, KeyError, TypeError):  # no ZeRO, or an error that the layout's own check reports
        return 0
