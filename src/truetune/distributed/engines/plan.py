"""Gives an engine's scorer its execution plan: one that passed the start-up check, and that all ranks can share."""

from dataclasses import replace

from truetune.config import RunConfig
from truetune.distributed.context_parallel import ContextParallel
from truetune.distributed.engines.engine import Engine
from truetune.distributed.mesh import Mesh
from truetune.kernels.config import KernelConfig
from truetune.kernels.remembered import weights_identity
from truetune.kernels.selection import fast_paths_for
from truetune.kernels.startup_check import build_plan
from truetune.model.execution import ExecutionPlan
from truetune.model.fp8 import Fp8Layers
from truetune.model.scorer import Scorer
from truetune.model.spec import ModelSpec
from truetune.model.vision import Vision
from truetune.notices import notice, recorded_notices, send

_REMEMBERED_FROM_WEIGHTS = 10_000_000  # a smaller model is checked in about the time that a look-up takes


def settle_plan(engine: Engine, spec: ModelSpec, config: RunConfig, kernels: KernelConfig) -> None:
    """Build the plan, and freeze it. Every rank calls this."""
    scorer = engine.scorer
    world = engine.world
    vision = None
    if spec.images:
        vision = Vision(scorer.base, spec.images, world.device)
    identity = None
    if engine.parameter_counts[1] >= _REMEMBERED_FROM_WEIGHTS:
        identity = weights_identity(spec, config, world.rank, world.size)
    if config.training.precision == "fp8" and config.trains:
        fp8 = Fp8Layers(scorer)
    else:
        fp8 = None

    if isinstance(world, Mesh):
        plan = _build_together(scorer, kernels, vision, identity, world)
        if world.context.size > 1:
            engine.context = ContextParallel(scorer, world.context)
            plan = engine.context.divided(plan)
    else:
        plan = build_plan(scorer, kernels, vision, identity=identity)
    scorer.adopt(plan)
    if fp8 is not None:  # after the check, since its rounding would hide the errors of other kernels
        fp8.start()


def _build_together(
    scorer: Scorer, kernels: KernelConfig, vision: Vision | None, identity: str | None, mesh: Mesh
) -> ExecutionPlan:
    """Ranks of one stage make the start-up check in step. Stages make it apart, and then settle on one packing."""
    collective = scorer.sharded or mesh.tensor.size > 1
    with recorded_notices() as notices:
        offered = [path.name for path in fast_paths_for(scorer, kernels)]
        everywhere = mesh.distinct((mesh.stage.rank, offered))
        if any(stage == mesh.stage.rank and theirs != offered for stage, theirs in everywhere):
            notice(
                "fast_paths_differ",
                "The fast paths are off, which is slower: the workers do not all have the same ones.",
            )
            kernels = replace(kernels, fast_paths=False)
        plan = build_plan(scorer, kernels, vision, lambda found: mesh.agree_in_stage(found, collective), identity)
    for packing, heard in mesh.distinct((plan.packing, notices)):
        if not packing.packed:
            plan = replace(plan, packing=packing)
        for record in heard:
            if record not in notices:  # only the main rank speaks
                send(record)
    return plan
