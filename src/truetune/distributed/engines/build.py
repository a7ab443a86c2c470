"""Loads the model into the layout that the settings ask for."""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from truetune import console
from truetune.config import Settings
from truetune.config.resolved import resolve
from truetune.distributed.deepspeed_config import read_zero_config
from truetune.distributed.engines.deepspeed import ZeroEngine, start_deepspeed
from truetune.distributed.engines.engine import Engine
from truetune.distributed.engines.parallel import ReplicatedEngine, ShardedEngine
from truetune.distributed.engines.plan import settle_plan
from truetune.distributed.mesh import Mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.rules import ParallelConfig, check_layout, refusal_of_context
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.kernels.config import Passes
from truetune.model.loading import count_parameters, load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec
from truetune.optim.optimizers import OptimizerConfig

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def build_engine(
    spec: ModelSpec,
    settings: Settings,
    world: World,
    vocab_size: int,
    marker_token_ids: Sequence[int] = (),
    passes: Passes | None = None,
) -> Engine:
    """Load the model, and give its scorer a plan that is checked for the run's `passes`."""
    parallel = resolve(ParallelConfig, settings)
    if parallel.deepspeed and not settings.trains:  # DeepSpeed's engine is for updates; FSDP2 shards the same weights
        parallel = replace(parallel, deepspeed="", fsdp=_zero_stage(parallel) == 3)
    check_layout(settings, world.size, spec.config, bool(spec.adapter_config.get("use_dora")))
    optimizer = resolve(OptimizerConfig, settings)

    def scorer_of(model: Any) -> Scorer:
        return Scorer(model, world.device, DTYPES[optimizer.precision], settings.seed)

    def load(device: torch.device) -> Scorer:
        return scorer_of(load_model(spec, settings.to_config(), device, vocab_size, marker_token_ids))

    if not isinstance(world, Mesh):
        engine = Engine(load(world.device), optimizer, world)
    elif (mesh := replace(world, config=parallel)).config.deepspeed:
        start_deepspeed(mesh)  # if it is missing, say so before weights load
        if (on_host := _zero_stage(parallel) == 3) and mesh.size > 1:
            console.notice("Each worker loads the whole model into host memory before ZeRO 3 shards it. fsdp does not.")
        engine = ZeroEngine(load(torch.device("cpu") if on_host else mesh.device), optimizer, mesh)
        engine.start()
        engine.scorer.sharded = True
    elif parallel.fsdp or mesh.data.size < mesh.size:
        parallelizer = Parallelizer(spec, settings, mesh)
        model = parallelizer.load(vocab_size, marker_token_ids)
        counts = count_parameters(model)
        parallelizer.keep_own(model)
        engine = ShardedEngine(scorer_of(model), optimizer, mesh, parallelizer)
        engine.parameter_counts = counts
        engine.scorer.sharded = parallel.fsdp  # the other layouts leave plain weights, which every fast path can use
    else:
        engine = ReplicatedEngine(load(mesh.device), optimizer, mesh)
    gathers_weights = engine.scorer.sharded
    settle_plan(engine, spec, settings.to_config(), passes or Passes())
    if gathers_weights and world.device.type == "cpu":
        _return_freed_memory()
    if isinstance(engine, ShardedEngine):
        engine.scorer.sharded = True
    if engine.context is not None and isinstance(world, Mesh):
        reason = world.agree(engine.context.fault())
        if reason is not None:
            raise InputError(refusal_of_context(world.context.size, spec.config, reason))
    engine.reshard()
    return engine


def _return_freed_memory() -> None:
    """Gathered weights come and go in many sizes. Kept on glibc's heap, they would outweigh what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            libc.mallopt(option, 1 << 20)
        libc.malloc_trim(0)


def _zero_stage(parallel: ParallelConfig) -> int:
    return int(read_zero_config(parallel.deepspeed)["zero_optimization"]["stage"])
