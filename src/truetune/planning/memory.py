"""Fits a run to its device: the precision, the micro-batch and the memory savings that the user left open."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.device_memory import device_bytes, host_bytes_free
from truetune.distributed.rules import check_layout
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.model.checkpointing import CheckpointConfig
from truetune.model.precision import choose_precision, say_default_precision, why_not_fp16
from truetune.notices import notice
from truetune.planning.estimate import PATHS_THAT_SAVE_MEMORY, Estimator
from truetune.planning.hardware import gibibytes
from truetune.planning.step_time import step_seconds, tokens_of_a_rank, tokens_to_keep_busy
from truetune.runs.setup import ModelSetup

HEADROOM = 0.9  # the share of memory that a run plans to use
_USUAL_TOKENS = {"cpu": 1024, "cuda": 4096}  # of a micro-batch; a CPU gets no faster beyond that
_MOST_GPU_TOKENS = 16384
_SMALLEST_TOKENS = 256
_AS_FAST = 1.05  # the estimate of a step's time cannot tell choices apart that are closer
_MLP_TILE = 4096
_SMALLEST_TO_FILL_A_GPU = 1e8  # weights; for a smaller model, no batch of a sensible size does
# Weights times tokens: a quarter of an hour on an H100, of which compiling saves more than the two minutes it takes.
_COMPILE_ABOVE = 900 * 400e12 / 6
_SEE_THE_PLAN = "truetune plan, with the same settings, says what would fit."

Setup = TypeVar("Setup", bound=ModelSetup)


def on_device(setup: Setup, world: World) -> Setup:
    """Settle the settings that depend on the machine, the same on every rank."""
    check_layout(setup.config, world.size, setup.spec.config)  # before a teacher or a reference model loads
    if world.device.type == "neuron":
        setup = replace(setup, config=setup.config.updated(fixed_shapes=True))
    return replace(setup, config=_fit_to_device(setup, world))


def fastest_that_fits(estimator: Estimator, config: RunConfig, available: int) -> RunConfig:
    """Return the fastest choice that fits, of what the user left open; failing that, the smallest."""
    estimator = replace(estimator, sampling=None)  # the sampler fits itself to what is free
    sizes = _shard_sizes(estimator, config.layout)
    choices = [_fastest_passes(estimator, config.updated(fsdp_shard_size=size), available) for size in sizes]
    fitting = [choice for choice in choices if estimator.peak(choice) <= HEADROOM * available]
    if not fitting:
        return choices[0]
    seconds = [step_seconds(estimator, choice) for choice in fitting]
    return next(choice for choice, time in zip(fitting, seconds, strict=True) if time <= _AS_FAST * min(seconds))


def _shard_sizes(estimator: Estimator, layout: LayoutSettings) -> list[int | None]:
    """List the sizes of FSDP2's groups to try: all the ranks, and then fewer and fewer whole machines."""
    if not layout.fsdp or layout.fsdp_shard_size or estimator.kind != "cuda":
        return [layout.fsdp_shard_size]
    ranks = estimator.ranks // (layout.tensor_parallel_size * layout.pipeline_parallel_size)
    on_a_machine = max(estimator.machine_size // layout.tensor_parallel_size, 1)
    unit = math.lcm(on_a_machine, layout.expert_parallel_size, layout.context_parallel_size)
    return [None, *(size for size in reversed(range(unit, ranks, unit)) if size > 1 and ranks % size == 0)]


def _fastest_passes(estimator: Estimator, config: RunConfig, available: int) -> RunConfig:
    """Choose the micro-batch and the memory savings."""

    def fits(layout: LayoutSettings) -> bool:
        return estimator.peak(replace(config, layout=layout)) <= HEADROOM * available

    sizes = _micro_batch_sizes(estimator, config.layout)
    choices = [replace(layout, micro_batch_tokens=tokens) for layout in _savings(estimator, config) for tokens in sizes]
    if not fits(choices[-1]):
        return replace(config, layout=choices[-1])
    fitting = list(filter(fits, choices))
    if not _asks_for_checkpointing(config.layout):
        fitting = [_with_fewest_checkpoints(layout, estimator.sizes.layers, fits) for layout in fitting]

    seconds = [step_seconds(estimator, replace(config, layout=layout)) for layout in fitting]
    as_fast = [(time, layout) for time, layout in zip(seconds, fitting, strict=True) if time <= _AS_FAST * min(seconds)]
    roomy = _roomy_size(estimator, config.layout)

    def preference(choice: tuple[float, LayoutSettings]) -> tuple[int, float]:
        """Memory that buys next to no time is left free."""
        time, layout = choice
        return max(layout.micro_batch_tokens or 0, roomy), time

    return replace(config, layout=min(as_fast, key=preference)[1])


def _with_fewest_checkpoints(
    layout: LayoutSettings, layers: int, fits: Callable[[LayoutSettings], bool]
) -> LayoutSettings:
    if not layout.gradient_checkpointing:
        return layout
    counts = range(1, layers)
    place = bisect_left(counts, True, key=lambda count: fits(replace(layout, checkpointed_layers=count)))
    if place == len(counts):
        return layout
    return replace(layout, checkpointed_layers=counts[place])


def with_fast_paths(setup: Setup, world: World, kept: tuple[str, ...]) -> Setup:
    """Shrink the micro-batch if it no longer fits, now that the start-up check has turned fast paths off."""
    config = setup.config
    if world.device.type != "cuda" or config.layout.fixed_shapes or not config.layout.fast_paths:
        return setup
    kept = min(world.distinct(kept), key=len)
    if PATHS_THAT_SAVE_MEMORY.issubset(kept):
        return setup
    available = world.minimum(device_bytes(world.device))
    smaller = fitted_to_fast_paths(Estimator.on(setup, world), config, available, kept)
    tokens = smaller.layout.micro_batch_tokens
    if tokens != config.layout.micro_batch_tokens:
        text = f"Without the fast paths that are off, a pass takes more memory, so it is cut to {tokens:,} tokens."
        notice("saves_memory", text, settings=["micro_batch_tokens"])
    return replace(setup, config=smaller)


def fitted_to_fast_paths(estimator: Estimator, config: RunConfig, available: int, kept: tuple[str, ...]) -> RunConfig:
    """Return the config with a micro-batch that fits as well with the `kept` paths as it did with all."""
    planned = replace(estimator, sampling=None)
    checked = replace(planned, fast_paths=kept)
    room = max(HEADROOM * available, planned.peak(config))
    tokens = config.layout.micro_batch_tokens or 0
    smallest = max(estimator.largest, _SMALLEST_TOKENS)
    while tokens > smallest and checked.peak(config) > room:
        tokens = max(tokens * 7 // 8, smallest)
        config = config.updated(micro_batch_tokens=tokens)
    return config


def spare_bytes(setup: ModelSetup, world: World) -> int:
    """Return the memory that training leaves free on this rank's device at its peak."""
    estimator = replace(Estimator.on(setup, world), sampling=None)
    return max(int(HEADROOM * device_bytes(world.device)) - estimator.peak(setup.config), 0)


def savings_in_words(estimator: Estimator, config: RunConfig) -> list[str]:
    return CheckpointConfig.of(config.layout).describe(estimator.sizes.layers)


def _micro_batch_sizes(estimator: Estimator, layout: LayoutSettings) -> list[int]:
    """List the sizes to try, from the largest down."""
    if layout.micro_batch_tokens:
        return [layout.micro_batch_tokens]
    roomy = _roomy_size(estimator, layout)
    largest = roomy
    if estimator.kind == "cuda":
        largest = max(_MOST_GPU_TOKENS * layout.context_parallel_size, roomy)
    sizes = {roomy} | {largest >> halvings for halvings in range(8)}
    if estimator.kind == "cuda":  # a pass costs more there, so the sizes lie closer
        sizes |= {size * eighths // 8 for size in sizes for eighths in (5, 6, 7) if size > _USUAL_TOKENS["cuda"]}
    return sorted((size for size in sizes if size >= _SMALLEST_TOKENS), reverse=True)


def _roomy_size(estimator: Estimator, layout: LayoutSettings) -> int:
    """With room to spare beyond the largest example, others can join it and share its system text and tools."""
    usual = _USUAL_TOKENS.get(estimator.kind, _USUAL_TOKENS["cuda"]) * layout.context_parallel_size
    return max(usual, estimator.largest * 3 // 2 // _SMALLEST_TOKENS * _SMALLEST_TOKENS)


def _savings(estimator: Estimator, config: RunConfig) -> Iterator[LayoutSettings]:
    """Yield ways to keep fewer activations, from the fastest to the smallest. Each leaves what the user chose."""
    layout = config.layout
    if not config.trains or not _asks_for_checkpointing(layout):
        yield replace(layout, gradient_checkpointing=False, offload_checkpoints=None, checkpointed_layers=None)
    if not config.trains or layout.gradient_checkpointing is False:
        return
    layout = replace(layout, gradient_checkpointing=True)
    yield layout
    if layout.offload_checkpoints is None and estimator.kind == "cuda":
        layout = replace(layout, offload_checkpoints=True)
        yield layout
    if layout.mlp_tile_tokens is None and estimator.largest > _MLP_TILE and not estimator.sizes.experts:
        yield replace(layout, mlp_tile_tokens=_MLP_TILE)


def _asks_for_checkpointing(layout: LayoutSettings) -> bool:
    return bool(layout.gradient_checkpointing or layout.checkpointed_layers or layout.offload_checkpoints)


def _fit_to_device(setup: ModelSetup, world: World) -> RunConfig:
    asked_precision = setup.config.training.precision
    against_fp16 = why_not_fp16(setup.config, setup.spec.text_config.model_type)
    precision = choose_precision(asked_precision, world.device, may_take_fp16=against_fp16 is None)
    config = setup.config.updated(precision=precision)
    estimator = Estimator.on(setup, world)
    available = world.minimum(device_bytes(world.device))

    if asked_precision is None and not config.trains:  # bf16 can move a perplexity by 1%
        exact = fastest_that_fits(estimator, config.updated(precision="fp32"), available)
        if estimator.peak(exact) <= HEADROOM * available:
            return exact
        text = f"Evaluating in {precision}, since fp32, which is more exact, may not fit."
        notice("evaluation_precision", text, settings=["precision"])
    if asked_precision is None:
        say_default_precision(precision, world.device, against_fp16)

    chosen = fastest_that_fits(estimator, config, available)
    _check_state_fits(estimator, chosen, available)
    _say_added_savings(estimator, config, chosen, available)
    if _is_fp8_on_a_gpu(estimator, chosen) and chosen.layout.compile is None:
        text = "FP8's casts cost more than it saves unless they are fused, so the model is compiled first."
        notice("compiling", text, settings=["precision"])
        chosen = chosen.updated(compile=True)
    if _pays_to_compile(estimator, chosen, setup.workload.total_tokens):
        text = "The run is long, so the model is compiled first, which takes minutes."
        notice("compiling", text, remedy="`compile=false` does not.")
        chosen = chosen.updated(compile=True)
    if chosen.layout.fsdp_shard_size != config.layout.fsdp_shard_size:
        text = f"Weights are sharded within groups of {chosen.layout.fsdp_shard_size} GPUs, to keep traffic near."
        notice("hybrid_sharding", text, settings=["fsdp_shard_size"])
    say_if_the_host_limits(estimator, chosen)
    peak = estimator.peak(chosen)
    if peak > available:
        text = f"This run may need {gibibytes(peak)}, and the device has {gibibytes(available)}."
        notice("may_not_fit", text, remedy=_SEE_THE_PLAN)
    return chosen


def _check_state_fits(estimator: Estimator, config: RunConfig, available: int) -> None:
    """Refuse a run that no micro-batch, however small, would help."""
    if config.layout.deepspeed:  # it can keep state elsewhere
        return
    names = ["weights", "gradients"]
    if "paged" not in str(config.training.optim):
        names.append("optimizer")
    parts = {name: size for name, size in estimator.parts(config).items() if name in names}
    if sum(parts.values()) > available:
        listed = ", ".join(f"{name} {gibibytes(size)}" for name, size in parts.items())
        raise InputError(
            f"{config.model.name} does not fit, whatever the data: it needs {listed}, and the device has "
            f"{gibibytes(available)}.",
            remedy=_SEE_THE_PLAN,
        )


def _say_added_savings(estimator: Estimator, asked: RunConfig, chosen: RunConfig, available: int) -> None:
    if _asks_for_checkpointing(asked.layout):
        asked = asked.updated(gradient_checkpointing=True)
    added = [words for words in savings_in_words(estimator, chosen) if words not in savings_in_words(estimator, asked)]
    if added:
        text = f"To fit in {gibibytes(available)}, the run uses {' and '.join(added)}, which is slower."
        notice("saves_memory", text, settings=["gradient_checkpointing"])
    on_host = estimator.offloaded(chosen)
    if estimator.kind != "cpu" and on_host > host_bytes_free():
        text = f"The offloaded checkpoints take {gibibytes(on_host)} of host memory a worker, more than is free."
        notice("host_memory", text, settings=["offload_checkpoints"])


def say_if_the_host_limits(estimator: Estimator, config: RunConfig) -> None:
    """A step's size is the same on any layout, so each further GPU gets less of it."""
    training = config.training
    if estimator.kind != "cuda" or estimator.ranks == 1 or not config.trains:
        return
    share = max(tokens_of_a_rank(estimator, config), 1)
    needed = tokens_to_keep_busy(estimator, config)
    if share >= needed or estimator.sizes.active < _SMALLEST_TO_FILL_A_GPU:
        return
    factor = 2 ** math.ceil(math.log2(needed / share))
    setting = "batch_tokens" if training.batch_tokens else "batch_size"
    notice(
        "host_is_the_limit",
        f"Each GPU gets about {share:,.0f} tokens of a step. Below about {round(needed, -2):,.0f} it is likely to "
        "wait for the host.",
        remedy=f"`{setting}={factor * config.value(setting)}` keeps it busy, in fewer and larger updates. "
        "With the same updates, a lower `nproc` is about as fast.",
    )


def _is_fp8_on_a_gpu(estimator: Estimator, config: RunConfig) -> bool:
    return estimator.kind == "cuda" and config.trains and config.training.precision == "fp8"


def _pays_to_compile(estimator: Estimator, config: RunConfig, tokens: int) -> bool:
    """Tell whether a run of so many tokens is long enough, even at an H100's speed, to win back the compiling."""
    if config.layout.compile is not None:
        return False
    work = estimator.sizes.active * tokens / estimator.ranks
    return estimator.kind == "cuda" and config.trains and work > _COMPILE_ABOVE
