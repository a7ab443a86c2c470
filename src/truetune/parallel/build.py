"""Loads the model into the layout that the settings ask for."""

from collections.abc import Sequence

from truetune.model.loading import load_model
from truetune.model.precision import DTYPES
from truetune.model.scorer import Scorer
from truetune.model.selfcheck import configure
from truetune.model.source import ModelSource
from truetune.objectives import OBJECTIVES
from truetune.parallel.engine import Engine
from truetune.parallel.world import World
from truetune.settings import Settings


def build_engine(
    source: ModelSource, settings: Settings, world: World, vocab_size: int, marker_token_ids: Sequence[int] = ()
) -> Engine:
    model = load_model(source, settings, world.device, vocab_size, marker_token_ids)
    scorer = Scorer(model, world.device, DTYPES[str(settings.precision)], settings.seed)
    # A preference loss compares log-probs between passes, and dropout would put noise into the difference.
    scorer.uniform = scorer.dropout_allowed = OBJECTIVES[str(settings.objective)].per_token
    configure(scorer, settings, world.agree)
    if settings.gradient_checkpointing:
        scorer.checkpoint_activations()
    return Engine(scorer, settings, world)
