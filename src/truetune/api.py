"""truetune in Python. Each function takes a YAML file, settings as keywords, or both."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune import console
from truetune.runs.checkpoint_model import as_model
from truetune.runs.folder import RunFolder
from truetune.runs.train_result import TrainResult
from truetune.settings import Settings, build_settings, defaults
from truetune.settings.build import canonical
from truetune.settings.groups.model import ModelSettings
from truetune.settings.schema import FIELDS

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection
    from truetune.data.pretraining.tokenize import TokenizeResult
    from truetune.planning.planner import Plan

Base = str | Path | Settings | None


def train(file: Base = None, /, **settings: Any) -> TrainResult:
    """Train, or resume the same run, and return where the result is with its figures."""
    given = _ready(build_settings(file, **settings))
    given = replace(given, output_dir=str(Path(given.output_dir or defaults.default_output_dir(given)).expanduser()))
    with console.quiet_libraries():
        from truetune.export import hub
        from truetune.training.dispatch import run_training

        hub.check_access(given)
        world = run_training(given)
        result = TrainResult.read(RunFolder(str(given.output_dir)))
        if given.push_to_hub and world.is_main:
            return replace(result, hub_url=hub.push(result.output_dir, str(given.hub_model_id), given.hub_private_repo))
        return result


def evaluate(file: Base = None, /, **settings: Any) -> dict[str, Any]:
    """The loss, with perplexity or preference accuracy, of `model` on `data`."""
    given = _ready(_to_evaluate(build_settings(file, **settings), {canonical(key) for key in settings}))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.training.dispatch import run_evaluation

        return run_evaluation(given)


def inspect(file: Base = None, /, **settings: Any) -> "Inspection":
    """What would be trained on. Loads no weights."""
    given = _ready(build_settings(file, **settings))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.inspection import inspect_data
        from truetune.runs.setup import open_model, vocabulary_size

        given, source, tokenizer = open_model(given)
        return inspect_data(given, tokenizer, vocabulary_size(given, source, tokenizer))


def plan(file: Base = None, /, **settings: Any) -> "Plan":
    """Memory, steps and tokens, from the model's config and the data. Loads no weights."""
    given = _ready(build_settings(file, **settings))
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.planning.planner import make_plan

        return make_plan(given)


def tokenize(file: Base = None, /, **settings: Any) -> "TokenizeResult":
    """Write text as a Megatron pair at `output_prefix`."""
    given = build_settings(file, **settings)
    given.need("data", "output_prefix")
    if not given.model:
        given.need("tokenizer")
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.preparation import with_files
        from truetune.data.pretraining.tokenize import tokenize as write_pair
        from truetune.data.tokenizers.loading import load_tokenizer

        return write_pair(with_files(given), load_tokenizer(given, given.model))


def _to_evaluate(settings: Settings, overridden: set[str]) -> Settings:
    """A training run's file can serve: what it says of the model or the data goes when those are overridden."""
    dropped = {"num_train_epochs", "max_steps"}
    if "data" in overridden:
        dropped |= {"eval_data", "eval_fraction", "split"} - overridden
    if "model" in overridden and "from_scratch" not in overridden:
        dropped |= {field.name for field in fields(ModelSettings)} - overridden - {"trust_remote_code"}
    elif settings.output_dir and RunFolder(settings.output_dir).exists():
        console.notice(
            f"This scores the model that the run started from. For its result: --model {settings.output_dir}"
        )
    reset: dict[str, Any] = {name: FIELDS[name].default for name in dropped} | {"num_train_epochs": 0}
    settings = replace(settings, **reset)
    return settings if settings.data else replace(settings, data=settings.eval_data, eval_data=())


def _ready(settings: Settings) -> Settings:
    settings.need("model", "data")
    model, ref_model = (
        name and as_model(name, settings.trust_remote_code) for name in (settings.model, settings.ref_model)
    )
    settings = replace(settings, model=model, ref_model=ref_model)
    if any(source.rows is not None for source in (*settings.data, *settings.eval_data)):
        from truetune.data.preparation import with_files

        settings = with_files(settings)
    return defaults.with_absolute_paths(settings)
