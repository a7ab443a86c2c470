"""Fits a run to its device: the precision, the micro-batch and the memory savings that the user left open."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

import psutil

from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.device_memory import device_bytes
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.model.checkpointing import CheckpointConfig
from truetune.model.precision import choose_precision
from truetune.notices import notice
from truetune.planning.estimate import Estimator
from truetune.planning.hardware import gibibytes
from truetune.runs.setup import ModelSetup

HEADROOM = 0.9  # the share of memory that a run plans to use
_FASTEST_TOKENS = {"cpu": 1024, "cuda": 16384}  # the micro-batch beyond which a device gets no faster
_SMALLEST_TOKENS = 256  # below this, recomputing activations is better
_FEWEST_TO_FILL = 4096  # tokens that keep a GPU busy, however large the model
_FILLS_A_GPU = 4e13  # weights times tokens: a quarter of a second on an H100
_MLP_TILE = 4096
# Weights times tokens: a quarter of an hour on an H100, of which compiling saves more than the two minutes it takes.
_COMPILE_ABOVE = 900 * 400e12 / 6
_SEE_THE_PLAN = "truetune plan, with the same settings, says what would fit."

Setup = TypeVar("Setup", bound=ModelSetup)


def on_device(setup: Setup, world: World) -> Setup:
    """Settle the settings that depend on the machine, the same on every rank."""
    if world.device.type == "neuron":
        setup = replace(setup, config=setup.config.updated(fixed_shapes=True))
    return replace(setup, config=_fit_to_device(setup, world))


def fastest_that_fits(estimator: Estimator, config: RunConfig, available: int) -> RunConfig:
    """Return the fastest choice that fits, of what the user left open; failing that, the smallest."""
    estimator = replace(estimator, sampling=None)  # the sampler fits itself to what is free

    def fits(layout: LayoutSettings) -> bool:
        return estimator.peak(replace(config, layout=layout)) <= HEADROOM * available

    choices = [
        replace(layout, micro_batch_tokens=tokens)
        for layout in _savings(estimator, config)
        for tokens in _micro_batch_sizes(estimator, config.layout)
    ]
    chosen = next(filter(fits, choices), choices[-1])
    if chosen.gradient_checkpointing and not _asks_for_checkpointing(config.layout):
        fewer = [replace(chosen, checkpointed_layers=count) for count in range(1, estimator.sizes.layers)]
        chosen = next(filter(fits, fewer), chosen)
    return replace(config, layout=chosen)


def spare_bytes(setup: ModelSetup, world: World) -> int:
    """Return the memory that training leaves free on this rank's device at its peak."""
    estimator = replace(Estimator.of(setup, world.device.type, world.size), sampling=None)
    return max(int(HEADROOM * device_bytes(world.device)) - estimator.peak(setup.config), 0)


def savings_in_words(estimator: Estimator, config: RunConfig) -> list[str]:
    return CheckpointConfig.of(config.layout).describe(estimator.sizes.layers)


def _micro_batch_sizes(estimator: Estimator, layout: LayoutSettings) -> list[int]:
    """List the sizes to try, from the fastest down."""
    if layout.micro_batch_tokens:
        return [layout.micro_batch_tokens]
    fastest = _FASTEST_TOKENS.get(estimator.kind, _FEWEST_TO_FILL)
    # A larger model fills a GPU with fewer tokens. But sharded weights are gathered for each pass, so few are best.
    if not (layout.fsdp or layout.deepspeed):
        while fastest > _FEWEST_TO_FILL and fastest * estimator.sizes.active > _FILLS_A_GPU:
            fastest //= 2
    # With room to spare beyond the largest example, others can join it and share its system text and tools.
    roomy = estimator.largest * 3 // 2 // _SMALLEST_TOKENS * _SMALLEST_TOKENS
    fastest = max(fastest * layout.context_parallel_size, roomy)
    return [fastest >> halvings for halvings in range(8) if fastest >> halvings >= _SMALLEST_TOKENS]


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
    precision = choose_precision(asked_precision, world.device)
    config = setup.config.updated(precision=precision)
    estimator = Estimator.of(setup, world.device.type, world.size)
    available = min(world.gather(device_bytes(world.device)))

    if asked_precision is None and not config.trains:  # bf16 can move a perplexity by 1%
        exact = fastest_that_fits(estimator, config.updated(precision="fp32"), available)
        if estimator.peak(exact) <= HEADROOM * available:
            return exact
        text = f"Evaluating in {precision}, since fp32, which is more exact, may not fit."
        notice("evaluation_precision", text, settings=["precision"])
    if asked_precision is None and precision == "fp32" and world.device.type == "cuda":
        remedy = "`precision=fp16` is faster, in less memory."
        notice("no_bf16", "This GPU has no bf16, so the run is in fp32.", remedy=remedy)

    chosen = fastest_that_fits(estimator, config, available)
    _check_state_fits(estimator, chosen, available)
    _say_added_savings(estimator, config, chosen, available)
    if _pays_to_compile(estimator, chosen, setup.workload.total_tokens):
        text = "The run is long, so the model is compiled first, which takes minutes."
        notice("compiling", text, remedy="`compile=false` does not.")
        chosen = chosen.updated(compile=True)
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
    if estimator.kind != "cpu" and on_host > psutil.virtual_memory().available:
        text = f"The offloaded checkpoints take {gibibytes(on_host)} of host memory, which is more than is free."
        notice("host_memory", text, settings=["offload_checkpoints"])


def _pays_to_compile(estimator: Estimator, config: RunConfig, tokens: int) -> bool:
    """Tell whether a run of so many tokens is long enough, even at an H100's speed, to win back the compiling."""
    if config.layout.compile is not None or config.layout.cuda_graphs:
        return False
    work = estimator.sizes.active * tokens / estimator.ranks
    return estimator.kind == "cuda" and config.trains and work > _COMPILE_ABOVE
