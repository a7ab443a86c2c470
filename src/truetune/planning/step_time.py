"""An estimate of a step's time on one rank, from round figures for its class of device. It measures nothing."""

import math
import statistics
from typing import NamedTuple

from truetune.config import RunConfig
from truetune.planning.estimate import Estimator
from truetune.planning.hardware import HOST_LINK
from truetune.planning.traffic import Exchange, exchanges, recomputed_share

# Steps differ in size, and ranks in their share, so a pass that just holds the usual share is often too small.
_SHARES = (0.85, 1.0, 1.15, 1.3)
_LAYER_SECONDS = 0.003  # the host launches a layer's kernels of both passes in this time: about 100, at 30 us each
_ONE_DIRECTION = 2  # operations for each weight and token: of a forward pass, or of either kind of gradient
_ATTENTION_BACKWARD = 2.5  # times its forward pass


class StepTime(NamedTuple):
    seconds: float
    traffic_seconds: float  # the part of them that is spent on `exchanges`
    exchanges: list[Exchange]


def step_seconds(run: Estimator, config: RunConfig) -> float:
    """Return the mean time of steps around the usual size, by which a run's choices are ranked."""
    usual = tokens_of_a_rank(run, config)
    times = [step_time(run, config, min(usual * share, run.step_tokens)) for share in _SHARES]
    return statistics.fmean(time.seconds for time in times)


def step_time(run: Estimator, config: RunConfig, tokens: float) -> StepTime:
    """Add up the arithmetic, what each pass costs whatever its size, and the traffic, none of which overlaps."""
    layout = config.layout
    budget = max(layout.micro_batch_tokens or 0, run.largest) / layout.context_parallel_size
    passes = max(math.ceil(tokens / budget), 1)
    traffic = exchanges(run, config, passes, tokens)
    waiting = sum(exchange.seconds(run) for exchange in traffic)
    working = passes * _weights_seconds(run, config) + tokens * _token_seconds(run, config)
    seconds = max(passes * _launching_seconds(run, config), working + waiting)
    stages = layout.pipeline_parallel_size
    idle = (stages - 1) / max(passes, 4 * stages)  # while a pipeline fills and drains
    return StepTime(seconds * (1 + idle), waiting, traffic)


def tokens_of_a_rank(run: Estimator, config: RunConfig) -> float:
    """Return how many tokens a rank computes in a usual step."""
    return run.usual_step_tokens * _model_ranks(config) / run.ranks


def tokens_to_keep_busy(run: Estimator, config: RunConfig) -> float:
    """Return the size of a pass below which the device waits for the host."""
    waiting = sum(exchange.seconds(run) for exchange in exchanges(run, config, passes=1, tokens=0))
    return (_launching_seconds(run, config) - _weights_seconds(run, config) - waiting) / _token_seconds(run, config)


def _model_ranks(config: RunConfig) -> int:
    return config.layout.tensor_parallel_size * config.layout.pipeline_parallel_size


def _launching_seconds(run: Estimator, config: RunConfig) -> float:
    if run.kind != "cuda":
        return 0.0
    layers = run.sizes.layers / config.layout.pipeline_parallel_size
    return layers * _LAYER_SECONDS * (1 + recomputed_share(run, config) / 2)


def _token_seconds(run: Estimator, config: RunConfig) -> float:
    sizes = run.sizes
    layout = config.layout
    recomputed = recomputed_share(run, config)
    directions = 1 + recomputed
    attention_directions = 1 + recomputed
    if config.trains:
        directions += 1 if config.adapter.lora_r else 2
        attention_directions += _ATTENTION_BACKWARD
    if layout.mlp_tile_tokens:
        directions += 1
    # A token meets half of its example's others, with its query and for its output.
    met = run.usual_length / 2 * (sizes.attention_width - sizes.kv_width) * sizes.layers
    operations = _ONE_DIRECTION * (directions * sizes.active + attention_directions * met)
    seconds = operations / _model_ranks(config) / run.speed.arithmetic
    if layout.offload_checkpoints:
        there_and_back = 2 * recomputed * sizes.layers * sizes.hidden * 2
        seconds += there_and_back / HOST_LINK
    return seconds


def _weights_seconds(run: Estimator, config: RunConfig) -> float:
    """Each pass reads the weights twice, and adds to the gradients."""
    weights = 2 * 2 * run.sizes.parameters / _model_ranks(config)
    gradients = 4 * run.sizes.trained / _model_ranks(config)
    seconds = (weights + 3 * gradients) / run.speed.memory
    if config.layout.fsdp_cpu_offload:
        seconds += (weights + gradients) / run.ranks / HOST_LINK
    return seconds
