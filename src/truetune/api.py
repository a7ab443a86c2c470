"""truetune in Python. Each function takes a YAML file, settings as keywords, or both."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetune import console
from truetune.config import Settings, defaults
from truetune.config.build import canonical
from truetune.config.groups.model import ModelSettings
from truetune.config.groups.objective import DECLARED
from truetune.config.groups.rewards import CODE_SETTINGS
from truetune.config.schema import FIELDS
from truetune.errors import InputError
from truetune.objectives.custom import CustomLoss, LossFunction
from truetune.runs.folder import RunFolder
from truetune.runs.given import read_given
from truetune.runs.lineage import is_checkpoint
from truetune.runs.train_result import TrainResult
from truetune.training.hooks import Callback, Hooks

if TYPE_CHECKING:
    from truetune.data.inspection import Inspection
    from truetune.data.pretraining.tokenize import TokenizeResult
    from truetune.planning.planner import Plan

Base = str | Path | Settings | None


def train(
    file: Base = None, /, *, loss: LossFunction | None = None, callbacks: Iterable[Callback] = (), **settings: Any
) -> TrainResult:
    """Train, or resume the same run, and return where the result is with its metrics.

    `model` and `tokenizer` may be loaded objects. `loss(log_probs, inputs)` takes the objective's place. Each callback
    gets every line of metrics, and ends the run by returning True.
    """
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, callbacks)):
        raise InputError("Each of callbacks must be a function that takes a line of metrics.")
    custom = None if loss is None else CustomLoss(function=loss)
    with console.recorded_notices() as notices:
        given, loaded = _ready(file, settings, resumes=True)
    if custom and (unused := given.changed(*DECLARED)):
        raise InputError(f"{unused[0]} belongs to a built-in objective, and has no effect beside a loss of your own.")
    if custom and given.has_rewards and given.objective in (None, "grpo"):
        raise InputError("grpo has its own loss. For another one, use Trainer.sample in a loop of your own.")
    identity = custom.identity if custom else ""  # now, before the loss has run
    folder = given.output_dir or defaults.default_output_dir(given, identity)
    if not given.output_dir and (shorter := _same_but_for_length(given, identity, Path(folder))):
        console.notice(f"{shorter} holds this run with another length. To go on from it, add: --output_dir {shorter}")
    given = replace(given, output_dir=str(Path(folder).expanduser()))
    with console.quiet_libraries():
        from truetune.exporting import hub
        from truetune.training.dispatch import run_training

        hub.check_access(given)
        world = run_training(given, Hooks(custom, callbacks, loaded, notices))
        result = TrainResult.read(RunFolder(str(given.output_dir)))
        if given.push_to_hub and world.is_main:
            return replace(result, hub_url=hub.push(result.output_dir, str(given.hub_model_id), given.hub_private_repo))
        return result


def evaluate(file: Base = None, /, **settings: Any) -> dict[str, Any]:
    """The loss, with perplexity or preference accuracy, of `model` on `data`. `file` may be a run or a checkpoint."""
    if isinstance(file, str | Path) and (folder := Path(file).expanduser().absolute()).is_dir():
        run = RunFolder(folder.parents[1] if is_checkpoint(folder) else folder)
        file = run.path / "run.yaml" if run.exists() else None
        settings = {"model": folder, "trust_remote_code": False} | settings
        settings = settings if file is None else _without_its_code(run, settings)
    given = _to_evaluate(read_given(file, settings)[0], {canonical(key) for key in settings})
    given.need("model", "data")
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.training.dispatch import run_evaluation

        return run_evaluation(given, Hooks())


def generate(file: Base = None, /, **settings: Any) -> list[dict[str, Any]]:
    """A line for each completion of each prompt in `data`, in order. `output_file` keeps them, and resumes."""
    named = {canonical(key) for key in settings}
    given = _to_evaluate(read_given(file, settings)[0], named)
    given.need("model", "data")
    if given.teacher_model and "temperature" not in named:  # a distillation run's is for its loss
        given = replace(given, temperature=None)
    with console.quiet_libraries():
        from truetune.training.dispatch import run_generation
        from truetune.training.generation import USED

        if unused := sorted(named & FIELDS.keys() - USED):
            console.notice(f"These have no effect on generate: {', '.join(unused)}.")
        return run_generation(given)


def inspect(file: Base = None, /, **settings: Any) -> "Inspection":
    """What would be trained on. Loads no weights."""
    given, _ = _ready(file, settings)
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.inspection import inspect_data, inspect_prompts
        from truetune.rl.rewards.task import is_grpo, open_task
        from truetune.runs.models.reward_model import RewardModel
        from truetune.runs.setup import open_model, vocabulary_size

        given, spec, tokenizer = open_model(given)
        vocabulary = vocabulary_size(given, spec, tokenizer)
        if is_grpo(given):
            data, task = open_task(given, tokenizer, vocabulary, spec.position_limit, RewardModel)
            assert task is not None
            return inspect_prompts(data, task.sets, tokenizer)
        return inspect_data(given, tokenizer, vocabulary)


def plan(file: Base = None, /, **settings: Any) -> "Plan":
    """Memory, steps and tokens, from the model's config and the data. Loads no weights."""
    given, _ = _ready(file, settings)
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.planning.planner import make_plan

        return make_plan(given)


def tokenize(file: Base = None, /, **settings: Any) -> "TokenizeResult":
    """Write text as a Megatron pair at `output_prefix`."""
    given, _ = read_given(file, settings)
    given.need("data", "output_prefix")
    if not given.model:
        given.need("tokenizer")
    with console.quiet_libraries(), console.recorded_notices():
        from truetune.data.pretraining.tokenize import tokenize as write_pair
        from truetune.data.tokenizers.loading import load_tokenizer

        return write_pair(given, load_tokenizer(given, given.model))


def _same_but_for_length(given: Settings, loss: str, folder: Path) -> Path | None:
    """The default folder's name follows the run's length too, so more epochs would start again."""
    for other in () if folder.exists() else sorted(folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*")):
        with suppress(InputError):
            earlier = RunFolder(other).settings()
            same = replace(given, max_steps=earlier.max_steps, num_train_epochs=earlier.num_train_epochs)
            if Path(defaults.default_output_dir(same, loss)) == other:
                return other
    return None


def _without_its_code(run: RunFolder, given: dict[str, Any]) -> dict[str, Any]:
    """To name a folder is not to agree to run what it names, or to call its server."""
    earlier, overridden = run.settings(), set(map(canonical, given))
    for name in set(CODE_SETTINGS) - overridden:
        if own := [code.name for code in getattr(earlier, name) if not code.is_built_in]:
            raise InputError(
                f"The run's {name} names code, {own[0]}, and a folder's code is not run unasked. Give --{name}, or "
                f"use all of the run's settings: truetune eval {run.path / 'run.yaml'} --model {given['model']}"
            )
    server = () if "vllm_server_base_url" in overridden else ("vllm_server_base_url", "vllm_server_timeout")
    return dict.fromkeys(server) | given


def _to_evaluate(settings: Settings, overridden: set[str]) -> Settings:
    """A training run's file can serve: what it says of the model or the data goes when those are overridden."""
    dropped = {"num_train_epochs", "max_steps"}
    if settings.objective == "grpo":  # they are for its rollouts
        dropped |= {"num_generations", "temperature", "top_p", "top_k"} - overridden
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


def _ready(file: Base, settings: dict[str, Any], resumes: bool = False) -> tuple[Settings, Any]:
    given, loaded = read_given(file, settings, resumes)
    given.need("model", "data")
    return given, loaded
