"""`eval_tasks` on a Trainer's model."""

from truetune.config import RunConfig, combinations
from truetune.distributed.world import World
from truetune.evaluation.benchmarks.tasks import Benchmarks
from truetune.evaluation.scores import Evaluation
from truetune.runs.inputs import check_base
from truetune.training.trainer import Trainer
from truetune.training.trainer_config import settle_without_data


def run_benchmarks(benchmarks: Benchmarks, trainer: Trainer) -> Evaluation:
    """Score the weights as they are now. Every rank makes the call."""
    from truetune.evaluation.benchmarks.model import HarnessModel  # it needs the extra

    # The harness's `hf` model follows this even where it decodes greedily.
    penalty = getattr(trainer.engine.scorer.base.generation_config, "repetition_penalty", None) or 1.0
    seed = trainer.config.training.seed
    return benchmarks.evaluate(HarnessModel(trainer, trainer.sampler.sample, trainer.setup.spec, seed, penalty))


def benchmark_alone(config: RunConfig, world: World) -> Evaluation:
    """Load a model and score it, for an evaluation that has no data."""
    opened = settle_without_data(config, world)
    combinations.check(opened.setup.config)
    check_base(opened.setup.spec)
    benchmarks = Benchmarks(config)
    return run_benchmarks(benchmarks, Trainer(opened))
