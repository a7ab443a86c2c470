"""Loads the model into the layout that the settings ask for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from truetune.config import LayoutSettings, RunConfig
from truetune.distributed.deepspeed_config import zero_stage
from truetune.distributed.device_memory import use_expandable_segments
from truetune.distributed.engines.deepspeed import ZeroEngine, start_deepspeed
from truetune.distributed.engines.engine import Engine
from truetune.distributed.engines.parallel import ReplicatedEngine, ShardedEngine
from truetune.distributed.engines.plan import settle_plan
from truetune.distributed.engines.screening import screening_meanwhile
from truetune.distributed.mesh import Mesh
from truetune.distributed.parallelize import Parallelizer
from truetune.distributed.rules import check_layout, refusal_of
from truetune.distributed.sharded_loading import BlockLoader
from truetune.distributed.world import World
from truetune.errors import InputError, gpu_faults_explained
from truetune.kernels.config import KernelConfig, PassShapes
from truetune.kernels.cpu.allocator import return_freed_memory
from truetune.model.loading import count_parameters, load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec
from truetune.optim.optimizers import OptimizerConfig


@gpu_faults_explained()
def build_engine(
    spec: ModelSpec,
    config: RunConfig,
    world: World,
    vocab_size: int,
    marker_token_ids: Sequence[int] = (),
    passes: PassShapes | None = None,
) -> Engine:
    """Load the model, and give its scorer a plan that is checked for the run's `passes`."""
    check_layout(config, world.size, spec.config, bool(spec.adapter_config.get("use_dora")))
    use_expandable_segments(world.device)
    builder = _Builder(spec, config, vocab_size, marker_token_ids)
    kernels = KernelConfig.of(config, passes or PassShapes())
    with screening_meanwhile(spec, config, kernels, world) as rejections:
        if isinstance(world, Mesh):
            engine = builder.on_mesh(world.in_layout(_layout_in_use(config)))
        else:
            engine = Engine(builder.whole_scorer(world, world.device), OptimizerConfig.of(config), world)
    if engine.scorer.sharded and world.device.type == "cpu":
        return_freed_memory()  # before the check, whose passes would fragment the heap for good
    settle_plan(engine, spec, config, replace(kernels, rejected=tuple(rejections.paths)))
    if isinstance(engine, ShardedEngine):
        engine.scorer.sharded = True
    if engine.context is not None:
        reason = world.agree(engine.context.why_results_differ())
        if reason is not None:
            size = config.layout.context_parallel_size
            raise InputError.from_notice(refusal_of("context_parallel_size", size, spec.config, reason))
    engine.reshard()
    return engine


def _layout_in_use(config: RunConfig) -> LayoutSettings:
    """DeepSpeed's engine is for updates. A model that only scores has the same weights sharded by FSDP2."""
    layout = config.layout
    if layout.deepspeed and not config.trains:
        return replace(layout, deepspeed=None, fsdp=zero_stage(layout.deepspeed) == 3)
    return layout


@dataclass(frozen=True)
class _Builder:
    spec: ModelSpec
    config: RunConfig
    vocab_size: int
    marker_token_ids: Sequence[int]

    def on_mesh(self, mesh: Mesh) -> Engine:
        if mesh.config.deepspeed:
            return self._with_deepspeed(mesh, mesh.config.deepspeed)
        if mesh.config.fsdp or mesh.data.size < mesh.size:
            return self._in_parts(mesh)
        return ReplicatedEngine(self.whole_scorer(mesh, mesh.device), OptimizerConfig.of(self.config), mesh)

    def whole_scorer(self, world: World, device: torch.device) -> Scorer:
        """Load the whole model onto `device`."""
        return self._scorer(load_model(self.spec, self.config, device, self.vocab_size, self.marker_token_ids), world)

    def _with_deepspeed(self, mesh: Mesh, zero_config: str) -> Engine:
        start_deepspeed(mesh)  # if it is missing, say so before weights load
        if zero_stage(zero_config) == 3:
            loader = BlockLoader(self.spec, self.config, mesh)
            model = loader.load(self.vocab_size, self.marker_token_ids)
            engine = ZeroEngine(self._scorer(model, mesh), OptimizerConfig.of(self.config), mesh)
            engine.partition(loader.whole)
        else:
            engine = ZeroEngine(self.whole_scorer(mesh, mesh.device), OptimizerConfig.of(self.config), mesh)
        engine.start()
        engine.scorer.sharded = True
        return engine

    def _in_parts(self, mesh: Mesh) -> Engine:
        parallelizer = Parallelizer(self.spec, self.config, mesh)
        model = parallelizer.load(self.vocab_size, self.marker_token_ids)
        counts = count_parameters(model)
        parallelizer.keep_own(model)
        engine = ShardedEngine(self._scorer(model, mesh), OptimizerConfig.of(self.config), mesh, parallelizer)
        engine.parameter_counts = counts
        engine.scorer.sharded = mesh.config.fsdp  # the other layouts leave plain weights, which every fast path can use
        return engine

    def _scorer(self, model: PreTrainedModel, world: World) -> Scorer:
        training = self.config.training
        return Scorer(model, world.device, DTYPES[training.precision or "fp32"], training.seed)
