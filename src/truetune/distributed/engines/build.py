"""Loads the model into the layout that the settings ask for."""

import ctypes
import platform
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from truetune import console
from truetune.distributed.deepspeed_config import read_zero_config
from truetune.distributed.engines.deepspeed import ZeroEngine, start_deepspeed
from truetune.distributed.engines.engine import Engine
from truetune.distributed.engines.parallel import DividedEngine, ReplicatedEngine
from truetune.distributed.mesh import Mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.rules import check_layout
from truetune.distributed.world import World
from truetune.kernels.fixed_shapes import dense_attention
from truetune.kernels.selection import fast_paths_for
from truetune.kernels.startup_check import configure
from truetune.model.loading import count_parameters, load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.model.source import ModelSource
from truetune.settings import Settings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def build_engine(
    source: ModelSource, settings: Settings, world: World, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> Engine:
    if settings.deepspeed and not settings.trains:  # DeepSpeed's engine is for updates; FSDP2 shards the same weights
        settings = replace(settings, deepspeed=None, fsdp=_zero_stage(settings) == 3)
    dora = settings.use_dora or bool(source.adapter_config.get("use_dora"))
    check_layout(replace(settings, use_dora=dora), world.size, source.config)
    if settings.fixed_shapes:  # the tuned kernels work through each batch's own segments
        settings = replace(settings, fast_paths=False)
    if not isinstance(world, Mesh):
        model = load_model(source, settings, world.device, vocab_size, marker_token_ids)
        engine = Engine(_scorer(model, settings, world), settings, world)
        configure(engine.scorer, settings)
    elif settings.deepspeed:
        engine = _on_deepspeed(source, settings, world, vocab_size, marker_token_ids)
    elif settings.fsdp or world.data_size < world.size:
        engine = _divided(source, settings, world, vocab_size, marker_token_ids)
    else:
        model = load_model(source, settings, world.device, vocab_size, marker_token_ids)
        engine = ReplicatedEngine(_scorer(model, settings, world), settings, world)
        _configure_together(engine.scorer, settings, world)
    if settings.gradient_checkpointing:
        engine.scorer.checkpoint_activations()
    return engine


def _divided(source: ModelSource, settings: Settings, mesh: Mesh, vocab_size: int, markers: Sequence[int]) -> Engine:
    division = Parallelizer(source, settings, mesh)
    model = division.load(vocab_size, markers)
    counts = count_parameters(model)
    division.keep_own(model)
    scorer = _scorer(model, settings, mesh)
    engine = DividedEngine(scorer, settings, mesh, division)
    engine.parameter_counts = counts
    scorer.sharded = settings.fsdp  # the other divisions leave plain weights, which every fast path can use
    _configure_together(scorer, settings, mesh)
    scorer.sharded = True
    engine.release()
    return engine


def _on_deepspeed(source: ModelSource, settings: Settings, mesh: Mesh, vocab: int, markers: Sequence[int]) -> Engine:
    start_deepspeed(mesh)  # if it is missing, say so before weights load
    device = torch.device("cpu") if _zero_stage(settings) == 3 else mesh.device
    if _zero_stage(settings) == 3 and mesh.size > 1:
        console.notice("Each worker loads the whole model into host memory before ZeRO 3 divides it. fsdp does not.")
    engine = ZeroEngine(_scorer(load_model(source, settings, device, vocab, markers), settings, mesh), settings, mesh)
    engine.start()
    engine.scorer.sharded = True
    _configure_together(engine.scorer, settings, mesh)
    return engine


def _scorer(model: Any, settings: Settings, world: World) -> Scorer:
    scorer = Scorer(model, world.device, DTYPES[str(settings.precision)], settings.seed)
    if settings.fixed_shapes:
        scorer.replan(attention=dense_attention)
    return scorer


def _configure_together(scorer: Scorer, settings: Settings, mesh: Mesh) -> None:
    """Ranks of one stage make the start-up check in step. Stages make it apart, and then settle on one layout."""
    with console.recorded_notices() as notices:
        offered = [path.name for path in fast_paths_for(scorer, settings)]
        everywhere = mesh.gather(offered)
        if any(everywhere[rank] != offered for rank in mesh.peers.members):
            console.notice("The fast paths are off, which is slower: the workers do not all have the same ones.")
            settings = replace(settings, fast_paths=False)
        entangled = scorer.sharded or mesh.tensor.size > 1
        configure(scorer, settings, lambda fault: mesh.agree_in_stage(fault, entangled))
    if scorer.sharded and mesh.device.type == "cpu":
        _return_freed_memory()
    for layout, heard in mesh.gather((scorer.packing, notices)):
        if not layout.packed:
            scorer.replan(packing=layout)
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


def _zero_stage(settings: Settings) -> int:
    return int(read_zero_config(str(settings.deepspeed))["zero_optimization"]["stage"])
