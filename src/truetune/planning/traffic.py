"""What one rank exchanges with the others in a step, as a list of collectives."""

from dataclasses import dataclass
from typing import Literal

from truetune.config import RunConfig
from truetune.model.precision import computed_value_bytes, storage_dtype, trained_weight_bytes
from truetune.planning.estimate import Estimator, zero_stage_of

Kind = Literal["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send"]

_HOP_SECONDS = 5e-6  # from one rank of a ring to the next
_DDP_BUCKET_BYTES = 25 * 2**20


@dataclass(frozen=True)
class Exchange:
    """A step's collectives of one kind, on one group."""

    what: str  # weights, gradients or activations
    kind: Kind
    payload: float  # bytes of the whole tensors, over all the calls
    calls: float
    ranks: int  # of the group
    stride: int  # between the ranks of neighbours in the group

    @property
    def sent(self) -> float:
        """The bytes that leave a rank."""
        if self.kind == "send":
            return self.payload
        return self._rounds * self.payload * (self.ranks - 1) / self.ranks

    def seconds(self, run: Estimator) -> float:
        """A ring leaves a machine by the network cards of all its ranks there. Other traffic has one card."""
        on_a_machine = max(run.machine_size // self.stride, 1)
        rate = run.speed.link
        hops = 1
        is_ring = self.kind not in ("all-to-all", "send")
        if is_ring:
            hops = self._rounds * (self.ranks - 1)
        if self.ranks > on_a_machine:
            rate = min(rate, run.speed.network * (on_a_machine if is_ring else 1))
        return self.sent / rate + self.calls * hops * _HOP_SECONDS

    @property
    def _rounds(self) -> int:
        return 2 if self.kind == "all-reduce" else 1


def exchanges(run: Estimator, config: RunConfig, passes: float, tokens: float) -> list[Exchange]:
    """List the traffic of a step in which a rank computes `tokens` in so many `passes`."""
    step = _Step(run, config, passes, tokens)
    found = [*step.weights(), *step.gradients(), *step.activations()]
    return [exchange for exchange in found if exchange.ranks > 1 and exchange.payload]


def recomputed_share(run: Estimator, config: RunConfig) -> float:
    """Return the share of the layers whose forward pass is made twice."""
    layout = config.layout
    if not layout.gradient_checkpointing:
        return 0.0
    return min((layout.checkpointed_layers or run.sizes.layers) / run.sizes.layers, 1.0)


class _Step:
    def __init__(self, run: Estimator, config: RunConfig, passes: float, tokens: float) -> None:
        self.run = run
        self.sizes = run.sizes
        self.config = config
        self.layout = layout = config.layout
        self.passes = passes
        self.tokens = tokens
        self.element = computed_value_bytes(config)
        self.layers = run.sizes.layers / layout.pipeline_parallel_size
        self.model_ranks = layout.tensor_parallel_size * layout.pipeline_parallel_size
        self.data_ranks = max(run.ranks // self.model_ranks, 1)
        self.shard_ranks = layout.fsdp_shard_size or self.data_ranks
        self.zero_stage = zero_stage_of(layout)
        self.directions = 2 if config.trains else 1

    def weights(self) -> list[Exchange]:
        """Blocks are gathered for each direction of a pass, and the embedding and the head once."""
        if self.zero_stage == 0:
            return []
        if self.zero_stage < 3:  # each rank updates its share, and gets the others'
            return [self._over_shards("weights", "all-gather", self._trained * self.element, self.layers)]
        sizes = self.sizes
        blocks = (sizes.parameters - sizes.embedding) * self.element - self.run.saved_by_quantization(self.config)
        if self.config.adapter.lora_r:
            blocks += 4 * sizes.trained
        experts = self._share_of_experts * blocks
        blocks += 4 * self._adapter_padding
        times = self.passes * self.directions
        tables = self.passes * sizes.embedding * storage_dtype(self.config).itemsize
        payload = times * (blocks - experts) / self.model_ranks + tables
        return [
            self._over_shards("weights", "all-gather", payload, times * self.layers),
            self._over_same_experts("weights", "all-gather", times * experts, times * self.layers),
        ]

    def gradients(self) -> list[Exchange]:
        if not self.config.trains:
            return []
        stride = self.layout.tensor_parallel_size
        if self.zero_stage < 2:
            size = self._trained * trained_weight_bytes(self.config)
            calls = max(min(size / _DDP_BUCKET_BYTES, 7 * self.layers), 1)
            return [Exchange("gradients", "all-reduce", size, calls, self.data_ranks, stride)]
        size = 4 * (self._trained + self._adapter_padding / self.model_ranks)
        experts = 4 * self._share_of_experts * self._trained_in_blocks
        calls = self.passes * self.layers
        replicas = self.data_ranks // self.shard_ranks
        return [
            self._over_shards("gradients", "reduce-scatter", self.passes * (size - experts), calls),
            self._over_same_experts("gradients", "reduce-scatter", self.passes * experts, calls),
            Exchange(
                "gradients", "all-reduce", size / self.shard_ranks, self.layers, replicas, stride * self.shard_ranks
            ),
        ]

    def activations(self) -> list[Exchange]:
        sizes = self.sizes
        layout = self.layout
        tensor = layout.tensor_parallel_size
        stages = layout.pipeline_parallel_size
        layer_runs = self.layers * (self.directions + recomputed_share(self.run, self.config))
        calls = 2 * self.passes * layer_runs
        stream = self.tokens * sizes.hidden * self.element
        attention = self.tokens * sizes.attention_width * self.element / tensor
        residual = self.tokens * sizes.hidden * storage_dtype(self.config).itemsize
        routed = 2 * layer_runs * residual * sizes.experts_used
        between_stages = self.directions * residual
        return [
            Exchange("activations", "all-reduce", 2 * layer_runs * stream, calls, tensor, 1),
            Exchange("activations", "all-to-all", layer_runs * attention, calls, layout.context_parallel_size, tensor),
            Exchange("activations", "all-to-all", routed, calls, layout.expert_parallel_size, 1),
            Exchange("activations", "send", between_stages, 2 * self.passes, stages, self.run.ranks // stages),
        ]

    @property
    def _trained_in_blocks(self) -> float:
        if self.sizes.trained == self.sizes.parameters:
            return self.sizes.trained - self.sizes.embedding
        return self.sizes.trained

    @property
    def _trained(self) -> float:
        """The trained weights of a rank's part of the model, before they are sharded."""
        return self.sizes.trained - self._trained_in_blocks * (1 - 1 / self.model_ranks)

    @property
    def _share_of_experts(self) -> float:
        return self.sizes.experts / (self.sizes.parameters - self.sizes.embedding)

    @property
    def _adapter_padding(self) -> int:
        """FSDP2 gives every rank as many rows, and a LoRA's first matrix has only `lora_r` of them."""
        if not self.layout.fsdp:
            return 0
        return self.sizes.adapter_inputs * (-(self.config.adapter.lora_r or 0) % self.shard_ranks)

    def _over_shards(self, what: str, kind: Kind, payload: float, calls: float) -> Exchange:
        return Exchange(what, kind, payload, calls, self.shard_ranks, self.layout.tensor_parallel_size)

    def _over_same_experts(self, what: str, kind: Kind, all_experts: float, calls: float) -> Exchange:
        """A stack is sharded by expert, and padded in the same way."""
        size = self.layout.expert_parallel_size
        ranks = self.shard_ranks // size
        own = max(self.sizes.expert_count // size, 1)
        padded = own + -own % ranks if self.layout.fsdp else own
        return Exchange(what, kind, all_experts / size * padded / own, calls, ranks, size)
