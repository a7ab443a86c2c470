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
from truetune.distributed.context_parallel import ContextParallel
from truetune.distributed.deepspeed_config import read_zero_config
from truetune.distributed.engines.deepspeed import ZeroEngine, start_deepspeed
from truetune.distributed.engines.engine import Engine
from truetune.distributed.engines.parallel import ReplicatedEngine, ShardedEngine
from truetune.distributed.mesh import Mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.rules import ParallelConfig, check_layout, refusal_of_context
from truetune.distributed.world import World
from truetune.errors import InputError
from truetune.kernels.fixed_shapes import dense_attention
from truetune.kernels.selection import KernelConfig, fast_paths_for
from truetune.kernels.startup_check import configure
from truetune.model.checkpointing import CheckpointConfig, save_activation_memory
from truetune.model.loading import count_parameters, load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec
from truetune.model.vision import Vision
from truetune.optim.optimizers import OptimizerConfig

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NOT_IN_GRAPHS = (
    *("compile", "offload_checkpoints", "mlp_tile_tokens", "fsdp", "deepspeed"),
    *("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size"),
)


def build_engine(
    spec: ModelSpec, settings: Settings, world: World, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> Engine:
    parallel = resolve(ParallelConfig, settings)
    if parallel.deepspeed and not settings.trains:  # DeepSpeed's engine is for updates; FSDP2 shards the same weights
        parallel = replace(parallel, deepspeed="", fsdp=_zero_stage(parallel) == 3)
    check_layout(settings, world.size, spec.config, bool(spec.adapter_config.get("use_dora")))
    if settings.fixed_shapes:  # the tuned kernels work through each batch's own segments
        settings = replace(settings, fast_paths=False)
    optimizer = resolve(OptimizerConfig, settings)

    def scorer_of(model: Any) -> Scorer:
        scorer = Scorer(model, world.device, DTYPES[optimizer.precision], settings.seed)
        if settings.fixed_shapes:
            scorer.replan(attention=dense_attention)
        if spec.images:
            scorer.replan(vision=Vision(scorer.base, spec.images, world.device))
        return scorer

    def load(device: torch.device) -> Scorer:
        return scorer_of(load_model(spec, settings, device, vocab_size, marker_token_ids))

    if not isinstance(world, Mesh):
        engine = Engine(load(world.device), optimizer, world)
        configure(engine.scorer, resolve(KernelConfig, settings))
    elif (mesh := replace(world, config=parallel)).config.deepspeed:
        start_deepspeed(mesh)  # if it is missing, say so before weights load
        if (on_host := _zero_stage(parallel) == 3) and mesh.size > 1:
            console.notice("Each worker loads the whole model into host memory before ZeRO 3 shards it. fsdp does not.")
        engine = ZeroEngine(load(torch.device("cpu") if on_host else mesh.device), optimizer, mesh)
        engine.start()
        engine.scorer.sharded = True
        _configure_together(engine.scorer, settings, mesh)
    elif parallel.fsdp or mesh.data.size < mesh.size:
        parallelizer = Parallelizer(spec, settings, mesh)
        model = parallelizer.load(vocab_size, marker_token_ids)
        counts = count_parameters(model)
        parallelizer.keep_own(model)
        engine = ShardedEngine(scorer_of(model), optimizer, mesh, parallelizer)
        engine.parameter_counts = counts
        engine.scorer.sharded = parallel.fsdp  # the other layouts leave plain weights, which every fast path can use
        _configure_together(engine.scorer, settings, mesh)
        engine.scorer.sharded = True
    else:
        engine = ReplicatedEngine(load(mesh.device), optimizer, mesh)
        _configure_together(engine.scorer, settings, mesh)
    if isinstance(world, Mesh) and world.context.size > 1:
        engine.context = ContextParallel(engine.scorer, world.context)
        if reason := world.agree(engine.context.fault()):
            raise InputError(refusal_of_context(world.context.size, spec.config, reason))
    engine.reshard()
    save_activation_memory(engine.scorer, resolve(CheckpointConfig, settings))
    if settings.cuda_graphs and settings.trains:
        _use_graphs(engine.scorer, settings)
    return engine


def _use_graphs(scorer: Scorer, settings: Settings) -> None:
    from truetune.kernels.cuda import graphs

    others = [name for name in settings.changed(*_NOT_IN_GRAPHS) if getattr(settings, name)]
    reason = f"it cannot be used with {others[0]}" if others else graphs.why_not(scorer)
    if reason := reason if settings.lora_r else "it is for adapters, since it holds their gradients twice":
        console.notice(f"cuda_graphs is ignored: {reason}.")
    else:
        graphs.GraphedDecoder(scorer)
        scorer.replan(fast_paths=(*scorer.plan.fast_paths, "CUDA graphs"))


def _configure_together(scorer: Scorer, settings: Settings, mesh: Mesh) -> None:
    """Ranks of one stage make the start-up check in step. Stages make it apart, and then settle on one packing."""
    with console.recorded_notices() as notices:
        offered = [path.name for path in fast_paths_for(scorer, resolve(KernelConfig, settings))]
        everywhere = mesh.gather(offered)
        if any(everywhere[rank] != offered for rank in mesh.peers.members):
            console.notice("The fast paths are off, which is slower: the workers do not all have the same ones.")
            settings = replace(settings, fast_paths=False)
        collective = scorer.sharded or mesh.tensor.size > 1
        configure(scorer, resolve(KernelConfig, settings), lambda fault: mesh.agree_in_stage(fault, collective))
    if scorer.sharded and mesh.device.type == "cpu":
        _return_freed_memory()
    for packing, heard in mesh.gather((scorer.packing, notices)):
        if not packing.packed:
            scorer.replan(packing=packing)
        for text in heard:
            if text not in notices:  # only the main rank speaks
                console.notice(text)


def _return_freed_memory() -> None:
    """Gathered weights come and go in many sizes. Kept on glibc's heap, they would outweigh what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            libc.mallopt(option, 1 << 20)
        libc.malloc_trim(0)


def _zero_stage(parallel: ParallelConfig) -> int:
    return int(read_zero_config(parallel.deepspeed)["zero_optimization"]["stage"])
