"""truetune in Python. Each function takes a YAML file, settings as keywords, or both."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune import console
from truetune.run.folder import RunFolder
from truetune.run.outcome import TrainResult
from truetune.settings import Settings, build_settings, defaults

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection
    from truetune.data.tokenize import TokenizeResult
    from truetune.run.planner import Plan

Base = str | Path | Settings | None


def train(file: Base = None, /, **settings: Any) -> TrainResult:
    """Train, or resume the same run, and return where the result is with its figures."""
    given = _ready(build_settings(file, **settings))
    given = replace(given, output_dir=str(Path(given.output_dir or defaults.default_output_dir(given)).expanduser()))
    with console.quiet_libraries():
        from truetune.export import hub
        from truetune.run.training import run_training

        hub.check_access(given)
        world = run_training(given)
        result = TrainResult.read(RunFolder(str(given.output_dir)))
        if given.push_to_hub and world.is_main:
            return replace(result, hub_url=hub.push(result.output_dir, str(given.hub_model_id), given.hub_private_repo))
        return result


def evaluate(file: Base = None, /, **settings: Any) -> dict[str, Any]:
    """The loss, with perplexity or preference accuracy, of `model` on `data`."""
    given = build_settings(file, **settings)
    if not given.data:
        given = replace(given, data=given.eval_data, eval_data=())
    given = replace(_ready(given), num_train_epochs=0, max_steps=None)
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.run.training import run_evaluation

        return run_evaluation(given)


def inspect(file: Base = None, /, **settings: Any) -> "Inspection":
    """What would be trained on. Loads no weights."""
    given = _ready(build_settings(file, **settings))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.inspection import inspect_data
        from truetune.run.job import open_model, vocabulary_size

        given, source, tokenizer = open_model(given)
        return inspect_data(given, tokenizer, vocabulary_size(given, source, tokenizer))


def plan(file: Base = None, /, **settings: Any) -> "Plan":
    """Memory, steps and tokens, from the model's config and the data. Loads no weights."""
    given = _ready(build_settings(file, **settings))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.run.planner import make_plan

        return make_plan(given)


def tokenize(file: Base = None, /, **settings: Any) -> "TokenizeResult":
    """Write text as a Megatron pair at `output_prefix`."""
    given = build_settings(file, **settings)
    given.need("data", "output_prefix")
    if not given.model:
        given.need("tokenizer")
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.prepare import with_files
        from truetune.data.tokenize import tokenize as write_pair
        from truetune.data.tokenizer import load_tokenizer

        return write_pair(with_files(given), load_tokenizer(given, given.model))


def _ready(settings: Settings) -> Settings:
    settings.need("model", "data")
    if any(source.rows is not None for source in (*settings.data, *settings.eval_data)):
        from truetune.data.prepare import with_files

        settings = with_files(settings)
    return defaults.with_absolute_paths(settings)
