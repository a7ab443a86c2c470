"""An estimate of a step's time on one rank. It is good enough to rank a run's choices, and is never shown."""

import math
import statistics

from truetune.config import RunConfig
from truetune.planning.estimate import Estimator, zero_stage_of

# Steps differ in size, and ranks in their share, so a pass that just holds the usual share is often too small.
_SHARES = (0.85, 1.0, 1.15, 1.3)
_LAYER_SECONDS = 0.003  # the host launches a layer's kernels of both passes in this time: about 100, at 30 us each
_HOST_LINK = 20e9  # bytes a second, between a GPU and pinned memory
_ONE_DIRECTION = 2  # operations for each weight and token: of a forward pass, or of either kind of gradient


def step_seconds(run: Estimator, config: RunConfig) -> float:
    """Add up the arithmetic, the recomputation, and what each pass costs whatever its size."""
    layout = config.layout
    usual = tokens_of_a_rank(run, config)
    budget = max(layout.micro_batch_tokens or 0, run.largest) / layout.context_parallel_size
    launching = _launching_seconds(run, config)
    for_a_pass = _weights_seconds(run, config)
    for_a_token = _token_seconds(run, config)

    def seconds(tokens: float) -> float:
        passes = max(math.ceil(tokens / budget), 1)
        return max(passes * launching, passes * for_a_pass + tokens * for_a_token)

    return statistics.fmean(seconds(min(usual * share, run.step_tokens)) for share in _SHARES)


def tokens_of_a_rank(run: Estimator, config: RunConfig) -> float:
    """Return how many tokens a rank computes in a usual step."""
    return run.usual_step_tokens * _model_ranks(config) / run.ranks


def tokens_to_keep_busy(run: Estimator, config: RunConfig) -> float:
    """Return the size of a pass below which the device waits for the host."""
    return (_launching_seconds(run, config) - _weights_seconds(run, config)) / _token_seconds(run, config)


def _model_ranks(config: RunConfig) -> int:
    return config.layout.tensor_parallel_size * config.layout.pipeline_parallel_size


def _recomputed(run: Estimator, config: RunConfig) -> float:
    """Return the share of the layers whose forward pass is made twice."""
    layout = config.layout
    if not layout.gradient_checkpointing:
        return 0.0
    return min((layout.checkpointed_layers or run.sizes.layers) / run.sizes.layers, 1.0)


def _launching_seconds(run: Estimator, config: RunConfig) -> float:
    if run.kind != "cuda":
        return 0.0
    layers = run.sizes.layers / config.layout.pipeline_parallel_size
    return layers * _LAYER_SECONDS * (1 + _recomputed(run, config) / 2)


def _token_seconds(run: Estimator, config: RunConfig) -> float:
    sizes = run.sizes
    layout = config.layout
    directions = 1 + _recomputed(run, config)
    if config.trains:
        directions += 1 if config.adapter.lora_r else 2
    if layout.mlp_tile_tokens:
        directions += 1
    seconds = directions * _ONE_DIRECTION * sizes.active / _model_ranks(config) / run.speed.arithmetic
    if layout.offload_checkpoints:
        there_and_back = 2 * _recomputed(run, config) * sizes.layers * sizes.hidden * 2
        seconds += there_and_back / _HOST_LINK
    return seconds


def _weights_seconds(run: Estimator, config: RunConfig) -> float:
    """Each pass reads the weights twice, and adds to the gradients. Sharded ones cross the link, with no overlap."""
    weights = 2 * 2 * run.sizes.parameters / _model_ranks(config)
    gradients = 4 * run.sizes.trained / _model_ranks(config)
    seconds = (weights + 3 * gradients) / run.speed.memory
    stage = zero_stage_of(config.layout) if run.ranks > _model_ranks(config) else 0
    if stage >= 2:
        seconds += gradients / run.speed.link
    if stage == 3:
        seconds += weights / run.speed.link
    if config.layout.fsdp_cpu_offload:
        seconds += (weights + gradients) / run.ranks / _HOST_LINK
    return seconds
